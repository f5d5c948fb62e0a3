"""Stand-ins for the blocks and weights that are elsewhere, so that a model's own `forward` can run in parts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import masking_utils


class Side(NamedTuple):
    """What a block is called with, beside the hidden state: masks, rotary tables, positions."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


StandIn = Callable[[int, Tensor, Side], Any]  # given a block's index and its arguments


class Unread:
    """In place of an empty table in which blocks may leave things for later ones. One that looks is no chain's."""

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __getitem__(self, key: Any) -> Any:
        raise LookupError("a block reads what an earlier one has left for it, such as shared keys and values")


_UNREAD = Unread()


class Reached(Exception):
    """Leaves the model's `forward` once the wanted part has run."""


def call_model(model: Any, input_ids: Tensor, **inputs: Any) -> Any:
    """Stand-ins have no router logits to give, whatever the config asks for."""
    unasked = {"output_router_logits": False} if asks_for_router_logits(model) else {}
    return model(input_ids=input_ids, use_cache=False, **unasked, **inputs)


def asks_for_router_logits(model: Any) -> bool:
    return any(
        getattr(config, "output_router_logits", False) for config in (model.config, model.config.get_text_config())
    )


def hidden_state(result: Any) -> Tensor:
    """Of what a block returns."""
    return result if isinstance(result, Tensor) else result[0]


@contextlib.contextmanager
def standing_in(blocks: Sequence[nn.Module], stand_in: StandIn) -> Iterator[None]:
    """Calls `stand_in` in place of each block. The modules stay, since models read their attributes."""

    def forward(index: int, /, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states")
        return stand_in(index, hidden, Side(args[1:], {key: _passed(value) for key, value in kwargs.items()}))

    try:
        for index, block in enumerate(blocks):
            vars(block)["forward"] = functools.partial(forward, index)
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)


def _passed(value: Any) -> Any:
    return _UNREAD if isinstance(value, MutableMapping) and not value else value


@contextlib.contextmanager
def masks_unread() -> Iterator[None]:
    """transformers looks for packed rows by reading a value from the device, which waits for all queued transfers."""
    original = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = original


class Absent(Tensor):
    """Zeros in place of a weight. They take no memory, and lookups and projections through them cost little."""

    used = False
    only_gathered = True

    @staticmethod
    def like(weight: Tensor, device: torch.device, requires_grad: bool = False) -> "Absent":
        zeros = torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)
        return Tensor._make_subclass(Absent, zeros, requires_grad and weight.is_floating_point())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.embedding and len(args) >= 2:
                result = args[1][0].repeat(*args[0].shape, 1)
            elif func is functional.linear and len(args) >= 2 and not kwargs:
                bias = args[2] if len(args) > 2 and args[2] is not None else 0
                result = args[0][..., :1] * args[1][:, 0] + bias
            elif func is Tensor.transpose:
                result = func(*args, **kwargs).as_subclass(Absent)
            elif func is torch._grouped_mm and args[0].ndim == 2 and kwargs.get("bias") is None:
                result = args[0][:, :1] * args[1][0, 0]
            else:
                result = func(*args, **kwargs)
        # Asking for a weight's dtype or shape is no use of it.
        if any(isinstance(leaf, Tensor) for leaf in torch.utils._pytree.tree_leaves(result)):
            for leaf in torch.utils._pytree.tree_leaves((args, kwargs)):
                if isinstance(leaf, Absent):
                    leaf.used = True
                    leaf.only_gathered &= func is functional.embedding and kwargs.get("max_norm") is None
        return result
