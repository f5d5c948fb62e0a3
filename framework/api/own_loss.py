"""Decides from a language model's code whether its loss is transformers' usual one, which can be taken in chunks."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from framework.model.custom import custom_code, is_custom
from framework.model.probe import layer_holding


def why_not_usual(model: Any, blocks: Sequence[str]) -> str | None:
    """Chunks of tokens pass through all that lies outside the blocks, so no code of the user's may be there.

    The input embedding is the exception, since what it gives in those calls is dropped.
    """
    embedding = set(model.get_input_embeddings().modules())
    for name, module in model.named_modules():
        if not layer_holding(blocks, name) and module not in embedding and custom_code(module):
            return f"{name or 'the model'} has a `forward` or a hook that is not transformers' own"
    for owner, function in loss_functions(model):
        overridden = type(owner.module).loss_function is not PreTrainedModel.loss_function
        if overridden or is_custom(function) or (owner.is_set and function is not ForCausalLMLoss):
            return "the model has its own loss_function"
    return None


class LossOwner:
    """Reads a model's `loss_function` without the warning that transformers logs where it is the default."""

    def __init__(self, module: PreTrainedModel) -> None:
        self.module = module

    @property
    def is_set(self) -> bool:
        return "_loss_function" in vars(self.module)

    @property
    def loss_function(self) -> Any:
        usual = LOSS_MAPPING.get(getattr(self.module, "loss_type", ""), LOSS_MAPPING["ForCausalLM"])
        return vars(self.module).get("_loss_function", usual)


def loss_functions(model: nn.Module) -> list[tuple[LossOwner, Any]]:
    owners = [LossOwner(module) for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [(owner, owner.loss_function) for owner in owners]
