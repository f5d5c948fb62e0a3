"""Trains a few tokens' rows of a frozen embedding or output layer. They are saved as peft's `trainable_token_indices`.

peft copies the whole table at each call, to put the rows in. Here the layer runs a second time with the rows as its
whole weight, and that result replaces those tokens' part of the first. So a scale in the layer's own code applies too.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import require
from framework.model.tensors import substituted

ROWS = ".lora_token_rows"


def token_tables(model: Any) -> dict[str, Any]:
    """Returns the embedding and, if the model has one, the output layer, by name."""
    paths = {module: path for path, module in reversed(list(model.named_modules(remove_duplicate=False)))}
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    return {paths[table]: table for table in tables if table is not None}


def untied_tables(model: Any) -> dict[str, Any]:
    """Returns `token_tables`, without an output layer that shares the embedding's weight."""
    embedding = model.get_input_embeddings()
    tables = token_tables(model).items()
    return {path: table for path, table in tables if table is embedding or table.weight is not embedding.weight}


def add_token_rows(model: Any, tokens: Mapping[str, Sequence[int]]) -> None:
    """Gives each named table rows on the meta device for its tokens, which are in order. Tied tables share theirs."""
    for path, ids in tokens.items():
        weight = model.get_submodule(path).weight
        rows = nn.Parameter(weight.new_empty(len(ids), weight.shape[1]))
        for name, table in token_tables(model).items():
            if table.weight is weight:
                require(
                    isinstance(table, nn.Embedding | nn.Linear),
                    f"{name} is a {type(table).__name__}, whose rows cannot train alone. Add it to lora.train.",
                )
                table.lora_token_rows = rows
                table.register_buffer("lora_token_ids", torch.tensor(ids), persistent=False)
                table.register_forward_hook(_embedded if isinstance(table, nn.Embedding) else _scored)


def _embedded(table: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
    tokens, ids = args[0].contiguous(), table.lora_token_ids
    places = torch.searchsorted(ids, tokens).clamp_max(len(ids) - 1)
    with substituted(table, {"weight": table.lora_token_rows}), _without_padding(table):
        own = table.forward(places, *args[1:])
    if table.padding_idx is not None:  # whose row gets no gradient from a lookup
        own = torch.where((tokens == table.padding_idx)[..., None], own.detach(), own)
    return torch.where((ids[places] == tokens)[..., None], own, output)


def _scored(table: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
    ids = table.lora_token_ids
    bias = {} if table.bias is None else {"bias": table.bias[ids]}
    with substituted(table, {"weight": table.lora_token_rows} | bias):
        return output.index_copy_(-1, ids, table.forward(*args))


@contextlib.contextmanager
def _without_padding(table: nn.Embedding) -> Iterator[None]:
    padding, table.padding_idx = table.padding_idx, None
    try:
        yield
    finally:
        table.padding_idx = padding
