"""Finds out by trial whether padding, or a neighbour in a packed row, changes what a model makes of a document.

The stem and one block of each kind run in fp32 on the CPU, with noise for weights, so none need be loaded.
"""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import first_line, require, warn_once
from framework.model.batch import MicroBatch, TokenFeed
from framework.model.tensors import aliases, caches_restored, substituted
from framework.model.tokens import TokenChain
from framework.model.tracing.noise import Noise
from framework.model.tracing.standins import Reached, Side, call_model, call_real_block, hidden_state, standing_in
from framework.model.transforms import attention

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_DOCUMENT, _NEIGHBOUR = [5, 9, 4, 7, 8, 6], [11, 3, 10, 12, 13]
_TOLERANCE = 1e-3  # as a share of what a layer adds. Rounding stays far below, and a leak far above


def require_causal(chain: TokenChain) -> None:
    """Refuses a model in which a token sees later ones, since it would see its target and the padding."""
    try:
        layer = _first_changed(chain, [], _NEIGHBOUR)
    except Exception as error:  # a model's code may raise anything
        warn_once(f"Whether tokens see later ones could not be checked, since a trial failed: {first_line(error)}")
        return
    require(layer is None, f"In {layer} of this {type(chain.model).__name__}, tokens are changed by later ones.")


def isolate_documents(chain: TokenChain) -> bool:
    """Readies the model for packed rows. Returns whether it can take them, and logs why if it cannot."""
    model = chain.model
    obstacle = _use_variable_length(chain)
    if not obstacle:
        return True
    if leak := _leak(chain):
        log.warning("Packing is off, since %s cannot keep documents apart: %s.", type(model).__name__, leak)
    elif chain.device.type == "cuda":
        log.warning("Packed rows use a mask, which is slower than variable-length attention, since %s.", obstacle)
    return not leak


def avoid_window_masks(chain: TokenChain, length: int) -> None:
    """Switches to variable-length attention if rows are longer than the model's sliding window.

    For such rows, transformers would build a mask of every token by every token.
    """
    window = getattr(chain.model.config.get_text_config(), "sliding_window", None)
    if not (isinstance(window, int) and 0 < window < length):
        return
    if obstacle := _use_variable_length(chain):
        log.warning("The window needs a mask, whose memory grows with the square of the length, since %s.", obstacle)


def _use_variable_length(chain: TokenChain) -> str:
    """Switches the model to variable-length attention. Returns why that cannot be done, or "" if it was."""
    model, config = chain.model, chain.model.config.get_text_config()
    if not (model._supports_flash_attn and model._supports_attention_backend):
        return "the model's attention is its own"
    original = config._attn_implementation
    config._attn_implementation = attention.ON_TRIAL
    obstacle = _leak(chain)
    config._attn_implementation = original if obstacle else attention.NAME
    if not obstacle:
        attention.warn_if_masked(chain.structure.inputs[1].dtype, chain.device)
    return obstacle


def _leak(chain: TokenChain) -> str:
    """Returns why the model cannot keep packed documents apart, or "" if it can."""
    try:
        layer = _first_changed(chain, _NEIGHBOUR, [])
    except attention.Unsupported as error:
        return str(error)
    except Exception as error:
        return f"a trial failed ({first_line(error)})"
    return f"in {layer}, a document is changed by the one before it" if layer else ""


def _first_changed(chain: TokenChain, before: list[int], after: list[int]) -> str | None:
    """Names the first layer whose result for a document changes when these tokens surround it, if any does.

    `before` is a document of its own, and `after` goes on with this one.
    """
    model, noise = chain.model, torch.Generator().manual_seed(0)
    tensors: dict[str, Tensor] = {name: Noise.like(weight, noise) for name, weight in model.named_parameters()}
    for name, buffer in model.named_buffers():
        tensors[name] = buffer.to(_CPU, torch.float32 if buffer.is_floating_point() else None, copy=True)
    ids = torch.tensor([before + _DOCUMENT + after])
    positions = None
    if before:
        positions = torch.tensor([[*range(len(before)), *range(len(_DOCUMENT) + len(after))]])
    hidden = torch.randn(*ids.shape, *chain.structure.inputs[1].features, generator=noise)
    document = slice(len(before), len(before) + len(_DOCUMENT))
    training = model.training
    by_alias = {alias: tensors[name] for name, group in aliases(model).items() for alias in group}
    with substituted(model, by_alias):
        try:
            model.eval()
            alone = _additions(chain, MicroBatch(ids[:, document], ids[:, document]), hidden[:, document])
            among = _additions(chain, MicroBatch(ids, ids, position_ids=positions), hidden)
        finally:
            model.train(training)
    for layer, wanted in alone.items():
        if not wanted.isfinite().all():
            raise FloatingPointError(f"{layer} gave values that are not finite")
        if not (among[layer][:, document] - wanted).norm() <= _TOLERANCE * wanted.norm():
            return layer
    return None


@torch.no_grad()
def _additions(chain: TokenChain, batch: MicroBatch, given: Tensor) -> dict[str, Tensor]:
    """Returns the stem's output, and what one block of each kind adds to the given hidden state."""
    found: dict[str, Tensor] = {}
    chosen = _one_of_each_kind(chain.model, chain.blocks)

    def run(index: int, hidden: Tensor, side: Side) -> Any:
        found.setdefault("the stem", hidden)
        block = chain.blocks[index]
        if index in chosen and hidden.shape == given.shape:
            output = hidden_state(call_real_block(block, given.clone(), side))
            found[f"block {index}"] = output - given
        if index == max(chosen):
            raise Reached
        return chain.as_result(index, hidden)

    inputs = TokenFeed.of(batch, _CPU, attention.is_variable_length(chain.model)).inputs
    with standing_in(chain.blocks, run), caches_restored(list(chain.model.modules())), contextlib.suppress(Reached):
        call_model(chain.model, batch.input_ids, **inputs)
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
