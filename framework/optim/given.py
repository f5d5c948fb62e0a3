"""The user's own `torch.optim` optimizers, by parameter name.

A plain `torch.optim.AdamW` only lends its settings to the fused kernel. Any other is stepped on one whole parameter at
a time, in fp32, while all the rest have no gradient.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from framework import ops
from framework.errors import require
from framework.ops.torch_private import mark_as_stepped
from framework.optim.adamw import Group

_LEAST_EPS = 1e-30  # the kernel flushes denormals


class Given:
    """The optimizers that the user has given, sorted into those that the fused kernel replaces and the rest."""

    def __init__(self, optimizers: Sequence[Optimizer], parameters: Mapping[str, Tensor]) -> None:
        for optimizer in optimizers:
            _require_usable(optimizer)
            mark_as_stepped(optimizer)
        self.optimizers = optimizers
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._members = [(optimizer, name) for optimizer, _, name in self._listed()]
        self.names = {name for _, name in self._members}
        require(len(self.names) == len(self._members), "A parameter is given to an optimizer twice")
        fused = [optimizer for optimizer in optimizers if _is_plain_adamw(optimizer)]
        self.unfused = {name: optimizer for optimizer, name in self._members if optimizer not in fused}
        self.fused = fused

    def set_lr(self, lr: float) -> None:
        """Sets the learning rate of every parameter group."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr

    def rates(self) -> list[float]:
        """Returns the learning rate of every parameter group."""
        return [float(group["lr"]) for optimizer in self.optimizers for group in optimizer.param_groups]

    def require_unchanged(self) -> None:
        """Refuses optimizers whose parameters have changed, or that can no longer be fused."""
        members = [(optimizer, name) for optimizer, _, name in self._listed()]
        require(
            members == self._members and all(map(_is_plain_adamw, self.fused)),
            "The optimizer's parameters, state or kind have changed since the Trainer was made. Make a new one.",
        )

    def groups(self) -> dict[str, Group]:
        """Returns each fused parameter's settings as they are now, for one step."""
        return {
            name: Group(float(g["lr"]), tuple(map(float, g["betas"])), float(g["eps"]), float(g["weight_decay"]))
            for _, g, name in self._listed()
            if name not in self.unfused
        }

    def state_of(self, name: str) -> dict[str, Any]:
        """Returns the optimizer's own state for an unfused parameter."""
        return self.unfused[name].state[self._parameters[name]]

    def update(self, name: str, master: Tensor, gradient: Tensor) -> Tensor:
        """Steps the optimizer on one whole parameter, and returns its new master weights.

        The step runs on the master's device. Between steps the optimizer's state waits on the host.
        """
        parameter, state = self._parameters[name], self.state_of(name)
        homes = _movable(state)
        resting = parameter.data
        for key, home in homes.items():
            state[key] = home.to(master.device, torch.float32 if home.is_floating_point() else None)
        try:
            parameter.data, parameter.grad = master, gradient
            self.unfused[name].step()
            return parameter.data
        finally:
            parameter.grad, parameter.data = None, resting
            state |= {key: _on_host(value, homes.get(key)) for key, value in _movable(state).items()}

    def unpin_state(self) -> None:
        """Moves the optimizers' state to ordinary memory, which a forked process can read, a tensor at a time."""
        for name, optimizer in self.unfused.items():
            state = optimizer.state.get(self._parameters[name], {})
            for key in list(_movable(state)):
                if state[key].is_pinned():
                    state[key] = torch.empty_like(state[key], pin_memory=False).copy_(state[key])

    def _listed(self) -> Iterator[tuple[Optimizer, dict[str, Any], str]]:
        """Yields the optimizer, the group and the name of each parameter."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    require(id(parameter) in self._names, "The optimizer has a parameter that is not the model's")
                    yield optimizer, group, self._names[id(parameter)]


def _require_usable(optimizer: object) -> None:
    kind = type(optimizer).__name__
    require(isinstance(optimizer, Optimizer), f"The optimizer is a {kind}, and not a torch.optim.Optimizer")
    assert isinstance(optimizer, Optimizer)
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    require(
        closure is None or closure.default is not closure.empty,
        f"{kind} needs a closure, to run the model again, and so cannot update one layer at a time",
    )
    require(not isinstance(optimizer, torch.optim.SparseAdam), "SparseAdam needs sparse gradients, and these are dense")


def _is_plain_adamw(optimizer: Optimizer) -> bool:
    """Whether it is an unmodified `torch.optim.AdamW` with no state yet, and settings that the kernel has."""
    if type(optimizer) is not torch.optim.AdamW or any(optimizer.state.values()):
        return False
    if not _is_torchs(optimizer.step):  # a scheduler's wrapper is torch's own, and changes nothing
        return False
    return not any(g["amsgrad"] or g["maximize"] or g["eps"] < _LEAST_EPS for g in optimizer.param_groups)


def _is_torchs(function: Any) -> bool:
    """Whether a function and all that it wraps are torch's own.

    It goes by their globals, since `functools.wraps` copies a function's name and attributes, but not those.
    """
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _movable(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the state's tensors, except `step`, which torch's optimizers expect to stay where they put it."""
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and key != "step"}


def _on_host(value: Tensor, home: Tensor | None) -> Tensor:
    """Moves a state tensor to the host, into its earlier pinned memory `home` if that still fits."""
    if value.is_cpu or value.ndim == 0:
        return value.cpu()
    fits = home is not None and home.is_pinned() and (home.shape, home.dtype) == (value.shape, value.dtype)
    return home.copy_(value) if home is not None and fits else ops.pinned_copy(value, inherit=False)
