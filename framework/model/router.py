"""The load-balancing loss of a mixture of experts, as transformers has it, over all layers and tokens of a step.

    loss = experts x sum over experts of (its share of choices per token) x (its mean probability)

Only the second factor has a gradient. So once the step's counts are known, each block's term is linear.
"""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.errors import require


class Routing(NamedTuple):
    """What a block needs to find its experts' load in one micro-batch."""

    real: Tensor  # 1 for each token of the micro-batch that is not padding
    chosen: int  # experts for each token
    logits: list[Tensor]  # the model's routers append theirs while a block runs

    def take_load(self) -> Tensor:
        """Returns the load of the block that has just run, and forgets its logits.

        The load has two rows: how often each expert was chosen, and its summed probability.
        """
        loads = [_load(logits, self) for logits in self.logits]
        self.logits.clear()
        return torch.stack(loads).sum(0)


@dataclass(frozen=True)
class Router:
    """Collects a model's router logits, and turns the experts' load into the loss and its gradient."""

    coefficient: float
    experts: int
    chosen: int
    modules: frozenset[nn.Module]
    logits: list[Tensor] = field(default_factory=list, compare=False)  # of the block that is running

    @staticmethod
    def of(model: Any, coefficient: float) -> "Router":
        """Hooks the modules that the model records its router logits from. Refuses a loss of another form."""
        text = model.config.get_text_config()
        name = type(model).__name__
        experts = getattr(model, "num_experts", getattr(text, "num_experts", 0))
        chosen = getattr(model, "num_experts_per_tok", getattr(text, "num_experts_per_tok", 0))
        model_loss = getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
        routers = _routers(model)
        require(model_loss and routers and experts and chosen, f"{name} has no router loss. Set model.router_loss=0.")
        router = Router(coefficient, experts, chosen, frozenset(routers))
        require(router._agrees_with(model_loss), f"{name} has a router loss of another form. Set model.router_loss=0.")
        for module, index in routers.items():
            module.register_forward_hook(_Listener(index, router.logits))
        return router

    def routing(self, real: Tensor) -> Routing:
        self.logits.clear()  # those that a trial has left would cost the block a second graph
        return Routing(real, self.chosen, self.logits)

    def loss(self, load: Tensor) -> Tensor:
        """Returns the loss for a step's summed load, without the coefficient."""
        return self.experts * (load[0] * load[1]).sum() / self._tokens(load) ** 2

    def gradient(self, load: Tensor) -> Tensor:
        """Returns the gradient of the coefficient times the step's loss, which is the same for each block's load."""
        by_probability = self.coefficient * self.experts * load[0] / self._tokens(load) ** 2
        return torch.stack([torch.zeros_like(by_probability), by_probability]).float()

    def _tokens(self, load: Tensor) -> Tensor:
        return (load[0].sum() / self.chosen).clamp(min=1)

    def _agrees_with(self, model_loss: Any) -> bool:
        """Whether the model's own loss function gives the same result as `loss`, on random logits."""
        logits = torch.randn(2, 7, self.experts, generator=torch.Generator().manual_seed(0))
        ours = self.loss(_load(logits, self.routing(torch.ones(14))))
        try:
            return torch.allclose(model_loss(tuple(logits), self.experts, self.chosen), ours)
        except Exception:  # it takes other arguments
            return False


def configured_coefficient(model: Any) -> float:
    """Returns the router loss's coefficient that transformers would use if it were asked for router logits."""
    for owner in (model, model.config.get_text_config()):
        for key in ("router_aux_loss_coef", "aux_loss_coef"):
            if coefficient := getattr(owner, key, None):
                return coefficient
    return 0.0


def _load(logits: Tensor, routing: Routing) -> Tensor:
    probabilities = logits.flatten(0, -2).float().softmax(-1)
    experts = torch.arange(logits.shape[-1], device=logits.device)
    picked = (probabilities.topk(routing.chosen).indices[..., None] == experts).any(1)
    return (torch.stack([picked.float(), probabilities]) * routing.real[:, None]).sum(1)


@dataclass(frozen=True, eq=False)
class _Listener:
    """A forward hook that collects a router's logits."""

    index: int  # of the logits in a router's output
    logits: list[Tensor]

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        self.logits.append(output[self.index] if isinstance(output, tuple) else output)


def _routers(model: Any) -> dict[nn.Module, int]:
    """Finds the router modules, each with the index of the logits in its output."""
    found: dict[Any, int] = {}
    for owner in model.modules():
        recorders = (getattr(owner, "_can_record_outputs", None) or {}).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind = getattr(recorder, "target_class", recorder)
            place = getattr(recorder, "layer_name", None)
            for name, module in owner.named_modules():
                placed = place is None or f".{place.strip('.')}." in f".{name}."
                if isinstance(kind, type) and isinstance(module, kind) and placed:
                    found[module] = getattr(recorder, "index", 1)
    return found
