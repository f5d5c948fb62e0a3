"""Runs launch.py as a user would, and reads what it wrote."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

LAUNCH = Path(__file__).resolve().parent.parent / "launch.py"


@dataclass(frozen=True)
class Outcome:
    steps: list[dict[str, Any]]
    peak_host_bytes: int


def write_rows(path: Path, rows: torch.Tensor) -> None:
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))


def launch(folder: Path, overrides: list[str]) -> Outcome:
    process = subprocess.Popen([sys.executable, LAUNCH, f"output_dir={folder}", *overrides], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"launch.py ended with status {process.returncode}")
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return Outcome([line for line in lines if "loss" in line], usage.ru_maxrss * 1024)


def hardware() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{gpu}, {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}"
