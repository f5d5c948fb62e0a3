"""Processes in which the positions of a layout are searched side by side. They import no torch, so start at once."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor


def search_workers(most: int) -> ProcessPoolExecutor:
    """Returns a pool of up to `most` processes, one for each core."""
    count = min(len(os.sched_getaffinity(0)), most)
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _end_with_parent)


def _end_with_parent() -> None:
    """A command that is interrupted exits at once, and does not shut its pool down."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
