"""Wraps every private name of torch that Headrace uses, so that a new release of torch has one file to break.

Each has no public equivalent in the oldest supported release. `tests/ops/test_torch_private.py` refuses such a name
anywhere else. The compiler's modules are imported late, since they take seconds.
"""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils.checkpoint import CheckpointPolicy

Hooks = dict[int, Callable[..., Any]]  # torch's own table, so a change to it takes effect
Subclass = TypeVar("Subclass", bound=Tensor)

# Nested containers

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Tensors and their subclasses

VERSION = "_version"  # the attribute that counts a tensor's changes in place
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
subclasses_disabled = torch._C.DisableTorchFunctionSubclass
is_torch_function_enabled = torch._C._is_torch_function_enabled


def make_subclass(kind: type[Subclass], tensor: Tensor, requires_grad: bool) -> Subclass:
    """Views a tensor as a subclass. Unlike with `as_subclass`, the result is a leaf."""
    return Tensor._make_subclass(kind, tensor, requires_grad)


def version_of(tensor: Tensor) -> int:
    """Returns how many times the tensor has been changed in place."""
    return tensor._version


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def storage_users(storage: torch.UntypedStorage) -> int:
    """Counts the tensors and storage objects that share this memory."""
    return torch._C._storage_Use_Count(storage._cdata)


def gradient_hooks(tensor: Tensor) -> Hooks:
    """Returns the hooks from `Tensor.register_hook`."""
    return tensor._backward_hooks or {}


def accumulation_hooks(tensor: Tensor) -> Hooks:
    """Returns the hooks from `Tensor.register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks or {}


def saved_factors(node: Any) -> list[Tensor | None]:
    """Returns the two operands that a product's node in the autograd graph has kept."""
    return [node._saved_self, node._saved_other]


# Modules. The tables are a module's own, without those of its submodules, and may be changed.

CALL = "_call_impl"  # the method that runs the hooks around `forward`
APPLY = "_apply"  # the method behind `to`, `cuda` and `float`


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    """Returns the direct submodules by name. Unlike `named_children`, it lists one as often as it occurs."""
    return module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Returns the names of the buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or hasattr(module, "_orig_mod")


def forward_hook_tables(module: nn.Module) -> list[Hooks]:
    """Returns the hooks that run before `forward`, and those that run after it."""
    return [module._forward_pre_hooks, module._forward_hooks]


def backward_hook_tables(module: nn.Module) -> list[Hooks]:
    return [module._backward_pre_hooks, module._backward_hooks]


def global_forward_hook_tables() -> list[Hooks]:
    return [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]


def global_backward_hook_tables() -> list[Hooks]:
    return [torch_module._global_backward_pre_hooks, torch_module._global_backward_hooks]


# Optimizers


def hooks_before_step(optimizer: Optimizer) -> list[Hooks]:
    """Returns the global hooks and the optimizer's own, in the order in which torch runs them."""
    return [_global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks]


def hooks_after_step(optimizer: Optimizer) -> list[Hooks]:
    return [optimizer._optimizer_step_post_hooks, _global_optimizer_post_hooks]


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


# Kernels and CUDA

grouped_mm = torch._grouped_mm
scaled_mm = torch._scaled_mm
flash_attention = torch.ops.aten._flash_attention_forward
flash_attention_backward = torch.ops.aten._flash_attention_backward


@contextlib.contextmanager
def autograd_within_op() -> Iterator[None]:
    """Lets a custom op's body record a graph, which the dispatcher otherwise prevents."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def cpu_has_bf16_matmul() -> bool:
    """Whether oneDNN multiplies in bf16 on this CPU. Otherwise torch uses a plain loop."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_cuda_context(index: int) -> bool:
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined, unused-ignore]


def sleep_on_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# The compiler

_cacheable: dict[str, str] = {}
_aten = torch.ops.aten
MATMULS = (_aten.mm.default, _aten.addmm.default, _aten._scaled_mm.default)
# Ops that cost as little as elementwise ones, and do not say so.
ELEMENTWISE_COPIES = (_aten.cat.default, _aten._unsafe_view.default, torch.ops.prims.convert_element_type.default)


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    """Asks for one graph for every size of this dimension, where the compiler can make one."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def graphs_compiled() -> int:
    """Counts the graphs that this process has compiled so far."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def compile_errors() -> tuple[type[Exception], ...]:
    """Returns the exceptions with which `torch.compile` gives up on a function."""
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def recompile_limit(graphs: int) -> contextlib.AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=graphs)


def constant_floats() -> contextlib.AbstractContextManager[None]:
    """Keeps a float that is another just now from becoming an input of every later graph."""
    return torch._dynamo.config.patch(specialize_float=True)


def compile_with_backward(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Compiles a graph with Inductor, and its backward graph too.

    That one is otherwise compiled at its first use, inside autograd, where no eager path can take over.
    """
    from torch import _inductor

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True), warnings.catch_warnings():
        # Inductor's note on how it has split a small softmax, such as a router's, gives a user nothing to act on.
        warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
        return _inductor.compile(graph, inputs, options | {"unsafe_marked_cacheable_functions": dict(_cacheable)})


def mark_cacheable(function: Callable[..., Any], source: Path) -> None:
    """Lets graphs that call an `allow_in_graph` function be cached whole, which spares a warm start their tracing.

    What the function does must depend only on its arguments and on this file.
    """
    _cacheable[f"{function.__module__}.{function.__name__}"] = hashlib.sha256(source.read_bytes()).hexdigest()


def graph_pass(change: Callable[[torch.fx.Graph], None], files: tuple[str, ...], name: str) -> Any:
    """Wraps a change to a graph for one of Inductor's options. Its caches know it by these source files and `name`."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            change(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files(files, name)

    return Pass()


def mark_for_recomputation(node: torch.fx.Node) -> None:
    """Has a node of a joint graph run again in the backward pass, unless activation checkpointing has decided that."""
    if "recompute" not in node.meta:
        node.meta.update(recompute=CheckpointPolicy.PREFER_RECOMPUTE, ac_graph_id=0)


def hinted_size(traced: Tensor, dimension: int) -> int:
    """Returns the size that a traced tensor has in the example. Unlike `int`, it does not tie the graph to it."""
    size: Any = traced.shape[dimension]
    return size if isinstance(size, int) else size.node.hint or 0


def shut_down_compile_workers() -> None:
    from torch._inductor.async_compile import shutdown_compile_workers

    shutdown_compile_workers()
