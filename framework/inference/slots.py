"""Holds a streamed module's device memory, and queues the copies that fill it."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from framework import ops
from framework.inference.weights import Weight
from framework.ops import handoff
from framework.ops.streams import Stream
from framework.ops.torch_private import storage_users


@dataclass(frozen=True, eq=False)
class Place:
    """Where a chunk lies in a slot."""

    whole: Tensor
    views: list[Tensor]  # one for each weight


class CopyLane:
    """Copies chunks to the device on a side stream, or on a thread if the device is the CPU.

    The caller feeds the stream itself, so that no thread competes with it for the GIL.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = Stream.on(device).queue
        self._user: torch.cuda.Stream | None = None
        self._thread = ThreadPoolExecutor(1, "headrace loader")  # it starts with its first task
        self._last: Future[None] | None = None

    def send(self, handles: list[Tensor], targets: list[Tensor], fence: bool) -> None:
        """Queues a copy of each chunk to its target. With `fence`, the copies wait for the kernels launched so far."""
        if self._side is None:
            self._last = self._thread.submit(self._copy_on_host, handles, targets)
        else:
            handoff.upload_(handles, targets, self._side, fence)

    def _copy_on_host(self, handles: list[Tensor], targets: list[Tensor]) -> None:
        for handle, target in zip(handles, targets, strict=True):
            try:
                handoff.upload_([handle], [target])
            except Exception as error:
                ops.fail_(handle, error)

    def follow(self) -> None:
        """Makes the caller's stream wait for that of the last call, if they differ, so that it inherits its waits."""
        if self._side is not None:
            user = torch.cuda.current_stream(self.device.index)
            if self._user is not None and self._user.cuda_stream != user.cuda_stream:
                user.wait_stream(self._user)
            self._user = user

    def protect(self, memory: Tensor) -> None:
        """Keeps the allocator from reusing `memory` under a copy, should the module be dropped without `close`."""
        if self._side is not None:
            memory.record_stream(self._side)

    def settle(self) -> None:
        """Waits until all that was sent is recorded."""
        if self._last is not None:
            self._last.result()

    def drain(self) -> None:
        """Waits for the copies, and for the kernels of every stream."""
        self.settle()
        if self._side is not None:
            torch.cuda.synchronize(self.device)

    def close(self) -> None:
        self._thread.shutdown()


class Slot:
    """A device buffer whose views outlast its memory.

    Freeing it shrinks its storage to nothing, and the next use grows it again, so a call has no views to make.
    """

    def __init__(self, size: int, lane: CopyLane) -> None:
        self.size, self._lane = size, lane
        self.allocated = False
        self._renew()

    def _renew(self) -> None:
        self._storage = torch.UntypedStorage(0, device=self._lane.device)
        self._places: dict[int, Place] = {}
        self._own = self._users()

    def _users(self) -> int:
        return storage_users(self._storage)

    def place(self, handle: Tensor, offsets: dict[Weight, int], start: int) -> Place:
        """Returns the views of a chunk at `start`, with its weights at `offsets` from there. Allocates if need be."""
        if not self.allocated:
            self._storage.resize_(self.size)
        if (place := self._places.get(id(handle))) is None:
            with torch.inference_mode(False):
                empty = torch.empty(0, dtype=torch.uint8, device=self._lane.device)
                whole = empty.set_(self._storage, start, handle.shape, (1,))
                views = [weight.view(self._storage, start + offset) for weight, offset in offsets.items()]
            place = self._places[id(handle)] = Place(whole, views)
            self._own += 1 + len(views)
        if not self.allocated:
            self._lane.protect(place.whole)
            self.allocated = True
        return place

    def borrowed(self, tensors: int) -> bool:
        """Whether the module or its caller has kept a view of this slot, beside the `tensors` that belong here."""
        return self._users() > self._own + tensors

    def free(self, borrowed: bool) -> None:
        """Gives the memory back: at once, or with the last view if it is `borrowed`."""
        if borrowed:
            self._renew()  # the memory goes with the last of those views
        else:
            self._storage.resize_(0)
        self.allocated = False
