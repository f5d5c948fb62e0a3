"""Runs a language model's stem and one block of each kind in fp32 on the CPU, with noise for weights.

Trials use this to learn what a model does before any of its weights are loaded.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.batch import MicroBatch
from framework.model.tensors import aliases, caches_restored, in_mode, substituted
from framework.model.tokens import TokenChain
from framework.model.tracing.noise import Noise
from framework.model.tracing.standins import Reached, Side, call_real_block, hidden_state, standing_in
from framework.model.wiring.head import tokens_at, tokens_first

_CPU = torch.device("cpu")


@contextlib.contextmanager
def on_noise(chain: TokenChain, length: int) -> Iterator[Tensor]:
    """Gives the model the same noise for weights each time, with no dropout. Yields a hidden state for one row."""
    model, noise = chain.model, torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {name: Noise.like(weight, noise) for name, weight in model.named_parameters()}
    for name, buffer in model.named_buffers():
        tensors[name] = buffer.to(_CPU, torch.float32 if buffer.is_floating_point() else None, copy=True)
    by_alias = {alias: tensors[name] for name, group in aliases(model).items() for alias in group}
    with substituted(model, by_alias), in_mode(model, training=False):
        yield torch.randn(1, length, *chain.structure.inputs[1].features, generator=noise)


@torch.no_grad()
def additions(chain: TokenChain, batch: MicroBatch, given: Tensor) -> dict[str, Tensor]:
    """Returns the stem's output, and what one block of each kind adds to the given hidden state.

    A wired chain runs all its blocks, since they need each other's results. Rows and tokens come first.
    """
    found: dict[str, Tensor] = {}
    chosen = _one_of_each_kind(chain.model, chain.blocks)

    def run_wired(index: int, hidden: Tensor, side: Side) -> Any:
        axis = chain.structure.inputs[index + 1].axis
        found.setdefault("the stem", tokens_first(hidden, axis))
        start = given if tokens_first(hidden, axis).shape == given.shape else tokens_first(hidden, axis)
        result = call_real_block(chain.blocks[index], tokens_at(start, axis).clone(), side)
        output = tokens_first(hidden_state(result), axis)
        found[f"block {index}"] = output - start if output.shape == start.shape else output
        if index == len(chain.blocks) - 1:
            raise Reached
        return result

    def run(index: int, hidden: Tensor, side: Side) -> Any:
        found.setdefault("the stem", hidden)
        block = chain.blocks[index]
        if index in chosen and hidden.shape == given.shape:
            output = hidden_state(call_real_block(block, given.clone(), side))
            found[f"block {index}"] = output - given
        if index == max(chosen):
            raise Reached
        return chain.as_result(index, hidden)

    feed = chain.feed(batch, _CPU)
    stand_in = run_wired if chain.wired else run
    with (
        standing_in(chain.blocks, stand_in),
        caches_restored(list(chain.model.modules())),
        contextlib.suppress(Reached),
    ):
        chain.call(feed)
    return found


def _one_of_each_kind(model: Any, blocks: Sequence[nn.Module]) -> set[int]:
    """Returns the index of the first block of each kind. Kinds differ in their modules, layer type or window."""
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    kinds = []
    for index, block in enumerate(blocks):
        classes = [type(module) for module in block.modules()]
        windows = [getattr(module, "sliding_window", None) for module in block.modules()]
        kinds.append((classes, types[index : index + 1], windows))
    return {kinds.index(kind) for kind in kinds}
