"""Finds the reference model's log-probabilities once, before training, and keeps them in the cache.

They always come from the reference's own files, on an engine that is closed before the trained model loads. So they
take no memory during training, and a resumed run cannot take them from trained weights.

The pass takes the very micro-batches of the run, until it has seen each row. It appends a line to a file for each
step's, so that a launch that is killed loses at most one, and the next finds the same bits as an unbroken one.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.console import waiting_for
from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.errors import require, warn_once
from framework.job.other_models.frozen import FrozenModel
from framework.model.batch import MicroBatch
from framework.model.hf.source import config_values, weight_files
from framework.objectives.sequences import LogProbs, sequences_of
from framework.ops.builder import cache_folder
from framework.version import VERSION

log = logging.getLogger(__name__)


class ReferenceTable:
    """The log-probabilities of one data set's sequences, by their numbers. Only the first rank touches the file."""

    def __init__(self, world: World, size: int, facts: Mapping[str, Any]) -> None:
        """`facts` are all that the values depend on. Every rank calls this."""
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]
        self._path = cache_folder() / "references" / f"{digest}.jsonl" if world.rank == 0 else None
        self.values = torch.full((size,), math.nan, dtype=torch.float64)
        for numbers, values in _whole_lines(self._path) if self._path else ():
            self.values[numbers] = values
        if size:
            world.broadcast(self.values, 0)

    def lacks(self, batches: Sequence[MicroBatch]) -> bool:
        return any(values.isnan().any() for values in self.of(batches))

    def of(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        return [self.values[sequences_of(batch).numbers] for batch in batches]

    def add(self, batches: Sequence[MicroBatch], found: list[Tensor]) -> None:
        numbers, values = torch.cat([sequences_of(batch).numbers for batch in batches]), torch.cat(found)
        require(values.isfinite().all(), "The reference model gives a log-probability that is not finite")
        # A mix may repeat a row. Its first value stays, so that no step depends on how far the pass has gone.
        is_new = self.values[numbers].isnan()
        new = dict(zip(numbers[is_new].tolist(), values[is_new].tolist(), strict=True))
        self.values[list(new)] = torch.tensor(list(new.values()), dtype=torch.float64)
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps([list(new), list(new.values())])}\n")  # clear of a line that was torn
        except OSError as error:
            warn_once(
                f"Cannot write {self._path} ({error.strerror}), so another launch will repeat the reference pass."
            )


def facts_of(model: FrozenModel) -> dict[str, Any]:
    """Returns what tells this reference from another."""
    origin, chain = model.origin, model.chain
    files = (
        weight_files(origin.config.path, origin.config.revision)
        if origin.config.pretrained and origin.config.path
        else []
    )
    return {
        "release": VERSION,
        # The fingerprint only samples the files.
        "weights": [origin.fingerprint(), *(os.stat(file).st_mtime_ns for file in files)] if files else origin.seed,
        "config": config_values(origin.base),
        "bundles": [(bundle.layout.names, bundle.layout.dtype, list(bundle.encodings)) for bundle in chain.bundles],
        "arithmetic": [origin.config.quantize, origin.config.kernels, chain.compiled, chain.device.type],
        **origin.additions(),
        **({"lora": origin.adapter.config} if origin.adapter else {}),  # a first adapter's scale is not in its tensors
    }


def fill(
    tables: Iterable[tuple[ReferenceTable, Iterable[Sequence[MicroBatch]]]],
    steps: int,
    engine: contextlib.AbstractContextManager[Engine],
) -> None:
    """Adds to each table what it lacks of its steps' micro-batches. The engine is opened only if there are any."""
    finder, opened = LogProbs(), None
    by_step = itertools.chain.from_iterable(zip(itertools.repeat(table), own) for table, own in tables)
    with contextlib.ExitStack() as stack, waiting_for("Running the reference model, in batches", steps) as work:
        for table, batches in work.counting(by_step):
            if table.lacks(batches):
                if opened is None:
                    log.info(
                        "The reference model runs first. What it finds is kept in %s", cache_folder() / "references"
                    )
                    opened = stack.enter_context(engine)
                table.add(batches, opened.find(batches, finder))


def _whole_lines(path: Path) -> Iterator[tuple[Tensor, Tensor]]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):
                numbers, values = json.loads(line)
                yield torch.tensor(numbers), torch.tensor(values, dtype=torch.float64)
