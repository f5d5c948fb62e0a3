"""Sets a module up to run from host memory: `stream`, and the handle that it returns."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from framework.errors import HeadraceError, require, warn_once
from framework.inference import arguments
from framework.inference.guards import data_of, replaced
from framework.inference.loader import Loader
from framework.inference.measure import Bench
from framework.inference.plan import Layer, LoadPlan, load_everything, within
from framework.inference.slots import CopyLane
from framework.inference.trace import Trace, layer_of
from framework.inference.weights import Arena, Weight, declared_layers, needed_at_once, weights_of
from framework.ops.device import own_random_state
from framework.ops.torch_private import APPLY, own_buffers


def stream(
    module: nn.Module,
    example: Tensor | Sequence[Any] | Mapping[str, Any] | None = None,
    *,
    device: torch.device | str = "cuda",
    gpu_memory: int | str | None = None,
) -> "Streamed":
    """Makes a module in host memory run on `device`, for inference, while its layers load.

    With `example`, the positional or keyword inputs of a typical call, a plan is measured. The weights never take more
    than `gpu_memory`, in bytes or as in "8GiB": those that do not fit are loaded again in every call.
    """
    arguments.check_module(module)
    target, budget = arguments.device_of(device), arguments.budget_of(gpu_memory)
    with torch.inference_mode(False), torch.no_grad():
        return Streamed(module, arguments.inputs_of(example), target, budget)


class Streamed:
    """The handle that `stream` returns. Calling it is the same as calling the module, and `close` undoes `stream`."""

    def __init__(
        self, module: nn.Module, example: arguments.Inputs | None, device: torch.device, budget: int | None
    ) -> None:
        self._module, self._device, self._lock = module, device, threading.RLock()
        self._weights = weights_of(module)
        self._stateful = {name: part for name, part in module.named_modules() if list(part.buffers(recurse=False))}
        self._require_eval()
        self._lane = CopyLane(device)
        self._loader: Loader | None = None
        self._overridden: list[tuple[nn.Module, str, Any]] = []
        originals = {weight: data_of(weight.tensor) for weight in self._weights.values()}
        try:
            self._override_methods()
            with _same_buffers(module), own_random_state(device):
                self._plan, arena = self._make_plan(example, budget)
            self._homes = arena.homes
            for weight, home in arena.homes.items():
                # The example's runs may have changed it.
                weight.point_at(home if example is None else home.copy_(originals[weight]))
            self._loader = Loader(self._plan, arena, self._lane)
            self._loader.attach()
            if example is not None:
                self._loader.warm_up()
        except BaseException:
            self._restore(originals)
            raise

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        require(self._loader is not None, "This stream is closed. Call the module itself, or stream it again")
        return self._module(*args, **kwargs)

    @property
    def plan(self) -> LoadPlan:
        """The plan in use. Printing it shows what is loaded in which copies, and what is read in place."""
        return self._plan

    def clear(self) -> None:
        """Waits for the device, and frees the weights on it. Only those that were changed are copied back."""
        with self._lock:
            if self._loader is not None:
                self._loader.clear()

    def close(self) -> None:
        """Stops streaming, and leaves an ordinary module in ordinary host memory."""
        with self._lock:
            if self._loader is not None:
                self._loader.close()
                with torch.inference_mode(False):
                    self._restore({weight: home.clone() for weight, home in self._homes.items()})
                    self._module.cpu()  # a buffer that a call has replaced is on the device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _make_plan(self, example: arguments.Inputs | None, budget: int | None) -> tuple[LoadPlan, Arena]:
        weights = list(self._weights.values())
        if example is None:
            layers = [layer_of(group) for group in declared_layers(self._module, self._weights)]
        else:
            example = replaced(example, lambda tensor: tensor.detach().to(self._device))
            trace = Trace(self._module, self._weights, self._device, budget)
            layers = trace.layers(lambda: self._run(example, None))
        arena = Arena(layers, weights, self._device)
        if budget is not None and budget < sum(layer.size for layer in layers):
            return _ring_plan(layers, budget, arena.readable), arena
        if example is None or not any(layer.expected for layer in layers):
            return load_everything(layers), arena
        for weight, home in arena.homes.items():
            weight.point_at(home)
        return Bench(tuple(layers), arena, self._lane, functools.partial(self._run, example)).fastest(), arena

    def _run(self, example: arguments.Inputs, loader: Loader | None) -> None:
        self._loader = loader
        self._module(*example[0], **example[1])

    def _override_methods(self) -> None:
        """Wraps methods on the module's instances. A forward hook would turn torch's fused attention off."""
        for part in self._module.modules():
            if tensors := needed_at_once(part):
                self._override(part, "forward", functools.partial(self._forward_with, tensors))
            if isinstance(part, nn.RNNBase) and self._device.type == "cuda":
                warn_once("Streamed recurrent weights are not in cuDNN's layout, so it copies them in every call.")
                self._override(part, "flatten_parameters", lambda original: None)
        self._override(self._module, "forward", self._forward)
        self._override(self._module, "state_dict", self._state_dict)
        for name in (APPLY, "__getstate__"):
            self._override(self._module, name, _refuse)

    def _override(self, part: nn.Module, name: str, method: Callable[..., Any]) -> None:
        original = getattr(part, name)
        self._overridden.append((part, name, vars(part).get(name)))
        # transformers reads the signature of `forward`.
        vars(part)[name] = functools.update_wrapper(functools.partial(method, original), original)

    def _restore(self, data: Mapping[Weight, Tensor]) -> None:
        self._loader, self._homes = None, {}
        self._lane.close()
        for weight, tensor in data.items():
            weight.point_at(tensor)
        while self._overridden:
            part, name, previous = self._overridden.pop()
            del vars(part)[name]
            vars(part).update({} if previous is None else {name: previous})

    def _forward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self._require_eval()
            # Uploads share one queue, so the inputs go before the weights.
            args, kwargs = replaced((args, kwargs), self._upload)
            if self._loader is not None:
                self._loader.begin()
            with torch.set_grad_enabled(False):
                return original(*args, **kwargs)

    def _forward_with(self, tensors: list[Tensor], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._loader.acquire([*tensors, *args, *kwargs.values()])
        return original(*args, **kwargs)

    def _state_dict(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Gives the host copies, since the device may not hold them all."""
        with self._lock, torch.inference_mode(False):
            if self._loader is None:
                return original(*args, **kwargs)
            self._loader.detach()
            try:
                return original(*args, **kwargs)
            finally:
                self._loader.attach()

    def _upload(self, tensor: Tensor) -> Tensor:
        require(
            not (tensor.requires_grad and torch.is_grad_enabled()),
            "An input requires a gradient, but a streamed module is for inference. Detach it, or use torch.no_grad()",
        )
        return tensor if tensor.device == self._device else tensor.to(self._device)

    def _require_eval(self) -> None:
        # Kernels update running statistics without a trace, so `clear` would lose them.
        for name, part in self._stateful.items():
            if part.training:
                raise HeadraceError(
                    f"{name or 'The module'} has buffers and is in training mode, "
                    "but a streamed module is for inference. Call eval()"
                )


def _ring_plan(layers: Sequence[Layer], budget: int, readable: bool) -> LoadPlan:
    plan = within(layers, budget, frozenset(index for index, layer in enumerate(layers) if layer.table and readable))
    if plan.slots == 1:
        warn_once("gpu_memory holds only one of the largest layers, so loading does not overlap with computing.")
    return plan


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise HeadraceError("A streamed module cannot be moved, converted, copied or pickled. Call close() first")


@contextlib.contextmanager
def _same_buffers(module: nn.Module) -> Iterator[None]:
    """Undoes assignments to buffers."""
    before = [(part, dict(own_buffers(part))) for part in module.modules()]
    try:
        yield
    finally:
        for part, buffers in before:
            own_buffers(part).update(buffers)
