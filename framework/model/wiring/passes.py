"""The three calls of a model's `forward` that `tracing/standins.py` describes, for a model that needs tracing."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from framework.errors import HeadraceError
from framework.model.tracing.replay import Replay
from framework.model.tracing.standins import Side, StandIn, as_result
from framework.model.tracing.structure import NotAChain, Structure
from framework.model.wiring import head
from framework.model.wiring.arguments import by_argument, leaves, mapped, narrowed
from framework.model.wiring.packing import Spec
from framework.model.wiring.shapes import Outlines, constants
from framework.model.wiring.steps import Glue, Input, Wiring, output_name
from framework.model.wiring.tracer import Tracer
from framework.model.wiring.tracers import HeadTracer, SideTracer, StemTracer

Call = Callable[[StandIn], None]  # calls the model with this in place of its blocks, until `Reached` is raised

_JOINED = "the head's input"
_OTHER_WAY = "two calls on one micro-batch took different ways. Turn layer dropout off"


class TracedPasses:
    """Finds a micro-batch's wiring and its stem's values, and leads a call past the blocks to the head."""

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], structure: Structure, replay: Replay) -> None:
        assert structure.pattern is not None
        self._name = type(model).__name__
        self._pattern = structure.pattern
        self._traits = structure.traits
        self._joined = structure.inputs[len(blocks) + 1]
        self._outlines = Outlines(blocks, structure.traits, replay.undoing)
        self._reads_last_output = list(self._pattern.head) == [output_name(self._pattern.last)]
        self.traces_head = not self._reads_last_output or self._pattern.glue_reads_extras

    def wiring(self, call: Call, head_weights: Collection[Tensor]) -> Wiring:
        """Traces a call that has zeros for all weights. `head_weights` are the head's among those."""
        tracer = SideTracer(self._outlines.of, self._traits, self._pattern, head_weights)
        with self._refusing():
            with tracer.following():
                call(tracer.block)
            if faults := tracer.faults + tracer.looks:
                raise NotAChain(faults[0])
            wiring = self._wiring_of(tracer)
        carried = tracer.selectors.keys() & wiring.packings[1].specs.keys()
        return replace(wiring, selectors={name: tracer.selectors[name] for name in carried})

    def stem(self, call: Call, wiring: Wiring) -> dict[str, Tensor]:
        """Returns the values that the stem gives the blocks, from a call on its real weights."""
        wanted = wiring.packings[1].specs
        called = (index for index, step in enumerate(wiring.steps) if step.side is not None)

        def zeros(index: int, hidden: Tensor, side: Side) -> tuple[Any, list[Any]]:
            if index != next(called, None):
                raise NotAChain(_OTHER_WAY)
            return constants(wiring.steps[index].outline, hidden.device)

        tracer = StemTracer(zeros, self._traits, self._pattern, wanted)
        with self._refusing():
            with tracer.following():
                call(tracer.block)
            if len(tracer.values) < len(wanted):
                raise NotAChain(_OTHER_WAY)
        return tracer.values

    @contextlib.contextmanager
    def past_blocks(self, joined: Tensor) -> Iterator[StandIn]:
        """Yields a stand-in under which a language model's head gets this input, of rows x tokens x features."""
        pattern, real = self._pattern, head.split(self._pattern.head, joined)
        if not self.traces_head:
            [states], unread = real.values(), set(real)

            def skip(index: int, hidden: Tensor, side: Side) -> Any:
                may_be_last = index == pattern.last or not pattern.glue
                if may_be_last:
                    unread.clear()
                return as_result(self._traits[index].extras, states if may_be_last else hidden)

            yield skip
        else:
            tracer = HeadTracer(self._outlines.of, self._traits, pattern, real)
            unread = tracer.unread
            with self._refusing(), tracer.following():
                yield tracer.block
        if unread:
            raise HeadraceError(f"{self._name} did not reach {min(unread)} in the call that runs its head.")

    def passing(self, wiring: Wiring, index: int, hidden: Tensor, side: Side) -> Any:
        """Stands in for a block in a call that goes on to any module's loss.

        What it gives needs a gradient, so that the loss's graph shows any use of it.
        """
        traits, template = self._traits[index], wiring.steps[index].side
        if template is None:
            raise HeadraceError(f"The model calls block {index} in only some calls on one micro-batch.")
        marks = by_argument(template)
        for argument, value in by_argument(narrowed(side, traits)).items():
            for leaf, mark in zip(leaves(value), leaves(marks.get(argument)), strict=False):
                if getattr(leaf, "requires_grad", False) and not isinstance(mark, Input):
                    raise HeadraceError(f"Argument {argument} of block {index} has begun to come from weights.")

        def marked(leaf: Any) -> Any:
            return leaf.requires_grad_().clone() if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

        result, written = mapped(constants(wiring.steps[index].outline, hidden.device), marked)
        for (argument, key), value in zip(traits.writes, written, strict=False):
            by_argument(side)[argument][key] = value
        return result

    def tracer(self, inner: float, last: float) -> Tracer:
        """Returns a tracer for a trial, whose blocks give these constants."""

        def run_block(index: int, hidden: Tensor, side: Side) -> tuple[Any, list[Any]]:
            return self._outlines.of(index, hidden, side, last if index == self._pattern.last else inner)

        return Tracer(run_block, self._traits, self._pattern)

    def _wiring_of(self, tracer: Tracer) -> Wiring:
        """Returns a trace's wiring. The last layer joins what the head reads, unless that has the form already."""
        steps, names = tracer.all_steps(len(self._traits)), self._read_by_head(tracer)
        parts = list(self._pattern.head.values())
        if len(parts) == 1 and parts[0].axis == 0:
            return Wiring.of(steps, tracer.specs, names)
        arguments = Side(tuple(map(Input, range(len(names)))), {})
        joining = Glue(functools.partial(head.join, parts), arguments, names, {0: _JOINED})
        steps[-1] = replace(steps[-1], glue=[joining])
        tokens = tracer.specs[names[0]].shape[parts[0].axis :][:2]
        joined = Spec((*tokens, *self._joined.features), self._joined.dtype)
        return Wiring.of(steps, tracer.specs | {_JOINED: joined}, [_JOINED])

    def _read_by_head(self, tracer: Tracer) -> list[str]:
        last = max(tracer.steps)
        if self._reads_last_output and not self._pattern.glue:
            return [output_name(last)]
        if last != self._pattern.last or not self._pattern.head.keys() <= tracer.specs.keys():
            raise NotAChain("its head reads other values than it did on the example")
        return list(self._pattern.head)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except NotAChain as error:
            raise HeadraceError(f"{self._name} cannot be trained as a chain of layers: {error}") from None
