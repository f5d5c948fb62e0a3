"""Runs a training process as a user would, and follows the figures that it writes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

LAUNCH = Path(__file__).resolve().parent.parent / "launch.py"
_EXIT_SECONDS = 30
PATIENCE = 300  # seconds for a step, or for the start


@dataclass(frozen=True)
class Outcome:
    steps: list[dict[str, Any]]
    first_step_seconds: float  # from the launch to the end of step 1
    peak_host_bytes: int
    log: str


class Failed(Exception):
    def __init__(self, status: int, log: str) -> None:
        lines = log.strip().splitlines() or [""]
        cause = next((line for line in lines if line.startswith("error")), lines[-1])  # torchrun has the last word
        super().__init__(f"ended with status {status}: {cause[:200]}")
        self.out_of_memory = "out of memory" in log


def write_rows(path: Path, rows: torch.Tensor) -> None:
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))


def write_pairs(path: Path, rows: torch.Tensor) -> None:
    """Each two rows become a pair. Their prompt is one token, so that they have the targets of plain rows."""
    pairs = rows.unflatten(0, (-1, 2)).tolist()
    lines = ({"prompt_ids": good[:1], "chosen_ids": good[1:], "rejected_ids": bad[1:]} for good, bad in pairs)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def launch(folder: Path, overrides: Sequence[str], steps: int, ranks: int = 1, **options: Any) -> Outcome:
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks}"
    script = [*(torchrun.split() if ranks > 1 else []), LAUNCH, f"output_dir={folder / 'run'}", *overrides]
    return follow(script, folder / "run" / "metrics.jsonl", steps, **options)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def follow(
    script: Sequence[str | Path],
    metrics: Path,
    steps: int,
    cores: int | None = None,
    env: Mapping[str, str] = {},
    whole: bool = False,
    patience: float = PATIENCE,
) -> Outcome:
    """Stops the process after that many steps, so that no time goes to an export, unless the `whole` run is wanted."""
    allowed = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = ["taskset", "--cpu-list", allowed, sys.executable, *script]
    start, first, lines = time.perf_counter(), 0.0, []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that the process is stopped too
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env={**os.environ, **env}, process_group=0)
        try:
            ended, progressed = None, start
            while (whole or len(lines) < steps) and not ended and time.perf_counter() - progressed < patience:
                time.sleep(0.05)
                ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
                known, lines = len(lines), metrics.read_text().split("\n")[:-1] if metrics.exists() else []
                progressed = time.perf_counter() if len(lines) > known else progressed
                first = first or (time.perf_counter() - start if lines else 0.0)
        finally:
            ranks = psutil.Process(process.pid).children(recursive=True)  # torchrun gives each a group of its own
            for member in (process, *ranks):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(member.pid, signal.SIGKILL)
            _, status, usage = os.wait4(process.pid, 0)
            psutil.wait_procs(ranks, _EXIT_SECONDS)  # the next run needs their memory
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            print(log := output.read(), file=sys.stderr, flush=True)
    if len(lines) < steps or (whole and process.returncode):
        raise Failed(process.returncode, log)
    return Outcome([json.loads(line) for line in lines[:steps]], first, usage.ru_maxrss * 1024, log)


def hardware() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{gpu}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
