"""Reads and names weights as transformers does, a few at a time. No other file uses its conversion machinery.

Stored names differ from parameter names in several families: experts are stored one by one and fused on loading.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from framework.errors import require, warn_once
from framework.model.encodings.bnb import Bnb4Bit
from framework.model.encodings.encoding import Encoding
from framework.model.hf.classifier import is_classifier, new_head_names
from framework.model.hf.heads import names_language_model, other_head
from framework.model.hf.quantized.parameter import PackedParameter
from framework.model.hf.quantized.stored import find_packed, holds_plain_values, is_sign_of_quantization
from framework.model.hf.tensor_files import read_headers
from framework.model.tensors import aliases

_ROWS_AT_ONCE = 4096
_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out)\.")  # a language model's, in stored names


class _StoredName(NamedTuple):
    key: str
    pattern: str | None  # of the converter that takes it, if it needs more than a new name


class StoredWeights:
    """Reads a model's tensors from safetensors files, one at a time, by their names in the model.

    Opening reads only the headers and the few bytes that describe each quantized weight, and refuses files that do not
    match the model. A quantized weight goes by the key that a plain checkpoint would give it.
    """

    def __init__(self, model: Any, files: Sequence[Path], stored_rows: Mapping[str, int] | None = None) -> None:
        """`stored_rows` names the tensors that have fewer rows in the files than in the model, and their number."""
        self._model = model
        self._aliases = aliases(model)
        drawn = new_head_names(model)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if name not in drawn}
        for name, rows in (stored_rows or {}).items():
            self._shapes |= {alias: (rows, *self._shapes[alias][1:]) for alias in self._aliases[name]}
        self._headers = read_headers(files)
        self._method = getattr(model, "_stored_quantization", None)  # noted by `skeleton`
        self._quantized = find_packed(self._method, self._headers)
        taken = {key for weight in self._quantized.values() for key in weight.keys}
        self._stored_shapes = {key: header.shape for key, header in self._headers.items() if key not in taken}
        self._stored_shapes |= {key: weight.encoding.shape for key, weight in self._quantized.items()}
        transforms = get_model_conversion_mapping(model)
        converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
        self._converters = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        self._unused: list[str] = []
        renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
        self._sources = self._match(renamings, converters)
        # The export then undoes only what this checkpoint needed.
        model._weight_conversions = [transform for transform in transforms if transform.was_used()]
        # One stored tensor may split into several parameters. It is filed under the first.
        self._filed_under = {name: first for first in self._sources for name in self._targets(first)}
        self._refuse_mismatch()
        self._packed = {name: packed for name in self._sources if (packed := self._join_quantized(name))}
        # How each parameter that is stored quantized is packed.
        self.encodings: dict[str, Encoding] = {
            name: self._packed[stored].encoding
            for name, _ in model.named_parameters()
            for stored in self._stored_aliases(name)[:1]
            if stored in self._packed
        }
        # The name of the checkpoint's format, such as "nf4", or None for a plain one.
        self.quantization = "+".join(sorted({encoding.name for encoding in self.encodings.values()})) or None

    def __call__(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors that are stored, decoded if need be. Refuses tied ones whose copies differ."""
        for name in names:
            if self._stored_aliases(name):  # and not a buffer that the model makes for itself
                yield name, self._read_tied(name)

    def packed(self, name: str) -> Tensor:
        """Returns the published bytes of one of `encodings`, in a flat tensor on the CPU."""
        stored, *copies = self._stored_aliases(name)
        if copies:
            self._read_tied(name)  # to refuse them if they differ
        return self._packed[stored].read(self._headers)

    def first_columns(self, name: str, count: int) -> Tensor:
        """Reads the start of each row of a matrix in fp32, without holding the whole of it."""
        stored = self._stored_aliases(name)[0]
        key, pattern = self._sources[self._filed_under[stored]][0]
        if pattern is not None or stored in self._packed:
            return self._read(stored)[:, :count].float()
        rows, width = self._shapes[stored]
        columns = torch.empty(rows, min(count, width))
        for start in range(0, rows, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            columns[part] = self._tensor(key)[part, :count]  # a mapping, of which only these pages are read
        return columns

    def unused(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the stored tensors that the model does not load, such as heads that draft tokens for a server.

        Quantized ones are decoded to bf16, since an export has no `quantization_config`. A classifier gives no
        tokens, so its export takes none of them.
        """
        for key in () if is_classifier(self._model) else self._unused:
            if weight := self._quantized.get(key):
                yield key, PackedParameter.of(key, [[weight]]).decode(self._headers, torch.bfloat16)
            else:
                yield key, self._tensor(key)

    def _stored_aliases(self, name: str) -> list[str]:
        return [alias for alias in self._aliases[name] if alias in self._filed_under]

    def _match(self, renamings: list[Any], converters: list[Any]) -> dict[str, list[_StoredName]]:
        """Maps each of the model's names to the stored tensors that it is made from, and notes those left over."""
        sources: dict[str, list[_StoredName]] = defaultdict(list)
        unexpected: list[str] = []
        prefix = self._model.base_model_prefix
        for key in sorted(self._stored_shapes, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, self._shapes)
            if name not in self._shapes and key in self._shapes:
                name, pattern = key, None
            if name in self._shapes:
                sources[name].append(_StoredName(key, pattern))
            elif not name.endswith("inv_freq"):
                self._unused.append(key)
                if not _any_match(self._model._keys_to_ignore_on_load_unexpected or (), name):
                    unexpected.append(key)
        self._refuse_undeclared_quantization(sources)
        fate = "copy them"
        if is_classifier(self._model):
            unexpected, fate = [key for key in unexpected if not _OUTPUT_LAYER.search(key)], "leave them out"
        self._refuse_other_head(unexpected)
        if unexpected:
            warn_once(f"The model has no use for {_some(unexpected)} of its checkpoint. The export will {fate}.")
        return sources

    def _refuse_undeclared_quantization(self, sources: dict[str, list[_StoredName]]) -> None:
        """Refuses codes and scales that no quantized weight has claimed. Codes would otherwise load as numbers."""
        plain = {key: header for key, header in self._headers.items() if key not in self._quantized}
        weights = [name for name, weight in self._model.named_parameters() if weight.is_floating_point()]
        loaded = [key for name in weights for key, _ in sources.get(name, ()) if key in plain]
        signs = [key for key in loaded if not holds_plain_values(plain[key])]
        signs += [key for key in self._unused if key in plain and is_sign_of_quantization(key, plain[key])]
        cause = "its config.json has no quantization_config"
        if self._method:
            cause = f"they lack their scales, or are not those of {self._method.name}, which its config.json names"
        described = [f"{key} ({plain[key].dtype})" for key in signs]
        require(not signs, f"The checkpoint has quantized tensors, {_some(described)}, but {cause}")

    def _refuse_other_head(self, unexpected: list[str]) -> None:
        """Refuses a checkpoint with another head's weights, unless its config says that it is a language model's."""
        model = self._model
        if names_language_model(model):
            return
        width = getattr(model.config.get_text_config(), "hidden_size", None)
        outside = [key for key in unexpected if not key.startswith(f"{model.base_model_prefix}.")]
        heads = [key for key in outside if self._stored_shapes[key][1:] == (width,)]
        require(not heads, other_head(model, f"has a head of its own, {_some(heads)}"))

    def _targets(self, first: str) -> list[str]:
        """Returns the names of all parameters that are made from the same stored tensors as `first`."""
        pattern = self._sources[first][0].pattern
        targets = self._converters[pattern].target_patterns if pattern else [first]
        return [first, *(first.replace(targets[0], target) for target in targets[1:])]

    def _refuse_mismatch(self) -> None:
        parameters = dict(self._model.named_parameters())
        optional = self._model._keys_to_ignore_on_load_missing or ()
        missing = [
            name
            for name, group in self._aliases.items()
            if name in self._shapes and self._filed_under.keys().isdisjoint(group)
            if name in parameters or not _any_match(optional, name)
        ]
        require(not missing, f"The checkpoint lacks {_some(missing)}")
        for name, (source, *_) in self._sources.items():
            if source.pattern is None and source.key not in self._quantized:
                self._require_shape(name, self._stored_shapes[source.key])

    def _require_shape(self, name: str, shape: Sequence[int]) -> None:
        wanted = list(self._shapes[name])
        require(list(shape) == wanted, f"{name} is stored with shape {list(shape)}, but the config gives {wanted}")

    def _join_quantized(self, name: str) -> PackedParameter | None:
        """Works out how a parameter is packed, or returns None if it is stored plain."""
        sources = self._sources[name]
        plain = [key for key, _ in sources if key not in self._quantized]
        if len(plain) == len(sources):
            return None
        require(not plain, f"{name} is made of quantized tensors and also of plain ones, such as {_some(plain)}")
        converter = self._converters[sources[0].pattern] if sources[0].pattern else None
        patterns = converter.source_patterns if converter else [None]
        parts = [[self._quantized[key] for key, pattern in sources if pattern == wanted] for wanted in patterns]
        packed = PackedParameter.of(name, [part for part in parts if part])
        for operation in converter.operations if converter else ():
            packed = self._convert_packed(name, packed, operation)
        owner = self._model.get_submodule(name.rpartition(".")[0])
        if isinstance(packed.encoding, Bnb4Bit) and isinstance(owner, Conv1D):
            packed = packed.swapped()  # bitsandbytes has stored it as a Linear
        require(packed.is_whole, f"{name} is stored more than once, as {_some([key for key, _ in sources])}")
        self._require_shape(name, packed.encoding.shape)
        return packed

    def _convert_packed(self, name: str, packed: PackedParameter, operation: Any) -> PackedParameter:
        """Does to packed weights what one of transformers' conversions does to plain ones."""
        kind, shape = type(operation), packed.encoding.shape
        if kind is loading.MergeModulelist and operation.dim == 0:
            return packed.stacked()
        if kind is loading.Concatenate and operation.dim % len(shape) == packed.rows_dim:
            return packed.joined()
        swaps = {operation.dim0 % len(shape), operation.dim1 % len(shape)} if kind is loading.Transpose else None
        require(
            swaps == {len(shape) - 2, len(shape) - 1},
            f"{name} is stored in {packed.encoding.name}, and transformers rearranges it on loading "
            f"({kind.__name__}), which cannot be done to packed weights. Use the model's bf16 release.",
        )
        return packed if operation.check_dims and shape == self._shapes[name] else packed.swapped()

    def _read_tied(self, name: str) -> Tensor:
        stored, *copies = self._stored_aliases(name)
        value = self._read(stored)
        for other in copies:
            require(
                torch.equal(value, self._read(other)),
                f"The config ties {other} to {name}, but their stored values differ. "
                "Set model.config.tie_word_embeddings=false.",
            )
        return value

    def _read(self, name: str) -> Tensor:
        if name in self._packed:
            return self._packed[name].decode(self._headers, self._model.get_parameter_or_buffer(name).dtype)
        first = self._filed_under[name]
        sources = self._sources[first]
        if sources[0].pattern is None:
            return self._tensor(sources[0].key)
        converter = copy.deepcopy(self._converters[sources[0].pattern])
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, self._tensor(key))
        value = converter.convert(first, model=self._model, config=self._model.config)[name]
        value = value[0] if isinstance(value, list) else value
        self._require_shape(name, value.shape)
        return value

    def _tensor(self, key: str) -> Tensor:
        # Opened anew each time, so that the pages already read do not stay mapped.
        with safe_open(self._headers[key].file, framework="pt") as file:
            return file.get_tensor(key)


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts some of the model's tensors to the names and shapes that `save_pretrained` would write."""
    return loading.revert_weight_conversion(model, tensors)


def stored_together(names: Iterable[str]) -> list[list[str]]:
    """Divides parameters into small groups, each of which `as_stored` can take alone.

    One stored tensor may hold the weights of sibling modules, such as an attention's three projections. Given one of
    them alone, transformers writes it under the name of the whole. So a group is a numbered block, or else siblings.
    """
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        block = re.match(r".*?\.\d+\.", name)
        groups[block[0] if block else name.rsplit(".", 2)[0]].append(name)
    return list(groups.values())


def _any_match(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
