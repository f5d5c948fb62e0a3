"""What the store and the engine know of a packed weight: how many bytes it has, and how to decode them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Encoding(ABC):
    """How one parameter is packed into a flat tensor of bytes: its codes, and then its scales."""

    shape: tuple[int, ...]  # of the parameter

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages and a run's identity call it, such as "nf4"."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The length of the packed tensor."""

    @abstractmethod
    def decode(self, packed: Tensor, out: Tensor, compiled: bool = False) -> None:
        """Fills `out`, which is contiguous and on the device of `packed`. Temporaries stay small, whatever its size."""

    def decoded(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the parameter's values in a new tensor."""
        values = torch.empty(self.shape, dtype=dtype, device=packed.device)
        self.decode(packed, values)
        return values
