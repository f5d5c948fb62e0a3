"""Feeds `Reward` and `Classify` from a user's batches, whose rows are each given one score or class."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from framework.errors import require
from framework.model.batch import IGNORE, MicroBatch
from framework.model.hf.classifier import HEAD, is_classifier
from framework.model.module import ModuleBatch
from framework.objectives.scoring import Reward, ScoreObjective
from framework.trainer.batches import TokenDealer
from framework.trainer.sequences import numbered, require_whole_groups, with_fields


@dataclass(frozen=True)
class ScoreDealer(TokenDealer):
    """Cuts a batch as `TokenDealer` does, and tells each micro-batch its sequences and their classes."""

    objective: ScoreObjective
    classes: int
    pad_token: int

    def __call__(self, rows: ModuleBatch) -> list[MicroBatch]:
        batches, labels = numbered(super().__call__(unlabelled(rows))), rows.labels
        self.scored_tokens(rows)
        if isinstance(self.objective, Reward):
            require(labels is None, "A reward model's batch has no labels: the first row of each pair is the better")
            require_whole_groups(rows, self.objective.group_size)
            return batches
        is_class = isinstance(labels, Tensor) and labels.shape == (rows.size,) and not labels.is_floating_point()
        require(
            is_class and 0 <= labels.min() <= labels.max() < self.classes,
            f"A classifier's labels must be a tensor with a class for each row, from 0 to {self.classes - 1}",
        )
        return [with_fields(batch, labels, None) for batch in batches]

    def scored_tokens(self, rows: ModuleBatch) -> Tensor:
        """Returns the place of each row's last token. It refuses a row that transformers would score elsewhere."""
        ids = rows.kwargs["input_ids"].cpu()
        unpadded = ids != self.pad_token
        real = rows.kwargs.get("attention_mask", torch.ones_like(ids)).cpu().bool()
        require(real.any(1).all(), "Every row of the batch needs a token that its attention_mask keeps")
        last, theirs = ((torch.arange(ids.shape[1]) * kept).argmax(1) for kept in (real, unpadded))
        row = int((last != theirs).long().argmax())
        require(
            last.equal(theirs),
            f"Row {row} ends at token {int(last[row])}, but transformers would score it at {int(theirs[row])}, the "
            f"last that is not config.pad_token_id ({self.pad_token}). Pad with a token that ends no row, so not the "
            "EOS, and give an attention_mask.",
        )
        return last


def unlabelled(rows: ModuleBatch) -> ModuleBatch:
    """Returns the batch as a language model's in which no token is a target."""
    ids = rows.kwargs.get("input_ids")
    require(isinstance(ids, Tensor), "A batch to be scored must be a dict with input_ids and an attention_mask")
    assert ids is not None
    return replace(rows, labels=torch.full_like(ids, IGNORE)).checked()


def require_scorer(model: Any, objective: ScoreObjective) -> None:
    """Refuses a model whose head does not suit the objective."""
    name = type(objective).__name__
    require(
        is_classifier(model) and hasattr(model, HEAD),
        f"{name} needs a decoder from AutoModelForSequenceClassification, which {type(model).__name__} is not",
    )
    count, is_reward = model.config.num_labels, isinstance(objective, Reward)
    require((count == 1) == is_reward, f"{name} needs num_labels {'= 1' if is_reward else 'above 1'}, and not {count}")
    require(
        model.config.get_text_config().pad_token_id is not None,
        "transformers scores a batch only with a config.pad_token_id. Set it to a token that ends no row.",
    )


def mean_score(output: Any, labels: Any) -> Tensor:
    """Stands for the loss in trials, which take rows one by one and not in pairs."""
    return output.logits.square().mean()
