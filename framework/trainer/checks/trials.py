"""Refuses modules that would train wrongly as a chain, in ways that the probe (`model/tracing/probe.py`) cannot see.

The probe only follows gradients. These trials also follow values, writes and hooks.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from framework.errors import require
from framework.model.chain import Chain
from framework.model.tracing.graph import leaves_and_summary, sources
from framework.model.tracing.probe import Trial, dry_run
from framework.model.tracing.replay import graph_without_activations
from framework.model.tracing.standins import Side, call_model, call_real_block, hidden_state
from framework.model.wiring.arguments import tensors_among
from framework.ops.torch_private import backward_hook_tables, has_storage, tree_leaves, version_of

_WRITING = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"})


def require_independent(chain: Chain, trial: Trial) -> None:
    """Refuses a model whose side arguments or head read earlier results, other than the last block's output.

    The chain computes both with zeros for all that came before. The trial puts NaN there, and sees where it arrives.
    """
    users, refusal = chain.structure.users, f"{type(chain.model).__name__} cannot be trained as a chain of layers"
    plain, _ = _nans(chain, trial, 0.0, {})
    stem = {name: math.nan for name, layers in users.items() if layers == (0,)}
    tainted, changed = _nans(chain, trial, math.nan, stem)
    reached = "".join([place for place in tainted if place not in plain][:1])
    require(not reached, f"{refusal}: {reached} comes from the stem's weights, or from an earlier block's output")
    require(not changed, f"{refusal}: {''.join(changed[:1])} is changed after the blocks. Hold it in a submodule there")


def _nans(chain: Chain, trial: Trial, between: float, weights: dict[str, float]) -> tuple[list[str], list[str]]:
    """Runs the model with `between` as each inner block's output, and with these values for weights.

    Returns where NaN arrives, and which of the stem's buffers the head changes.
    """
    found: list[str] = []
    before: dict[str, object] = {}
    changed: list[str] = []

    def marks() -> dict[str, object]:
        # Batch norm's kernels write without counting a version, but its counter does.
        return {name: (id(buffer), version_of(buffer)) for name, buffer in chain.stored_buffers(0).items()}

    tracer = chain.traced.tracer(between, last=0.5) if chain.traced else None

    def stand_in(index: int, hidden: Tensor, side: Side) -> Any:
        if tracer:
            result = tracer.block(index, hidden, side)
            if any(leaf.isnan().any() for leaf in tracer.steps[index].constants if isinstance(leaf, Tensor)):
                found.append(f"an argument of block {index}")
            before.update(marks())
            return result
        if any(leaf.isnan().any() for leaf in tree_leaves(side) if isinstance(leaf, Tensor)):
            found.append(f"an argument of block {index}")
        boundary, last = chain.structure.inputs[index + 2], index == len(chain.blocks) - 1
        before.update(marks() if last else {})
        output = torch.full(boundary.features, 0.5 if last else between, dtype=boundary.dtype, device=trial.device)
        return chain.as_result(index, output)

    def run() -> Tensor:
        with tracer.following() if tracer else contextlib.nullcontext():
            result = trial.run()
        changed.extend(name for name, mark in marks().items() if mark != before[name])
        return result

    if dry_run(chain.model, Trial(run, trial.device), chain.blocks, stand_in, weights).isnan().any():
        found.append("a part of the loss")
    return found, changed


def require_self_contained(chain: Chain, trial: Trial) -> None:
    """Refuses a block whose graph reaches beyond its input and its own weights, and any sparse gradient."""
    model, faults = chain.model, list[str]()
    trained = {name for name, weight in chain.parameters.items() if weight.requires_grad}

    def stand_in(index: int, hidden: Tensor, side: Side) -> Any:
        block, leaf = chain.blocks[index], hidden.detach().requires_grad_()
        carried = [source for tensor in tensors_among(side) for source in sources(tensor)] if chain.wired else []
        result = call_real_block(block, leaf.clone(), side)
        leaves, _ = leaves_and_summary(hidden_state(result))
        if leaves - {id(leaf), *map(id, block.parameters()), *carried}:
            faults.append(f"block {index} uses a tensor with a gradient that is neither its input nor its own weight")
        return result

    def run() -> Tensor:
        for name, zeros in model.named_parameters():
            zeros.requires_grad_(name in trained)
        with torch.enable_grad(), graph_without_activations(), _NotingSparse(faults):
            return trial.run().detach()

    dry_run(model, Trial(run, trial.device), chain.blocks, stand_in)
    require(not faults, f"{type(model).__name__} cannot be trained as a chain of layers: {''.join(faults[:1])}")


class _NotingSparse(TorchFunctionMode):
    def __init__(self, faults: list[str]) -> None:
        super().__init__()
        self._faults = faults

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sparse = kwargs.get("sparse") is True or kwargs.get("sparse_grad") is True
        if sparse and any(isinstance(value, Tensor) and value.requires_grad for value in args):
            self._faults.append("it asks for a sparse gradient, and the store's are dense. Set sparse=False")
        return func(*args, **kwargs)


def overwritten_weights(chain: Chain, trial: Trial) -> frozenset[str]:
    """Finds the trained weights that `forward` writes to, as clamping does, even if no value changes yet."""
    written: set[str] = set()

    def run() -> Tensor:
        trained = {name for name, weight in chain.parameters.items() if weight.requires_grad}
        names = {_memory(zeros): name for name, zeros in chain.model.named_parameters() if name in trained}
        with _NotingWrites(names, written):
            return trial.run()

    dry_run(chain.model, Trial(run, trial.device))
    return frozenset(written)


class _NotingWrites(TorchFunctionMode):
    def __init__(self, names: dict[int, str], written: set[str]) -> None:
        super().__init__()
        self._names, self._written = names, written

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if kwargs.get("max_norm") is not None:
            targets = args  # an embedding's table is among them
        elif name in _WRITING or (name.endswith("_") and not name.endswith("__")):
            targets = args[:1]
        else:
            targets = kwargs.get("out")
        memories = [_memory(leaf) for leaf in tree_leaves(targets) if isinstance(leaf, Tensor)]
        self._written.update(self._names[memory] for memory in memories if memory and memory in self._names)
        return func(*args, **kwargs)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if has_storage(tensor) else 0


def require_usable_hooks(model: nn.Module, blocks: Sequence[str]) -> None:
    """Refuses a backward hook on a module that holds the blocks, since that is never differentiated as a whole."""
    parts = blocks[0].split(".")
    for name in (".".join(parts[:depth]) for depth in range(len(parts))):
        require(
            not any(backward_hook_tables(model.get_submodule(name))),
            f"{name or 'The model'} has a backward hook, but its backward pass runs a layer at a time. Hook a block, "
            "or a module before or after the blocks.",
        )


def has_usual_loss(chain: Chain) -> bool:
    """Whether the loss of one of transformers' own models is the plain cross-entropy of each next token."""
    model = chain.model
    ids, source = torch.tensor([[3, 1, 4, 1, 5], [2, 6, 5, 3, 1]]), torch.Generator().manual_seed(0)
    # A loss may leave out the special tokens.
    for at, key in enumerate(("pad_token_id", "eos_token_id"), start=2):
        special = getattr(model.config.get_text_config(), key, None)
        ids[0, at] = special if isinstance(special, int) and 0 <= special < chain.structure.result[-1] else 0

    def run() -> Tensor:
        output = call_model(model, ids, labels=ids)
        usual = cross_entropy(output.logits[:, :-1].float().flatten(0, 1), ids[:, 1:].flatten())
        return torch.isclose(output.loss.float(), usual, rtol=1e-5 if output.loss.dtype == torch.float32 else 2e-2)

    def noise(module: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        return 3 * torch.randn(logits.shape, generator=source).to(logits.dtype)

    with (model.get_output_embeddings() or nn.Identity()).register_forward_hook(noise):
        return bool(dry_run(model, Trial(run, ids.device), chain.blocks, lambda at, x, _: chain.as_result(at, x)))
