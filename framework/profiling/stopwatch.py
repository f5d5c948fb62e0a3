"""Timings for the planner, and the cache that keeps them, so that a repeated job is placed the same way."""

import contextlib
import hashlib
import json
import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from framework.errors import warn_once
from framework.ops.builder import cache_folder
from framework.ops.streams import Stream

_FORMAT = 3  # changes with what is measured


def seconds_of(work: Callable[[], object], device: torch.device, duration: float) -> float:
    """Returns the mean time of `work`, over as many runs as fill `duration`, queued back to back as in a step."""

    def mean_of(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            work()
        Stream.in_use(device).drain()
        return (time.perf_counter() - start) / runs

    Stream.in_use(device).drain()
    once = mean_of(1)
    return once if once > duration else mean_of(min(math.ceil(duration / once), 200))


class CacheFile:
    """A JSON file, named by the machine and by all the `facts` that its contents depend on."""

    def __init__(self, device: torch.device, *facts: object) -> None:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
        digest = hashlib.sha256(repr((_FORMAT, os.uname().nodename, name, torch.__version__, facts)).encode())
        self._path = cache_folder() / "timings" / f"{digest.hexdigest()[:16]}.json"

    def read(self) -> Any:
        """Returns the contents, or None if the file is missing or is no JSON."""
        with contextlib.suppress(OSError, ValueError):
            return json.loads(self._path.read_bytes())

    def write(self, values: object) -> None:
        """Saves them. A cache that cannot be written is only worth a warning."""
        scratch = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            scratch.write_text(json.dumps(values))
            scratch.replace(self._path)
        except OSError as error:
            warn_once(
                f"Timings cannot be kept in {self._path.parent} ({error.strerror}), so each start takes them anew."
            )


class TimingCache(CacheFile):
    """A file of `count` timings."""

    def __init__(self, device: torch.device, count: int, *facts: object) -> None:
        super().__init__(device, *facts)
        self._count = count

    def get(self) -> list[float] | None:
        """Returns the timings, or None if the file is missing or malformed."""
        with contextlib.suppress(ValueError, TypeError):
            values = [float(value) for value in self.read()]
            if len(values) == self._count and all(0 <= value < math.inf for value in values):
                return values
        return None

    def put(self, values: list[float]) -> list[float]:
        """Saves the timings and returns them."""
        self.write(values)
        return values
