"""Runs one command again and again, killing it at random moments, then lets it finish. Prints where the kills fell.

    python -m tests.support.killing KILLS RANKS fork|launch OUTPUT_DIR WORDS...

`fork` spares each attempt the imports. `launch` starts launch.py, under torchrun for several ranks.
"""

import contextlib
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.support.launching import LAUNCH, launcher
from tests.support.ranks import free_port, rank_environment


def start(ranks, how, words):
    if how == "launch":
        return [psutil.Popen([*launcher(ranks), LAUNCH, *words])]
    from framework import cli

    port, processes = free_port(), []
    for rank in range(ranks):
        if (pid := os.fork()) == 0:
            os.environ.update(rank_environment(rank, ranks, port))
            cli.main(words)
            os._exit(0)
        processes.append(psutil.Process(pid))
    return processes


def steps_in(run):
    with contextlib.suppress(OSError):
        return (run / "metrics.jsonl").read_text().count('"loss"')
    return 0


def family_of(processes):
    return [member for process in processes for member in (process, *process.children(recursive=True))]


def has_open(process, path):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(file.path == str(path.resolve()) for file in process.open_files())
    return False


def kill_once(processes, run, chance, in_export):
    def until(condition):
        while not condition():
            assert all(process.status() != psutil.STATUS_ZOMBIE for process in processes), "it ended by itself"
            time.sleep(0.0005)

    def saving():
        return set(run.glob("checkpoints/*.partial")) - left_over

    left_over, known = set(run.glob("checkpoints/*.partial")), steps_in(run)
    moment = "export" if in_export else chance.choice(["start", "step", "save", "save"])
    if moment == "export":
        until((run / "model.partial").exists)
    elif moment == "start":
        # A killed job leaves its lock file, and locking it again changes nothing on disk.
        until(lambda: any(has_open(member, run / ".lock") for member in family_of(processes)))
        time.sleep(chance.uniform(0, 0.3))
    else:
        until(lambda: steps_in(run) > known + 1)
        until(saving if moment == "save" else lambda: True)
        time.sleep(chance.uniform(0, 0.01 if moment == "save" else 0.05))
    family = family_of(processes)
    chance.shuffle(family)
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGKILL)
    psutil.wait_procs(processes)
    return "export" if in_export else "save" if saving() else "start" if steps_in(run) <= known else "step"


def main(kills, ranks, how, run, *words):
    chance, words, found = random.Random(0), [*words, f"output_dir={run}"], Counter()
    for left in reversed(range(int(kills))):
        found[kill_once(start(int(ranks), how, words), Path(run), chance, in_export=not left)] += 1
    assert [process.wait() for process in start(int(ranks), how, words)] == [0] * (int(ranks) if how == "fork" else 1)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
