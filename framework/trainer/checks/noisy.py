"""Runs a user's whole module on random weights that take no memory, and leaves everything as it was."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.module import ModuleBatch, Task
from framework.model.tensors import aliases, caches_restored, in_mode, substituted
from framework.model.tracing.noise import Noise
from framework.model.tracing.replay import scopes_of
from framework.model.tracing.snapshot import Scope, Snapshot, restore
from framework.ops.device import own_random_state, seed_all, without_tf32
from framework.ops.torch_private import unsaved_buffers
from framework.trainer.batches import ModuleDealer

NORMS = nn.modules.batchnorm._NormBase
_MOST_IN_FULL = 1 << 22  # elements. Of a larger weight, a projection reads only a few features
_MOST_COPIED = 1 << 24  # elements of a tensor that a trial can restore


@dataclass(frozen=True)
class NoisyModel:
    """A user's module and loss, for trials that need values to flow through it, which zero weights would stop."""

    task: Task
    dealer: ModuleDealer
    blocks: Sequence[str]
    device: torch.device
    exact: bool = True  # whether all is computed in fp32, or in the model's own dtypes

    def scopes(self) -> dict[int, Scope]:
        """Returns where the user's code can keep Python state, by layer. It is empty if there is no such code."""
        return scopes_of(self.task.model, self.blocks, self.task.loss, lambda name: True)

    @contextlib.contextmanager
    def running(self, training: bool = True) -> Iterator[None]:
        """Gives the model random weights and copies of its buffers, without autograd, for a `with` block."""
        model, source = self.task.model, torch.Generator().manual_seed(0)
        tensors = {name: self._weight(name, weight, source) for name, weight in model.named_parameters()}
        tensors |= {name: kept.to(self.device, self._dtype(kept), copy=True) for name, kept in model.named_buffers()}
        everything = {alias: tensors[name] for name, group in aliases(model).items() for alias in group}
        with substituted(model, everything), in_mode(model, training), own_random_state(self.device):
            for module in model.modules():
                # Batch norm stays in evaluation mode, since its effect on a split batch is known.
                module.training &= not isinstance(module, NORMS)
            with torch.no_grad(), without_tf32():
                yield

    @contextlib.contextmanager
    def undone(self) -> Iterator[dict[int, Snapshot]]:
        """Restores the model's Python state and buffers after a `with` block. It yields their snapshots, by layer."""
        model, before = self.task.model, snapshots_of(self.scopes())
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers(remove_duplicate=False)}
        unsaved = [module for module in model.modules() if unsaved_buffers(module)]
        stored = {name: copy for name, copy in buffers.items() if not _is_unsaved(model, name)}
        try:
            with substituted(model, stored), caches_restored(unsaved):
                yield before
        finally:
            for snapshot in before.values():
                restore(snapshot.changes(differs))

    def loss(self, rows: ModuleBatch, seed: int = 0) -> tuple[float, float]:
        """Runs the model from this seed. Returns the loss, and how many terms it is the mean of."""
        seed_all(self.device, seed)
        there = self.dealer.ready(rows).mapped(lambda tensor: tensor.to(self.device))
        mean, terms = replace(self.task, dtype=torch.float32 if self.exact else self.task.dtype).counted(there)
        return float(mean), float(terms)

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        return torch.float32 if self.exact and tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype

    def _weight(self, name: str, weight: Tensor, source: torch.Generator) -> Tensor:
        """Draws a random weight whose rows overlap in memory.

        It is scaled so that the differences between rows of a batch neither vanish nor overflow through many layers.
        """
        values = torch.randn(sum(weight.shape) + 1, generator=source)
        if weight.ndim > 1:
            values /= math.sqrt(max(math.prod(weight.shape[1:]), 1))
        else:
            values = values / 10 + (not name.endswith("bias"))
        values = (values * weight.is_floating_point()).to(self.device, self._dtype(weight))
        values = values.as_strided(weight.shape, [1] * weight.ndim)
        return values.as_subclass(Noise) if weight.numel() > _MOST_IN_FULL else values


def snapshots_of(scopes: dict[int, Scope], buffers: bool = True) -> dict[int, Snapshot]:
    """Takes a snapshot of each layer's scope, with copies of all tensors but the largest."""
    return {
        layer: Snapshot(scope, lambda name, tensor: tensor.numel() <= _MOST_COPIED, buffers)
        for layer, scope in scopes.items()
    }


def differs(saved: Any) -> bool:
    """Whether a saved tensor's values have changed, as they do without a new version when written through `.data`."""
    if saved.value is None:
        return False
    same_shape = saved.value.shape == saved.holder.shape
    return same_shape and not bool(((saved.value == saved.holder) | (saved.value != saved.value)).all())


def _is_unsaved(model: nn.Module, name: str) -> bool:
    path, _, key = name.rpartition(".")
    return key in unsaved_buffers(model.get_submodule(path))
