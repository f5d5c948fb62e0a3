"""Follows tensors through a model's `forward`, to find what each block takes from the stem and from earlier blocks.

Every tensor that a block returns, or leaves in a shared dict, gets a name. So does one that the stem makes from its
weights, by the first place where it is used. A value then travels from the layer that makes it to its last reader:

    layer             stem      block 0     block 1     block 2     head
    hidden state        o-------->  o-------->  o-------->  o-------->
    its embedding       o--------------------------------->             per-layer embeddings, one for each block
    keys and values                 o---------->---------->             its gradient is the sum over both readers

What `forward` computes from a block's results before it calls the next block is *glue*. That is noted operation by
operation, and repeated by the layer that it follows. What it computes from the stem's values alone belongs to the stem.

The probe traces its trial with real blocks. After that each micro-batch is traced with zeros in their place, since it
has shapes of its own, and may skip blocks. That needs no weights, so every rank does it and finds the same layout.
`tracers.py` has a subclass for each of these calls.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from framework.model.tracing.standins import Side
from framework.model.tracing.structure import NotAChain, Pattern, Traits
from framework.model.wiring.arguments import by_argument, leaves, mapped, narrowed, with_arguments
from framework.model.wiring.packing import Spec
from framework.model.wiring.shapes import outline
from framework.model.wiring.steps import Glue, Input, LayerStep, output_name
from framework.ops.torch_private import tree_leaves, version_of

# Gives a block's result, and the values of its `writes`.
RunBlock = Callable[[int, Tensor, Side], tuple[Any, list[Any]]]

DESCRIBING = {"__get__", "__len__", "__hash__", "size", "dim", "ndimension", "numel", "nelement", "stride", "type"}
DESCRIBING |= {"element_size", "get_device", "is_contiguous", "is_floating_point", "is_complex"}
_LIKE_ANOTHER = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_SELECTING = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"})


class Tracer(TorchFunctionMode):
    """One call of the model, inside `with tracer.following():` and with `tracer.block` standing in for the blocks."""

    def __init__(self, run_block: RunBlock, traits: Sequence[Traits], pattern: Pattern | None) -> None:
        """Without a pattern it is the probe's, for which what needs a gradient comes from the stem's weights."""
        super().__init__()
        self.steps: dict[int, LayerStep] = {}  # of the blocks that were called
        self.specs: dict[str, Spec] = {}
        self.faults: list[str] = []  # why the layers could not repeat this call
        self.looks: list[str] = []  # at the values of blocks' results, which are zeros in all calls but the probe's
        self.carried: set[str] = set()  # the places at which values of the stem were seen
        self._run_block = run_block
        self._traits = traits
        self._pattern = pattern
        self._names = WeakIdKeyDictionary()  # of tensors, each with the version that it was given for
        self._of_stem: set[str] = set()
        self._selections: set[str] = set()  # values whose sizes depend on blocks' results
        self._new_faults: list[str] = []  # these count once another block is called, since they may be the head's
        self._new_looks: list[str] = []
        self._last = -1
        self._is_busy = False
        self._modes: tuple[bool, bool] = (False, False)
        self._exits = contextlib.ExitStack()

    def following(self) -> contextlib.AbstractContextManager[Any]:
        """Returns the context for the model's call. Operations are watched only from the first block on."""
        return self._exits

    def name_of(self, tensor: Any) -> str | None:
        return self._names.get(tensor, (None,))[0] if isinstance(tensor, Tensor) else None

    def all_steps(self, count: int) -> list[LayerStep]:
        """Returns a step for each of `count` blocks. What followed the last call is the head, and is left out."""
        if not self.steps:
            raise NotAChain("it calls none of its blocks")
        last = self.steps[self._last]
        steps = self.steps | {self._last: replace(last, glue=[])}
        return [steps.get(index, LayerStep()) for index in range(count)]

    def block(self, index: int, hidden: Tensor, side: Side) -> Any:
        """Stands in for a block: notes what it is given, and names what it gives."""
        if index <= self._last:
            raise NotAChain(f"it calls block {index} out of turn")
        if not self.steps:
            self._modes = _modes(hidden)
            self._exits.enter_context(self)
        self.faults += self._new_faults
        self.looks += self._new_looks
        self._new_faults, self._new_looks = [], []
        self._last, self._is_busy = index, True
        try:
            return self._block(index, hidden, side)
        finally:
            self._is_busy = False

    def found_in_stem(self, place: str, tensor: Tensor) -> None:
        """Is told of each tensor that a block or the glue is given, and that no block has had a part in."""

    def operands(self, function: Callable[..., Any], arguments: Side) -> Side:
        """Returns the arguments to run an operation with. It may raise `Reached` instead."""
        return arguments

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_busy:
            return func(*args, **(kwargs or {}))
        arguments = self.operands(func, Side(args, kwargs or {}))
        name = getattr(func, "__name__", "")
        if not any(map(self.is_from_block, leaves(read_by(name, arguments)))):
            return func(*arguments.args, **arguments.kwargs)
        return self._glue(func, name, arguments)

    def is_from_block(self, leaf: Any) -> bool:
        name = self.name_of(leaf)
        return name is not None and name not in self._of_stem

    def _block(self, index: int, hidden: Tensor, side: Side) -> Any:
        result, written = self._run_block(index, hidden, side)
        traits = self._traits[index]
        inputs = [self._named(hidden, f"the input of block {index}", self.faults)]
        own = narrowed(side, traits)
        templates = {
            argument: self._template(value, f"argument {argument} of block {index}", inputs)
            for argument, value in by_argument(own).items()
        }
        shared = by_argument(side)
        for (argument, key), value in zip(traits.writes, written, strict=False):
            shared[argument][key] = value
        given = {at: leaf for at, leaf in enumerate(leaves((result, written))) if isinstance(leaf, Tensor)}
        outputs = {at: self._name(tensor, output_name(index, at)) for at, tensor in given.items()}
        self.steps[index] = LayerStep(
            with_arguments(own, templates), inputs, outputs, outline=outline((result, written))
        )
        return result

    def _template(self, value: Any, argument: str, inputs: list[str]) -> Any:
        """Returns a block's argument with marks for its carried tensors, whose names it adds to `inputs`."""
        places = (f"part {number} of {argument}" for number, _ in enumerate(leaves(value)))

        def mark(leaf: Any) -> Any:
            place = next(places)
            if not isinstance(leaf, Tensor):
                if any(self._is_carried(part, "") for part in tree_leaves(leaf) if isinstance(part, Tensor)):
                    raise NotAChain(f"{argument} holds another layer's tensor in a {type(leaf).__name__}")
                return leaf
            if not self._is_carried(leaf, place):
                return leaf
            name = self._named(leaf, place, self.faults)
            if name not in inputs:
                inputs.append(name)
            return Input(inputs.index(name))

        return mapped(value, mark)

    def _is_carried(self, tensor: Tensor, place: str) -> bool:
        return tensor in self._names or (place in self._pattern.carried if self._pattern else tensor.requires_grad)

    def _glue(self, function: Callable[..., Any], kind: str, arguments: Side) -> Any:
        """Runs an operation on a block's results, and notes it."""
        tensors = list({id(leaf): leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)}.values())
        versions = [version_of(tensor) for tensor in tensors]
        glue = self.steps[self._last].glue
        label = f"{kind}, operation {len(glue)} after block {self._last}"
        faults: list[str] = []
        inputs = [self._named(tensor, f"operand {at} of {label}", faults) for at, tensor in enumerate(tensors)]
        result = function(*arguments.args, **arguments.kwargs)

        changed = tuple(at for at, tensor in enumerate(tensors) if version_of(tensor) != versions[at])
        positions = {id(tensor): at for at, tensor in enumerate(tensors)}
        results = tree_leaves(result)
        new = {at: leaf for at, leaf in enumerate(results) if isinstance(leaf, Tensor) and id(leaf) not in positions}
        new |= {len(results) + number: tensors[at] for number, at in enumerate(changed)}
        if not new:
            counts = inputs[0] in self._selections and type(result) in (int, torch.Size) and kind != "dim"
            if counts or (kind not in DESCRIBING and not isinstance(result, Tensor)):
                self._new_looks.append(f"it calls {kind} on a result of block {self._last}, before the next block")
            return result
        self._new_faults += faults
        template = mapped(arguments, lambda leaf: Input(positions[id(leaf)]) if isinstance(leaf, Tensor) else leaf)
        outputs = {at: self._name(tensor, f"result {at} of {label}") for at, tensor in new.items()}
        by_mask = kind == "__getitem__" and any(t.dtype == torch.bool and self.is_from_block(t) for t in tensors[1:])
        if by_mask or kind in _SELECTING or (kind == "where" and len(tensors) == 1 and isinstance(result, tuple)):
            self._selections.update(outputs.values())
        glue.append(Glue(function, template, inputs, outputs, changed, self._fault(kind, tensors[0])))
        return result

    def _fault(self, kind: str, operand: Tensor) -> str:
        """Says why an operation that runs just now could not be repeated as glue, or returns ""."""
        if self._pattern and (self._last, kind) not in self._pattern.glue:
            return f"computes ({kind}), which it did not do on the example"
        if _modes(operand) != self._modes:
            return f"computes ({kind}) under no_grad or autocast, or in an autograd function of its own"
        return ""

    def _named(self, tensor: Tensor, place: str, faults: list[str]) -> str:
        """Returns the name of a tensor that is being used. One that has none is the stem's, and is called `place`."""
        if tensor not in self._names:
            self._of_stem.add(self._name(tensor, place))
        name, version = self._names[tensor]
        if version != version_of(tensor):
            faults.append(f"it overwrites {name} between blocks, through a view or after a block has read it")
        if name in self._of_stem:
            self.carried.add(place)
            self.found_in_stem(place, tensor)
        return name

    def _name(self, tensor: Tensor, name: str) -> str:
        self._names[tensor] = name, version_of(tensor)
        self.specs[name] = Spec.of(tensor)
        return name


def read_by(kind: str, arguments: Side) -> Any:
    """Returns the arguments whose values an operation reads, without those that give only a shape or a dtype."""
    if kind.startswith("new_") or kind.endswith("_like"):
        return arguments.args[1:], arguments.kwargs
    return arguments.args[:1] if kind in _LIKE_ANOTHER else arguments


def _modes(tensor: Tensor) -> tuple[bool, bool]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled(tensor.device.type)
