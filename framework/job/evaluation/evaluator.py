"""Finds a model's loss on a job's held-out rows, and its answers to `report.prompts`."""

import math
from dataclasses import asdict, dataclass

from framework.console import waiting_for
from framework.engine.engine import Engine
from framework.job.other_models.passes import JobPasses
from framework.job.prepare import Prepared
from framework.job.talking.samples import Sampler
from framework.report.metrics import Evaluation


@dataclass(frozen=True)
class Evaluator:
    """Evaluates the weights that an engine has now. Every rank makes the same calls, and gets the same result."""

    job: Prepared
    engine: Engine
    passes: JobPasses  # over the held-out rows
    sampler: Sampler

    @property
    def has_work(self) -> bool:
        return bool(self.job.held_out or self.job.config.report.prompts)

    def evaluate(self, step: int) -> Evaluation:
        loss, figures = self._loss_and_figures() if self.job.held_out else (None, {})
        return Evaluation(step, loss, figures, [asdict(answer) for answer in self.sampler.answers(self.engine)])

    def _loss_and_figures(self) -> tuple[float, dict[str, float]]:
        """Returns the mean loss over all sources' targets. With several sources, the figures have each one's too."""
        job, engine, sources = self.job, self.engine, self.job.held_out_by_source
        batches = sum(math.ceil(len(rows) / job.batching.batch_size) for rows in sources.values())
        sums: dict[str, list[list[float]]] = {name: [] for name in sources}
        share = engine.world.replica, engine.world.replicas
        with waiting_for("Evaluating, in batches", batches) as work:
            for name, rows in sources.items():
                for step in work.counting(job.batching.steps(rows, len(rows), share=share)):
                    sums[name].append(engine.evaluation_sums(job.objective.before_step(step.batches, self.passes)))
        with_targets = {name: own for name, own in sums.items() if any(terms for _, terms, *_ in own)}
        by_source = {f"loss/{name}": engine.mean_of(own) for name, own in with_targets.items() if len(sources) > 1}
        loss = engine.mean_of([each for own in sums.values() for each in own])
        return loss, engine.figures | by_source
