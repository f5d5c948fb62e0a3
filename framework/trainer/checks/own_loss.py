"""Decides from a language model's code whether its loss is transformers' usual one, which can be taken in chunks."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from framework.model.tracing.custom import custom_code, is_custom
from framework.model.tracing.probe import layer_holding
from framework.ops.torch_private import (
    forward_hook_tables,
    global_forward_hook_tables,
    gradient_hooks,
    tree_leaves,
    version_of,
)


def why_not_usual(model: Any, blocks: Sequence[str], harmless: Collection[object] = ()) -> str | None:
    """Says why the model's loss cannot be taken in chunks, or returns None if it can.

    None of the user's code may run on the chunks, apart from what is in `harmless`.
    """
    for name, module in _given_chunks(model, blocks).items():
        if any(code not in harmless for code in custom_code(module)):
            return f"{name or 'the model'} has a `forward` or a hook that is not transformers' own"
    for owner, function in loss_functions(model):
        overridden = type(owner.module).loss_function is not PreTrainedModel.loss_function
        if overridden or is_custom(function) or (owner.is_set and function is not ForCausalLMLoss):
            return "the model has its own loss_function"
    return None


def _given_chunks(model: Any, blocks: Sequence[str]) -> dict[str, nn.Module]:
    """Returns the modules that see chunks of tokens: all outside the blocks but the input embedding."""
    # What the embedding gives in those calls is dropped.
    embedding = set(model.get_input_embeddings().modules())
    return {
        name: each for name, each in model.named_modules() if not layer_holding(blocks, name) and each not in embedding
    }


class Onlookers:
    """The user's forward hooks that were added, since the Trainer opened, to modules that see chunks of tokens.

    They may look at values, but not change them.
    """

    def __init__(self, model: Any, blocks: Sequence[str]) -> None:
        tables = [("every module", table) for table in global_forward_hook_tables()]
        for name, module in _given_chunks(model, blocks).items():
            tables += [(name, table) for table in forward_hook_tables(module)]
        self._places = [
            (name, table, key, hook) for name, table in tables for key, hook in table.items() if is_custom(hook)
        ]
        self.hooks = [hook for *_, hook in self._places]

    @contextlib.contextmanager
    def watched(self, refuse: Callable[[str], None]) -> Iterator[None]:
        """Wraps the hooks for a `with` block, so that `refuse` is given a reason if one changes anything."""
        for name, table, key, hook in self._places:
            table[key] = functools.partial(_look, hook, functools.partial(refuse, _altered(name)))
        try:
            yield
        finally:
            for _, table, key, hook in self._places:
                if key in table:  # a hook may remove itself
                    table[key] = hook


def _look(hook: Callable[..., Any], refuse: Callable[[], None], module: nn.Module, *given: Any) -> None:
    def marks() -> list[object]:
        leaves = tree_leaves(given)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        return [*map(id, leaves), *((version_of(tensor), len(gradient_hooks(tensor))) for tensor in tensors)]

    before = marks()
    result = hook(module, *given)
    if (result is not None and result is not given[-1]) or marks() != before:
        refuse()


def _altered(name: str) -> str:
    return changed_since_opening(f"{name or 'the model'} has a hook that changes values or gradients")


def changed_since_opening(reason: str) -> str:
    """Returns the message that refuses a change to the loss after the Trainer was made."""
    return (
        f"The Trainer takes the usual loss over next tokens in chunks, but since it was made {reason}. "
        "Make that change before you make the Trainer."
    )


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
    """Returns each transformers model within this one, with the loss function that it has now."""
    owners = [LossOwner(module) for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [(owner, owner.loss_function) for owner in owners]
