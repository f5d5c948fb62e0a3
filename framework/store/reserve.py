"""Pins host memory for the store in the background, so that this overlaps with compiling the layers."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from framework.ops.device import use_in_this_thread
from framework.store.state import host_buffer

PINNING_THREADS = 2  # the driver pins one buffer at a time, while the next has its pages faulted in


class Reserve:
    """Buffers that are made before the placement is known. They go by size, so any block like the last can take one."""

    def __init__(self, device: torch.device) -> None:
        self._pin = device.type == "cuda"
        self._pool = ThreadPoolExecutor(PINNING_THREADS, initializer=use_in_this_thread, initargs=(device,))
        self._making: list[Future[None]] = []
        self._ready: list[Tensor] = []  # not in the futures, which the traceback of an interrupted wait would keep

    def begin(self, sizes: Sequence[int], limit: int) -> None:
        """Starts on buffers of these sizes, in order, for as long as their sum is within `limit`."""
        within = [size for size, total in zip(sizes, itertools.accumulate(sizes), strict=True) if total <= limit]
        self._making = [self._pool.submit(self._make, size) for size in within]

    def _make(self, size: int) -> None:
        self._ready.append(host_buffer(size, self._pin))

    def wait(self) -> int:
        """Returns the bytes of all the buffers, once they are ready."""
        for making in self._making:
            making.result()
        return sum(map(len, self._ready))

    def hand_out(self, sizes: Mapping[int, int]) -> dict[int, Tensor]:
        """Gives a buffer to each of the first bundles whose size is there. The rest are freed."""
        self.wait()
        spare: dict[int, list[Tensor]] = {}
        for buffer in self._ready:
            spare.setdefault(len(buffer), []).append(buffer)
        self.close()
        return {bundle: spare[size].pop() for bundle, size in sizes.items() if spare.get(size)}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._ready.clear()
