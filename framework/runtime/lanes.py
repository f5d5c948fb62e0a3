"""Runs each lane of a program on a thread and a stream of its own.

The event protocol, in full: after an action that another waits for, its lane records an event on its stream and
publishes it. The waiter's thread sleeps until then, and makes its own stream wait for the event; a lane that works on
the host waits for the event itself. Only `acquire` differs: its wait is `sync_device_`, inside the action.
"""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, wait

import torch

from framework.errors import HeadraceError
from framework.ops.streams import Event, Stream
from framework.plan.program import COMPUTE, OPTIMIZER, Action, Channel, Kind, Lane, Program
from framework.runtime.recorder import Recorder


class Lanes:
    def __init__(self, device: torch.device, timeout: float) -> None:
        self._device = device
        self._timeout = timeout
        self._streams: dict[Lane, Stream] = {OPTIMIZER: Stream()}

    def run(
        self,
        program: Program,
        perform: Callable[[Action], None],
        abandon: Callable[[Action, BaseException], None],
        recorder: Recorder | None = None,
    ) -> None:
        """Returns once every action is done, on the device too. The calling thread is the compute lane.

        When a lane fails, its remaining actions go to `abandon`, and whoever waits for them fails with the same error.
        """
        self._streams[COMPUTE] = Stream.in_use(self._device)
        for lane in program.lanes:
            if lane not in self._streams:
                self._streams[lane] = Stream.on(self._device)
        # Whatever the caller queued, such as the step's inputs, comes before all lanes.
        self._streams[COMPUTE].drain()
        if recorder:
            recorder.begin(self._streams[COMPUTE])
        published: dict[int, Future[Event]] = {at: Future() for action in program.actions for at in action.waits}
        ended: dict[Lane, Future[None]] = {lane: Future() for lane in program.lanes}
        failures: list[BaseException] = []

        def serve(lane: Lane) -> None:
            stream = self._streams[lane]
            todo = [at for at, action in enumerate(program.actions) if action.lane == lane][::-1]
            try:
                with stream.current(), torch.no_grad():
                    while todo:
                        action = program.actions[todo[-1]]
                        for earlier in () if action.kind is Kind.ACQUIRE else action.waits:
                            stream.wait(self._result(published[earlier], program, action, program.actions[earlier]))
                        start = stream.moment() if recorder else 0.0
                        perform(action)
                        if recorder:
                            recorder.note(todo[-1], start, stream.moment())
                        if todo[-1] in published:
                            published[todo[-1]].set_result(stream.record())
                        todo.pop()
                    stream.drain()
                ended[lane].set_result(None)
            except BaseException as error:
                failures.append(error)
                for at in todo:
                    abandon(program.actions[at], error)
                    if at in published and not published[at].done():
                        published[at].set_exception(error)
                ended[lane].set_exception(error)

        threads = {
            lane: threading.Thread(target=serve, args=(lane,), name=f"headrace {lane}", daemon=True)
            for lane in program.lanes
            if lane != COMPUTE
        }
        for thread in threads.values():
            thread.start()
        serve(COMPUTE)
        unfinished = wait(ended.values(), self._timeout, FIRST_EXCEPTION).not_done
        for lane, thread in threads.items():
            # After a failure, a channel may be waiting for a peer that will never come.
            if not unfinished or (failures and not isinstance(lane, Channel)):
                thread.join(self._timeout)
        if failures:
            raise failures[0]
        if unfinished:
            stuck = ", ".join(str(lane) for lane, future in ended.items() if future in unfinished)
            raise HeadraceError(f"Rank {program.rank} waited {self._timeout:g} s for these lanes to end: {stuck}")

    def _result(self, future: Future[Event], program: Program, waiter: Action, awaited: Action) -> Event:
        try:
            return future.result(self._timeout)
        except TimeoutError:
            raise HeadraceError(
                f"Rank {program.rank} waited {self._timeout:g} s (parallel.timeout) at {waiter} for {awaited}"
            ) from None
