"""Feeds an objective over sequences, such as DPO, from a user's batches. Each row of a batch is one sequence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.engine.engine import Engine
from framework.errors import require
from framework.model.batch import IGNORE, Limits, MicroBatch, Sequences
from framework.model.module import ModuleBatch
from framework.model.transforms.adapters_off import adapters_off, is_lora_layer
from framework.objectives.config import VERDICTS
from framework.objectives.mismatch import Tokens, in_micro_batches, joined, partner_of
from framework.objectives.sequences import REFERENCE, LogProbs, SequenceObjective, sequences_of, with_values
from framework.trainer.batches import TokenDealer, require_by_rows

DESIRABLE = "desirable"  # a batch's further key, besides REFERENCE
_FINDER = LogProbs()


@dataclass(frozen=True)
class SequenceDealer(TokenDealer):
    """Cuts a batch as `TokenDealer` does, and tells each micro-batch its sequences."""

    objective: SequenceObjective

    def __call__(self, rows: ModuleBatch) -> list[MicroBatch]:
        labels, reference = rows.kwargs.get(DESIRABLE), rows.kwargs.get(REFERENCE)
        require_by_rows(rows)
        batches = numbered(super().__call__(tokens_of(rows)))
        require_whole_groups(rows, self.objective.group_size)
        require((rows.labels[:, 1:] != IGNORE).any(1).all(), "Every row of the batch needs a target among its labels")
        is_verdict = isinstance(labels, Tensor) and labels.ndim == 1 and bool(((labels == 0) | (labels == 1)).all())
        require(
            is_verdict if self.objective.rows == VERDICTS else labels is None,
            f"A batch's {DESIRABLE!r} is a boolean for each row, and only for an objective such as KTO",
        )
        require(rows.size > 1 or not self.objective.needs_mismatched, "KTO needs at least two rows in a batch")
        shape = rows.size, 1 + self.objective.needs_mismatched
        require(
            reference is None or getattr(reference, "shape", None) == shape,
            f"A batch's {REFERENCE!r} must have the shape {list(shape)}, as `Trainer.with_reference` gives it",
        )
        return [with_fields(batch, labels, reference) for batch in batches]


def require_whole_groups(rows: ModuleBatch, group_size: int) -> None:
    require(rows.size % group_size == 0, "A batch of pairs must alternate chosen and rejected rows")


def tokens_of(rows: ModuleBatch) -> ModuleBatch:
    """Returns the batch without the keys that are for the objective."""
    kwargs = {key: value for key, value in rows.kwargs.items() if key not in (DESIRABLE, REFERENCE)}
    return replace(rows, kwargs=kwargs).checked()


def numbered(batches: Sequence[MicroBatch]) -> list[MicroBatch]:
    """Makes each row a sequence, numbered through the whole batch."""
    result, start = [], 0
    for batch in batches:
        assert batch.real is not None
        of_token = torch.arange(batch.size)[:, None].expand_as(batch.real)
        counted = batch.real | (batch.labels != IGNORE)
        sequences = Sequences(of_token.where(counted, -1), start + torch.arange(batch.size))
        result.append(replace(batch, sequences=sequences))
        start += batch.size
    return result


def with_fields(batch: MicroBatch, labels: Tensor | None, reference: Tensor | None) -> MicroBatch:
    """Gives a micro-batch its own rows of the whole batch's labels and reference."""
    sequences = sequences_of(batch)
    if labels is not None:
        batch = replace(batch, sequences=replace(sequences, labels=labels.cpu().long()[sequences.numbers]))
    if reference is None:
        return batch
    own = reference.cpu()[sequences.numbers]
    return with_values(batch, reference=own[:, 0], mismatched_reference=own[:, -1])


@dataclass(frozen=True)
class BatchPasses:
    """An objective's `OtherPasses` for one batch. The reference is in the batch, or is the model without adapters."""

    engine: Engine
    multiple: int  # that lengths are padded to
    began_as_base: bool  # whether the model without its adapters is the one that training began from
    length: int  # of the example

    def log_probs(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        return self.engine.find(batches, _FINDER)

    def reference(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        if all(REFERENCE in sequences_of(batch).values for batch in batches):
            return [sequences_of(batch).values[REFERENCE] for batch in batches]
        require(
            self.began_as_base,
            "The objective needs a reference. Before the first step, pass every batch through "
            "`Trainer.with_reference`. Only a model that trains nothing but new, plain LoRA adapters does without.",
        )
        with adapters_off(self.engine.chain.model):
            return self.log_probs(batches)

    def mismatched(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        rows = [row for batch in batches for row in _rows_of(batch)]
        limits: Limits = self.engine.settings.limits
        partners = [rows[partner_of(number, len(rows), len(rows))] for number in range(len(rows))]
        # Not the planned length, which grows, so that a batch is always given the rows that its reference was taken on.
        length = max(min(self.length, limits.length), *(len(ids) for ids, _ in rows))
        mixed = [joined(row, partner, length) for row, partner in zip(rows, partners, strict=True)]
        result = in_micro_batches(mixed, limits, self.multiple)
        known = [sequences_of(batch).values.get("mismatched_reference") for batch in batches]
        if known[0] is None:
            return result
        values = torch.cat([each for each in known if each is not None])
        return [with_values(batch, reference=values[sequences_of(batch).numbers]) for batch in result]


def reference_of(batches: Sequence[MicroBatch], passes: BatchPasses, find: Callable[..., list[Tensor]]) -> Tensor:
    """Returns a batch's `reference`: a column for its rows, and one for their mismatched forms if those are needed."""
    kinds = [batches, passes.mismatched(batches)] if passes.engine.objective.needs_mismatched else [batches]
    return torch.stack([torch.cat(find(each)) for each in kinds], 1)


def is_its_base(model: nn.Module) -> bool:
    """Whether the model trains only LoRA adapters that add nothing yet, so that scaling them to zero restores it."""
    layers = [module for module in model.modules() if is_lora_layer(module)]
    variants: list[Mapping[str, Any]] = [getattr(layer, "lora_variant", {}) for layer in layers]  # such as DoRA
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not layers or any(variants) or not all(".lora_A." in name or ".lora_B." in name for name in trained):
        return False
    return not any(weight.any() for name, weight in model.named_parameters() if ".lora_B." in name)


def _rows_of(batch: MicroBatch) -> list[Tokens]:
    present = sequences_of(batch).of_token >= 0
    return [(ids[own], labels[own]) for ids, labels, own in zip(batch.input_ids, batch.labels, present, strict=True)]
