"""Finds the parts of a model that only images pass through: its vision tower, and the projector after that."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import HeadraceError, first_line, require
from framework.model.batch import MicroBatch
from framework.model.images.calls import hollow, shadowing
from framework.model.tensors import aliases, caches_restored, substituted
from framework.model.tracing.probe import blocks_in, blocks_path
from framework.model.tracing.standins import Absent, Reached, call_model
from framework.ops.device import own_random_state

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Vision:
    """A model's parts for images, by their names in the model without adapters."""

    example: MicroBatch  # one short row with one image, which the trials run on
    tower: frozenset[str]  # its parameters
    projector: frozenset[str]  # the same
    modules: tuple[str, ...]  # the outermost ones that hold those, and nothing that text needs
    blocks: tuple[str, ...]  # of the tower

    @staticmethod
    def of(model: Any, example: MicroBatch) -> "Vision":
        """Runs the model's stem on text and on the example, and compares the weights that it uses."""
        text_blocks = blocks_in(model, blocks_path(model))
        blocks = {name: block for name, block in _listed(model) if name not in text_blocks}
        try:
            for_text, _ = _used(model, text_blocks, {}, torch.ones(1, 5, dtype=torch.int64), {})
            used, until_last_block = _used(model, text_blocks, blocks, example.input_ids, example.image_inputs or {})
        except Exception as error:  # a model's code may raise anything
            raise HeadraceError(
                f"{type(model).__name__} does not take what its processor makes of an image: {first_line(error)}"
            ) from error
        own = used - for_text
        require(own, f"The data has images, but {type(model).__name__} has no weights that read them")
        modules = _outermost(own, [*for_text, *text_blocks])
        run = [name for name in blocks if any(_within(weight, [name]) for weight in own)]
        towers = [module for module in modules if any(_within(block, [module]) for block in run)]
        # A projector is beside the tower, or else it is what the tower does after its blocks.
        projector = {name for name in own if not _within(name, towers)} or own - until_last_block
        return Vision(example, frozenset(own - projector), frozenset(projector), modules, tuple(run))

    @property
    def parameters(self) -> frozenset[str]:
        return self.tower | self.projector

    def trained(self, choice: str | None) -> frozenset[str]:
        """Returns the parameters that a value of `model.train_vision` trains."""
        return {None: frozenset[str](), "projector": self.projector, "all": self.parameters}[choice]

    def holders(self, parameters: Collection[str]) -> set[str]:
        """Returns the modules that hold these parameters themselves, apart from any that text needs too."""
        return {path for path in (name.rpartition(".")[0] for name in parameters) if _within(path, self.modules)}


@contextlib.contextmanager
def without_weights(model: Any) -> Iterator[dict[str, Absent]]:
    """Readies the model for a trial on the CPU that changes nothing. Yields the zeros that stand for its weights."""
    weights = {name: Absent.like(weight, _CPU) for name, weight in model.named_parameters()}
    tensors = weights | {name: buffer.to(_CPU, copy=True) for name, buffer in model.named_buffers()}
    by_alias = {alias: tensors[name] for name, group in aliases(model).items() for alias in group}
    with torch.no_grad(), own_random_state(_CPU), substituted(model, by_alias), caches_restored([*model.modules()]):
        yield weights


def run_stem(model: Any, blocks: Collection[str], input_ids: Tensor, inputs: Mapping[str, Any]) -> None:
    """Runs the model until it calls one of these blocks."""

    def stop(*_: Any) -> None:
        raise Reached

    with shadowing({name: model.get_submodule(name) for name in blocks}, stop), contextlib.suppress(Reached):
        call_model(model, input_ids, **inputs)


def _used(
    model: Any, text_blocks: list[str], blocks: Mapping[str, nn.Module], input_ids: Tensor, inputs: Mapping[str, Any]
) -> tuple[set[str], set[str]]:
    """Returns the parameters that the stem uses, and those of them that it has used when the last of `blocks` ends."""
    until_last_block: set[str] = set()
    with without_weights(model) as weights, hollow(blocks), contextlib.ExitStack() as hooks:

        def note(*_: Any) -> None:
            until_last_block.update(name for name, weight in weights.items() if weight.used)

        for block in blocks.values():
            hooks.enter_context(block.register_forward_hook(note))
        run_stem(model, text_blocks, input_ids, inputs)
    return {name for name, weight in weights.items() if weight.used}, until_last_block


def _listed(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the members of the outermost lists of modules."""
    for key, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            yield prefix + key, child
        else:
            yield from _listed(child, f"{prefix}{key}.")


def _outermost(parameters: Collection[str], others: Collection[str]) -> tuple[str, ...]:
    """Returns the outermost modules that hold some of the parameters, and none of the `others`."""
    shared = {path for name in others for path in _parents(name)}
    found = {next((path for path in _parents(name) if path not in shared), "") for name in parameters}
    return tuple(sorted(found - {""}))


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(1, len(parts))]


def _within(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)
