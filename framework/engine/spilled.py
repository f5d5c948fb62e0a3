"""A rank's shards that stay on disk, because host memory has no room for them."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from framework.sizes import round_up
from framework.store.disk import DIRECT_ALIGNMENT, SpillFile
from framework.store.layout import Layout
from framework.store.state import State, host_buffer


class Spilled:
    """Writes and reads frozen shards in a spill file. `layouts` has each one's, by its bundle, and may be empty."""

    def __init__(self, folder: str | None, layouts: Mapping[int, Layout], timeout: float) -> None:
        """Reserves all the space at once. A disk that gives nothing for `timeout` seconds counts as failed."""
        self.layouts = layouts
        self._timeout = timeout
        self._sizes = {bundle: layout.count * layout.dtype.itemsize for bundle, layout in layouts.items()}
        self._file = SpillFile(Path(folder), self._sizes) if folder and layouts else None
        self._staged: dict[int, int] = {}  # the bundle that each buffer holds, by its address

    def write(self, bundle: int, fill: Callable[[State], None]) -> None:
        """Has `fill` set a blank shard in memory, and moves that to the disk."""
        assert self._file is not None
        memory = self._blank(bundle)
        fill(self._state_in(bundle, memory))
        self._staged.clear()
        self._file.write(bundle, memory, self._timeout)

    def read(self, bundle: int) -> State:
        """Returns a copy of a shard, in host memory of its own."""
        assert self._file is not None
        memory = self._blank(bundle)
        self._file.read(bundle, memory, self._timeout)
        return self._state_in(bundle, memory)

    def stage(self, bundle: int, buffer: Tensor) -> None:
        """Reads a shard into the start of a lasting buffer, unless it is there already."""
        assert self._file is not None
        if self._staged.pop(buffer.data_ptr(), None) != bundle:
            self._file.read(bundle, buffer[: round_up(self._sizes[bundle], DIRECT_ALIGNMENT)], self._timeout)
        self._staged[buffer.data_ptr()] = bundle

    def close(self) -> None:
        """Gives the disk's space back."""
        if self._file:
            self._file.close()

    def _blank(self, bundle: int) -> Tensor:
        size = round_up(self._sizes[bundle], DIRECT_ALIGNMENT)
        return host_buffer(size, pin=False)

    def _state_in(self, bundle: int, memory: Tensor) -> State:
        layout = self.layouts[bundle]
        return State(layout, memory[: self._sizes[bundle]].view(layout.dtype))
