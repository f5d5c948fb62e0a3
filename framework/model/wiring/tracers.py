"""A tracer for each call of a wired model: the probe's, a micro-batch's, the stem's and the head's."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from framework.model.tracing.graph import sources
from framework.model.tracing.standins import Reached, Side
from framework.model.tracing.structure import Pattern, Traits
from framework.model.wiring.arguments import leaves, mapped
from framework.model.wiring.audit import Audit
from framework.model.wiring.tracer import RunBlock, Tracer, read_by


class TrialTracer(Tracer):
    """Keeps the stem's values, and where each value came from, for the probe to read afterwards."""

    def __init__(self, run_block: RunBlock, traits: Sequence[Traits], audit: Audit) -> None:
        super().__init__(run_block, traits, None)
        self.values: dict[str, Tensor] = {}
        self.sources: dict[str, set[int]] = {}  # the leaves of each value's graph
        self.untraced: set[str] = set()  # values that seem to be the stem's, but hold what a block gave
        self._audit = audit

    def found_in_stem(self, place: str, tensor: Tensor) -> None:
        self.values[place] = tensor
        if self._audit.is_from_block(tensor):
            self.untraced.add(place)

    def _block(self, index: int, hidden: Tensor, side: Side) -> Any:
        with self._audit.in_block(index, hidden, side):
            result = super()._block(index, hidden, side)
            self._audit.note_constants(self.steps[index].constants)
        return result

    def _name(self, tensor: Tensor, name: str) -> str:
        self.sources[name] = sources(tensor)
        return super()._name(tensor, name)


class SideTracer(Tracer):
    """Traces a micro-batch, and stops where the blocks end. If the last is skipped, that is in the head."""

    def __init__(
        self, run_block: RunBlock, traits: Sequence[Traits], pattern: Pattern, head_weights: Collection[Tensor]
    ) -> None:
        super().__init__(run_block, traits, pattern)
        self.selectors: dict[str, Tensor] = {}  # the stem's masks and indices
        self._head_weights = set(map(id, head_weights))

    def found_in_stem(self, place: str, tensor: Tensor) -> None:
        if not tensor.is_floating_point():
            self.selectors[place] = tensor

    def block(self, index: int, hidden: Tensor, side: Side) -> Any:
        result = super().block(index, hidden, side)
        if index == len(self._traits) - 1:
            raise Reached
        return result

    def operands(self, function: Callable[..., Any], arguments: Side) -> Side:
        assert self._pattern is not None
        kind = getattr(function, "__name__", "")
        operands = leaves(read_by(kind, arguments))
        is_glue = (self._last, kind) in self._pattern.glue
        uses_head = any(id(leaf) in self._head_weights for leaf in operands)
        if uses_head and not is_glue and any(map(self.is_from_block, operands)):
            raise Reached
        return arguments


class StemTracer(Tracer):
    """Collects the stem's values from a call on its real weights, and stops once it has them all."""

    def __init__(
        self, run_block: RunBlock, traits: Sequence[Traits], pattern: Pattern, wanted: Collection[str]
    ) -> None:
        super().__init__(run_block, traits, pattern)
        self.values: dict[str, Tensor] = {}
        self._wanted = wanted

    def found_in_stem(self, place: str, tensor: Tensor) -> None:
        if place in self._wanted:
            self.values[place] = tensor.clone()  # the rest of the call may overwrite it
            if len(self.values) == len(self._wanted):
                raise Reached


class HeadTracer(Tracer):
    """Gives the head the real values that it reads, in place of the zeros that have their names."""

    def __init__(
        self, run_block: RunBlock, traits: Sequence[Traits], pattern: Pattern, real: dict[str, Tensor]
    ) -> None:
        super().__init__(run_block, traits, pattern)
        self.unread = set(real)
        self._real = real
        self._end = pattern.last

    def operands(self, function: Callable[..., Any], arguments: Side) -> Side:
        return mapped(arguments, self._replaced) if self._last == self._end else arguments

    def _replaced(self, leaf: Any) -> Any:
        name = self.name_of(leaf)
        if name is None or name not in self._real:
            return leaf
        self.unread.discard(name)
        return self._real[name]
