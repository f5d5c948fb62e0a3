"""Makes races happen: delayed lanes, NaN in every free slot, and programs with one wait taken out."""

import contextlib
import dataclasses
import random
import threading
import time
from collections import defaultdict
from unittest import mock

import torch

from framework.engine.executor import Executor
from framework.engine.lanes import Lanes
from framework.ops.streams import Stream
from framework.plan import policies
from framework.plan.placement import Placement
from framework.plan.program import COMPUTE, OPTIMIZER, Channel, Kind, Role

_PATIENCE = 30


def delay(device, seconds):
    """Holds up the current stream. On CUDA the thread goes on, so only an event can keep the order."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * 2e9))
    else:
        time.sleep(seconds)


def placing(**forced):
    """Makes every policy offer one placement. A value that is a function gets the request."""

    def policy(request):
        values = {key: value(request) if callable(value) else value for key, value in forced.items()}
        yield Placement(
            **{key: frozenset(value) if isinstance(value, list) else value for key, value in values.items()}
        )

    return mock.patch.dict(policies.POLICIES, dict.fromkeys(policies.POLICIES, policy))


def offloading():
    """Makes the streaming policies send every saved input to the host."""

    def offload(policy):
        return lambda request: iter([max(policy(request), key=lambda placement: len(placement.offloaded))])

    names = ("prefetch", "on_demand", "direct")
    return mock.patch.dict(policies.POLICIES, {name: offload(policies.POLICIES[name]) for name in names})


def mixing(wave=None, wave_start=0):
    """Gives a model of six blocks every kind of placement at once. Layers count from the stem."""

    def blocks(*layers):
        return lambda request: [layer for layer in layers if layer in request.blocks]

    def bundles(*layers):
        return lambda request: request.profile.bundles_of(blocks(*layers)(request))

    def tables(request):
        return [bundle for bundle in request.bundles if request.profile.bundles[bundle].readable_in_place]

    return placing(
        resident=bundles(1, 6),
        direct=tables,
        relayed=lambda request: [] if request.early else [*bundles(2)(request), *tables(request)],
        previewed=lambda request: [] if request.early else bundles(5)(request),
        deferred=lambda request: [] if request.early else bundles(4)(request),
        held=bundles(4, 5),
        kept=blocks(5, 6),
        offloaded=blocks(1, 2, 4),
        lookahead=1,
        parts=2,
        wave=wave,
        wave_start=wave_start,
    )


class Poison:
    """Fills slots with NaN at the start of a program and whenever they are freed."""

    def __init__(self):
        self.complaints = []

    @contextlib.contextmanager
    def installed(self):
        run, perform = Executor.run, Executor.perform

        def poisoned_run(executor, program, *args):
            def poisoned_lanes(*args):
                self.start(executor, program)
                for buffer in {slot: buffer for buffer, slot in program.slot_of.items()}.values():
                    executor.memory.slot(program, buffer).fill_(255)
                Lanes.run(executor._lanes, *args)

            with mock.patch.object(executor._lanes, "run", poisoned_lanes):
                return run(executor, program, *args)

        def poisoned_perform(executor, run, action):
            self.before(executor, run, action)
            computes = action.kind in (Kind.FORWARD, Kind.LOSS, Kind.BACKWARD, Kind.BACKWARD_INPUT)
            if computes and not self.in_slots(executor, run, action):
                self.complaints.append(f"{action} would not read its weights from their slot")
            if not (computes and self.complaints):
                self.perform(lambda: perform(executor, run, action), executor, run, action)
            for buffer in action.frees:
                executor.memory.slot(run.program, buffer).fill_(255)
            if action.frees and action.lane == OPTIMIZER:  # which records no event that would cover the filling
                Stream.in_use(executor.world.device).drain()
            self.after(executor, run, action)

        with mock.patch.object(Executor, "run", poisoned_run), mock.patch.object(Executor, "perform", poisoned_perform):
            yield self

    @staticmethod
    def in_slots(executor, run, action):
        """A GPU cannot compute on the store. The CPU can, which would hide a weight that has not arrived."""
        for buffer in action.reads:
            if buffer.role in (Role.WEIGHTS, Role.DECODED):
                layout = executor.chain.bundles[buffer.owner].layout
                views = layout.views(executor.memory.flat(run.program, buffer))
                if any(executor.chain.parameters[name].data_ptr() != view.data_ptr() for name, view in views.items()):
                    return False
        return True

    def start(self, executor, program):
        pass

    def before(self, executor, run, action):
        pass

    def perform(self, perform, executor, run, action):
        perform()

    def after(self, executor, run, action):
        pass


class Delays(Poison):
    """Holds up every action of one kind of lane, or some actions of all."""

    def __init__(self, lane, seconds=0.003):
        super().__init__()
        self.lane, self.seconds, self.random = lane, seconds, random.Random(0)

    def start(self, executor, program):
        delay(executor.world.device, 10 * self.seconds if self.lane == "caller" else 0)

    def before(self, executor, run, action):
        lane = "messages" if isinstance(action.lane, Channel) else action.lane.partition(" ")[0]
        if lane == self.lane or (self.lane == "any" and self.random.random() < 0.2):
            delay(torch.device("cpu") if lane == "optimizer" else executor.world.device, self.seconds)


class MissingWait(Poison):
    """Takes one wait out, and holds the awaited action back until the waiter is done."""

    def __init__(self, program, waiter, awaited):
        super().__init__()
        actions = list(program.actions)
        if waiter is not None:
            kept = tuple(at for at in actions[waiter].waits if at != awaited)
            actions[waiter] = dataclasses.replace(actions[waiter], waits=kept)
        self.actions = tuple(actions)
        self.waiter, self.awaited = (None if at is None else actions[at] for at in (waiter, awaited))
        self.racer = None if waiter is None else actions[_racer(program, waiter)]
        self.done = {id(action): threading.Event() for action in actions}

    def before(self, executor, run, action):
        if action is self.awaited:
            assert self.done[id(self.racer)].wait(_PATIENCE)
        if action.kind is Kind.FINISH and action.lane != COMPUTE:
            # It is of a shard, so if it overtook a sum, it would end the step with an error on meeting whole parts.
            sums = [other for other in self.actions if other.kind is Kind.SUM and other.index == action.index]
            assert all(self.done[id(other)].wait(_PATIENCE) for other in sums)

    def perform(self, perform, executor, run, action):
        if action.kind is not Kind.ACQUIRE:
            try:
                perform()
            except RuntimeError as error:
                if "modified by an inplace operation" not in str(error):
                    raise
                self.complaints.append(f"autograd saw a race at {action}")
            except KeyError:
                if action.kind is not Kind.OFFLOAD:
                    raise
                self.complaints.append(f"there was no norm yet at {action}")
        elif action is not self.waiter:
            # Spares the time-out, where a race has undone the fetch.
            for at in action.waits:
                assert self.done[id(self.actions[at])].wait(_PATIENCE)
            if self.in_slots(executor, run, action):
                perform()

    def after(self, executor, run, action):
        if action is self.racer:
            Stream.in_use(executor.world.device).drain()
        self.done[id(action)].set()


def _racer(program, waiter):
    """`acquire` does nothing but wait, so what races is the first use of the weights."""
    actions = program.actions
    if actions[waiter].kind is not Kind.ACQUIRE:
        return waiter
    return next(at for at in range(waiter + 1, len(actions)) if actions[waiter].reads[0] in actions[at].reads)


def waits_that_alone_keep_order(programs):
    """(rank, waiter, awaited) for each wait with no stand-in.

    A round trip through other ranks can stand in for a wait, and so can a later upload for an `acquire`.
    """
    node, sent = {}, defaultdict(int)
    for program in programs:
        for at, action in enumerate(program.actions):
            sent[program.rank, action.lane] += 1
            shared = isinstance(action.lane, Channel)
            node[program.rank, at] = (action.lane, sent[program.rank, action.lane]) if shared else (program.rank, at)
    earlier, waits = defaultdict(list), []
    for program in programs:
        last = {}
        for at, action in enumerate(program.actions):
            previous = [last[action.lane]] if action.lane in last else []
            earlier[node[program.rank, at]] += [node[program.rank, other] for other in (*previous, *action.waits)]
            waits += [(program.rank, at, other) for other in action.waits]
            last[action.lane] = at

    def implied(rank, waiter, awaited):
        without = earlier | {node[rank, waiter]: list(earlier[node[rank, waiter]])}
        without[node[rank, waiter]].remove(node[rank, awaited])
        stack, seen = [node[rank, _racer(programs[rank], waiter)]], set()
        while stack:
            if (current := stack.pop()) not in seen:
                seen.add(current)
                stack += without[current]
        return node[rank, awaited] in seen

    return [wait for wait in waits if not implied(*wait)]
