"""Implements `Trainer.evaluate`, over any number of batches of any size."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from framework.errors import HeadraceError
from framework.model.chain import Chain
from framework.model.module import LossFunction, ModuleChain
from framework.trainer.metric import Measure
from framework.trainer.setup import Setup


def evaluate(setup: Setup, batches: Iterable[Any], function: LossFunction | None) -> float:
    """Returns the mean of the loss, or of `function`, over all the terms of all batches."""
    engine = setup.engine
    measure = Measure(function, setup.opened.metric_count) if function else None
    sums: list[list[float]] = []
    # Between batches the model rests, since the user's own code makes them, and may fork workers.
    with setup.access.resting(), _observed(engine.chain, measure):
        for batch in batches:
            dealt = setup.deal(batch)
            if measure:
                dealt = [replace(rows, targets=measure.terms_of(rows)) for rows in dealt]
            sums += _summed_losses(setup, batch, dealt, with_loss=measure is None)
    if measure:
        with engine.world.together():
            measure.require_no_fault()
        sums = [engine.world.sum([measure.total, measure.terms])]
    return engine.mean_of(sums)


def _observed(chain: Chain, measure: Measure | None) -> AbstractContextManager[None]:
    """Has the chain show its output to the user's function, if there is one, in place of taking the loss."""
    if measure is None:
        return nullcontext()
    if not isinstance(chain, ModuleChain):
        raise HeadraceError("The model's own loss is taken in chunks. Give the Trainer a `loss` to evaluate any other.")
    return chain.observed_by(measure.add)


def _summed_losses(setup: Setup, batch: Any, dealt: Sequence[Any], with_loss: bool) -> list[list[float]]:
    """Runs one batch's micro-batches. Returns `Engine.evaluation_sums` for each run."""
    engine, split = setup.engine, len(dealt) > 1
    with setup.access.driving():
        with engine.world.together():
            setup.supervisor.before_run()
            if with_loss and split and engine.settings.limits.micro_batches == 1:
                setup.opened.splitting.require_evaluable(setup.model_inputs(batch))
        with setup.supervisor.watching():
            dealt = engine.objective.before_step(dealt, setup.passes)
            sums = [engine.evaluation_sums(run) for run in _runs(setup, dealt)]
        setup.supervisor.after_evaluation(split)
    return sums


def _runs(setup: Setup, dealt: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Groups micro-batches, as many at a time as memory is planned for."""
    most = setup.engine.settings.limits.micro_batches
    return (dealt[at : at + most] for at in range(0, len(dealt), most))
