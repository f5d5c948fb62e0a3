"""Finds how a model divides into a stem, blocks and a head, by running it once on absent weights."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.errors import HeadraceError, first_line
from framework.model.tensors import aliases, substituted
from framework.model.tracing.observer import Observer
from framework.model.tracing.standins import Absent, Reached, Side, call_model, standing_in
from framework.model.tracing.structure import NotAChain, Structure
from framework.model.tracing.structure import layer_holding as layer_holding
from framework.ops.device import own_random_state, seed_all
from framework.ops.torch_private import own_children

_ROWS, _LENGTH = 2, 5


@dataclass(frozen=True)
class Trial:
    """One small call of a model."""

    run: Callable[[], Tensor]
    device: torch.device
    tokens: tuple[int, ...] = ()  # its rows and their length, if it is a language model's

    @staticmethod
    def on_tokens(model: Any) -> "Trial":
        """Returns a call of a language model on a few tokens, on the CPU."""
        tokens = torch.ones(_ROWS, _LENGTH, dtype=torch.int64)
        return Trial(lambda: call_model(model, tokens).logits, tokens.device, (_ROWS, _LENGTH))


def probe(model: Any, trial: Trial, blocks: Sequence[str]) -> Structure:
    """Runs the trial with the named blocks as the chain's, and returns its structure or refuses the model."""
    with _refusing(model, trial):
        weights = _absent(model, trial)
        observer = Observer(model, tuple(blocks), weights, trial.device, trial.tokens)
        with observer.watching():
            result = _trial_run(model, trial, weights, observer.modules, observer.block)
        return observer.structure(result)


def device_markers(model: nn.Module, structure: Structure, device: torch.device) -> dict[str, Tensor]:
    """Returns stand-ins for the parameters outside the chain by which a model tells which device it is on.

    transformers' `model.device` is that of the first parameter. That may be a vision tower's, which is never loaded.
    """
    markers: dict[str, Tensor] = {}
    in_chain = {id(model.get_parameter(name)) for name in structure.users}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            name, first = next(module.named_parameters(prefix=path), ("", None))
            if first is not None and id(first) not in in_chain:
                markers[name] = Absent.like(first, device)
    return markers


def blocks_in(model: nn.Module, path: str) -> list[str]:
    """Returns the full names of the blocks in the container at `path`."""
    return [f"{path}.{key}".removeprefix(".") for key in own_children(model.get_submodule(path))]


def blocks_path(model: Any, trial: Trial | None = None) -> str:
    """Finds the model's blocks, and returns the name of their list.

    That is the largest `ModuleList` that the trial passes through. Another tower may have a larger one.
    """
    trial = trial or Trial.on_tokens(model)
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    outermost.sort(key=lambda name: -sum(weight.numel() for weight in lists[name].parameters()))

    def stop(index: int, hidden: Tensor, side: Side) -> None:
        raise Reached

    with _refusing(model, trial):
        for name in outermost:
            try:
                _trial_run(model, trial, _absent(model, trial), list(lists[name]), stop)
            except Reached:
                return name
        raise NotAChain("it has no list of blocks")


@contextlib.contextmanager
def _refusing(model: Any, trial: Trial) -> Iterator[None]:
    """Runs a trial with gradients and a random state of its own, and turns any error into a refusal of the model."""
    try:
        with torch.enable_grad(), own_random_state(trial.device):
            yield
    except Exception as error:
        cause = error if isinstance(error, NotAChain) else f"a trial run failed: {first_line(error)}"
        raise HeadraceError(f"{type(model).__name__} cannot be trained as a chain of layers: {cause}") from error


def dry_run(
    model: Any,
    trial: Trial,
    blocks: Sequence[nn.Module] = (),
    stand_in: Any = None,
    values: Mapping[str, float] | None = None,
    seed: int = 0,
) -> Tensor:
    """Returns the trial's result with zeros for weights, or with the `values` given for them. It changes nothing."""
    filled = values or {}
    weights = {
        name: Absent.like(weight, trial.device, value=filled.get(name, 0)) for name, weight in model.named_parameters()
    }
    with _refusing(model, trial), torch.no_grad():
        seed_all(trial.device, seed)
        return _trial_run(model, trial, weights, blocks, stand_in)


def _absent(model: Any, trial: Trial) -> dict[str, Absent]:
    return {name: Absent.like(weight, trial.device, requires_grad=True) for name, weight in model.named_parameters()}


def _trial_run(
    model: Any, trial: Trial, weights: Mapping[str, Tensor], blocks: Sequence[nn.Module], stand_in: Any
) -> Tensor:
    """Runs the trial with these weights, copies of the buffers, and a stand-in for the blocks."""
    buffers = {name: buffer.to(trial.device, copy=True) for name, buffer in model.named_buffers()}
    tensors = {**weights, **buffers}
    everything = {alias: tensors[name] for name, group in aliases(model).items() for alias in group}
    with substituted(model, everything), standing_in(blocks, stand_in):
        return trial.run()
