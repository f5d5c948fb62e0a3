"""Opens a config's model and data, and settles the values that it leaves open. No weights are read."""

import functools
import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework.checkpoint.export import rehearse_export
from framework.config import Config
from framework.data.batches import Batching
from framework.data.corpus import Corpus, open_corpus
from framework.errors import require, warn_once
from framework.model.chain import Chain
from framework.model.conversion import StoredWeights
from framework.model.initialize import random_weights
from framework.model.source import open_model, weight_files
from framework.model.tokenizer import Tokenizer
from framework.runtime.budget import device_budget
from framework.runtime.foresight import likely_seconds, seems_to_fit
from framework.runtime.settings import Settings
from framework.runtime.shards import Weights
from framework.runtime.world import World

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_CPU = torch.device("cpu")
_SEQ_LEN = 2048
_MICRO_BATCH_TOKENS = 8192
_COMPILED_LENGTH_MULTIPLE = 64


@dataclass(frozen=True)
class Target:
    """What a job is to run on."""

    on_gpu: bool
    ranks: int
    budget: int | None  # each rank's device memory
    device: torch.device = _CPU  # of this process, which may only be describing GPUs

    @staticmethod
    def of(world: World, config: Config) -> "Target":
        budgets = world.gather(device_budget(world, config.swap.gpu_bytes))
        return Target(world.device.type == "cuda", world.size, min(filter(None, budgets), default=None), world.device)


@dataclass(frozen=True)
class Prepared:
    config: Config  # with its open values filled in
    chain: Chain
    tokenizer: Any  # for the export
    corpus: Corpus
    batching: Batching

    @property
    def settings(self) -> Settings:
        return _settings(self.config, self.batching)

    def weights(self) -> Weights:
        source, model = self.config.model, self.chain.model
        if not source.pretrained:
            return functools.partial(random_weights, model, self.config.train.seed, self.chain.device)
        assert source.path is not None
        return StoredWeights(model, weight_files(source.path))


def prepare(config: Config, target: Target) -> Prepared:
    """With no data, rows are taken to be as long as they may be."""
    train, data = config.train, config.data
    precision = train.precision or ("bf16" if target.on_gpu else "fp32")
    train = replace(train, precision=precision, compile=target.on_gpu if train.compile is None else train.compile)
    model, tokenizer = open_model(config.model, _DTYPES[precision]), Tokenizer(config.model)
    log.info("%s: %s parameters, in %s", type(model).__name__, f"{model.num_parameters():,}", precision)

    seq_len = data.seq_len or min(_SEQ_LEN, _positions(model) or _SEQ_LEN)
    corpus = open_corpus(data, tokenizer, model.get_input_embeddings().weight.shape[0], seq_len)
    length = max(int(rows.lengths.max(initial=0)) for rows in (corpus.train, corpus.held_out)) or seq_len
    _check_positions(model, length)
    config = replace(config, train=train, data=replace(data, seq_len=seq_len))
    chain = Chain(model, target.device, bool(train.compile))
    batching = _batching(config, chain, length, target)
    config = replace(config, train=replace(train, micro_batch_size=batching.micro_batch_size))
    rehearse_export(model, tokenizer.for_export())
    return Prepared(config, chain, tokenizer.for_export(), corpus, batching)


def _batching(config: Config, chain: Chain, length: int, target: Target) -> Batching:
    """A micro-batch size that is not given is chosen by estimate, since measuring one means compiling for it."""
    train, budget = config.train, target.budget

    def of_size(size: int) -> Batching:
        return Batching(train.batch_size, size, length, _COMPILED_LENGTH_MULTIPLE if train.compile else 1)

    replicas = config.parallel.data
    depth, rows = target.ranks // replicas, math.ceil(train.batch_size / replicas)
    # A pipeline is kept busy by having more micro-batches than positions.
    most = max(min(_MICRO_BATCH_TOKENS // length, rows if depth == 1 else rows // (2 * depth)), 1)
    # As many micro-batches for each replica, where that can be.
    size = math.ceil(rows / math.ceil(rows / most)) if replicas > 1 else most
    if train.micro_batch_size or not target.on_gpu or budget is None:
        return of_size(train.micro_batch_size or size)

    def seconds(tried: int) -> float:
        """Longer steps only repeat this one, and take longer to plan."""
        short = replace(of_size(tried), batch_size=min(train.batch_size, 4 * size * replicas))
        return likely_seconds(chain, _settings(config, short), replicas, budget)

    # More tokens at once run a little faster, but leave less memory for keeping blocks.
    if depth == 1 and 2 * size <= rows and seconds(2 * size) < seconds(size):
        return of_size(2 * size)
    while size > 1 and not seems_to_fit(chain, _settings(config, of_size(size)), depth, replicas, budget):
        size //= 2
    return of_size(size)


def _settings(config: Config, batching: Batching) -> Settings:
    train, parts = config.train, (config.optimizer, config.swap, config.schedule)
    return Settings(batching.limits, *parts, train.clip_norm, train.seed, train.update == "early")


def _positions(model: Any) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _check_positions(model: Any, length: int) -> None:
    """Rotary positions go on past the configured end. A table of them does not."""
    if length > (positions := _positions(model) or length):
        problem = f"Rows have up to {length} tokens, but the model was made for {positions}"
        require(getattr(model.config.get_text_config(), "rope_parameters", None), f"{problem}. Lower data.seq_len.")
        warn_once(f"{problem}.")
