"""A whole training run, from a config to an exported model."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from framework.compose import to_yaml
from framework.config import Config
from framework.data.batches import Batching
from framework.data.rows import Row, RowReader
from framework.errors import require, warn_once
from framework.model.conversion import StoredWeights
from framework.model.initialize import random_weights
from framework.model.source import open_model, weight_files
from framework.model.tokenizer import Tokenizer
from framework.ops.device import reserved_memory
from framework.optim.lr_schedule import lr_factor
from framework.report.folder import MODEL, claim, make_folder
from framework.report.metrics import MetricsWriter, StepMetrics
from framework.report.progress import ProgressDisplay
from framework.runtime.machine import used_host_memory
from framework.runtime.world import World
from framework.trainer import Settings, Trainer, Weights

log = logging.getLogger(__name__)

_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_SEQ_LEN = 2048
_MICRO_BATCH_TOKENS = 8192
_COMPILED_LENGTH_MULTIPLE = 64
_NON_FINITE_STEPS = 5  # in a row, which end a run

Reporter = MetricsWriter | ProgressDisplay


@dataclass(frozen=True)
class Data:
    train: list[Row]
    eval: list[Row]
    batching: Batching


def run(config: Config, world: World) -> Path:
    """Every rank calls this with the same config. It returns the output folder."""
    on_gpu, train = world.device.type == "cuda", config.train
    precision = train.precision or ("bf16" if on_gpu else "fp32")
    train = replace(train, precision=precision, compile=on_gpu if train.compile is None else train.compile)
    folder = world.gather(make_folder(config.output_dir) if world.rank == 0 else Path())[0]
    with contextlib.ExitStack() as stack:
        if world.rank == 0 and config.output_dir is None:
            stack.callback(_remove_if_empty, folder)
        model, tokenizer = open_model(config.model, _DTYPES[precision]), Tokenizer(config.model)
        config = replace(config, train=train, output_dir=str(folder))
        config = replace(config, data=replace(config.data, seq_len=config.data.seq_len or _default_seq_len(model)))
        data = _read_data(config, model, tokenizer, world.size)
        config = replace(config, train=replace(train, micro_batch_size=data.batching.micro_batch_size))
        exported_tokenizer = tokenizer.for_export()
        log.info("%s: %s parameters, in %s", type(model).__name__, f"{model.num_parameters():,}", precision)

        settings = Settings(
            limits=data.batching.limits,
            optimizer=config.optimizer,
            swap=config.swap,
            schedule=config.schedule,
            clip_norm=train.clip_norm,
            compiled=bool(train.compile),
            seed=train.seed,
        )
        trainer = Trainer(model, _weights(config, model, world), world, settings)
        if world.rank == 0:
            claim(folder, to_yaml(config))
        _train(config, data, trainer, folder)
        trainer.export(folder / MODEL, exported_tokenizer)
        trainer.close()
    log.info("The model is in %s", folder / MODEL)
    return folder


def _train(config: Config, data: Data, trainer: Trainer, folder: Path) -> None:
    train, world = config.train, trainer.world
    rows = train.steps * train.batch_size if train.steps else max(round((train.epochs or 1) * len(data.train)), 1)
    steps = math.ceil(rows / train.batch_size)
    non_finite = 0
    with contextlib.ExitStack() as stack:
        reporters: Sequence[Reporter] = [MetricsWriter(folder), ProgressDisplay(steps)] if world.rank == 0 else []
        for reporter in reporters:
            stack.callback(reporter.close)
        start = time.perf_counter()
        for number, step in enumerate(
            data.batching.steps(data.train, rows, train.seed if config.data.shuffle else None), 1
        ):
            lr = config.optimizer.lr * lr_factor(config.lr_schedule, number, steps)
            result = trainer.step(step.batches, lr)
            gpu, host = zip(*world.gather((reserved_memory(world.device), used_host_memory())), strict=True)
            now = time.perf_counter()
            metrics = StepMetrics(
                *(number, result.loss, result.grad_norm, lr, step.tokens, result.targets),
                *(now - start, result.skipped, max(gpu), sum(host)),
            )
            start = now
            for reporter in reporters:
                reporter.step(metrics)

            if result.targets:
                non_finite = non_finite + 1 if result.skipped else 0
            if result.skipped and world.rank == 0:
                cause = "its loss or gradient is not finite" if result.targets else "it has no token to learn from"
                log.warning("Step %d changes no weights, because %s", number, cause)
            require(non_finite < _NON_FINITE_STEPS, f"{non_finite} steps in a row were not finite. Lower optimizer.lr.")

            if data.eval and (number == steps or number % (train.eval_every or steps) == 0):
                loss = trainer.evaluate(step.batches for step in data.batching.steps(data.eval, len(data.eval)))
                for reporter in reporters:
                    reporter.evaluation(number, loss)
                start = time.perf_counter()


def _read_data(config: Config, model: Any, tokenizer: Tokenizer, ranks: int) -> Data:
    data, train = config.data, config.train
    assert data.train and data.seq_len
    read = RowReader(tokenizer, model.get_input_embeddings().weight.shape[0], data.seq_len, data.encoding)
    rows, held_out = read(data.train), read(data.eval) if data.eval else []
    length = max(len(row.input_ids) for row in rows + held_out)
    _check_positions(model, length)
    # A pipeline is kept busy by having more micro-batches than ranks.
    spread = train.batch_size if ranks == 1 else train.batch_size // (2 * ranks)
    micro_batch_size = train.micro_batch_size or max(min(_MICRO_BATCH_TOKENS // length, spread), 1)
    multiple = _COMPILED_LENGTH_MULTIPLE if train.compile else 1
    return Data(rows, held_out, Batching(train.batch_size, micro_batch_size, length, multiple))


def _positions(model: Any) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _default_seq_len(model: Any) -> int:
    return min(_SEQ_LEN, _positions(model) or _SEQ_LEN)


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


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
