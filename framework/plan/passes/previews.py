"""Adds the store's update of each previewed bundle, for a time when no forward pass waits for it.

The forward pass needs only the new weights. A *preview* makes them on the device, from a copy of the bundle's state
that is then dropped. The CPU makes the same update in the store later, when it would otherwise be idle:

    compute      F1 F2 F3 F4 loss B4 B3 B2 B1        F: forward, B: backward
    preview      P2    P4                            P: a preview
    optimizer    U1 U3    U4 U2                      U: the store's update

A relay takes an update off the CPU altogether, but brings the state back. So it moves twice the bytes through the
host's memory, whose bandwidth the CPU's updates need at just that time.
"""

from framework.plan.program import OPTIMIZER, Action, Buffer, Kind


def with_deferred_updates(turns: list[list[Action]]) -> list[list[Action]]:
    """Lists each such update just before the next action that uses the bundle's stored weights or gradient.

    That puts them in the order of need. Each still starts as soon as its lane is free and its preview is done.
    """
    owed: dict[Buffer, Action] = {}  # by each buffer of the store that the update touches
    result: list[list[Action]] = []
    for actions in turns:
        result.append([])
        for action in actions:
            for buffer in action.reads + action.writes:
                if update := owed.get(buffer):
                    result[-1].append(update)
                    for stored in update.reads:
                        del owed[stored]
            result[-1].append(action)
            if action.kind is Kind.PREVIEW:
                update = Action(Kind.UPDATE, OPTIMIZER, action.index, reads=action.reads, writes=action.reads[:1])
                owed |= dict.fromkeys(action.reads, update)
    return result
