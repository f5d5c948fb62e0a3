"""Reads and names weights as transformers does, a few at a time. No other file uses its conversion machinery.

Stored names differ from parameter names in several families: experts are stored one by one and fused on loading.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from framework.errors import HeadraceError, first_line, require, warn_once
from framework.model.hf.heads import names_language_model, other_head
from framework.model.tensors import aliases

_ROWS_AT_ONCE = 4096


class _StoredName(NamedTuple):
    key: str
    pattern: str | None  # of the converter that takes it, if it needs more than a new name


class StoredWeights:
    """Reads a model's tensors from safetensors files, one at a time, by their names in the model.

    Opening reads only the headers, and refuses files that do not match the model.
    """

    def __init__(self, model: Any, files: Sequence[Path]) -> None:
        self._model = model
        self._aliases = aliases(model)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        headers = {file: _header(file) for file in files}
        self._file_of = {key: file for file, header in headers.items() for key in header}
        self._stored_shapes = {key: shape for header in headers.values() for key, shape in header.items()}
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

    def __call__(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the named tensors that are stored. Refuses tied ones whose stored copies differ."""
        for name in names:
            stored = [alias for alias in self._aliases[name] if alias in self._filed_under]
            if not stored:
                continue  # a buffer that the model makes for itself
            value = self._read(stored[0])
            for other in stored[1:]:
                require(
                    torch.equal(value, self._read(other)),
                    f"The config ties {other} to {name}, but their stored values differ. "
                    "Set tie_word_embeddings to false in config.json.",
                )
            yield name, value

    def first_columns(self, name: str, count: int) -> Tensor:
        """Reads the start of each row of a matrix in fp32, without holding the whole of it."""
        stored = next(alias for alias in self._aliases[name] if alias in self._filed_under)
        key, pattern = self._sources[self._filed_under[stored]][0]
        if pattern is not None:
            return self._read(stored)[:, :count].float()
        rows, width = self._shapes[stored]
        columns = torch.empty(rows, min(count, width))
        for start in range(0, rows, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            columns[part] = self._tensor(key)[part, :count]  # a mapping, of which only these pages are read
        return columns

    def unused(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the stored tensors that the model does not load, such as heads that draft tokens for a server."""
        return ((key, self._tensor(key)) for key in self._unused)

    def _match(self, renamings: list[Any], converters: list[Any]) -> dict[str, list[_StoredName]]:
        """Maps each of the model's names to the stored tensors that it is made from, and notes those left over."""
        sources: dict[str, list[_StoredName]] = defaultdict(list)
        unexpected: list[str] = []
        prefix = self._model.base_model_prefix
        for key in sorted(self._file_of, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, self._shapes)
            if name not in self._shapes and key in self._shapes:
                name, pattern = key, None
            if name in self._shapes:
                sources[name].append(_StoredName(key, pattern))
            elif not name.endswith("inv_freq"):
                self._unused.append(key)
                if not _any_match(self._model._keys_to_ignore_on_load_unexpected or (), name):
                    unexpected.append(key)
        self._refuse_other_head(unexpected)
        if unexpected:
            warn_once(f"The model has no use for {_some(unexpected)} of its checkpoint. The export will copy them.")
        return sources

    def _refuse_other_head(self, unexpected: list[str]) -> None:
        """Refuses a checkpoint with another head's weights, unless its config says that it is a language model's."""
        model = self._model
        if names_language_model(model):
            return
        width = getattr(model.config.get_text_config(), "hidden_size", None)
        outside = [key for key in unexpected if not key.startswith(f"{model.base_model_prefix}.")]
        heads = [key for key in outside if self._stored_shapes[key][1:] == [width]]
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
            if source.pattern is None:
                self._require_shape(name, self._stored_shapes[source.key])

    def _require_shape(self, name: str, shape: Sequence[int]) -> None:
        wanted = list(self._shapes[name])
        require(list(shape) == wanted, f"{name} is stored with shape {list(shape)}, but the config gives {wanted}")

    def _read(self, name: str) -> Tensor:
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
        with safe_open(self._file_of[key], framework="pt") as file:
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


def _header(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise HeadraceError(f"{path} is damaged, or is not a safetensors file: {first_line(error)}") from error


def _any_match(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
