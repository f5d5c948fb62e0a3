"""Evaluates a model without training it. This is `headrace eval`."""

import contextlib
from dataclasses import replace
from pathlib import Path

from framework.console import waiting_for
from framework.distributed.world import World
from framework.engine.forward.forward_only import forward_only
from framework.errors import require, warn_once
from framework.job.agreement import require_same_job
from framework.job.config import Config
from framework.job.evaluation.evaluator import Evaluator
from framework.job.identity import identity_of
from framework.job.other_models.frozen import FrozenModel
from framework.job.other_models.passes import passes_for
from framework.job.prepare import Prepared, Target, prepare
from framework.job.run_folder.exports import own_export
from framework.job.run_folder.folder import ADAPTER, MODEL, RunRecord
from framework.job.talking.samples import Sampler
from framework.model.config import LoraConfig, ModelConfig
from framework.report.metrics import Evaluation

_OWN_REFERENCE = (
    "The model is its own reference, so every reward is 0. To compare it with the model that it was trained from, give "
    "objective.reference, or evaluate the run's folder."
)


def evaluate(config: Config, world: World, step: int = 0, began: Config | None = None) -> Evaluation:
    """Evaluates the config's model as it would be before step 1. It writes no run folder, and has no optimizer state.

    Every rank calls this. `step` only labels the result. If the model is a job's export, `began` is that job's config.
    """
    target = Target.of(world, config)
    with waiting_for("Checking the model's files and the data"), world.together():
        job = prepare(config, target)
        if job.objective.needs_reference and not job.other_model:
            if began and began != config:
                job = _with_first_reference(job, prepare(began, target))
            else:
                warn_once(_OWN_REFERENCE)
        weights, sampler = job.origin.weights(), Sampler(job)
    require_same_job(world, job, identity_of(job))
    _, passes = passes_for(job, world, rows_in_run=0)
    with contextlib.ExitStack() as stack:
        settings = job.load_teacher(world, stack)
        engine = stack.enter_context(forward_only(job.chain, weights, job.objective, world, settings))
        return Evaluator(job, engine, replace(passes, engine=engine), sampler).evaluate(step)


def with_export_of(run: Path, config: Config) -> tuple[Config, int]:
    """Returns a run's config with its export in place of the model that it began with, and the export's step."""
    record = RunRecord.read(run)
    model, adapter = (record and own_export(run, record, name) for name in (MODEL, ADAPTER))
    require(
        model or adapter,
        f"{run} has no export yet. `headrace export {run}` writes one from its newest checkpoint. Then give that "
        f"folder as the model: headrace eval FOLDER {run / 'config.yaml'}",
    )
    assert record is not None
    # Merging rounds the weights, so the adapter gives the very loss that the run has found.
    if adapter and config.model.pretrained:
        exported = replace(config, lora=LoraConfig(adapter=str(adapter)))
    else:
        exported = with_model(str(model), config)
    return exported, record.best or record.exported or 0


def with_model(path: str, config: Config) -> Config:
    """Returns a job's config for a whole model that it has exported, which has its adapters, tokens and changes."""
    model = ModelConfig(path, trust_remote_code=config.model.trust_remote_code, kernels=config.model.kernels)
    train = replace(config.train, freeze=[])
    return replace(config, model=model, lora=LoraConfig(), train=train)


def _with_first_reference(job: Prepared, first: Prepared) -> Prepared:
    """Gives DPO or KTO its default reference: the model that the run began with, and its first adapter and tokens."""
    ours, theirs = ((each.corpus.held_out.digest, each.batching.documents is None) for each in (job, first))
    require(
        ours == theirs,
        f"The reference, {first.config.model.path}, takes the rows in other tokens than the model. "
        "Give objective.reference.",
    )
    return replace(job, other_model=FrozenModel(first.chain, first.origin))
