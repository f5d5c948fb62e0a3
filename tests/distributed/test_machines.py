"""Whole jobs under two torchrun agents, with nothing between their ranks but a network link."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import scenes
from tests.support.launching import LAUNCH, ROOT, base_job
from tests.support.machines import HOSTS, Machines, has_ended, wait_until
from tests.support.ranks import free_port

slow = pytest.mark.slow


@pytest.fixture
def machines(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Machines(stack, tmp_path)


def in_training(machines, folder, timeout, *layout):
    """The agents of an endless job that has taken a step, and each rank's process and host."""
    words = [LAUNCH, *base_job(folder)[0], "train.steps=1000000", f"parallel.timeout={timeout}"]
    agents, metrics = machines.torchrun(words, *layout), folder / "run/metrics.jsonl"
    wait_until(lambda: metrics.exists() or any(agent.popen.poll() for agent in agents), 200)
    assert metrics.exists(), [agent.output for agent in agents]
    theirs = [agent.ranks() for agent in agents]
    hosts = {rank: host for host, ranks in zip(HOSTS, theirs, strict=True) for rank in ranks}
    return agents, theirs[0] | theirs[1], hosts


def seconds_to_end(ranks, fault):
    start = time.monotonic()
    fault()
    wait_until(lambda: all(map(has_ended, ranks.values())), 60)
    print(f"all ranks ended {time.monotonic() - start:.1f} s after the fault")
    return time.monotonic() - start


def errors(agent):
    """What the ranks said. torchrun adds a report with a traceback of its own."""
    assert "framework/" not in agent.output, agent.output
    return re.findall(r"^error[: ].*", agent.output, re.MULTILINE)


@pytest.mark.parametrize("layout", [(1, "static"), pytest.param((2, "c10d"), marks=slow)], ids=str)
def test_two_machines_match_plain_pytorch(machines, tmp_path, layout):
    words, check = base_job(tmp_path)
    agents = machines.torchrun([LAUNCH, *words], *layout)
    assert [agent.popen.wait(200) for agent in agents] == [0, 0], [agent.output for agent in agents]
    check(tmp_path / "run")


@pytest.mark.parametrize(
    ("layout", "victim"),
    [
        ((1, "static"), 0),
        pytest.param((2, "static"), 1, marks=slow),
        pytest.param((2, "static"), 2, marks=slow),
        pytest.param((2, "c10d"), 0, marks=slow),
    ],
    ids=str,
)
def test_killing_a_rank_ends_the_rest(machines, tmp_path, layout, victim):
    agents, ranks, hosts = in_training(machines, tmp_path, 120, *layout)
    assert seconds_to_end(ranks, ranks[victim].kill) < 30
    assert all(agent.popen.wait(30) for agent in agents)
    for host, agent in zip(HOSTS, agents, strict=True):
        survivors = any(where == host for rank, where in hosts.items() if rank != victim)
        said = [line.partition(" without")[0] for line in errors(agent)]
        assert said == [f"error: rank {victim} ({hosts[victim]}) died"] * survivors


@pytest.mark.parametrize(
    ("layout", "timeout", "far"),
    [((1, "static"), 8, "rank 1"), ((2, "c10d"), 30, "ranks 2, 3")],
    ids=str,
)
@pytest.mark.slow
def test_cutting_the_link_ends_both_machines_within_the_time_out(machines, tmp_path, layout, timeout, far):
    agents, ranks, hosts = in_training(machines, tmp_path, timeout, *layout)
    assert seconds_to_end(ranks, machines.cut) < timeout
    for host, agent in zip(HOSTS, agents, strict=True):
        lost = f"{far} ({hosts[len(hosts) - 1]})" if host == hosts[0] else f"rank 0 ({hosts[0]})"
        assert [line.partition(" for ")[0] for line in errors(agent)] == [f"error: nothing was heard from {lost}"]
    if layout[1] == "static":  # with c10d, an agent goes on trying to reach its store
        assert all(agent.popen.wait(30) for agent in agents)


@slow
def test_killing_the_agent_with_the_store_ends_all_ranks(machines, tmp_path):
    agents, ranks, _ = in_training(machines, tmp_path, 120)
    assert seconds_to_end(ranks, agents[0].popen.kill) < 30
    assert agents[1].popen.wait(30) == 1
    assert [errors(agent) for agent in agents] == [["error: the torchrun that started rank 0 (alpha) is gone"]] * 2


@slow
def test_an_exception_is_read_on_both_machines(machines):
    agents = machines.torchrun([scenes.__file__, "exception", "120"], 2)
    assert [agent.popen.wait(120) for agent in agents] == [1, 1]
    for part in (part for agent in agents for part in agent.output.split("Root Cause")):  # torchrun repeats it last
        assert part.count("error on rank 1 (alpha): ZeroDivisionError") == 1
    assert ["framework/" in agent.output for agent in agents] == [True, False]


SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
"$@" & first=$!
"$@" && wait $first
"""


@slow
def test_the_slurm_recipe_trains_on_two_nodes(tmp_path):
    words, check = base_job(tmp_path)
    (tmp_path / "launch.py").symlink_to(LAUNCH)
    (tmp_path / "bin").mkdir()
    for name, text in {"srun": SRUN, "scontrol": "#!/bin/sh\necho 127.0.0.1\necho other\n"}.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_GPUS_ON_NODE": "1",
        "SLURM_CPUS_ON_NODE": "1",
        "PORT": str(free_port()),
        "PET_LOCAL_ADDR": "127.0.0.1",
    }
    subprocess.run([ROOT / "examples/slurm.sh", *words], cwd=tmp_path, env=environment, check=True, timeout=200)
    check(tmp_path / "run")
