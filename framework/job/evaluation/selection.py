"""Keeps the checkpoint of a run's best evaluation, ends a run that no longer improves, and chooses what to export."""

import logging

from framework.checkpoint.manifest import Progress
from framework.engine.engine import Engine
from framework.job.checkpoint_manager import CheckpointManager
from framework.job.config import Config
from framework.job.evaluation.history import LossHistory
from framework.job.run_folder.output import OutputFolder
from framework.sizes import count_of

log = logging.getLogger(__name__)


class ModelSelection:
    """Acts on `checkpoint.best` and `train.early_stopping`. Every rank makes the same calls."""

    def __init__(
        self, config: Config, history: LossHistory, engine: Engine, manager: CheckpointManager, output: OutputFolder
    ) -> None:
        self.history = history
        self._keeps_best, self._patience = config.checkpoint.best, config.train.early_stopping
        self._engine, self._manager, self._output = engine, manager, output
        if self._keeps_best:
            manager.best = history.best(among=manager.saved_steps())

    @property
    def has_stalled(self) -> bool:
        return self.history.has_stalled(self._patience)

    def note(self, progress: Progress, loss: float) -> None:
        """Takes in the loss of the weights that the engine has now, and saves them if they are the best so far.

        The new checkpoint is whole, and the record names it, before the one that it beats may be deleted. So after a
        kill at any moment the record's best step has a checkpoint.
        """
        if not self._keeps_best and not self._patience:
            return
        manager = self._manager
        self.history = self.history.adding(progress.step, loss)
        if not progress.step:  # the record stays as it is, so that a job that fails in step 1 leaves nothing
            return
        is_best = self._keeps_best and self.history.best({*manager.saved_steps(), progress.step}) == progress.step
        if is_best and progress.step not in manager.saved_steps():
            manager.save(self._engine, progress, must=False)
        self._output.update(evaluations=self.history.as_json())
        if is_best and progress.step in manager.saved_steps():
            manager.keep_as_best(progress.step)

    def explain_stop(self, step: int, last: int) -> None:
        evaluations = count_of(self._patience or 0, "evaluation has", "evaluations have")
        advice = "" if self._keeps_best else " checkpoint.best=true would export the best step, and not this one."
        log.info("Stopped early, after step %d of %d: %s not lowered the loss.%s", step, last, evaluations, advice)

    def load_best(self, last: int) -> int:
        """Puts the best evaluation's weights in the engine, which has those of step `last`. Returns their step."""
        manager, history = self._manager, self.history
        lowest, best = history.best(), history.best(among={*manager.saved_steps(), last}) or last
        if lowest not in (None, best):
            log.warning("Step %d had the lowest evaluation loss, but has no checkpoint.", lowest)
        if best != last and not manager.go_back(self._engine, best, last):
            return last
        if best in history.losses:
            log.info("Step %d is exported, with an evaluation loss of %.4f", best, history.losses[best])
            if history.losses[best] >= history.losses.get(0, float("inf")):
                log.warning("The model's loss was no higher before training: %.4f.", history.losses[0])
        return best
