"""Adds the part of an update that the forward pass does not wait for, at a time when the CPU would be idle.

The forward pass needs only the new weights, and the host's memory bandwidth limits how fast they come. So it gets
them in one of two ways that move fewer bytes than the 26 for each parameter of a whole update:

- A *deferred* bundle has only its weights written at first (18 bytes), and its moments later.
- A *previewed* one is updated on the device, in a copy that is then dropped (12 bytes), and in the store later.

    compute      F1 F2 F3 F4 loss B4 B3 B2 B1        F: forward, B: backward
    preview      P2    P4                            P: a preview
    optimizer    W1 W3    U4 M3 U2 M1                W: the weights, M: the moments, U: both
"""

from collections.abc import Iterator

from framework.plan.placement import Placement
from framework.plan.program import OPTIMIZER, Action, Buffer, Kind, Role


def with_deferred_updates(turns: list[list[Action]], placement: Placement) -> list[list[Action]]:
    """Lists what is left of each update just before the next action that uses a buffer which it reads.

    That puts them in the order of need. Each still starts as soon as its lane is free and its first part is done.
    """
    owed: dict[Buffer, Action] = {}

    def completed(actions: list[Action]) -> Iterator[Action]:
        for action in actions:
            for buffer in action.reads + action.writes:
                if due := owed.get(buffer):
                    yield due
                    for stored in due.reads:
                        del owed[stored]
            yield action
            if rest := _rest_of(action, placement):
                owed.update(dict.fromkeys(rest.reads, rest))

    return [list(completed(actions)) for actions in turns] if placement.previewed or placement.deferred else turns


def _rest_of(action: Action, placement: Placement) -> Action | None:
    """Returns the action that completes the update which this one begins, if it begins one."""
    is_half = action.kind is Kind.UPDATE and action.index in placement.deferred
    if not is_half and action.kind is not Kind.PREVIEW:
        return None
    weights, gradient = Buffer(Role.STORED_WEIGHTS, action.index), Buffer(Role.STORED_GRADIENT, action.index)
    if is_half:
        return Action(Kind.MOMENTS, OPTIMIZER, action.index, reads=(gradient,))
    return Action(Kind.UPDATE, OPTIMIZER, action.index, reads=(weights, gradient), writes=(weights,))
