"""Implements `Trainer.evaluate`, over any number of batches of any size."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from framework.errors import require
from framework.model.chain import Chain
from framework.model.module import LossFunction, ModuleChain
from framework.trainer.metric import Measure
from framework.trainer.setup import Setup


def evaluate(setup: Setup, batches: Iterable[Any], function: LossFunction | None) -> float:
    """Returns the mean of the loss, or of `function`, over all the terms of all batches."""
    engine = setup.engine
    measure = Measure(function, setup.opened.metric_count) if function else None
    require(
        measure is None or isinstance(engine.chain, ModuleChain),
        "The model's own loss is taken in chunks. Give the Trainer a `loss` to evaluate any other.",
    )
    sums: list[list[float]] = []
    # Between batches the model rests, since the user's own code makes them, and may fork workers.
    with setup.access.resting():
        for batch in batches:
            dealt = setup.deal(batch)
            if not measure and _must_run_whole(setup, batch, dealt):
                dealt = setup.deal(batch, all_rows=True)
            if measure:
                dealt = [replace(rows, targets=measure.terms_of(rows)) for rows in dealt]
            with _observed(engine.chain, measure):
                sums += _summed_losses(setup, dealt)
    if measure:
        with engine.world.together():
            measure.require_no_fault()
        sums = [engine.world.sum([measure.total, measure.terms])]
    return engine.mean_of(sums)


def _observed(chain: Chain, measure: Measure | None) -> AbstractContextManager[None]:
    """Has the chain show its output to the user's function, if there is one, in place of taking the loss."""
    return chain.observed_by(measure.add) if measure and isinstance(chain, ModuleChain) else nullcontext()


def _must_run_whole(setup: Setup, batch: Any, dealt: Sequence[Any]) -> bool:
    """Whether a batch that has been cut has rows that depend on each other. Where steps are cut too, it has not."""
    if len(dealt) == 1 or setup.opened.limits.micro_batches > 1:
        return False
    with setup.access.driving():
        with setup.engine.world.together():
            in_parts = setup.opened.splitting.may_evaluate_in_parts(setup.model_inputs(batch))
        return not all(setup.engine.world.gather(in_parts))


def _summed_losses(setup: Setup, dealt: Sequence[Any]) -> list[list[float]]:
    """Runs one batch's micro-batches. Returns `Engine.evaluation_sums` for each run."""
    engine, split = setup.engine, len(dealt) > 1
    with setup.access.driving():
        with engine.world.together():
            setup.supervisor.before_run()
        with setup.supervisor.watching():
            dealt = engine.objective.before_step(dealt, setup.passes)
            sums = [engine.evaluation_sums(run) for run in _runs(setup, dealt)]
        setup.supervisor.after_evaluation(split)
    return sums


def _runs(setup: Setup, dealt: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Groups micro-batches, as many at a time as memory is planned for."""
    most = setup.engine.settings.limits.micro_batches
    return (dealt[at : at + most] for at in range(0, len(dealt), most))
