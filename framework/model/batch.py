"""What a chain is fed."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from framework.model.standins import Side

IGNORE = -100


@dataclass(frozen=True)
class MicroBatch:
    """Rows padded on the right, where causal attention needs no mask. Labels are unshifted."""

    input_ids: Tensor
    labels: Tensor

    @property
    def targets(self) -> int:
        return int((self.labels[:, 1:] != IGNORE).sum())


@dataclass(frozen=True)
class Limits:
    """The largest step that a trainer must take."""

    micro_batches: int
    rows: int  # in a micro-batch
    length: int

    def shared_by(self, replicas: int) -> "Limits":
        """Those of one replica."""
        return replace(self, micro_batches=-(-self.micro_batches // replicas))


@dataclass
class Feed:
    """A micro-batch on the device, and what its layers keep between their passes."""

    input_ids: Tensor
    positions: Tensor  # of the tokens that predict a target, counted over all rows
    targets: Tensor
    sides: list[Side] | None = None
    buffers: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # as each layer's forward pass found them
    graphs: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # the output and input of kept blocks

    @staticmethod
    def of(batch: MicroBatch, device: torch.device) -> "Feed":
        following = torch.nn.functional.pad(batch.labels[:, 1:], (0, 1), value=IGNORE).flatten()
        positions = (following != IGNORE).nonzero().flatten()
        input_ids, targets = (tensor.to(device, torch.int64) for tensor in (batch.input_ids, following[positions]))
        return Feed(input_ids, positions.to(device), targets)
