"""Finds out whether a loss couples rows, so that its micro-batches would not add up to the whole batch's.

Rows can meet anywhere: in the loss (pairs, contrastive terms), or in the model (statistics of the batch, mixup). So the
whole module runs, on the first two micro-batches as training would cut them.
"""

import math

import torch

from framework.model.module import ModuleBatch
from framework.trainer.checks.noisy import NoisyModel

_ROUNDING = {True: 5e-5, False: 2e-2}  # of a loss, by whether it is computed in fp32
_FLOOR = 1e-6  # for a loss whose terms cancel


def coupling(model: NoisyModel, rows: ModuleBatch, size: int, training: bool = True) -> str | None:
    """Returns evidence that rows depend on each other across micro-batches of `size`, or None.

    It raises if the trial itself cannot run.
    """
    first, second = list(range(size)), list(range(size, min(2 * size, rows.size)))
    with model.running(training):
        whole = _mean(model, rows, [first + second])
        if math.isnan(whole):
            return None  # these rows have no targets
        # A loss that another seed leaves as it is has no noise, and can be compared with its parts directly.
        if _close(model, whole, _mean(model, rows, [first + second], seed=1)):
            return _apart(model, rows, first, second, whole)
        evidence = _exchanged(model, rows, first, [(size + at) % rows.size for at in range(size)])
    return evidence or (coupling(model, rows, size, training=False) if training else None)


def _apart(model: NoisyModel, rows: ModuleBatch, first: list[int], second: list[int], whole: float) -> str | None:
    """Compares the loss of two micro-batches together with their losses apart."""
    try:
        apart = _mean(model, rows, [first, second])
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, AssertionError, FloatingPointError):
        return f"the loss takes {len(first + second)} rows, but fails on {len(first)} or {len(second)} of them"
    if _close(model, whole, apart):
        return None
    return f"on random weights, the loss of {len(first + second)} rows is {whole:.6g}, but {apart:.6g} in two parts"


def _exchanged(model: NoisyModel, rows: ModuleBatch, a: list[int], b: list[int]) -> str | None:
    """Tests a loss with noise in it, by giving the same rows other neighbours.

    Batches of one shape get the same draws, so if rows do not meet, L(a, b) + L(b, a) = L(a, a) + L(b, b).
    """
    mixed, unmixed = _mean(model, rows, [a + b, b + a]), _mean(model, rows, [a + a, b + b])
    if _close(model, mixed, unmixed):
        return None
    return f"on random weights, the loss goes from {mixed:.6g} to {unmixed:.6g} when the same rows get other neighbours"


def _mean(model: NoisyModel, rows: ModuleBatch, parts: list[list[int]], seed: int = 0) -> float:
    """Returns the loss over these micro-batches, weighed as in a step. It is NaN if they have no targets."""
    total = count = 0.0
    for part in (rows.taken(which) for which in parts):
        with model.undone():
            mean, terms = model.loss(part, seed) if model.dealer.ready(part).targets else (0.0, 0.0)
        if terms and not math.isfinite(mean):
            raise FloatingPointError("the loss on random weights is not finite")
        if terms:
            total, count = total + mean * terms, count + terms
    return total / count if count else math.nan


def _close(model: NoisyModel, a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_ROUNDING[model.exact], abs_tol=_FLOOR)
