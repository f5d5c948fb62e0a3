"""Borrows a user's module. Its parameters make way for the store's, and come back trained."""

import contextlib
import copy
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import HeadraceError, require
from framework.model.tensors import aliases, named_tensors, substituted
from framework.model.tracing.probe import blocks_in
from framework.ops.torch_private import accumulation_hooks, gradient_hooks, is_compiled, own_children
from framework.trainer.borrowing.four_bit import Packing, four_bit_layers, require_streamable, streaming_attributes

_NORMS = nn.modules.batchnorm._NormBase  # their kernels want fp32 weights beside fp32 statistics
_TABLES = nn.Embedding, nn.EmbeddingBag
_borrowed_models = weakref.WeakSet[nn.Module]()


@dataclass(frozen=True)
class _Home:
    """Where a parameter's values lay. The memory lives on if the user has a view of it, such as a `state_dict`."""

    storage: "weakref.ref[torch.UntypedStorage]"
    offset: int
    stride: tuple[int, ...]
    dtype: torch.dtype
    span: range  # of addresses

    @staticmethod
    def of(tensor: Tensor) -> "_Home":
        storage = weakref.ref(tensor.untyped_storage())
        return _Home(storage, int(tensor.storage_offset()), tensor.stride(), tensor.dtype, _span(tensor))


class BorrowedModel:
    """Keeps a module's own tensors while the store has their values, and later fills them with the trained ones.

    The `Parameter` objects stay the same throughout, so the user's optimizer and other references remain valid.
    """

    def __init__(self, model: nn.Module) -> None:
        require(isinstance(model, nn.Module), f"The model is a {type(model).__name__}, and not a torch.nn.Module")
        self.model = model
        self.tensors = named_tensors(model)
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.aliases = aliases(model)
        require(model not in _borrowed_models, "Another Trainer has this model's weights. Close that one first.")
        require_streamable(model)
        _require_no_adapted_parameters(model)
        self.stored = list(model.state_dict())  # the keys of its state dict
        for name, tensor in self.tensors.items():
            empty = tensor.is_meta or nn.parameter.is_lazy(tensor)
            require(not empty, f"{name} has no values yet. Give a model that is in host memory.")
        require_no_gradient_hooks(self.tensors)
        compiled = any(is_compiled(part) for part in model.modules())
        require(not compiled, "The model is compiled. Give the plain one, and compile=True.")
        self._four_bit = {name: layer for name, layer in four_bit_layers(model).items() if name in self.parameters}
        self.packings = {name: Packing.of(self.parameters[name]) for name in self._four_bit}
        self.shapes = {name: weight.shape for name, weight in self.parameters.items()}
        self._emptied: set[str] = set()
        self._homes: dict[str, _Home] = {}  # of the trained parameters

    def require_trainable(self, trained: Collection[str]) -> None:
        """Refuses trained parameters that have sparse gradients, or share memory without being one `Parameter`."""
        first_at: dict[int, str] = {}
        for name, weight in self.parameters.items():
            if name in trained and weight.requires_grad and weight.numel():
                owner = self.model.get_submodule(name.rpartition(".")[0])
                sparse = weight.layout != torch.strided or (isinstance(owner, _TABLES) and owner.sparse)
                require(not sparse, f"{name} has sparse gradients, and the store's are dense. Set sparse=False.")
                other = first_at.setdefault(weight.data_ptr(), name)
                require(other == name, f"{name} and {other} share their memory. Tie them by making them one Parameter.")

    def by_alias(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Returns these of the module's own tensors, under all their tied names."""
        return {alias: self.tensors[name] for name in names for alias in self.aliases[name]}

    @contextlib.contextmanager
    def as_skeleton(self, trained: Collection[str], dtype: torch.dtype | None) -> Iterator[None]:
        """Swaps in parameters on the meta device, and copies of the buffers, for the length of a `with` block."""
        stand_ins = {name: self._stand_in(name, name in trained, dtype) for name in self.tensors}
        everything = {alias: stand_ins[name] for name, group in self.aliases.items() for alias in group}
        with contextlib.ExitStack() as stack:
            _borrowed_models.add(self.model)
            stack.callback(_borrowed_models.remove, self.model)
            stack.enter_context(substituted(self.model, everything))
            for layer in self._four_bit.values():
                # Evaluating it on such a CPU, inside `Trainer.weights`, would repack its weight and round its scales.
                _override(stack, layer, "support_avx512bf16_for_cpu", False)
            yield

    def outside(self, names: Collection[str]) -> dict[str, Tensor]:
        """Returns the parameters other than these, on the CPU."""
        return {name: weight.detach().cpu() for name, weight in self.parameters.items() if name not in names}

    def first_weights(self, names: Sequence[str]) -> Iterable[tuple[str, Tensor]]:
        """Returns the values that the store starts with: the module's own."""
        return ((name, self.for_store(name)) for name in names)

    def for_store(self, name: str) -> Tensor:
        """Returns the values of one of the module's own tensors. A 4-bit weight's are joined with its scales."""
        tensor = self.tensors[name]
        return self.packings[name].pack(tensor) if name in self.packings else tensor.detach()

    def empty(self, taken: Mapping[str, Tensor]) -> None:
        """Frees the memory of the parameters that the store holds without loss. They read as NaN meanwhile."""
        for name, stand_in in taken.items():
            parameter = self.parameters[name]
            parameter.grad = None
            if stand_in.requires_grad or stand_in.dtype == parameter.dtype or name in self.packings:
                if stand_in.requires_grad:
                    self._homes[name] = _Home.of(parameter)
                blank = parameter.new_full((), math.nan if parameter.is_floating_point() else 0)
                parameter.data = blank.expand(parameter.shape)
                self._emptied.add(name)

    def give_back(self, name: str, value: Tensor) -> None:
        """Puts a value into the module's own tensor, in its former memory if the user still has a view of that."""
        tensor, home = self.tensors[name], self._homes.get(name)
        if name in self.packings:
            self._give_back_packed(name, value)
        elif home and (storage := home.storage()) is not None:
            there = torch.empty(0, dtype=home.dtype, device=storage.device)
            tensor.data = there.set_(storage, home.offset, tensor.shape, home.stride).copy_(value)
        # A tensor that was only converted, and not changed, keeps its own precision.
        elif name in self._emptied or not torch.equal(tensor.to(value), value):
            tensor.data = value.to(tensor.device, tensor.dtype)

    def views_of(self, among: Callable[[], Iterable[Tensor]]) -> list[tuple[Tensor, list[str]]]:
        """Finds the tensors that view the former memory of emptied parameters, each with the names that it overlaps."""
        alive = [(name, storage) for name, home in self._homes.items() if (storage := home.storage()) is not None]
        by_storage = defaultdict(list)
        for name, storage in alive:
            by_storage[id(storage)].append(name)
        views = []
        for tensor in among() if alive else ():
            candidates = by_storage.get(id(tensor.untyped_storage()), ())
            if shared := [name for name in candidates if _overlap(self._homes[name].span, _span(tensor))]:
                views.append((tensor, shared))
        return views

    def state_dict(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Builds the module's state dict from `trained`, with its own values for what that lacks."""
        values = {
            name: trained[name] if name in trained else own.detach().cpu().clone() for name, own in self.tensors.items()
        }
        scales: dict[str, Tensor] = {}
        for name, packing in self.packings.items():
            packed = trained[name] if name in trained else self.for_store(name)
            values[name], state = packing.unpack(packed, self.tensors[name])
            parts = state.as_dict(packed=True)
            scales |= {f"{alias}.{key}": part for alias in self.aliases[name] for key, part in parts.items()}
        by_alias = scales | {alias: values[name] for name, group in self.aliases.items() for alias in group}
        return {key: by_alias[key] for key in self.stored if key in by_alias}

    def _give_back_packed(self, name: str, packed: Tensor) -> None:
        weight: Any = self.tensors[name]
        data, state = self.packings[name].unpack(packed, weight)
        state.to(weight.device)
        weight.data = data.to(weight.device)
        vars(weight.quant_state).update(vars(state))  # in place, since the layer refers to it too

    def _stand_in(self, name: str, trained: bool, dtype: torch.dtype | None) -> Tensor:
        if name in self.packings:
            blank = torch.empty(self.packings[name].shape, dtype=torch.uint8, device="meta")
            return nn.Parameter(blank, requires_grad=False)
        tensor, owner = self.tensors[name], self.model.get_submodule(name.rpartition(".")[0])
        # transformers chooses its buffers' dtypes itself, and keeps rotary tables in fp32.
        keeps = isinstance(owner, _NORMS) or (name not in self.parameters and hasattr(self.model, "config"))
        converted = dtype if tensor.is_floating_point() and (dtype == torch.float32 or not keeps) else None
        if name not in self.parameters:
            return tensor.detach().to("cpu", converted, copy=True)
        blank = torch.empty(tensor.shape, dtype=converted or tensor.dtype, device="meta")
        return nn.Parameter(blank, trained and tensor.requires_grad)


def require_no_gradient_hooks(tensors: Mapping[str, Tensor]) -> None:
    """Refuses tensors with gradient hooks, which would never run, since the engine differentiates other tensors."""
    for name, tensor in tensors.items():
        if gradient_hooks(tensor) or accumulation_hooks(tensor):
            raise HeadraceError(
                f"{name} has a gradient hook, which would never run. Remove it, and read or edit `.grad` in a hook "
                "from the optimizer's register_step_pre_hook."
            )


def _require_no_adapted_parameters(model: nn.Module) -> None:
    """Refuses peft's adapters on bare parameters, for which it replaces the parameter during every call."""
    for name, module in model.named_modules():
        require(
            not (type(module).__name__ == "ParamWrapper" and type(module).__module__.startswith("peft.")),
            f"peft's target_parameters replace a weight of {name} in every call, so it cannot be streamed. Adapt "
            "only linear layers, or train the experts' adapters on the command line, with lora.experts=true.",
        )


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def listed_blocks(model: nn.Module, path: str) -> list[str]:
    """Returns the names of the blocks in the list at `path`.

    An empty path means that the model is itself the list. Its blocks are then the members between the first that has
    weights and the last.
    """
    lists = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
    found = {name: module for name, module in model.named_modules() if isinstance(module, lists)}
    require(path in found, f"blocks is {path!r}, but the model's lists are: {', '.join(filter(None, list(found)[:8]))}")
    members, seen = own_children(found[path]), set[int]()
    for key, member in members.items():
        assert member is not None
        if id(member) in seen:
            require(
                not named_tensors(member), f"{path or 'The model'} holds one module twice, the second time as {key}"
            )
            members[key] = copy.copy(member)  # one activation is often used throughout
        seen.add(id(member))
    names = blocks_in(model, path)
    if not path:
        weighty = [at for at, name in enumerate(names) if list(model.get_submodule(name).parameters())] or [0]
        names = names[weighty[0] + 1 : weighty[-1]] or names[weighty[0] + 1 :] or names[-1:]
    require(names, f"{path or 'The model'} holds no block")
    return names


@contextlib.contextmanager
def without_shortcuts(model: nn.Module) -> Iterator[None]:
    """Turns off, for a while, the optimisations of libraries that would get in the engine's way."""
    with contextlib.ExitStack() as stack:
        override = functools.partial(_override, stack)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # it would move its weights out of the store
                override(module, "flatten_parameters", lambda: None)
            if isinstance(module, nn.TransformerEncoder):  # a nested hidden state has no shape
                override(module, "use_nested_tensor", False)
            if vars(module).get("gradient_checkpointing") is True:  # the placement settles what is recomputed
                override(module, "gradient_checkpointing", False)
            # With the `kernels` package, `train` would choose kernels anew, for the device of a weight that is away.
            if vars(module).get("_use_kernels") is True:
                override(module, "_use_kernels", False)
        for layer in four_bit_layers(model).values():
            for key, value in streaming_attributes(layer).items():
                override(layer, key, value)
        yield


def _override(stack: contextlib.ExitStack, module: nn.Module, key: str, value: Any) -> None:
    """Sets an attribute of a module until the stack closes."""
    own = vars(module)
    if key in own:
        stack.callback(own.update, {key: own[key]})
    else:
        stack.callback(own.pop, key)
    own[key] = value
