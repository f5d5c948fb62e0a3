"""Stand-ins for the blocks and weights that are elsewhere, so that a model's own `forward` can run in parts."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework.ops.torch_private import CALL, grouped_mm, make_subclass, subclasses_disabled, tree_leaves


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
_ENTRIES = ("forward", CALL)  # a model may call a block either way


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
    """Calls `stand_in` in place of each block and its hooks. The modules stay, since models read their attributes."""
    try:
        for index, block in enumerate(blocks):
            _Double(block, index, stand_in).enter()
        yield
    finally:
        for block in blocks:
            if isinstance(double := vars(block).get("forward"), _Double):
                double.leave()


def in_person(block: nn.Module, hidden: Tensor, side: Side) -> Any:
    """For a stand-in that calls the block itself."""
    (double := vars(block)["forward"]).leave()
    try:
        return block(hidden, *side.args, **side.kwargs)
    finally:
        double.enter()


class _Double:
    def __init__(self, block: nn.Module, index: int, stand_in: StandIn) -> None:
        self._block, self._index, self._stand_in = block, index, stand_in
        self._own = {key: vars(block)[key] for key in _ENTRIES if key in vars(block)}

    def enter(self) -> None:
        vars(self._block).update(dict.fromkeys(_ENTRIES, self))

    def leave(self) -> None:
        for key in _ENTRIES:
            del vars(self._block)[key]
        vars(self._block).update(self._own)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop("hidden_states" if "hidden_states" in kwargs else self._first_name())
        return self._stand_in(self._index, hidden, Side(args[1:], {key: _passed(at) for key, at in kwargs.items()}))

    def _first_name(self) -> str:
        return list(inspect.signature(type(self._block).forward).parameters)[1]


def _passed(value: Any) -> Any:
    return _UNREAD if isinstance(value, MutableMapping) and not value else value


class Absent(Tensor):
    """Zeros in place of a weight. They take no memory, and lookups and projections through them cost little."""

    used = False
    only_gathered = True

    @staticmethod
    def like(weight: Tensor, device: torch.device, requires_grad: bool = False, value: float = 0) -> "Absent":
        zeros = torch.full((), value if weight.is_floating_point() else 0, dtype=weight.dtype, device=device).expand(
            weight.shape
        )
        return make_subclass(Absent, zeros, requires_grad and weight.is_floating_point())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclasses_disabled():
            if func is functional.embedding and len(args) >= 2:
                result = args[1][0].repeat(*args[0].shape, 1)
            elif func is functional.linear and len(args) >= 2 and not kwargs:
                bias = args[2] if len(args) > 2 and args[2] is not None else 0
                result = args[0][..., :1] * args[1][:, 0] + bias
            elif func is Tensor.transpose:
                result = func(*args, **kwargs).as_subclass(Absent)
            elif func is grouped_mm and args[0].ndim == 2 and kwargs.get("bias") is None:
                result = args[0][:, :1] * args[1][0, 0]
            else:
                result = func(*args, **kwargs)
        # Asking for a weight's dtype or shape is no use of it.
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, Absent):
                    leaf.used = True
                    leaf.only_gathered &= func is functional.embedding and kwargs.get("max_norm") is None
        return result
