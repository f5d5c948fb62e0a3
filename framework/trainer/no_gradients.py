"""The `Trainer`'s forward passes without gradients. They stream the weights, as a step does."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from framework.errors import require
from framework.model.batch import IGNORE
from framework.model.module import ModuleBatch
from framework.model.tokens import TokenChain
from framework.objectives.outputs import Outputs
from framework.objectives.sequences import REFERENCE
from framework.trainer.batches import LABELS, TokenDealer, rows_of
from framework.trainer.images import ImageDealer
from framework.trainer.opening import Dealer
from framework.trainer.scores import ScoreDealer
from framework.trainer.sequences import numbered, reference_of, tokens_of
from framework.trainer.setup import Setup


def predict(setup: Setup, batch: Any) -> Tensor:
    """Returns the model's logits or output for the batch."""
    if not isinstance(setup.engine.chain, TokenChain):
        dealt: Sequence[Any] = [replace(rows, targets=1) for rows in setup.deal(batch)]
        with _running(setup, dealt):
            outputs = setup.engine.find(dealt, Outputs())
        return torch.cat(outputs)
    require(isinstance(batch, Mapping) and "input_ids" in batch, "A language model's batch is a dict with input_ids")
    ids = batch["input_ids"]
    dealt = _as_tokens(setup, {**batch, LABELS: torch.full_like(ids, IGNORE)})
    dealer = setup.opened.dealer
    with setup.engine.world.together():
        scored = dealer.scored_tokens(rows_of(batch)) if isinstance(dealer, ScoreDealer) else None
    with _running(setup, dealt):
        outputs = setup.engine.find(dealt, Outputs())
    logits = torch.cat(outputs)
    return logits[:, : ids.shape[1]] if scored is None else logits[torch.arange(len(ids)), scored]


def log_probs(setup: Setup, batch: Any) -> Tensor:
    """Returns the log-probability of each row's targets."""
    is_language = isinstance(setup.engine.chain, TokenChain) and not isinstance(setup.opened.dealer, ScoreDealer)
    require(is_language, "Only a causal language model gives log-probabilities")
    dealt = numbered(_as_tokens(setup, batch))
    with _running(setup, dealt):
        found = setup.passes.log_probs(dealt)
    return torch.cat(found)


def with_reference(setup: Setup, batch: Any) -> dict[str, Any]:
    """Returns the batch with the reference model's log-probabilities."""
    engine, passes = setup.engine, setup.passes
    require(engine.objective.needs_reference, "The objective needs no reference")
    require(isinstance(batch, Mapping), "A language model's batch is a dict with input_ids")
    batch = {key: value for key, value in batch.items() if key != REFERENCE}
    dealt = setup.deal(batch)
    with _running(setup, dealt):
        require(
            passes.began_as_base or engine.steps == 0,
            "The model has been trained, so it is no longer the reference. Call `with_reference` before the first "
            "step, and before `load`.",
        )
        reference = reference_of(dealt, passes, passes.reference if engine.steps else passes.log_probs)
    return batch | {REFERENCE: reference}


def _as_tokens(setup: Setup, batch: Any) -> Sequence[Any]:
    """Cuts a batch of any rows, whatever groups the objective wants."""

    def cut(dealer: Dealer, rows: ModuleBatch) -> Sequence[Any]:
        assert isinstance(dealer, TokenDealer)
        if isinstance(dealer, ImageDealer):
            return dealer(rows)
        return TokenDealer(dealer.size, dealer.length, dealer.multiple, dealer.vocabulary)(tokens_of(rows))

    return setup.deal(batch, cut=cut)


@contextlib.contextmanager
def _running(setup: Setup, dealt: Sequence[Any]) -> Iterator[None]:
    with setup.access.driving():
        with setup.engine.world.together():
            setup.supervisor.before_run()
        with setup.supervisor.watching():
            yield
        setup.supervisor.after_evaluation(len(dealt) > 1)
