"""Small jobs that go wrong, as a script: `scenes.py SCENE TIMEOUT`. They start in a fraction of a model's time."""

import os
import signal
import sys
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist

from framework.distributed.links import Links
from framework.distributed.world import ParallelConfig, joined
from framework.engine.lanes import Lanes
from framework.plan.program import COMPUTE, UPLOAD, Action, Channel, Kind, Program

CHANNEL = Channel("forward", (1, 0))


def pass_a_message(world, links, before_sending=lambda: None, meanwhile=lambda: None):
    """Rank 1 computes and sends. Rank 0 receives and computes, and has a third lane."""
    actions = {
        0: (
            Action(Kind.RECEIVE, CHANNEL, 3, 0),
            Action(Kind.FORWARD, COMPUTE, 3, 0, waits=(0,)),
            Action(Kind.FETCH, UPLOAD, 4),
        ),
        1: (Action(Kind.FORWARD, COMPUTE, 2, 0), Action(Kind.SEND, CHANNEL, 3, 0, waits=(0,))),
    }

    def perform(action):
        if action.lane == CHANNEL:
            links.carry(CHANNEL, torch.zeros(4, device=world.device))
        elif action.lane == UPLOAD:
            meanwhile()
        elif world.rank == 1:
            before_sending()

    if world.rank in actions:
        program = mock.Mock(Program, rank=world.rank, actions=actions[world.rank])
        program.lanes = list(dict.fromkeys(action.lane for action in program.actions))
        Lanes(world.device, world.timeout).run(program, perform, lambda action, error: None)


def began():
    print(f"began {time.time()}\n", end="", flush=True)


def send_signal(number):
    began()
    os.kill(os.getpid(), number)
    threading.Event().wait()


def exception(world):
    pass_a_message(world, Links(world, [CHANNEL]), lambda: (began(), 1 / 0))


def exception_beside_long_work(world):
    """Rank 0's upload lane fails while its compute lane waits for a rank that never stops working."""
    pass_a_message(world, Links(world, [CHANNEL]), threading.Event().wait, lambda: (began(), 1 / 0))


def exception_behind_long_work(world):
    """The main thread, which would raise the error, is itself at work."""
    if world.rank == 1:
        program = mock.Mock(Program, lanes=[COMPUTE, UPLOAD])
        program.actions = Action(Kind.FORWARD, COMPUTE, 0), Action(Kind.FETCH, UPLOAD, 0)
        perform = {COMPUTE: threading.Event().wait, UPLOAD: lambda: (time.sleep(0.5), began(), 1 / 0)}
        Lanes(world.device, world.timeout).run(program, lambda action: perform[action.lane](), lambda *_: None)


def killed(world):
    pass_a_message(world, Links(world, [CHANNEL]), lambda: send_signal(signal.SIGKILL))


def stopped(world):
    pass_a_message(world, Links(world, [CHANNEL]), lambda: send_signal(signal.SIGSTOP))


def terminated(world):
    pass_a_message(world, Links(world, [CHANNEL]), lambda: send_signal(signal.SIGTERM))


def first_killed(world):
    if world.rank == 0:
        send_signal(signal.SIGKILL)


def first_stopped(world):
    if world.rank == 0:
        send_signal(signal.SIGSTOP)


def slow(world):
    """In a step, and then when the others are leaving."""
    pass_a_message(world, Links(world, [CHANNEL]), lambda: time.sleep(1.2 * world.timeout))
    world.gather(None)
    if world.rank == 0:
        time.sleep(1.2 * world.timeout)


def stall(world):
    links = Links(world, [CHANNEL])
    began()
    if world.rank != 1:
        pass_a_message(world, links)


def hanging_send(world):
    """The last rank is at work throughout, which must not hide the hang."""
    with mock.patch.object(dist, "send", lambda *_: (began(), threading.Event().wait())):
        if world.rank == 2:
            gather = type(world).gather

            def stay_at_work(world, value):
                """It never reports its list of faults. On a GPU, setting NCCL up takes an earlier gather."""
                return threading.Event().wait() if isinstance(value, list) else gather(world, value)

            mock.patch.object(type(world), "gather", stay_at_work).start()
        Links(world, [CHANNEL])


def main(scene, timeout, device="cpu"):
    with joined(device, ParallelConfig(share_gpu=True, timeout=float(timeout))) as world:
        world.gather(None)
        globals()[scene](world)
        if scene != "slow":
            world.gather(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
