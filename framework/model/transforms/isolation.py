"""Finds out by trial whether padding, or a neighbour in a packed row, changes what a model makes of a document.

Where the trials allow it, the model is switched to variable-length attention, which needs no mask.
"""

import logging

import torch
from torch import Tensor

from framework.errors import first_line, require, warn_once
from framework.model.batch import MicroBatch
from framework.model.images.examples import packed_twice
from framework.model.tokens import TokenChain
from framework.model.transforms import attention
from framework.model.transforms.on_noise import additions, on_noise

log = logging.getLogger(__name__)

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


def isolate_documents(chain: TokenChain, kernels: bool = True) -> bool:
    """Readies the model for packed rows. Returns whether it can take them, and logs why if it cannot."""
    model = chain.model
    if chain.takes_one_row:
        log.warning("Packing is off, since in %s a document would see the others' images.", type(model).__name__)
        return False
    obstacle = _use_variable_length(chain) if kernels else "model.kernels is false"
    if not obstacle:
        return True
    if leak := _leak(chain):
        cause = leak if obstacle == leak else f"{obstacle}, and {leak}"
        log.warning("Packing is off, since %s cannot keep documents apart: %s.", type(model).__name__, cause)
    elif chain.device.type == "cuda":
        log.warning("Packed rows use a mask, which is slower than variable-length attention, since %s.", obstacle)
    return not leak


def avoid_masks(chain: TokenChain, length: int) -> None:
    """Switches to variable-length attention where transformers would build a tensor of every token by every token.

    It does so for rows longer than a sliding window, and for its eager attention, which sinks and soft caps get.
    """
    config = chain.model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    is_eager = _attends(chain) and config._attn_implementation == "eager"
    if not (is_eager or (isinstance(window, int) and 0 < window < length)):
        return
    if obstacle := _use_variable_length(chain):
        what = "Attention is not fused, and needs a mask" if is_eager else "The window needs a mask"
        log.warning("%s, whose memory grows with the square of the length, since %s.", what, obstacle)


def _use_variable_length(chain: TokenChain) -> str:
    """Switches the model to variable-length attention. Returns why that cannot be done, or "" if it was."""
    model, config = chain.model, chain.model.config.get_text_config()
    if _attends(chain) and not model._supports_flash_attn:  # its mask may hold more than a window
        return "the model's attention is its own"
    dtype = chain.structure.inputs[1].dtype
    with attention.on_trial(config) as calls:
        obstacle = _leak(chain)
    if not obstacle and _attends(chain) and not calls:
        obstacle = "the model's attention is its own"
    obstacle = obstacle or _change_of_result(chain) or attention.kernel_disagreement(calls, dtype, chain.device)
    if not obstacle:
        config._attn_implementation = attention.NAME
        attention.warn_if_masked(dtype, chain.device)
    return obstacle


def _attends(chain: TokenChain) -> bool:
    return any("Attention" in type(module).__name__ for block in chain.blocks for module in block.modules())


def _change_of_result(chain: TokenChain) -> str:
    """Says where variable-length attention gives another result than the model's own, or returns ""."""
    ids = torch.tensor([_DOCUMENT])
    trials = {"": MicroBatch(ids, ids)}
    if chain.image_example:
        trials[" for an image, whose tokens may attend both ways"] = chain.image_example
    for about, batch in trials.items():
        try:
            with on_noise(chain, batch.input_ids.shape[1]) as hidden:
                own = additions(chain, batch, hidden)
                with attention.on_trial(chain.model.config.get_text_config()):
                    layer = _first_difference(own, additions(chain, batch, hidden))
        except Exception as error:  # a model's code may raise anything
            return f"a trial failed ({first_line(error)})"
        if layer:
            return f"in {layer}, the kernel gives another result than the model's own code{about}"
    return ""


def _leak(chain: TokenChain) -> str:
    """Returns why the model cannot keep packed documents apart, or "" if it can."""
    try:
        layer = _first_changed(chain, _NEIGHBOUR, [])
        if not layer and (with_images := _first_changed_with_images(chain)):
            return f"in {with_images}, a document with an image is changed by packing"
    except attention.Unsupported as error:
        return str(error)
    except Exception as error:
        return f"a trial failed ({first_line(error)})"
    return f"in {layer}, a document is changed by the one before it" if layer else ""


def _first_changed(chain: TokenChain, before: list[int], after: list[int]) -> str | None:
    """Names the first layer whose result for a document changes when these tokens surround it, if any does.

    `before` is a document of its own, and `after` goes on with this one.
    """
    ids = torch.tensor([before + _DOCUMENT + after])
    positions = None
    if before:
        positions = torch.tensor([[*range(len(before)), *range(len(_DOCUMENT) + len(after))]])
    document = slice(len(before), len(before) + len(_DOCUMENT))
    with on_noise(chain, ids.shape[1]) as hidden:
        alone = additions(chain, MicroBatch(ids[:, document], ids[:, document]), hidden[:, document])
        among = additions(chain, MicroBatch(ids, ids, position_ids=positions), hidden)
    return _first_difference(alone, {layer: values[:, document] for layer, values in among.items()})


def _first_changed_with_images(chain: TokenChain) -> str | None:
    """Names the first layer whose result for a document with an image changes when it is packed, if any does."""
    if not (document := chain.image_example):
        return None
    # Text comes first, since a mask may look for each document's images where the row's first document has them.
    packed, length = packed_twice(document, _NEIGHBOUR), document.input_ids.shape[1]
    with on_noise(chain, packed.input_ids.shape[1]) as hidden:
        among = additions(chain, packed, hidden)
        for part in (slice(-2 * length, -length), slice(-length, None)):
            alone = additions(chain, document, hidden[:, part])
            if layer := _first_difference(alone, {layer: values[:, part] for layer, values in among.items()}):
                return layer
    return None


def _first_difference(wanted: dict[str, Tensor], found: dict[str, Tensor]) -> str | None:
    for layer, values in wanted.items():
        if not values.isfinite().all():
            raise FloatingPointError(f"{layer} gave values that are not finite")
        if not (found[layer] - values).norm() <= _TOLERANCE * values.norm():
            return layer
    return None
