"""Changes how some modules are called for a while: hollow, under a checkpoint, or from memory.

Each shadows a module's `forward`, so its hooks still run. transformers collects a tower's hidden states with those.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from framework.ops.device import generator
from framework.ops.torch_private import tree_leaves, tree_map_only

Forward = Callable[..., Any]
Remembered = dict[str, tuple[Any, Tensor]]  # each module's result, and the random state that it left

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_WITH_WEIGHT = (functional.linear, functional.conv2d, functional.conv3d)


@contextlib.contextmanager
def shadowing(modules: Mapping[str, nn.Module], call: Callable[..., Any]) -> Iterator[None]:
    """Has each module run `call(name, its own forward, args, kwargs)`."""

    def through(name: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return call(name, forward, args, kwargs)

    earlier = {name: vars(module).get("forward") for name, module in modules.items()}
    try:
        for name, module in modules.items():
            vars(module)["forward"] = functools.partial(through, name, module.forward)
        yield
    finally:
        for name, module in modules.items():
            vars(module).pop("forward", None)
            if earlier[name]:
                vars(module)["forward"] = earlier[name]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@dataclass
class Work:
    """What a tower's blocks take for a forward pass."""

    flops: float = 0
    products: int = 0  # the bytes of the results of the matmuls that ran
    in_a_block: int = 0  # the most of those in one block
    block_inputs: int = 0  # the bytes that all blocks are given, which a backward pass keeps


class _Counting(TorchFunctionMode):
    """Counts the work of matmuls and attention, and skips the attention."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention and len(args) >= 3:
            query, key, value = args[:3]
            self._work.flops += 4 * query.numel() * key.shape[-2]
            return query[..., :1] * key[..., :1, :1, :1] * value[..., :1, :1, :]
        result = func(*args, **kwargs or {})
        if func in _WITH_WEIGHT + _PRODUCTS and len(args) >= 2:
            summed = args[0].shape[-1] if func in _PRODUCTS else args[1].shape[1:].numel()
            self._work.flops += 2 * result.numel() * summed
            self._work.products += result.nbytes
        return result


@contextlib.contextmanager
def hollow(blocks: Mapping[str, nn.Module]) -> Iterator[Work]:
    """Has a tower give the right shapes for almost no work, and meaningless values. Yields what the real one takes.

    Only the first block of each kind runs, and with no attention. The others repeat its result.
    """
    work = Work()
    known: dict[object, tuple[Any, float]] = {}

    def call(name: str, forward: Forward, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        block, given = blocks[name], tensors_in((args, kwargs))
        weights = [weight.detach() for weight in block.parameters()]  # by which a probe sees that they are used
        kind = type(block), *(tensor.shape for tensor in weights + given[:1])
        work.block_inputs += sum(tensor.nbytes for tensor in given[:1])
        if kind in known:
            work.flops += known[kind][1]
        else:
            flops, products = work.flops, work.products
            with _Counting(work):
                known[kind] = forward(*args, **kwargs), work.flops - flops
            work.in_a_block = max(work.in_a_block, work.products - products)
        return known[kind][0]

    with shadowing(blocks, call):
        yield work


def checkpointed(blocks: Mapping[str, nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Has each block keep only its inputs, and run again in the backward pass."""

    def call(name: str, forward: Forward, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # The tensors tell it which device's random state to keep.
        return checkpoint(lambda *_: forward(*args, **kwargs), *tensors_in((args, kwargs)), use_reentrant=False)

    return shadowing(blocks, call)


def remembering(
    modules: Mapping[str, nn.Module], results: Remembered, device: torch.device
) -> contextlib.AbstractContextManager[None]:
    """Notes the result of each module that is called once and needs no gradient. A noted module then does not run."""
    earlier, called = dict(results), set()

    def call(name: str, forward: Forward, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name in earlier:
            result, random_state = earlier[name]
            generator(device).set_state(random_state)
            return tree_map_only(Tensor, Tensor.clone, result)  # its caller may change it
        result = forward(*args, **kwargs)
        results.pop(name, None)
        if name not in called and not any(tensor.requires_grad for tensor in tensors_in(result)):
            results[name] = tree_map_only(Tensor, Tensor.clone, result), generator(device).get_state()
        called.add(name)
        return result

    return shadowing(modules, call)
