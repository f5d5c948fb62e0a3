"""Chooses which of a model's weights are stored packed, and in what encoding."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from framework.errors import require, warn_once
from framework.model.encodings.encoding import Encoding
from framework.model.encodings.quantize import encoding_for
from framework.model.tensors import aliases
from framework.model.tracing.probe import blocks_in, blocks_path, layer_holding
from framework.sizes import count_of, format_size

log = logging.getLogger(__name__)


def choose_encodings(
    model: Any, frozen: Collection[str], published: Mapping[str, Encoding], quantize: str | None
) -> dict[str, Encoding]:
    """Returns the encodings of the blocks' frozen matrices: their checkpoint's, or the one named by `quantize`.

    Whatever else the checkpoint has packed is decoded as it loads. All names are those of `model`.
    """
    blocks, names = blocks_in(model, blocks_path(model)), aliases(model)
    packable = {name for name in frozen if layer_holding(blocks, name) and len(names[name]) == 1}
    chosen = {name: encoding for name, encoding in published.items() if name in packable}
    if trained := [name for name in published if name not in frozen]:
        warn_once(
            f"The checkpoint is in {_formats(published)}, which cannot be trained, so {_matrices(trained)} are decoded "
            "as they load, and take the memory of plain weights. With lora.rank they would stay packed."
        )
    if quantize:
        chosen |= _quantized(model, packable, chosen, quantize)
    if chosen:
        plain = sum(model.get_parameter(name).nbytes for name in chosen)
        sizes = f"{format_size(sum(encoding.nbytes for encoding in chosen.values()))}, and not {format_size(plain)}"
        log.info("%s stay packed in %s: %s", _matrices(chosen), _formats(chosen), sizes)
    return chosen


def _quantized(
    model: Any, packable: Collection[str], published: Mapping[str, Encoding], quantize: str
) -> dict[str, Encoding]:
    """Returns new encodings for the matrices that are not in that format yet."""
    matrices = {name: transposed for name, transposed in _linear_maps(model).items() if name in packable}
    require(matrices, "model.quantize packs the blocks' frozen matrices, but there are none. Give lora.rank too.")
    wanted = {
        name: encoding_for(quantize, tuple(model.get_parameter(name).shape), transposed)
        for name, transposed in matrices.items()
        if name not in published or published[name].name != quantize
    }
    chosen = {name: encoding for name, encoding in wanted.items() if encoding}
    if unfit := [name for name in wanted if name not in chosen]:
        shape = list(model.get_parameter(unfit[0]).shape)
        problem = f"{quantize} has no blocks for a shape such as {shape}, of {unfit[0]}"
        require(len(unfit) < len(matrices), f"Nothing can be packed, since {problem}. Try model.quantize=nf4.")
        warn_once(f"model.quantize leaves out {_matrices(unfit)}, since {problem}.")
    if again := {name: published[name] for name in chosen if name in published}:
        warn_once(
            f"The checkpoint is in {_formats(again)} already, and model.quantize={quantize} rounds it a second time. "
            "Leave that key out to train over the weights as they are."
        )
    return chosen


def _linear_maps(model: Any) -> dict[str, bool]:
    """Returns the weights of linear layers and of fused experts, each with whether its inputs are second to last.

    Those that the model keeps in a higher precision than its own are left out.
    """
    found = {}
    for path, module in model.named_modules():
        for own, weight in module.named_parameters(recurse=False):
            name = f"{path}.{own}"
            if weight.dtype != model.dtype:
                continue
            if isinstance(module, nn.Linear | Conv1D) and own == "weight":
                found[name] = isinstance(module, Conv1D)
            elif weight.ndim == 3 and "expert" in name:
                found[name] = getattr(module, "is_transposed", False)
    return found


def _formats(encodings: Mapping[str, Encoding]) -> str:
    return " and ".join(sorted({encoding.name for encoding in encodings.values()}))


def _matrices(names: Collection[str]) -> str:
    return count_of(len(names), "matrix", "matrices")
