"""Saves and restores the Python state that a module's `forward` can change.

That is its attributes and unsaved buffers, the globals and closure variables that its code names, and what those hold:
containers, tensors, random generators, and objects of the user's own classes. Parameters and saved buffers are the
chain's concern.
"""

import contextlib
import dis
import functools
import inspect
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import CellType, CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.model.tracing.custom import is_custom
from framework.ops.torch_private import CALL, own_buffers, tree_leaves, unsaved_buffers, version_of

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
MISSING = object()  # the value of a key that a dict lacks

_ATOMS = (bool, int, float, str, bytes, type(None))
# transformers notes that it has hooked a model to collect hidden states. Undoing the note would double the hooks.
_MODULE_KEYS = frozenset(vars(nn.Module())) | {"forward", CALL, "__reduce_ex__", "_output_capturing_hooks_installed"}
_DEPTH = 4  # of containers, objects and calls within each other
_MOST_VISITED = 256  # items of a container. Of a larger one, only the membership is saved
_MOST_SAVED = 1 << 16  # items of a container or an array. A larger one is taken for data, and is not saved
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclass(frozen=True)
class Saved:
    """The value of one key of a dict, or the whole contents of any other holder."""

    name: str  # of the attribute or variable that leads to the holder
    holder: Any
    key: Any
    value: Any

    @property
    def place(self) -> tuple[int, Any]:
        """What identifies the saved key or holder, whatever its value."""
        return id(self.holder), self.key

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors in the saved value, unless that is a random generator's state."""
        if isinstance(self.holder, GENERATORS):
            return []
        return [leaf for leaf in tree_leaves(self.value) if isinstance(leaf, Tensor)]

    def current(self) -> "Saved":
        """Saves the same place again, as it is now."""
        value = self.holder.get(self.key, MISSING) if isinstance(self.holder, dict) else _contents(self.holder)
        return replace(self, value=value)

    def restore(self) -> None:
        """Puts the saved value back in its place."""
        if not isinstance(self.holder, dict):
            _fill(self.holder, self.value)
        elif self.value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = self.value

    def restore_over(self, other: "Saved") -> None:
        """Restores the value, unless the place has changed since `other` was saved. Nothing waits for the GPU."""
        if isinstance(self.holder, Tensor):
            self.holder.data.copy_(torch.where(self.holder == other.value, self.value, self.holder))
        elif _same(other.value, self.current().value, self.holder):
            self.restore()


@dataclass
class Scope:
    """Where some code can keep state."""

    modules: dict[str, nn.Module] = field(default_factory=dict)
    variables: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # globals, each with its namespace
    objects: list[tuple[str, Any]] = field(default_factory=list)  # closure cells, callable objects and the like
    code: set[CodeType] = field(default_factory=set)  # of the user's functions among them

    def reads(self, attribute: str) -> bool:
        """Whether the code may read an attribute of that name, on any line that does not also set it."""
        return any(_reads(code, attribute) for code in self.code)

    def add_code(self, code: Any, owner: type | None = None, depth: int = _DEPTH) -> None:
        """Adds the variables that a callable names, and those of the user's functions that it names in turn."""
        if isinstance(code, functools.partial):
            self.objects.append(("an argument of a partial", (*code.args, *code.keywords.values())))
            self.add_code(code.func, owner, depth)
        elif inspect.ismethod(code):
            self.objects.append((type(code.__self__).__name__, code.__self__))
            self.add_code(code.__func__, type(code.__self__), depth)
        elif inspect.isfunction(code):
            self._add_function(code, owner, depth)
        elif is_custom(code):
            self.objects.append((type(code).__name__, vars(code) if isinstance(code, nn.Module) else code))
            self.add_code(code.forward if isinstance(code, nn.Module) else code.__call__, type(code), depth)

    def _add_function(self, function: Any, owner: type | None, depth: int) -> None:
        called = [function.__wrapped__] if hasattr(function, "__wrapped__") else []
        if is_custom(function):
            self.code.add(function.__code__)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self.objects.append((name, cell))
                called += _contents(cell)
            for name in _names(function.__code__):
                value = function.__globals__.get(name, MISSING)
                if value is not MISSING and not isinstance(value, ModuleType | type) and not inspect.isroutine(value):
                    self.variables.append((name, function.__globals__))
                member = inspect.getattr_static(owner, name, None) if owner else None
                if isinstance(member, (list, dict, *GENERATORS)):
                    self.objects.append((name, member))
                called += [value, *_methods(owner, name)]
        for other in called if depth else ():
            if inspect.isfunction(other) and other is not function and _is_own(other):
                self._add_function(other, owner, depth - 1)


class Snapshot:
    """The state of a scope at one moment, from which later changes can be found and undone."""

    def __init__(self, scope: Scope, copied: Callable[[str, Tensor], bool], buffers: bool = True) -> None:
        """`copied` says which tensors to copy. A write to any other is noticed, but cannot be undone."""
        self._copied = copied
        self._seen: set[int] = set()
        self._tables: list[tuple[str, dict[Any, Any], dict[Any, Any], Collection[str] | None]] = []
        self._others: list[Saved] = []
        self._tensors: list[tuple[Saved, int]] = []
        for name, module in scope.modules.items():
            self._visit_module_table(name, vars(module), _MODULE_KEYS)
            if buffers and unsaved_buffers(module):
                stored = own_buffers(module).keys() - unsaved_buffers(module)
                self._visit_module_table(name, own_buffers(module), stored)
        for name, namespace in scope.variables:
            self._others.append(Saved(name, namespace, name, namespace.get(name, MISSING)))
            self._visit(name, namespace.get(name), _DEPTH)
        for name, value in scope.objects:
            self._visit(name, value, _DEPTH)

    @property
    def tensors(self) -> list[Tensor]:
        return [saved.holder for saved, _ in self._tensors]

    def changes(self, written: Callable[[Saved], bool] = lambda saved: False) -> list[Saved]:
        """Returns the earlier values of what has changed since the snapshot.

        `written` says which other tensors count as changed, since a tensor's version misses some writes.
        """
        found = [saved for saved in self._others if not _same(saved.value, saved.current().value, saved.holder)]
        found += [saved for saved, version in self._tensors if version_of(saved.holder) != version or written(saved)]
        for name, table, then, ignored in self._tables:
            if len(table) == len(then) and all(map(operator.is_, table.values(), then.values())):
                continue
            for key in {**then, **table}:
                value = then.get(key, MISSING)
                if key not in (ignored or ()) and not _same(value, table.get(key, MISSING), table):
                    found.append(Saved(name if ignored is None else _joined(name, key), table, key, value))
        return found

    def _visit_module_table(self, name: str, table: dict[str, Any], ignored: Collection[str]) -> None:
        self._seen.add(id(table))
        self._tables.append((name, table, dict(table), ignored))
        for key in sorted(table.keys() - ignored):
            if not isinstance(table[key], _ATOMS):
                self._visit(_joined(name, key), table[key], _DEPTH)

    def _visit(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, _ATOMS) or id(value) in self._seen or depth < 0:
            return
        self._seen.add(id(value))
        held: Collection[Any] = ()
        if type(value) is Tensor:
            if not (value.is_inference() or value.is_meta) and value.layout == torch.strided:
                copy = _contents(value) if self._copied(name, value) else None
                self._tensors.append((Saved(name, value, None, copy), version_of(value)))
        elif isinstance(value, dict):
            if len(value) <= _MOST_SAVED:
                self._tables.append((name, value, dict(value), None))
                held = value.values()
        elif isinstance(value, tuple):
            held = value
        elif _has_contents(value):
            saved = Saved(name, value, None, _contents(value))
            self._others.append(saved)
            held = saved.value if isinstance(saved.value, list) else ()
        elif isinstance(value, SimpleNamespace) or (_is_own(type(value)) and not isinstance(value, nn.Module)):
            held = [getattr(value, "__dict__", None)]
        if len(held) <= _MOST_VISITED:
            for item in held:
                self._visit(name, item, depth - 1)


def restore(changes: Iterable[Saved]) -> None:
    for saved in changes:
        saved.restore()


def _has_contents(value: Any) -> bool:
    if isinstance(value, list | set | deque):
        return len(value) <= _MOST_SAVED
    if isinstance(value, np.ndarray):
        return value.size <= _MOST_SAVED and value.dtype != object
    seeded_anyway = value is torch.default_generator or isinstance(value, random.SystemRandom)
    return isinstance(value, (CellType, *GENERATORS)) and not seeded_anyway


def _contents(holder: Any) -> Any:
    """Copies what a holder contains, in the form that `_fill` puts back."""
    match holder:
        case Tensor():
            return holder.detach().clone()
        case np.ndarray():
            return holder.copy()
        case torch.Generator() | np.random.RandomState():
            return holder.get_state()
        case np.random.Generator():
            return holder.bit_generator.state
        case random.Random():
            return holder.getstate()
        case CellType():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                return [holder.cell_contents]
            return []
    return list(holder)


def _fill(holder: Any, contents: Any) -> None:
    match holder:
        case Tensor():
            if contents is not None:
                holder.data.copy_(contents)  # with no new version, since a kept graph may have saved the tensor
        case np.ndarray():
            holder[...] = contents
        case torch.Generator() | np.random.RandomState():
            holder.set_state(contents)
        case np.random.Generator():
            holder.bit_generator.state = contents
        case random.Random():
            holder.setstate(contents)
        case CellType():
            for value in contents:
                holder.cell_contents = value
        case _:
            holder.clear()
            if isinstance(holder, set):
                holder.update(contents)
            else:
                holder.extend(contents)


def _same(then: Any, now: Any, holder: Any) -> bool:
    """Compares two saved values without reading any tensor's elements, which would wait for the GPU."""
    if isinstance(holder, dict):
        return then is now or (type(then) is type(now) and isinstance(then, _ATOMS) and then == now)
    if isinstance(holder, random.Random):
        return then == now
    if isinstance(holder, np.ndarray):
        return then.tobytes() == now.tobytes()
    if isinstance(holder, GENERATORS):
        return all(map(np.array_equal, tree_leaves(then), tree_leaves(now)))
    return len(then) == len(now) and all(map(operator.is_, then, now))


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that the code names, in its comprehensions and inner functions too."""
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return list(dict.fromkeys([*code.co_names, *inner]))


def _methods(owner: type | None, name: str) -> list[Any]:
    """What that name may call in a class, also through `super()`, a property or a static method."""
    members = [vars(base)[name] for base in (owner.__mro__ if owner else ()) if name in vars(base)]
    plain = [member.__func__ if isinstance(member, staticmethod | classmethod) else member for member in members]
    return [member.fget if isinstance(member, property) else member for member in plain]


def _reads(code: CodeType, attribute: str) -> bool:
    """Whether the code, or any code within it, names the attribute on a line that does not also set it."""
    uses = [op for op in dis.get_instructions(code) if isinstance(op.argval, str) and op.argval == attribute]
    lines = {op.positions.lineno for op in uses if op.positions}
    setting_lines = {op.positions.lineno for op in uses if op.positions and op.opname == "STORE_ATTR"}
    if lines - setting_lines:
        return True
    return any(_reads(constant, attribute) for constant in code.co_consts if isinstance(constant, CodeType))


def _is_own(code: Any) -> bool:
    """Whether a class or function is the user's. An installed library's state, such as a logger's, is left alone."""
    return _is_own_module(code.__module__) and is_custom(code)


@functools.cache
def _is_own_module(name: str | None) -> bool:
    if (name or "").partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(name or ""), "__file__", None) or ""
    return not file.startswith(_INSTALLED)


def _joined(module: str, key: str) -> str:
    return f"{module}.{key}" if module else key


def scope_of(modules: Mapping[str, nn.Module], code: Iterable[Any]) -> Scope:
    """Returns the scope of these modules' attributes, and of the variables that these callables name."""
    scope = Scope(dict(modules))
    for function in code:
        scope.add_code(function)
    # The blocks of a layer often share their code.
    scope.variables = list({(name, id(space)): (name, space) for name, space in scope.variables}.values())
    scope.objects = list({id(value): (name, value) for name, value in scope.objects}.values())
    return scope
