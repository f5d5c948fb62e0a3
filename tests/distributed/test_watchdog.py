"""Ranks with no launcher to end them, two to a machine as far as they know."""

import contextlib
import re
import signal
import socket
import sys
import time

import pytest

from tests.support import scenes
from tests.support.machines import Process
from tests.support.ranks import free_port, rank_environment

HOST = socket.gethostname()
slow = pytest.mark.slow


@pytest.fixture
def start(tmp_path):
    def start(*words, size=3):
        port, ranks = free_port(), []
        for rank in range(size):
            environment = rank_environment(rank, size, port) | {"GROUP_RANK": str(rank // 2)}
            ranks.append(Process([sys.executable, *map(str, words)], tmp_path / f"{rank}.log", **environment))
            stack.callback(ranks[-1].kill)
        return ranks

    with contextlib.ExitStack() as stack:
        yield start


def ending(ranks, but=()):
    """The statuses, the seconds from the fault to the last of them, and what each machine shows."""
    statuses = [None if rank in but else process.popen.wait(120) for rank, process in enumerate(ranks)]
    outputs = ["".join(process.output for process in ranks[first : first + 2]) for first in range(0, len(ranks), 2)]
    seconds = time.time() - float(re.search(r"began (\S+)", "".join(outputs))[1])
    print(f"all ended {seconds:.1f} s after the fault")
    return statuses, seconds, outputs


@pytest.mark.parametrize(
    ("scene", "rank"),
    [
        ("exception", 1),
        pytest.param("exception_beside_long_work", 0, marks=slow),
        pytest.param("exception_behind_long_work", 1, marks=slow),
    ],
)
def test_an_exception_ends_all_and_each_machine_shows_it_once(start, device, scene, rank):
    statuses, seconds, (own, other) = ending(start(scenes.__file__, scene, 120, device.type))
    assert statuses == [1, 1, 1] and seconds < 30
    for output in own, other:
        assert output.count("error on") == output.count(f"error on rank {rank} ({HOST}): ZeroDivisionError") == 1
    assert own.count("Traceback") == 1 and "Traceback" not in other


@slow
@pytest.mark.parametrize(
    ("scene", "expected", "message"),
    [
        ("killed", [1, -9, 1], f"rank 1 ({HOST}) died"),
        ("first_killed", [-9, 1, 1], f"rank 0 ({HOST}) died"),
        ("terminated", [143] * 3, f"rank 1 ({HOST}) was told to stop"),
    ],
)
def test_a_signal_to_one_rank_ends_all(start, device, scene, expected, message):
    statuses, seconds, outputs = ending(start(scenes.__file__, scene, 120, device.type))
    assert statuses == expected and seconds < 30
    assert all(output.count(message) == 1 and "Traceback" not in output for output in outputs), outputs


@slow
@pytest.mark.parametrize(("scene", "rank"), [("stopped", 1), ("first_stopped", 0)])
def test_a_stopped_rank_ends_the_rest_within_the_time_out(start, scene, rank):
    statuses, seconds, outputs = ending(start(scenes.__file__, scene, 10), but=[rank])
    assert statuses.count(1) == 2 and 5 < seconds < 10
    assert all(output.count(f"nothing was heard from rank {rank} ({HOST})") == 1 for output in outputs), outputs


@pytest.mark.slow
def test_a_slow_rank_outlasts_the_time_out(start):
    ranks = start(scenes.__file__, "slow", 3, size=2)
    assert [(process.popen.wait(120), process.output.count("error")) for process in ranks] == [(0, 0)] * 2


@slow
def test_a_job_that_is_suspended_as_a_whole_goes_on(start):
    ranks = start(scenes.__file__, "slow", 8, size=2)
    time.sleep(8)
    for number, pause in (signal.SIGSTOP, 10), (signal.SIGCONT, 0):
        for process in ranks:
            process.popen.send_signal(number)
        time.sleep(pause)
    assert [process.popen.wait(120) for process in ranks] == [0, 0]


def test_a_stall_names_each_rank_its_action_and_what_it_waits_for(start):
    statuses, _, (output,) = ending(start(scenes.__file__, "stall", 4, size=2))
    assert statuses == [1, 1]
    absent, receiver, compute = output.partition("The likeliest cause is first:\n")[2].splitlines()[:3]
    assert absent.startswith(f"  rank 1 ({HOST}) waits for the other ranks, in main (scenes.py:")
    assert receiver == f"  rank 0 ({HOST}) waits at receive 3.0 ( -> ) for rank 1 to come to the forward channel"
    assert compute == f"  rank 0 ({HOST}) waits at forward 3.0 ( -> ) for receive 3.0 ( -> )"


def test_a_link_that_hangs_is_found_at_start_up(start, device):
    timeout = 4 if device.type == "cpu" else 30
    statuses, _, outputs = ending(start(scenes.__file__, "hanging_send", timeout, device.type))
    assert statuses == [1, 1, 1]
    for output in outputs:
        assert "at the start-up check of the links for data between ranks 1, 0 (forward), which hangs" in output
        assert ("NCCL_P2P_DISABLE=1" in output) == (device.type == "cuda")


@slow
@pytest.mark.parametrize(("last_line", "status"), [("pass", 0), ("1 / world.rank", 1)])
def test_a_script_that_does_not_leave_ends_with_the_others(start, last_line, status):
    script = f"from framework.distributed.world import *; world = join('cpu', ParallelConfig()); {last_line}"
    assert [process.popen.wait(30) for process in start("-c", script, size=2)] == [status] * 2


@slow
def test_a_rank_that_never_comes_is_an_error(tmp_path):
    script = "from framework.cli import main; main(['model=tiny', 'parallel.timeout=5'])"
    process = Process([sys.executable, "-c", script], tmp_path / "0.log", **rank_environment(0, 2, free_port()))
    with contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        assert process.popen.wait(120) == 1
    assert "not all 2 came in 60 s" in process.output and "Traceback" not in process.output
