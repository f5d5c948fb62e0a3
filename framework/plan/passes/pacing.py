"""Puts off each CPU update until the turn before its weights are needed, and has the ranks take turns at them.

Left alone, all ranks run all their updates as the step starts. With many cores that fills the host's memory bandwidth,
and starves the first uploads and any messages that pass through the host, for which the whole pipeline waits:

    rank 0   optimizer  U1 U3 U5                          U: a block's update
             compute       F1a.... F1b.... F3a F3b F5a    the dots: time lost to slow messages
    rank 1   optimizer  U2 U4 U6

    rank 0   optimizer  U1    U3      U5                  paced
             compute       F1a F1b F3a F3b F5a
    rank 1   optimizer  U2            U4      U6

Where the CPU is the limit, an update that starts later also ends too late. So `plan/tuning.py` simulates both ways.
"""

from dataclasses import replace

from framework.plan.profile import Profile
from framework.plan.program import COMPUTE, OPTIMIZER, Action, Kind

_STAGGER = 0.5  # the share of a turn over which the positions start their updates. The rest is for the last to finish
_BEFORE_USE = (Kind.UPDATE, Kind.FETCH, Kind.GATHER)


def with_paced_updates(turns: list[list[Action]], profile: Profile, place: float) -> list[list[Action]]:
    """Moves each turn's updates and uploads behind one of the sends of the turn before.

    `place` is the rank's position over the pipeline's depth. The further on it is, the later is that send.
    """
    turns = list(turns)
    for index in range(1, len(turns)):
        # The stem's turn is too short to hide anything, and a tied bundle is gathered when the step starts.
        sends = [action for action in turns[index - 1] if action.kind is Kind.SEND and action.index > 1]
        acquired = (action.index for action in turns[index] if action.kind is Kind.ACQUIRE)
        bundles = {bundle for bundle in acquired if len(profile.bundles[bundle].layers) == 1}
        if sends and not any(_acquires(actions, bundles) for actions in turns[:index]):
            turns[:index] = _put_off(turns[:index], bundles, sends[int(_STAGGER * place * len(sends))])
    return turns


def _acquires(actions: list[Action], bundles: set[int]) -> bool:
    return any(action.kind is Kind.ACQUIRE and action.index in bundles for action in actions)


def _put_off(turns: list[list[Action]], bundles: set[int], send: Action) -> list[list[Action]]:
    """Moves what prepares the bundles to just after `send`, which is in the last turn, if the CPU updates any.

    All of it moves together, so that the ranks of a channel still gather in one order.
    """

    def moves(action: Action) -> bool:
        return action.kind in _BEFORE_USE and action.index in bundles and action.lane != COMPUTE

    moved = [action for actions in turns for action in actions if moves(action)]
    if not moved or moved[0].lane != OPTIMIZER:
        return turns
    # As the last reader of the sent buffer, the update frees it, and so follows the send.
    moved[0] = replace(moved[0], reads=moved[0].reads + send.reads)
    *earlier, last = ([action for action in actions if not moves(action)] for actions in turns)
    after = last.index(send) + 1
    return [*earlier, [*last[:after], *moved, *last[after:]]]
