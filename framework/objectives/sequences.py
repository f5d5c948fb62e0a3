"""The base of objectives that are functions of whole sequences' log-probabilities, such as DPO.

How much a token counts is known only once all of its group has been scored. So the head runs twice over the chunks:
first for the log-probabilities, and then for the gradient, which is cross-entropy's with a weight for each token.
"""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from framework.errors import require
from framework.model.batch import MicroBatch, Sequences, TokenFeed
from framework.model.tokens import TokenChain
from framework.objectives.config import PAIRS, VERDICTS
from framework.objectives.cross_entropy import CrossEntropy
from framework.objectives.logits import backpropagate, chunks_of, logits_of
from framework.objectives.objective import Accumulate, Objective, OtherPasses, Score

REFERENCE = "reference"  # among the values of `Sequences`


@dataclass(frozen=True)
class Scored:
    """A micro-batch's sequences, with one element of each tensor for each. Pairs alternate, the chosen one first."""

    log_probs: Tensor  # of each one's targets together, in float64
    lengths: Tensor  # the number of those
    labels: Tensor | None
    values: Mapping[str, Tensor]

    @property
    def log_ratios(self) -> Tensor:
        """The log-probabilities less those of the reference model."""
        return self.log_probs - self.values[REFERENCE]


class SequenceObjective(Objective[TokenChain, TokenFeed]):
    """A subclass gives `losses`, and may set `rows`, `needs_reference` and `figures`."""

    rows = PAIRS
    step_values: tuple[str, ...] = ()  # those that `before_step` adds, besides the reference

    @abstractmethod
    def losses(self, scored: Scored) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Returns the loss of each group, and each figure's value for each group."""

    @property
    def group_size(self) -> int:  # type: ignore[override]
        return 2 if self.rows == PAIRS else 1

    def terms(self, batch: MicroBatch) -> float:
        return len(sequences_of(batch)) // self.group_size

    def before_step(self, batches: Sequence[MicroBatch], passes: OtherPasses) -> Sequence[MicroBatch]:
        if not self.needs_reference:
            return batches
        return [
            with_values(batch, reference=found) for batch, found in zip(batches, passes.reference(batches), strict=True)
        ]

    def for_profiling(self, feed: TokenFeed) -> TokenFeed:
        """Takes the tokens for the two sides of a pair in turn."""
        of_token = torch.arange(feed.input_ids.numel()).view(feed.input_ids.shape) % 2
        values = {name: torch.zeros(2, dtype=torch.float64) for name in (REFERENCE, *self.step_values)}
        made_up = Sequences(of_token, torch.arange(2), torch.arange(2), values)
        return replace(feed, sequences=made_up.to(feed.input_ids.device))

    @torch.no_grad()
    def score(self, chain: TokenChain, feed: TokenFeed, hidden: Tensor) -> Score:
        scored = self._scored(chain, feed, hidden)
        return replace(self._score(scored), found=scored.log_probs)

    def score_and_differentiate(
        self,
        chain: TokenChain,
        feed: TokenFeed,
        hidden: Tensor,
        scale: Tensor,
        gradient: Tensor,
        accumulate: Accumulate,
    ) -> Score:
        scored, cross_entropy = self._scored(chain, feed, hidden), self._cross_entropy(chain)
        with torch.enable_grad():
            scored.log_probs.requires_grad_()
            score = self._score(scored)
            (slopes,) = torch.autograd.grad(score.loss, scored.log_probs)
        # Cross-entropy is the negative of a log-probability.
        weights = (-slopes * scale).float()[_sequence_of_targets(feed)]
        gradient.zero_()
        for chunk in chunks_of(chain, feed, cross_entropy.is_compiled):
            loss = functools.partial(cross_entropy, targets=feed.targets[chunk], scale=weights[chunk])
            backpropagate(chain, feed.positions[chunk], hidden, gradient, accumulate, loss)
        return replace(score, loss=score.loss.detach())

    def _score(self, scored: Scored) -> Score:
        losses, figures = self.losses(scored)
        groups = (len(scored.log_probs) // self.group_size,)
        shapes = {name: tuple(value.shape) for name, value in {"the losses": losses, **figures}.items()}
        require(
            set(shapes.values()) == {groups} and figures.keys() == set(self.figures),
            f"{type(self).__name__}.losses must give a loss, and each of the figures {list(self.figures)}, for each of "
            f"{groups[0]} groups, but gave the shapes {shapes}",
        )
        return Score(losses.double().sum(), {name: value.detach().double().sum() for name, value in figures.items()})

    def _scored(self, chain: TokenChain, feed: TokenFeed, hidden: Tensor) -> Scored:
        sequences, cross_entropy, owners = sequences_of(feed), self._cross_entropy(chain), _sequence_of_targets(feed)
        log_probs, lengths = torch.zeros(2, len(sequences), dtype=torch.float64, device=chain.device).unbind()
        for chunk in chunks_of(chain, feed, cross_entropy.is_compiled):
            losses = cross_entropy.of_each(logits_of(chain, feed, hidden, chunk), feed.targets[chunk])
            log_probs.index_add_(0, owners[chunk], -losses.double())
        lengths.index_add_(0, owners, torch.ones_like(owners, dtype=torch.float64))
        return Scored(log_probs.clone(), lengths.clamp(min=1), sequences.labels, sequences.values)

    def _cross_entropy(self, chain: TokenChain) -> CrossEntropy:
        # Kept here and not by a constructor, so that a subclass need not call one.
        kernels = vars(self).setdefault("_kernels", {})
        if chain.compiled not in kernels:
            kernels[chain.compiled] = CrossEntropy(chain.compiled)
        return kernels[chain.compiled]


class LogProbs(SequenceObjective):
    """Only finds each sequence's log-probability, for a pass without gradients."""

    rows = "any"

    def losses(self, scored: Scored) -> tuple[Tensor, Mapping[str, Tensor]]:
        return -scored.log_probs, {}


def require_own_objective(objective: object) -> None:
    """Refuses what a user gives as an objective, unless it is one."""
    require(isinstance(objective, SequenceObjective), f"{objective!r:.60} is not a SequenceObjective")
    rows = getattr(objective, "rows", None)
    require(rows in (PAIRS, VERDICTS), f"its rows are {rows!r}, but must be {PAIRS!r} or {VERDICTS!r}")


def sequences_of(batch: MicroBatch | TokenFeed) -> Sequences:
    assert batch.sequences is not None, "this objective's micro-batches must name their sequences"
    return batch.sequences


def with_values(batch: MicroBatch, **values: Tensor | float) -> MicroBatch:
    """Returns the micro-batch with further values for its sequences. A number holds for all of them."""
    sequences = sequences_of(batch)
    each = {name: torch.as_tensor(value, dtype=torch.float64).expand(len(sequences)) for name, value in values.items()}
    return replace(batch, sequences=replace(sequences, values={**sequences.values, **each}))


def _sequence_of_targets(feed: TokenFeed) -> Tensor:
    return sequences_of(feed).of_token.flatten()[feed.positions + 1]
