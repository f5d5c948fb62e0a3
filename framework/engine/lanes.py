"""Runs each lane of a program on a thread of its own, with a stream.

The event protocol, in full: after an action that another waits for, its lane records an event on its stream and
publishes it. The waiter's thread sleeps until then, and makes its own stream wait for the event; a lane that works on
the host waits for the event itself. Only `acquire` differs: its stream waits through `sync_device_`, inside the action.

The channels' lanes share one stream, since their transfers take turns anyway (`distributed/links.py`) and CUDA has few
work queues. They wait for events on the host, so that one channel's wait never holds up another's transfer.

No wait here has a time-out, since the awaited lane may be behind a rank that compiles. The watchdog ends a stall.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, wait

import torch

from framework.distributed import activity
from framework.distributed.activity import For
from framework.engine.recorder import Recorder
from framework.ops.device import use_in_this_thread
from framework.ops.streams import Event, Stream
from framework.plan.program import COMPUTE, DISK, OPTIMIZER, Action, Channel, Kind, Lane, Program


class Lanes:
    """Owns the lanes' streams, and starts the lanes' threads anew for each run of a program."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        """After a failure, `timeout` is how long a lane gets to finish the action that it is in."""
        self._device = device
        self._timeout = timeout
        self._streams: dict[Lane, Stream] = {OPTIMIZER: Stream(), DISK: Stream()}

    @functools.cached_property
    def _messages(self) -> Stream:
        return Stream.on(self._device)

    def run(
        self,
        program: Program,
        perform: Callable[[Action], None],
        abandon: Callable[[Action, BaseException], None],
        recorder: Recorder | None = None,
    ) -> None:
        """Performs all actions, and returns once they are done on the device too.

        The calling thread is the compute lane. When a lane fails, all stop with the same error, and their remaining
        actions go to `abandon`.
        """
        self._streams[COMPUTE] = Stream.in_use(self._device)
        for lane in program.lanes:
            if lane not in self._streams:
                self._streams[lane] = self._messages if isinstance(lane, Channel) else Stream.on(self._device)
        # Whatever the caller queued, such as the step's inputs, comes before all lanes.
        activity.drain(self._streams[COMPUTE])
        if recorder:
            recorder.begin(self._streams[COMPUTE])
        published: dict[int, Future[Event]] = {index: Future() for action in program.actions for index in action.waits}
        ended: dict[Lane, Future[None]] = {lane: Future() for lane in program.lanes}
        failures: list[BaseException] = []

        def serve(lane: Lane) -> None:
            stream = self._streams[lane]
            todo = [index for index, action in enumerate(program.actions) if action.lane == lane]
            todo.reverse()  # the next action is last, and stays on the list until it is done
            try:
                use_in_this_thread(self._device)
                with stream.current(), torch.no_grad(), activity.doing(lane):
                    while todo:
                        action = program.actions[todo[-1]]
                        activity.turn_to(action)
                        for earlier in action.waits:
                            _await(published[earlier], program.actions[earlier], action, stream)
                        if failures:
                            raise failures[0]
                        start = stream.moment() if recorder else 0.0
                        perform(action)
                        if recorder:
                            recorder.note(todo[-1], start, stream.moment())
                        if todo[-1] in published:
                            published[todo[-1]].set_result(stream.record())
                        todo.pop()
                    activity.drain(stream)
                ended[lane].set_result(None)
            except BaseException as error:
                if not failures:
                    activity.failure = error
                failures.append(error)
                # Those of other lanes too, since a channel may be waiting for a peer that will never come.
                for future in published.values():
                    with contextlib.suppress(InvalidStateError):
                        future.set_exception(failures[0])
                for index in todo:
                    abandon(program.actions[index], failures[0])
                ended[lane].set_exception(error)

        threads = {
            lane: threading.Thread(target=serve, args=(lane,), name=f"headrace {lane}", daemon=True)
            for lane in program.lanes
            if lane != COMPUTE
        }
        # The optimizer's comes last, since its updates take every core from the threads that are still to start.
        for lane in sorted(threads, key=lambda lane: lane == OPTIMIZER):
            threads[lane].start()
        try:
            serve(COMPUTE)
            with activity.waiting(For.LANE, "its lanes to end"):
                wait(ended.values(), return_when=FIRST_EXCEPTION)
            for lane, thread in threads.items():
                if not (failures and isinstance(lane, Channel)):
                    thread.join(self._timeout)
        finally:
            activity.failure = None
        if failures:
            raise failures[0]


def _await(published: Future[Event], awaited: Action, waiter: Action, stream: Stream) -> None:
    """Makes the thread wait until the awaited action is queued, and the stream until it is done."""
    if not published.done():
        with activity.waiting(For.LANE, awaited):
            published.result()
    event = published.result()
    if event is None or waiter.kind is Kind.ACQUIRE:
        return
    if isinstance(waiter.lane, Channel):
        stream = Stream()
    with activity.waiting(For.DEVICE, awaited) if stream.queue is None else contextlib.nullcontext():
        stream.wait(event)
