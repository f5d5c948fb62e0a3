"""Stand-ins for the blocks and weights that are elsewhere, so that a model's own `forward` can run in parts.

A block is a module, and can be called alone. The stem and the head are not: they are whatever `forward` does before the
first block and after the last. So the chain calls the whole `forward` in three ways, with a function
standing in for each block (`standing_in`), and zeros for the weights that the call does not need (`Absent`):

    time in forward -->   stem            block 1         ...   block N            head

    side arguments        on zeros        notes its       ...   notes its own,     (not reached)
                                          arguments             raises Reached

    the stem              real weights    takes its input,                         (not reached)
                                          raises Reached

    the head              on zeros        passes a        ...   returns the real   real weights
                                          dummy on              hidden state

The first call gives the masks and rotary tables with which the real blocks then run, one by one, outside `forward`. It
needs no weights, so every rank makes it, and they need not travel between ranks. The second gives the first
block's input, and is repeated for the stem's backward pass. The third gives the model's output, so a final norm, a
scale or a soft cap is the model's own code. A language model repeats it for each chunk of tokens.

This is right only if the model is a chain, which `probe.py` checks. If its blocks take more from the stem or from each
other than one hidden state, the same three calls are traced (`wiring/tracer.py`). `replay.py` hides the repeated calls
from a `forward` that changes Python state.
"""

import contextlib
import inspect
import itertools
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
    """Replaces an empty dict in which a plain chain's blocks may leave things that no later one reads.

    It drops writes and refuses reads.
    """

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __getitem__(self, key: Any) -> Any:
        raise LookupError("a block has begun to read what an earlier one left for it, which none did on the example")


_UNREAD = Unread()
_DATA = Tensor.data.__get__  # type: ignore[attr-defined, unused-ignore]
_CLAMPS = (Tensor.clamp_, Tensor.clip_, Tensor.clamp_min_, Tensor.clamp_max_)
_ENTRIES = ("forward", CALL)  # a model may call a block either way


class Reached(Exception):
    """Leaves the model's `forward` once the wanted part has run."""


def call_model(model: Any, input_ids: Tensor, **inputs: Any) -> Any:
    """Calls a language model with no router logits, which stand-ins cannot give, and by default no cache."""
    unasked = {"output_router_logits": False} if asks_for_router_logits(model) else {}
    return model(input_ids=input_ids, **{"use_cache": False, **unasked, **inputs})


def asks_for_router_logits(model: Any) -> bool:
    """Whether the model's config sets `output_router_logits`."""
    configs = (model.config, model.config.get_text_config())
    return any(getattr(config, "output_router_logits", False) for config in configs)


def hidden_state(result: Any) -> Tensor:
    """Takes the hidden state from what a block returns: a tensor, or a tuple that starts with one."""
    return result if isinstance(result, Tensor) else result[0]


def as_result(extras: int | None, hidden: Tensor) -> Any:
    """Wraps a hidden state in the form that a block returns: bare, or in a tuple with so many more values."""
    return hidden if extras is None else (hidden, *[None] * extras)


def with_unread(side: Side) -> Side:
    """Replaces each empty dict among the side arguments, so that nothing piles up in it."""

    def passed(value: Any) -> Any:
        return _UNREAD if isinstance(value, MutableMapping) and not value else value

    return Side(tuple(map(passed, side.args)), {key: passed(value) for key, value in side.kwargs.items()})


@contextlib.contextmanager
def standing_in(blocks: Sequence[nn.Module], stand_in: StandIn) -> Iterator[None]:
    """Calls `stand_in` in place of each block and its hooks. The modules stay, since models read their attributes.

    A block that is listed several times has its next index at each call.
    """
    indices: dict[nn.Module, list[int]] = {}
    for index, block in enumerate(blocks):
        indices.setdefault(block, []).append(index)
    try:
        for block, own in indices.items():
            _CallOverride(block, itertools.cycle(own), stand_in).enter()
        yield
    finally:
        for block in blocks:
            override = vars(block).get("forward")
            if isinstance(override, _CallOverride):
                override.leave()


def call_real_block(block: nn.Module, hidden: Tensor, side: Side) -> Any:
    """Calls the real block, from within the stand-in that has replaced it."""
    override = vars(block)["forward"]
    override.leave()
    try:
        return block(hidden, *side.args, **side.kwargs)
    finally:
        override.enter()


class _CallOverride:
    """Takes over the calls of one block, by shadowing its methods with attributes of the instance."""

    def __init__(self, block: nn.Module, indices: Iterator[int], stand_in: StandIn) -> None:
        self._block = block
        self._indices = indices
        self._stand_in = stand_in
        self._shadowed = {key: vars(block)[key] for key in _ENTRIES if key in vars(block)}

    def enter(self) -> None:
        vars(self._block).update(dict.fromkeys(_ENTRIES, self))

    def leave(self) -> None:
        for key in _ENTRIES:
            del vars(self._block)[key]
        vars(self._block).update(self._shadowed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.pop(self._hidden_keyword(kwargs))
        return self._stand_in(next(self._indices), hidden, Side(args[1:], kwargs))

    def _hidden_keyword(self, kwargs: dict[str, Any]) -> str:
        if "hidden_states" in kwargs:
            return "hidden_states"
        return list(inspect.signature(type(self._block).forward).parameters)[1]


class Absent(Tensor):
    """Zeros in place of a weight. They take no memory, and lookups and projections through them cost little."""

    used = False  # whether an operation has made a tensor from it
    only_gathered = True  # whether every such operation was an embedding's lookup
    overwritten = False  # whether the model has clamped it in place, which leaves it as it is
    owner: "Absent | None" = None  # the weight whose `data` it is

    @staticmethod
    def like(weight: Tensor, device: torch.device, requires_grad: bool = False, value: float = 0) -> "Absent":
        """Makes a stand-in of the weight's shape and dtype. A floating one is filled with `value`."""
        floating = weight.is_floating_point()
        element = torch.full((), value if floating else 0, dtype=weight.dtype, device=device)
        return make_subclass(Absent, element.expand(weight.shape), requires_grad and floating)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclasses_disabled():
            if func is functional.embedding and len(args) >= 2:
                result = args[1][0].repeat(*args[0].shape, 1)
            elif func is functional.linear and len(args) >= 2 and not kwargs:
                bias = args[2] if len(args) > 2 and args[2] is not None else 0
                result = args[0][..., :1] * args[1][:, 0] + bias
            elif func == _DATA:
                result = func(*args).as_subclass(Absent)
                result.owner = args[0]
            elif func in _CLAMPS and isinstance(args[0], Absent):
                result = args[0]
                (result if result.owner is None else result.owner).overwritten = True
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
