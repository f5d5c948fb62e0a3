"""Notices what a user has changed in a model's structure or hooks, quickly enough to look before every step."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from framework.errors import HeadraceError
from framework.model.tracing.custom import global_hook_tables, hook_tables
from framework.ops.torch_private import own_buffers, own_children, own_parameters


class _Form:
    """Remembers a module's class and buffers, to undo pruning or a parametrization for a while.

    Those put an attribute or a property in a parameter's place, and add buffers.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self._kind, self._buffers = module, type(module), set(own_buffers(module))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        module, kind = self.module, type(self.module)
        attributes = {key: vars(module).pop(key) for key in own_parameters(module) if key in vars(module)}
        buffers = {key: own_buffers(module).pop(key) for key in list(own_buffers(module)) if key not in self._buffers}
        module.__class__ = self._kind
        try:
            yield
        finally:
            module.__class__ = kind
            vars(module).update(attributes)
            own_buffers(module).update(buffers)


class ModuleTree:
    """Remembers a model's submodules, parameters and hooks as they were when the Trainer opened."""

    def __init__(self, model: nn.Module) -> None:
        modules = dict(model.named_modules())
        # Each module has two tables, of children and of parameters, so its name comes twice.
        self._names = [name for name in modules for _ in range(2)]
        self._tables: list[dict[str, Any]] = [
            table for module in modules.values() for table in (own_children(module), own_parameters(module))
        ]
        self._as_opened = [dict(table) for table in self._tables]
        self._forms = [_Form(module) for module in modules.values()]
        self._members = self._current_members()
        self._attributes = [vars(module) for module in modules.values()]
        self._hook_tables = global_hook_tables() + [table for each in modules.values() for table in hook_tables(each)]
        self._code = self._current_code()

    def require_unchanged(self) -> None:
        """Refuses a model in which a submodule or a parameter has been replaced, added or removed."""
        members = self._current_members()
        if len(members) == len(self._members) and all(map(operator.is_, members, self._members)):
            return
        for name, table, then in zip(self._names, self._tables, self._as_opened, strict=True):
            for key in {**then, **table}:
                if table.get(key) is not then.get(key):
                    raise HeadraceError(
                        f"{f'{name}.{key}'.removeprefix('.')} was replaced, added or removed while the Trainer is "
                        "open. Put it back, or close the Trainer, which keeps your change, and make a new one."
                    )

    def code_may_have_changed(self) -> bool:
        """Whether a hook or a `forward` may have come or gone since the last call."""
        then, self._code = self._code, self._current_code()
        return then != self._code

    @contextlib.contextmanager
    def as_opened(self) -> Iterator[None]:
        """Puts the original submodules and parameters back, for the length of a `with` block."""
        changed = [
            (table, then, dict(table))
            for table, then in zip(self._tables, self._as_opened, strict=True)
            if table.keys() != then.keys() or any(table[key] is not then[key] for key in then)
        ]
        for table, then, _ in changed:
            table.clear()
            table.update(then)
        altered = {id(table) for table, _, _ in changed}
        try:
            with contextlib.ExitStack() as stack:
                for form in self._forms:
                    if id(own_parameters(form.module)) in altered:
                        stack.enter_context(form.restored())
                yield
        finally:
            for table, _, now in changed:
                table.clear()
                table.update(now)

    def _current_members(self) -> list[Any]:
        return list(itertools.chain.from_iterable(table.values() for table in self._tables))

    def _current_code(self) -> object:
        forwards = [attributes.get("forward") for attributes in self._attributes]
        return RemovableHandle.next_id, sum(map(len, self._hook_tables)), forwards
