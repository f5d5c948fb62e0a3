"""The interface between the engine and what it minimises.

A chain runs the model up to the last block's output. An objective turns that into a loss, and into the gradient that
the backward pass starts from. It is called once for each micro-batch, on the rank that runs the head.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from framework.model.batch import Feed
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


class Objective(ABC, Generic[AnyChain, AnyFeed]):
    """A loss that is a mean of terms. Each micro-batch gives a sum, and the engine divides by the step's count."""

    group_size: int = 1  # how many neighbouring rows are scored together, and so must share a micro-batch
    figures: tuple[str, ...] = ()  # what is reported beside the loss, each as a mean over the same terms

    def terms(self, batch: Any) -> float:
        """Counts the terms of a micro-batch's loss from its labels, before the model runs."""
        return batch.targets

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
