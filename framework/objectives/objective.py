"""The interface between the engine and what it minimises.

A chain runs the model up to the last block's output. An objective turns that into a loss, and into the gradient that
the backward pass starts from. It is called once for each micro-batch, on the rank that runs the head.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from framework.model.batch import Feed, MicroBatch
from framework.model.blocks import Gradients
from framework.model.chain import Chain

AnyChain = TypeVar("AnyChain", bound=Chain)
AnyFeed = TypeVar("AnyFeed", bound=Feed)
Accumulate = Callable[[Gradients], None]  # adds gradients of the head's weights to the step's sums


@dataclass(frozen=True)
class Score:
    """What an objective finds in one micro-batch. All are sums on the device, so that nothing waits for them."""

    loss: Tensor  # in float64
    figures: Mapping[str, Tensor] = field(default_factory=dict)  # under the names in `Objective.figures`
    more_terms: Tensor | None = None  # how many more terms the loss had than `Objective.terms` foresaw
    found: Tensor | None = None  # what a pass without gradients is run for, such as each sequence's log-probability


class OtherPasses(Protocol):
    """What an objective may ask for before a step. Each result is on the CPU, and the same on every rank."""

    def log_probs(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Returns each sequence's log-probability under the model as it is now, by micro-batch."""

    def reference(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Returns the same under the reference model."""

    def mismatched(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """Returns micro-batches in which each of these prompts is followed by another row's reply."""


class Objective(ABC, Generic[AnyChain, AnyFeed]):
    """A loss that is a mean of terms. Each micro-batch gives a sum, and the engine divides by the step's count."""

    group_size: int = 1  # how many neighbouring rows are scored together, and so must share a micro-batch
    figures: tuple[str, ...] = ()  # what is reported beside the loss, each as a mean over the same terms
    evaluation_figures: tuple[str, ...] = ()  # further ones, which only `score` gives
    needs_reference = False  # whether it asks `OtherPasses` for these, so that they can be made ready
    needs_mismatched = False

    def terms(self, batch: Any) -> float:
        """Counts the terms of a micro-batch's loss from its labels, before the model runs."""
        return batch.targets

    def before_step(self, batches: Sequence[Any], passes: OtherPasses) -> Sequence[Any]:
        """Returns the micro-batches of a step or an evaluation, with whatever needs another pass or all of them.

        Every rank calls this, with the same micro-batches.
        """
        return batches

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """Returns what to report, from the means of the `figures`."""
        return means

    def for_profiling(self, feed: AnyFeed) -> AnyFeed:
        """Returns a made-up feed with all that the objective reads of one, such as its sequences and their labels."""
        return feed

    @abstractmethod
    def score(self, chain: AnyChain, feed: AnyFeed, hidden: Tensor) -> Score:
        """Scores a micro-batch for an evaluation. `hidden` is the last block's output."""

    @abstractmethod
    def score_and_differentiate(
        self, chain: AnyChain, feed: AnyFeed, hidden: Tensor, scale: Tensor, gradient: Tensor, accumulate: Accumulate
    ) -> Score:
        """Scores a micro-batch for a step, and differentiates `scale` times its loss.

        It writes the gradient of `hidden` into `gradient`, and gives those of the head's weights to `accumulate`.
        """


class Finder(Objective[Any, Any]):
    """Takes an objective's place in a pass without gradients, to find something in each micro-batch."""

    @abstractmethod
    def find(self, chain: Any, feed: Any, hidden: Tensor) -> Tensor: ...

    def score(self, chain: Any, feed: Any, hidden: Tensor) -> Score:
        return Score(hidden.new_zeros(()).double(), found=self.find(chain, feed, hidden))

    def score_and_differentiate(self, *arguments: Any, **named: Any) -> Score:
        raise TypeError(f"{type(self).__name__} has no loss to train with")
