"""Opens a config's model and data, and settles the values that it leaves open. No weights are read."""

import functools
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework.checkpoint.export import rehearse_export
from framework.config import Config
from framework.data.batches import Batching
from framework.data.rows import Row, RowReader
from framework.errors import require, warn_once
from framework.model.conversion import StoredWeights
from framework.model.initialize import random_weights
from framework.model.source import open_model, weight_files
from framework.model.tokenizer import Tokenizer
from framework.runtime.world import World
from framework.trainer import Settings, Weights

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_SEQ_LEN = 2048
_MICRO_BATCH_TOKENS = 8192
_COMPILED_LENGTH_MULTIPLE = 64


@dataclass(frozen=True)
class Prepared:
    config: Config  # with its open values filled in
    model: Any
    weights: Weights
    tokenizer: Any  # for the export
    rows: list[Row]
    held_out: list[Row]
    batching: Batching

    @property
    def settings(self) -> Settings:
        config, train = self.config, self.config.train
        parts = config.optimizer, config.swap, config.schedule
        return Settings(self.batching.limits, *parts, train.clip_norm, bool(train.compile), train.seed)


def prepare(config: Config, world: World) -> Prepared:
    on_gpu, train, data = world.device.type == "cuda", config.train, config.data
    precision = train.precision or ("bf16" if on_gpu else "fp32")
    compiled = on_gpu if train.compile is None else train.compile
    model, tokenizer = open_model(config.model, _DTYPES[precision]), Tokenizer(config.model)
    log.info("%s: %s parameters, in %s", type(model).__name__, f"{model.num_parameters():,}", precision)

    assert data.train
    seq_len = data.seq_len or min(_SEQ_LEN, _positions(model) or _SEQ_LEN)
    read = RowReader(tokenizer, model.get_input_embeddings().weight.shape[0], seq_len, data.encoding)
    rows, held_out = read(data.train), read(data.eval) if data.eval else []
    length = max(len(row.input_ids) for row in rows + held_out)
    _check_positions(model, length)
    # A pipeline is kept busy by having more micro-batches than ranks.
    spread = train.batch_size if world.size == 1 else train.batch_size // (2 * world.size)
    micro_batch_size = train.micro_batch_size or max(min(_MICRO_BATCH_TOKENS // length, spread), 1)
    batching = Batching(train.batch_size, micro_batch_size, length, _COMPILED_LENGTH_MULTIPLE if compiled else 1)

    rehearse_export(model, tokenizer.for_export())
    train = replace(train, precision=precision, compile=compiled, micro_batch_size=micro_batch_size)
    config = replace(config, train=train, data=replace(data, seq_len=seq_len))
    return Prepared(config, model, _weights(config, model, world), tokenizer.for_export(), rows, held_out, batching)


def _positions(model: Any) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _check_positions(model: Any, length: int) -> None:
    """Rotary positions go on past the configured end. A table of them does not."""
    if length > (positions := _positions(model) or length):
        problem = f"Rows have up to {length} tokens, but the model was made for {positions}"
        require(getattr(model.config.get_text_config(), "rope_parameters", None), f"{problem}. Lower data.seq_len.")
        warn_once(f"{problem}.")


def _weights(config: Config, model: Any, world: World) -> Weights:
    if not config.model.pretrained:
        return functools.partial(random_weights, model, config.train.seed, world.device)
    assert config.model.path is not None
    return StoredWeights(model, weight_files(config.model.path))
