"""What all formats share: a parameter is a stack of packed matrices, decoded by one kernel or else in chunks."""

import functools
import itertools
import math
import types
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

from framework.model.compiler import Compiled
from framework.model.encodings.encoding import Encoding

_ALIGNMENT = 64  # of each section, in bytes
_CHUNK = 4 << 20  # weights that eager code handles at once, with some 20 bytes of temporaries for each
_serials = itertools.count()


class Section(NamedTuple):
    """One of the tensors that a format keeps for each matrix, such as its codes or its scales."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class MatrixEncoding(Encoding):
    """A parameter made of matrices of one shape, each of which was quantized alone.

    The packed tensor has one section after another, each padded to a multiple of 64 bytes. A section holds that tensor
    of every matrix, so one kernel decodes them all. For two experts that each have a gate and an up projection:

        | codes: gate 0, up 0, gate 1, up 1 | scales: gate 0, up 0, gate 1, up 1 |
    """

    # Whether the parameter's last two dimensions are those of the packed matrices, swapped.
    transposed: bool = field(default=False, kw_only=True)
    # How many packed matrices are joined, rows after rows, into each of the parameter's.
    parts: int = field(default=1, kw_only=True)

    @property
    @abstractmethod
    def sections(self) -> tuple[Section, ...]:
        """The tensors of one packed matrix, in the order in which they are laid out."""

    @abstractmethod
    def values(self, sections: Sequence[Tensor], start: int, stop: int) -> Tensor:
        """Decodes rows `start` to `stop` of some matrices to fp32. Each section starts with (stacks, parts)."""

    @property
    def stacks(self) -> int:
        """How many matrices the parameter has: one for each expert, or just one."""
        return math.prod(self.shape[:-2])

    @property
    def rows(self) -> int:
        """The height of one packed matrix."""
        return self.shape[-1 if self.transposed else -2] // self.parts

    @property
    def columns(self) -> int:
        """The width of one packed matrix."""
        return self.shape[-2 if self.transposed else -1]

    @property
    def nbytes(self) -> int:
        return sum(_padded(self.stacks * self.parts * section.nbytes) for section in self.sections)

    def split(self, packed: Tensor) -> list[Tensor]:
        """Returns a view of each section, in its own dtype, with (stacks, parts) before its own dimensions."""
        views, start = [], 0
        for section in self.sections:
            size = self.stacks * self.parts * section.nbytes
            typed = packed[start : start + size].view(section.dtype)
            views.append(typed.view(self.stacks, self.parts, *section.shape))
            start += _padded(size)
        return views

    def as_matrices(self, parameter: Tensor) -> Tensor:
        """Arranges a tensor of the parameter's shape as (stacks, parts, rows, columns). A contiguous one is viewed."""
        stacked = parameter.reshape(self.stacks, *self.shape[-2:])
        return (stacked.mT if self.transposed else stacked).unflatten(1, (self.parts, self.rows))

    def chunks(self, multiple: int = 1) -> Iterator[tuple[slice, int, int]]:
        """Divides the weights, in order, into a few million at a time: which stacks, and from which row to which."""
        rows_at_once = max(_CHUNK // (self.parts * self.columns * multiple), 1) * multiple
        stacks_at_once = max(rows_at_once // self.rows, 1)
        for stack in range(0, self.stacks, stacks_at_once):
            for start in range(0, self.rows, rows_at_once):
                yield slice(stack, stack + stacks_at_once), start, min(start + rows_at_once, self.rows)

    @torch.no_grad()
    def decode(self, packed: Tensor, out: Tensor, compiled: bool = False) -> None:
        assert packed.shape == (self.nbytes,) and out.shape == self.shape and out.is_contiguous()
        if compiled:
            # The same memory as a plain tensor with a storage of its own. torch.compile cannot write to a tensor
            # that shares its storage with an input of another dtype, as two parts of one buffer would.
            target = from_dlpack(to_dlpack(out.detach()))
            sections = [section.detach() for section in self.split(packed)]
            _kernel(self, out.dtype, out.device)(self, target, sections)
        else:
            _decode_in_chunks(self, out, self.split(packed))


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _decode_in_chunks(encoding: MatrixEncoding, out: Tensor, sections: Sequence[Tensor]) -> None:
    matrices = encoding.as_matrices(out)
    for stacks, start, stop in encoding.chunks():
        matrices[stacks, :, start:stop] = encoding.values([section[stacks] for section in sections], start, stop)


def _decode_at_once(encoding: MatrixEncoding, out: Tensor, sections: Sequence[Tensor]) -> None:
    joined = encoding.values(sections, 0, encoding.rows).flatten(1, 2)
    out.copy_((joined.mT if encoding.transposed else joined).reshape(out.shape))


@functools.cache
def _kernel(encoding: MatrixEncoding, dtype: torch.dtype, device: torch.device) -> Compiled:
    """Returns the fused decoder for one encoding, dtype and device."""
    # torch.compile keeps its records by a function's code and name. With one function for all encodings, it would
    # turn to slower kernels for any shape at the second of them, and give up at its limit of recompilations.
    code = _decode_at_once.__code__.replace(co_name=f"decode_{next(_serials)}")
    function = types.FunctionType(code, globals())
    return Compiled(f"the {encoding.name} decoder", function, _decode_in_chunks, enabled=True, tuned=False)
