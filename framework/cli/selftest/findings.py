"""What the parts of the test find. These records pass between processes."""

from typing import NamedTuple


class Failure(NamedTuple):
    """A part that did not end."""

    cause: str


class Rank(NamedTuple):
    """What a rank runs on."""

    device: str
    threads: int
    peers: list[int] | None  # the ranks of its machine whose GPUs it can address, if it can tell
    variables: dict[str, str]  # those of CUDA and NCCL that bear on the links


class HostLink(NamedTuple):
    """The rates between the host and a rank's device, in bytes a second."""

    upload: float
    download: float
    crowded_upload: float  # while all ranks do the same
    crowded_download: float
    intact: bool


class PeerLink(NamedTuple):
    """The messages from one rank to another, as the receiver saw them. Rates are in bytes a second."""

    source: int
    target: int
    rate: float
    latency: float
    crowded_rate: float | None  # while other pairs talk too. Only neighbours have one
    intact: bool


class ToyRun(NamedTuple):
    """The toy's training in one layout."""

    figures: list[float]  # each step's loss and gradient norm, and then the trained model's loss
    seconds: float = 0.0  # of a step
    forecast: float = 0.0
    communicators: int = 0  # that this rank is in, on a GPU


class ToySize(NamedTuple):
    """The toy's shape, and that of its training."""

    width: int
    blocks: int
    length: int  # of a row
    micro_batches: int  # in a step
    steps: int = 4

    @staticmethod
    def suiting(ranks: int, on_gpu: bool) -> "ToySize":
        """Gives each of up to 16 ranks two blocks, and each rank two micro-batches."""
        width, length = (768, 512) if on_gpu else (128, 64)
        return ToySize(width, min(max(2 * ranks, 4), 32), length, max(2 * ranks, 8))
