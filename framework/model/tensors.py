"""Replaces a module's parameters and buffers by name, keeping tied ones tied."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from framework.ops.torch_private import own_buffers, own_parameters, unsaved_buffers


def named_tensors(module: nn.Module, tied_too: bool = False) -> dict[str, Tensor]:
    """Returns the parameters and buffers by name. With `tied_too`, a tied one appears under each of its names."""
    parameters = module.named_parameters(remove_duplicate=not tied_too)
    return dict(itertools.chain(parameters, module.named_buffers(remove_duplicate=not tied_too)))


def aliases(module: nn.Module) -> dict[str, list[str]]:
    """Returns all the names of each parameter and buffer, under its first name."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, tensor in named_tensors(module, tied_too=True).items():
        names[id(tensor)].append(name)
    return {group[0]: group for group in names.values()}


def install(module: nn.Module, tensors: Mapping[str, Tensor], names: Mapping[str, list[str]] | None = None) -> None:
    """Replaces tensors for good, under all their tied names. `names` is `aliases(module)`, if the caller has it."""
    names = names or aliases(module)
    for name, tensor in tensors.items():
        table, key = _entry(module, name)
        if isinstance(table[key], nn.Parameter):
            tensor = nn.Parameter(tensor.detach(), table[key].requires_grad)
        for alias in names[name]:
            table, key = _entry(module, alias)
            table[key] = tensor


class Substitution:
    """Tensors that can be swapped into a module under exactly these names, and out again.

    The places are found once, so each use is quick.
    """

    def __init__(self, module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        self._entries = [_entry(module, name) for name in tensors]
        self._tensors = list(tensors.values())

    def swap(self) -> None:
        """Exchanges the tensors with those that the module has, so a second call undoes the first."""
        tensors, self._tensors = self._tensors, [table[key] for table, key in self._entries]
        for (table, key), tensor in zip(self._entries, tensors, strict=True):
            table[key] = tensor

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Swaps the tensors in for the length of a `with` block."""
        self.swap()
        try:
            yield
        finally:
            self.swap()


def substituted(module: nn.Module, tensors: Mapping[str, Tensor]) -> contextlib.AbstractContextManager[None]:
    """Swaps tensors into a module for the length of a `with` block, under exactly these names."""
    return Substitution(module, tensors).applied()


@contextlib.contextmanager
def caches_restored(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Restores afterwards the attributes and unsaved buffers that the code inside the `with` replaces."""
    saved = [
        (module, dict(vars(module)), {key: own_buffers(module)[key] for key in unsaved_buffers(module)})
        for module in modules
    ]
    try:
        yield
    finally:
        for module, attributes, buffers in saved:
            vars(module).update(attributes)
            own_buffers(module).update(buffers)


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Puts the model in training or evaluation mode for a while. Afterwards each submodule has its own mode again."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.train(training)
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _entry(module: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """Returns the dict that holds the named parameter or buffer, and its key there."""
    path, _, key = name.rpartition(".")
    owner = module.get_submodule(path)
    table = own_parameters(owner) if key in own_parameters(owner) else own_buffers(owner)
    return table, key
