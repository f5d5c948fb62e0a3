"""Joins a checkpoint's quantized weights into one of the model's parameters, without decoding them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from framework.errors import require
from framework.model.encodings.matrices import MatrixEncoding
from framework.model.hf.quantized.stored import StoredPacked
from framework.model.hf.tensor_files import TensorHeader, tensor_reader


@dataclass(frozen=True)
class PackedParameter:
    """A parameter's encoding, and the stored weights that fill it.

    Its steps mirror those by which transformers fuses experts: stack each projection's, join those, and transpose.
    """

    encoding: MatrixEncoding
    parts: Sequence[Sequence[StoredPacked]]  # such as the gate of each expert, and then the up projection of each

    @classmethod
    def of(cls, name: str, parts: Sequence[Sequence[StoredPacked]]) -> Self:
        """Starts from the shape of one stored weight. One kernel decodes them all, so they must be alike."""
        first = parts[0][0]
        for weight in (weight for part in parts for weight in part):
            require(
                weight.encoding == first.encoding,
                f"{name} is made of {first.keys[0]} and {weight.keys[0]}, which differ in shape or in how they are "
                f"quantized: {first.encoding} and {weight.encoding}",
            )
        counts = [len(part) for part in parts]
        require(len(set(counts)) == 1, f"The checkpoint lacks a part of {name}: its projections have {counts} experts")
        return cls(first.encoding, parts)

    @property
    def rows_dim(self) -> int:
        """The dimension along which the packed rows are counted."""
        return len(self.encoding.shape) - (1 if self.encoding.transposed else 2)

    def stacked(self) -> Self:
        """Gives the experts a new first dimension."""
        return replace(self, encoding=replace(self.encoding, shape=(len(self.parts[0]), *self.encoding.shape)))

    def joined(self) -> Self:
        """Concatenates the parts along `rows_dim`."""
        shape = list(self.encoding.shape)
        shape[self.rows_dim] *= len(self.parts)
        return replace(self, encoding=replace(self.encoding, shape=tuple(shape), parts=len(self.parts)))

    def swapped(self) -> Self:
        """Transposes the last two dimensions."""
        *stacks, height, width = self.encoding.shape
        swapped = replace(self.encoding, shape=(*stacks, width, height), transposed=not self.encoding.transposed)
        return replace(self, encoding=swapped)

    @property
    def is_whole(self) -> bool:
        """Whether the encoding has a place for each stored weight."""
        stacks = sum(weight.encoding.stacks for weight in self.parts[0])
        return (self.encoding.stacks, self.encoding.parts) == (stacks, len(self.parts))

    def read(self, headers: dict[str, TensorHeader]) -> Tensor:
        """Copies the stored bytes to their places in a new packed tensor."""
        packed = torch.zeros(self.encoding.nbytes, dtype=torch.uint8)
        with tensor_reader(headers) as read:
            for index, section in enumerate(self.encoding.split(packed)):
                for part, weights in enumerate(self.parts):
                    for weight, place in zip(weights, section[:, part].chunk(len(weights)), strict=True):
                        source = weight.sources[index]
                        if isinstance(source, str):
                            stored = read(source).flatten().view(place.dtype)
                            place.copy_(stored[: place.numel()].view(place.shape))  # less a wider dtype's padding
                        else:
                            place.fill_(source)
        return packed

    def decode(self, headers: dict[str, TensorHeader], dtype: torch.dtype) -> Tensor:
        """Reads the parameter's values, on the CPU."""
        values = torch.empty(self.encoding.shape, dtype=dtype)
        self.encoding.decode(self.read(headers), values)
        return values
