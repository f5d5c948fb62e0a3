"""A run's evaluation losses, by which `checkpoint.best` and `train.early_stopping` decide."""

import logging
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LossHistory:
    """The losses so far. It is kept in run.json, so a resumed run decides as an unbroken one does.

    The evaluation before step 1 is a baseline, and never the best.
    """

    rows: str  # a digest of the held-out rows
    losses: Mapping[int, float] = field(default_factory=dict)  # by step

    @staticmethod
    def resumed(saved: Mapping[str, Any] | None, rows: str, step: int) -> "LossHistory":
        """Returns what still holds of a saved history, for a run that goes on after `step` with these held-out rows."""
        if not saved or not step:
            return LossHistory(rows)
        if saved["rows"] != rows:
            log.warning("The held-out rows have changed, so the evaluations up to step %d no longer count.", step)
            return LossHistory(rows)
        losses = {int(at): math.inf if loss is None else loss for at, loss in saved["losses"].items()}
        return LossHistory(rows, {at: loss for at, loss in losses.items() if at <= step})

    def as_json(self) -> dict[str, Any]:
        losses = {str(step): loss if math.isfinite(loss) else None for step, loss in self.losses.items()}
        return {"rows": self.rows, "losses": losses}

    def adding(self, step: int, loss: float) -> "LossHistory":
        return replace(self, losses={**self.losses, step: loss if math.isfinite(loss) else math.inf})

    def best(self, among: Container[int] | None = None) -> int | None:
        """Returns the first step with the lowest finite loss, of all or of those `among` some."""
        steps = [step for step, loss in sorted(self.losses.items()) if step and loss < math.inf]
        return min(
            (step for step in steps if among is None or step in among), key=self.losses.__getitem__, default=None
        )

    def has_stalled(self, patience: int | None) -> bool:
        """Whether the last `patience` evaluations have all failed to lower the loss."""
        best = self.best() or 0
        return patience is not None and sum(step > best for step in self.losses) >= patience
