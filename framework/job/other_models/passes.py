"""Runs the passes that a job's objective asks for before a step, over the training rows or the held-out ones."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from framework.data.batching.groups import Member
from framework.data.batching.mixing import Mix
from framework.data.batching.packing import Packed
from framework.data.batching.steps import Dealt, rows_to_see_all
from framework.data.rows import Rows
from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.engine.forward.forward_only import forward_only
from framework.errors import warn_once
from framework.job.other_models.frozen import FrozenModel
from framework.job.other_models.reference import ReferenceTable, facts_of, fill
from framework.job.prepare import Prepared
from framework.model.batch import MicroBatch
from framework.model.transforms.adapters_off import adapters_off
from framework.objectives.mismatch import Tokens, joined, partner_of
from framework.objectives.sequences import LogProbs, sequences_of

_FINDER = LogProbs()


@dataclass(frozen=True)
class JobPasses:
    """An objective's `OtherPasses` for one data set."""

    job: Prepared
    rows: Rows
    seed: int | None = None  # if the rows are shuffled
    table: ReferenceTable | None = None  # if there is none, the reference is the model without its adapters
    engine: Engine | None = None  # of the model that is trained, once it has loaded

    def log_probs(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        assert self.engine is not None
        return self.engine.find(batches, _FINDER)

    def reference(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        if self.table:
            return self.table.of(batches)
        with adapters_off(self.job.chain.model):
            return self.log_probs(batches)

    def mismatched(self, batches: Sequence[MicroBatch]) -> list[MicroBatch]:
        """A row always takes the same reply, so its reference holds in every epoch. Numbers follow the rows'."""
        batching, count = self.job.batching, len(self.rows)
        numbers = sorted(number for batch in batches for number in sequences_of(batch).numbers.tolist())
        order, places = self._order
        partners = [int(order[partner_of(int(places[number]), count, batching.batch_size)]) for number in numbers]
        pairs = zip(numbers, partners, strict=True)
        members = [self._joined(own, other) for own, other in pairs]
        rows: Dealt = [[member] for member in members]
        if batching.documents:
            lengths = np.array([len(member.input_ids) for member in members], np.int64)
            rows = Packed(members, lengths, np.arange(len(members)), batching.length)
        return [batch for step in batching.steps(rows, len(rows)) for batch in step.batches]

    def _joined(self, number: int, partner: int) -> Member:
        batching = self.job.batching
        ids, labels = joined(self._tokens(number), self._tokens(partner), batching.longest or batching.length)
        return Member(ids.numpy(), labels.numpy(), len(self.rows) + number, None)

    @cached_property
    def _order(self) -> tuple[np.ndarray, np.ndarray]:
        """An order of the rows, and each one's place in it. A file's own often has like prompts side by side."""
        count = len(self.rows)
        order = np.arange(count) if self.seed is None else np.random.default_rng(self.seed).permutation(count)
        return order, order.argsort()

    def _tokens(self, number: int) -> Tokens:
        row = self.rows[number]
        return torch.from_numpy(row.input_ids).long(), torch.from_numpy(row.labels).long()


def passes_for(job: Prepared, world: World, rows_in_run: int) -> tuple[JobPasses, JobPasses]:
    """Returns the passes for training and for evaluation, and first runs the reference model if they need that."""
    seed = job.config.train.seed if job.config.data.shuffle else None
    both = JobPasses(job, job.corpus.train, seed), JobPasses(job, job.corpus.held_out)
    if job.objective.needs_reference and job.config.train.precision == "fp8":
        warn_once("The reference runs in bf16, so FP8's rounding shows in the rewards, even before the first update.")
    if not job.objective.needs_reference or job.reference_is_base:
        return both
    model, batching = job.other_model or FrozenModel(job.chain, job.origin), job.batching
    facts = facts_of(model) | {"batching": batching} | job.corpus.mix
    if processor := job.corpus.processor:
        facts["processor"] = processor.backend, processor.values

    def with_table(passes: JobPasses) -> JobPasses:
        order = {"rows": passes.rows.digest, "seed": passes.seed}
        return replace(passes, table=ReferenceTable(world, 2 * len(passes.rows), facts | order))

    def first_steps(passes: JobPasses, rows: Dealt | Mix, steps: int) -> Iterator[list[MicroBatch]]:
        for step in itertools.islice(batching.steps(rows, rows_to_see_all(rows), passes.seed), steps):
            yield [*step.batches, *(passes.mismatched(step.batches) if job.objective.needs_mismatched else ())]

    training, evaluation = map(with_table, both)
    assert training.table and evaluation.table
    counts = [math.ceil(min(rows_in_run, rows_to_see_all(job.rows)) / batching.batch_size)]
    wanted = [(training.table, first_steps(training, job.rows, counts[0]))]
    for rows in job.held_out_by_source.values():
        counts.append(math.ceil(len(rows) / batching.batch_size))
        wanted.append((evaluation.table, first_steps(evaluation, rows, counts[-1])))
    fill(wanted, sum(counts), forward_only(model.chain, model.origin.weights(), _FINDER, world, job.settings))
    return training, evaluation
