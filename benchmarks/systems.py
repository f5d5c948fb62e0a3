"""Headrace and its peers, each timed in a process of its own."""

import dataclasses
import functools
import importlib.metadata
import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from launching import Failed, Outcome, follow, free_port, launch, write_pairs, write_rows
from workload import CLIP, LR, Workload

PEERS = Path(__file__).with_name("peers.py")
_too_large: set[tuple[str, int, Workload]] = set()  # the peers' settings that ran out of memory


@dataclass(frozen=True)
class Timing:
    name: str
    work: Workload
    outcome: Outcome

    def __post_init__(self) -> None:
        if not all(step["loss"] is not None and math.isfinite(step["loss"]) for step in self.outcome.steps):
            raise Failed(0, "the loss is not finite")

    @property
    def seconds(self) -> list[float]:
        return [step["seconds"] for step in self.outcome.steps[self.work.warm_up :]]

    @property
    def mean_seconds(self) -> float:
        return sum(self.seconds) / len(self.seconds)

    @property
    def speed(self) -> float:
        return self.work.batch * self.work.length / self.mean_seconds

    @property
    def gpu_gib(self) -> float:
        return max(step["gpu_bytes"] for step in self.outcome.steps) / 2**30


@dataclass(frozen=True)
class Headrace:
    name: str
    overrides: tuple[str, ...] = ()

    def time(self, work: Workload) -> Timing:
        with tempfile.TemporaryDirectory() as scratch:
            rows = Path(scratch) / "rows.jsonl"
            (write_pairs if work.pairs else write_rows)(rows, work.tokens().flatten(0, 1))
            job = [
                *(f"model={work.model}", "model.init=random", f"data.train={rows}", f"data.seq_len={work.length}"),
                *(f"train.batch_size={work.batch}", "train.precision=bf16", f"optimizer.lr={LR}"),
                *(f"train.clip_norm={CLIP}", f"swap.gpu_memory={f'{work.gpu_gib:g}GiB' if work.gpu_gib else 'null'}"),
            ]
            job += ["objective=dpo", f"train.batch_size={work.batch // 2}"] if work.pairs else []
            words = [*job, *self.overrides, *work.overrides]
            outcome = launch(Path(scratch), words, work.steps, work.ranks, cores=work.cores, patience=work.patience)
            return Timing(self.name, work, outcome)


@dataclass(frozen=True)
class Peer:
    name: str
    function: str  # in peers.py
    packages: tuple[str, ...]
    rows: int  # of the micro-batch that it tries first, and halves until it fits
    extra_warm_up: int = 0

    def time(self, work: Workload) -> Timing:
        versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in self.packages)
        rows, work = min(self.rows, work.batch), dataclasses.replace(work, warm_up=work.warm_up + self.extra_warm_up)
        while True:
            trial = self.function, rows, dataclasses.replace(work, warm_up=0, timed_steps=0)
            try:
                if trial not in _too_large:
                    outcome = _run_peer(self.function, rows, work)
                    return Timing(f"{self.name} ({versions}; {rows} rows at a time)", work, outcome)
            except Failed as failure:
                if not failure.out_of_memory or rows == 1:
                    raise
                _too_large.add(trial)
            rows //= 2


@functools.cache
def _run_peer(function: str, rows: int, work: Workload) -> Outcome:
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch) / "metrics.jsonl"
        script = [PEERS, function, str(rows), json.dumps(dataclasses.asdict(work)), metrics]
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
        return follow(script, metrics, work.steps, work.cores, address | alone)


AUTO = Headrace("Headrace")
PREFETCH = Headrace("Headrace, `swap=prefetch`", ("swap=prefetch",))
ON_DEMAND = Headrace("Headrace, `swap=on_demand`", ("swap=on_demand",))
EARLY = Headrace("Headrace, `train.update=early`", ("train.update=early", "train.clip_norm=null"))
FP8 = Headrace("Headrace, `train.precision=fp8`", ("train.precision=fp8",))
MUON = Headrace("Headrace, `optimizer=muon`", ("optimizer=muon",))
ZERO3 = Peer("ZeRO-3 offload", "zero3", ("deepspeed", "liger-kernel"), rows=16)
ZERO2 = Peer("ZeRO-2 offload", "zero2", ("deepspeed", "liger-kernel"), rows=16)
FSDP2 = Peer("FSDP2 offload", "fsdp2", ("liger-kernel",), rows=16)
# It times its first steps, and then plans anew.
ROUNDPIPE = Peer("RoundPipe, stale and unclipped", "roundpipe", ("roundpipe",), rows=8, extra_warm_up=2)
NO_OFFLOAD = Peer("No offload, pure bf16, no recomputation", "no_offload", ("liger-kernel",), rows=8)
PEFT = Peer("transformers with peft, whole GPU", "with_peft", ("peft",), rows=4)
UNSLOTH = Peer("Unsloth, whole GPU", "with_unsloth", ("unsloth",), rows=8, extra_warm_up=1)
