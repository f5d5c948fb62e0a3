"""Lets a user read and edit a model's weights while a Trainer holds them.

The model is in one of three states:

    driven    inside the Trainer's methods    it holds the engine's tensors, which are views of the store and slots
    resting   between those calls             it holds the user's own parameters, guarded and without values
    open      inside `Trainer.weights`        it is an ordinary module

A parameter is *fetched* when it gets a copy of its master weights: all at once as the model opens, or on one rank
whenever something touches it. The Trainer's next call writes any edits back to the store, and frees the copies.
"""

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from framework.engine.engine import Engine
from framework.errors import HeadraceError, require, warn_once
from framework.model.tensors import Substitution
from framework.model.tracing.standins import Absent
from framework.trainer.batches import digest
from framework.trainer.borrowing.borrowed_model import BorrowedModel, without_shortcuts
from framework.trainer.borrowing.guarded import guard, tensors_in_memory, unguard
from framework.trainer.borrowing.tree import ModuleTree

_THE_WAY = "inside `with trainer.weights():`, which every rank enters"


@dataclass(frozen=True)
class StepGradients:
    """Describes the gradients of the step whose optimizer hooks are running."""

    names: set[str]  # of the parameters that have one
    clip: float  # the factor that the store's still lack


class Access:
    """Moves a model between the three states, and fetches and writes back its parameters."""

    def __init__(self, engine: Engine, borrowed: BorrowedModel, changing_buffers: Collection[str]) -> None:
        """Frees and guards the model's parameters, which leaves it resting."""
        self._engine, self._borrowed, self._model = engine, borrowed, borrowed.model
        self._weights = {name: borrowed.parameters[name] for name in engine.chain.parameters}
        self._trained = {name for name, weight in engine.chain.parameters.items() if weight.requires_grad}
        self._buffers = {name: tensor for name, tensor in borrowed.tensors.items() if name not in borrowed.parameters}
        # On several ranks, only one has the values of a buffer that training changes.
        self._distant = set(changing_buffers) if engine.world.size > 1 else set()
        self._handlers = {name: functools.partial(self._use_weight, name) for name in self._weights}
        self._fetched = dict(self._weights)
        self._views = weakref.WeakValueDictionary[int, Tensor]()  # the user's other tensors over a parameter's memory
        self._gradients: StepGradients | None = None
        self._driven = False
        self._open: Substitution | None = None  # of the user's own buffers
        self._guards = contextlib.ExitStack()  # of a model that is not open
        self._refusals = contextlib.ExitStack()  # among those
        self._own = Substitution(self._model, borrowed.by_alias([*borrowed.parameters, *self._distant]))
        self._own.swap()
        self._release()
        self._guard_model()
        self.tree = ModuleTree(self._model)

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        """Writes any edits back, and gives the model the engine's tensors.

        Any work of the engine's goes inside it. Every rank enters it.
        """
        with self.resting():
            with self._engine.world.together():
                self._require_intact()
            self._write_back()
            with self._with_engines_tensors():
                yield

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        """Lets an open model rest for the length of a `with` block, and then opens it again."""
        if self._open is None:
            yield
            return
        self._shut()
        try:
            yield
        finally:
            if self._engine.sound:
                self._open_up()

    @contextlib.contextmanager
    def opened(self) -> Iterator[nn.Module]:
        """Makes the model an ordinary module for the length of a `with` block. This is `Trainer.weights`."""
        if self._open is not None:
            yield self._model
            return
        require(not self._driven, "The weights cannot be opened from within the model or the loss")
        with self._engine.world.together():
            self._require_intact()
        self._open_up()
        try:
            yield self._model
        finally:
            if self._open is not None:
                self._shut()

    @contextlib.contextmanager
    def for_hooks(self, gradients: StepGradients, before_update: bool) -> Iterator[None]:
        """Lets the model rest within a step, for optimizer hooks. A parameter fetched meanwhile has its `.grad`."""
        self._gradients, self._driven = gradients, False
        self._own.swap()
        try:
            yield
            if before_update:
                self._write_back(gradients)
        finally:
            for weight in self._fetched.values():
                weight.grad = None
            self._own.swap()
            self._gradients, self._driven = None, True

    @contextlib.contextmanager
    def unguarded(self) -> Iterator[None]:
        """Lifts the guards for the user's optimizer, which is given values one parameter at a time."""
        for weight in self._weights.values():
            unguard(weight)
        try:
            yield
        finally:
            for name, weight in self._weights.items():
                guard(weight, self._handlers[name])

    @contextlib.contextmanager
    def unrefused(self) -> Iterator[None]:
        """Lets a driven model be copied, and asked for its state dict, whose tensors then have no values."""
        self._refusals.close()
        try:
            yield
        finally:
            self._refuse_whole_model()

    def close(self, outer: contextlib.ExitStack) -> Collection[str]:
        """Leaves the model driven and unguarded. Returns the parameters that have their values already.

        Modules that the user has replaced are taken out until `outer` ends.
        """
        outer.enter_context(self.tree.as_opened())
        if self._open is not None:
            self._shut()
        self._guards.close()
        for tensor in self._borrowed.tensors.values():
            unguard(tensor)
        self._unguard_views()
        self._own.swap()
        return self._fetched

    @contextlib.contextmanager
    def _with_engines_tensors(self) -> Iterator[None]:
        self._driven = True
        try:
            with self._own.applied():
                yield
        finally:
            self._driven = False

    def _require_intact(self) -> None:
        self.tree.require_unchanged()
        for name in self._distant:
            require(self._model.get_buffer(name) is self._buffers[name], f"Set the buffer {name} {_THE_WAY}.")
        for name, weight in self._fetched.items():
            require(
                weight.shape == self._borrowed.shapes[name],
                f"{name} has changed its shape while the Trainer is open. Close it, and make a new one.",
            )

    def _open_up(self) -> None:
        for name in self._weights:
            self._fetch(name)
        self._unguard_views()
        with self._with_engines_tensors():
            values = dict(self._engine.whole_buffers())
        for name, buffer in self._buffers.items():
            unguard(buffer)
            self._borrowed.give_back(name, values[name])
        self._guards.close()
        self._open = Substitution(self._model, self._borrowed.by_alias(self._buffers))
        self._open.swap()

    @torch.no_grad()
    def _shut(self) -> None:
        """Takes the model from open to resting. The parameters keep their values until the Trainer's next call."""
        assert self._open is not None
        with self.tree.as_opened():
            values = {name: self._model.get_buffer(name) for name in self._buffers}
            self._open.swap()
            self._open = None
            with self._with_engines_tensors():
                for name, value in values.items():
                    buffer = self._model.get_buffer(name)
                    buffer.data = value.to(buffer.device, buffer.dtype, copy=True)
            self._guard_model()

    def _fetch(self, name: str) -> None:
        if name in self._fetched:
            return
        value, weight = self._engine.whole_weight(name), self._weights[name]
        unguard(weight)
        self._borrowed.give_back(name, value)
        self._fetched[name] = weight
        if self._gradients and name in self._gradients.names:
            weight.grad = self._gradient(name, self._gradients)

    def _gradient(self, name: str, gradients: StepGradients) -> Tensor:
        return (self._engine.whole_gradient(name) * gradients.clip).to(self._weights[name])

    def _write_back(self, gradients: StepGradients | None = None) -> None:
        """Copies the fetched parameters, and any gradients that a hook has edited, to the store, and frees them."""
        if not self._fetched:
            return
        engine, fetched = self._engine, dict(sorted(self._fetched.items()))
        if engine.world.size > 1:
            own_gradients = [weight.grad for weight in fetched.values() if gradients and weight.grad is not None]
            engine.world.require_same(
                digest([*fetched.values(), *own_gradients]),
                "The ranks' weights differ after `with trainer.weights():`. Make the same edits on every rank.",
            )
        for name, weight in fetched.items():
            engine.edit_weight(name, self._borrowed.for_store(name))
            if gradients is None or name not in self._trained:
                continue
            if weight.grad is None:
                gradients.names.discard(name)
            elif name not in gradients.names or not weight.grad.equal(self._gradient(name, gradients)):
                gradients.names.add(name)
                engine.set_gradient(name, weight.grad.float() / gradients.clip)
        self._release()

    def _release(self) -> None:
        """Frees the fetched values. Where the user still has a view of them, that is guarded too."""
        names, self._fetched = list(self._fetched), {}
        self._borrowed.empty({name: self._engine.chain.parameters[name] for name in names})
        for name in names:
            guard(self._weights[name], self._handlers[name])
        for view, shared in self._borrowed.views_of(tensors_in_memory):
            self._views[id(view)] = view
            guard(view, functools.partial(self._use_view, id(view), shared))

    def _unguard_views(self) -> None:
        for view in list(self._views.values()):
            unguard(view)
        self._views.clear()

    def _use_weight(self, name: str, only_gradient: bool) -> Tensor:
        """Handles a use of a guarded parameter: fetches it, or refuses where that cannot be done."""
        if only_gradient and self._gradients is None:
            return self._weights[name]  # which has none, as after `zero_grad`
        if self._driven:
            chain = self._engine.chain
            chain.refuse(
                f"The model or the loss uses {name} through a reference of its own. Reach it through the module that "
                "holds it, and give a penalty on weights to the optimizer as weight_decay."
            )
            return Absent.like(chain.parameters[name], chain.device)
        require(self._engine.world.size == 1, f"Several ranks hold the weights. Read or edit {name} {_THE_WAY}.")
        if name in self._trained and self._engine.update_is_pending:
            warn_once(
                "Weights are read or edited between steps. Each time they are copied, and the update cannot overlap "
                "the next forward pass."
            )
        self._fetch(name)
        return self._weights[name]

    def _use_view(self, key: int, names: list[str], only_gradient: bool) -> Tensor:
        view = self._views[key]
        if not only_gradient:
            for name in names:
                self._use_weight(name, only_gradient=False)
            if self._driven:  # and so refused
                return Absent.like(view, self._engine.chain.device)
            unguard(self._views.pop(key))
        return view

    def _use_buffer(self, name: str, only_gradient: bool) -> Tensor:
        """Forwards a use of the user's own buffer to the copy that the model works on."""
        require(
            self._driven or name not in self._distant,
            f"Training changes the buffer {name} on one rank only. Read or edit it {_THE_WAY}.",
        )
        return self._buffers[name] if only_gradient else self._model.get_buffer(name)

    def _guard_model(self) -> None:
        for name, buffer in self._buffers.items():
            guard(buffer, functools.partial(self._use_buffer, name))
        self._guards.enter_context(without_shortcuts(self._model))
        self._guards.enter_context(self._refusals)
        self._refuse_whole_model()

    def _refuse_whole_model(self) -> None:
        """Refuses what needs the whole model: calling, copying, saving or loading it."""
        stack = self._refusals
        stack.enter_context(self._model.register_forward_pre_hook(lambda *_: None if self._driven else _refuse()))
        for module in self._model.modules():
            stack.enter_context(module.register_state_dict_pre_hook(_refuse))
            stack.enter_context(module.register_load_state_dict_pre_hook(_refuse))
            vars(module)["__reduce_ex__"] = _refuse  # which `pickle` and `copy` look up on the instance
            stack.callback(vars(module).pop, "__reduce_ex__")


def _refuse(*_: object) -> None:
    raise HeadraceError(
        f"A Trainer has this model's weights. Call, copy, save or load the model {_THE_WAY}. "
        "`trainer.predict` runs it with streamed weights."
    )
