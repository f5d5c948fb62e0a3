"""A step as data: for each rank, a list of actions on lanes, with the buffers that they touch.

A lane is a thread with a stream. It runs its actions in the order of the list, each after those that it waits for.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from framework.plan.placement import Placement

COMPUTE, UPLOAD, DOWNLOAD, OPTIMIZER, DISK = "compute", "upload", "download", "optimizer", "disk"
PREVIEW = "preview"  # apart from UPLOAD, where it would queue behind fetches that wait for the CPU
RELAYS = 3  # lanes that take turns, so that one uploads while another updates and the third downloads


class Role(StrEnum):
    """What a buffer holds, and where it is."""

    # In slots. The owner is a bundle for the first five, and a layer for the others.
    STAGING = auto()  # an update's, for pieces of any bundle's state and for Muon's temporaries
    WEIGHTS = auto()  # as the store has them, which may be packed
    DECODED = auto()  # the values of packed weights
    ACCUMULATOR = auto()  # a gradient, summed over micro-batches in fp32
    GRADIENT = auto()  # the rank's shard of that, rounded to the weights' dtype
    INPUT = auto()
    INPUT_GRADIENT = auto()
    # In the store.
    STORED_WEIGHTS = auto()
    STORED_GRADIENT = auto()
    STORED_INPUT = auto()
    STORED_ACCUMULATOR = auto()  # the rank's shard of an accumulator, between the rounds of a step
    STAGED_GRADIENT = auto()  # shared by like bundles, whose updates are early
    STAGED_WEIGHTS = auto()  # shared by bundles on their way from the disk
    # Among the temporaries.
    PART = auto()  # what one micro-batch adds to a bundle's gradient
    # Not memory, but where a bundle's parameters point.
    BINDING = auto()


IN_SLOTS = frozenset(
    (Role.STAGING, Role.WEIGHTS, Role.DECODED, Role.ACCUMULATOR, Role.GRADIENT, Role.INPUT, Role.INPUT_GRADIENT)
)


class Buffer(NamedTuple):
    """Names a piece of data that actions read or write. `engine/memory.py` gives it a tensor."""

    role: Role
    owner: int
    micro_batch: int | None = None
    visit: int = 0  # tells apart the times that the same data comes to the device, or its parts

    def __str__(self) -> str:
        micro_batch = "" if self.micro_batch is None else f".{self.micro_batch}"
        return f"{self.role}[{self.owner}{micro_batch}]"


class Kind(StrEnum):
    """What an action does. `engine/executor.py` has a handler for each kind."""

    UPDATE = auto()  # applies the last step's pending update to a bundle. For a deferred one, only to its weights
    MOMENTS = auto()  # applies it to a deferred bundle's moments
    RELAY = auto()  # applies it to a part of a bundle, on the device
    PREVIEW = auto()  # a FETCH that applies it to the copy in the slot, while the store's UPDATE comes later
    EARLY_UPDATE = auto()  # applies this step's gradient at once
    READ = auto()  # copies frozen weights from the disk to pinned host memory
    FETCH = auto()  # copies weights into a slot, and points the parameters there with record_tensor
    GATHER = auto()  # after a fetch of one shard, adds the other ranks' shards, and only then records
    ACQUIRE = auto()  # waits for that with sync_device_
    DECODE = auto()  # unpacks weights into another slot, and points the parameters there
    RELEASE = auto()  # points them back at the store
    FORWARD = auto()
    LOSS = auto()  # the head: its forward pass and, in training, its backward pass
    BACKWARD = auto()  # recomputes, unless the activations were kept, then differentiates
    BACKWARD_INPUT = auto()  # recomputes, for the input's gradient alone. A later BACKWARD makes the weights'
    SUM = auto()  # adds parts to an accumulator, or starts it
    SCATTER = auto()  # sums an accumulator over the bundle's ranks, and leaves each with its shard
    FINISH = auto()  # adds the last parts, takes the gradient's norm, and rounds it
    OFFLOAD = auto()  # copies a saved input, a gradient or an accumulator to the host
    RESTORE = auto()  # copies a saved input or an accumulator back
    SEND = auto()  # passes a hidden state, or its gradient, to another position
    RECEIVE = auto()


class Channel(NamedTuple):
    """A first-in, first-out line between ranks, with a lane on each. A message goes from the first to the second.

    Gathers and scatters involve all its ranks alike.
    """

    purpose: str
    ranks: tuple[int, ...]

    def __str__(self) -> str:
        joint = "," if self.purpose in (Kind.GATHER, Kind.SCATTER) else ">"
        return f"{self.purpose} {joint.join(map(str, self.ranks))}"


Lane = str | Channel


@dataclass(frozen=True, slots=True)
class Action:
    """One piece of work on one lane, with the buffers that it touches and the actions that it waits for."""

    kind: Kind
    lane: Lane
    index: int  # the layer or the bundle
    micro_batch: int | None = None
    reads: tuple[Buffer, ...] = ()
    writes: tuple[Buffer, ...] = ()
    frees: tuple[Buffer, ...] = ()  # their slots may be overwritten once this action is done
    waits: tuple[int, ...] = ()  # earlier actions on other lanes, by where they are in the program

    def ordered(self, frees: tuple[Buffer, ...], waits: tuple[int, ...]) -> "Action":
        """Returns the action with these `frees` and `waits`. `replace` would take a fifth of the planner's time."""
        return Action(self.kind, self.lane, self.index, self.micro_batch, self.reads, self.writes, frees, waits)

    def __str__(self) -> str:
        reads, writes = (" ".join(map(str, buffers)) for buffers in (self.reads, self.writes))
        micro_batch = "" if self.micro_batch is None else f".{self.micro_batch}"
        return f"{self.kind} {self.index}{micro_batch} ({reads} -> {writes})"


@dataclass(frozen=True)
class Program:
    """All that one rank does in a round: its actions, and the slots that their buffers pass through."""

    rank: int
    placement: Placement
    actions: tuple[Action, ...]
    slots: tuple[int, ...]  # sizes
    slot_of: Mapping[Buffer, int]
    micro_batches: int  # the most that one run takes. A step with more runs it in rounds

    @property
    def lanes(self) -> list[Lane]:
        """The lanes that have actions, in the order of their first."""
        return list(dict.fromkeys(action.lane for action in self.actions))

    def __str__(self) -> str:
        lines = []
        for index, action in enumerate(self.actions):
            waits = f" after {list(action.waits)}" if action.waits else ""
            lines.append(f"{index:5} {action.lane!s:14} {action}{waits}")
        return "\n".join(lines)
