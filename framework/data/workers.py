"""Tokenises batches of examples in other processes, since chat templates are Python and hold the GIL.

A worker is a fresh interpreter on a pair of pipes, which ends by itself when they close. The pools of
concurrent.futures and loky need /dev/shm, and their workers live on when the parent is killed. The former also either
forks CUDA's state or runs the main script again in each worker.
"""

import contextlib
import logging
import os
import pickle
import queue
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from framework.data.encoder import Encoder
from framework.data.reading.shapes import TOKENS, Example
from framework.data.sequences import Encoded
from framework.errors import HeadraceError, first_line, warn_once

MAX_WORKERS = 8  # each holds a tokenizer, and one process reads for them all
ALONE_CHARACTERS = 1 << 22  # so much text takes about as long as starting them

Batch = list[Example]
Pair = tuple[Example, Encoded]

# transformers imports torch if it finds it, which would treble a worker's memory and its time to start.
_PROGRAM = f"""
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
sys.modules["torch"] = None
from {__name__} import serve
serve()
"""
_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}


def encoded(encoder: Encoder, batches: Iterable[Batch], cores: int) -> Generator[Pair, None, None]:
    """Yields each example with its tokens, in order. Workers start only once there is enough text to repay them.

    Only a few batches are under way at a time. Closing the iterator ends the workers.
    """
    if encoder.expander:
        yield from _in_threads(encoder, batches, min(cores, MAX_WORKERS))
        return
    pending: deque[tuple[Batch, Future[Any] | None]] = deque()
    count = min(cores, MAX_WORKERS)
    characters, pool = 0, None

    def oldest() -> Iterator[Pair]:
        batch, future = pending.popleft()
        result = future.result() if future else None
        if isinstance(result, HeadraceError):
            raise result
        return zip(batch, encoder(batch) if result is None else result, strict=True)

    with contextlib.ExitStack() as stack:
        for batch in batches:
            text = sum(example.size for example in batch if example.shape.plain != TOKENS)
            characters += text
            if pool is None and count > 1 and characters > ALONE_CHARACTERS:
                pool = stack.enter_context(contextlib.closing(_Pool(encoder, count)))
            future = pool.submit(batch) if pool and text else None
            pending.append((batch, future))
            most_pending = 2 * count if pool else 0
            while len(pending) > most_pending:
                yield from oldest()
        while pending:
            yield from oldest()


def _in_threads(encoder: Encoder, batches: Iterable[Batch], count: int) -> Iterator[Pair]:
    """Encodes a source with images. Most of that work is decoding them, which releases the GIL."""
    with ThreadPoolExecutor(count, "tokenise") as threads:
        for batch in batches:
            # The first goes alone, since a tokenizer's first call may change its settings.
            yield batch[0], encoder(batch[:1])[0]
            yield from zip(batch[1:], threads.map(lambda example: encoder([example])[0], batch[1:]), strict=True)


class _Pool:
    """Hands batches to idle workers. If one fails, its batch comes back as None, for the caller to encode."""

    def __init__(self, encoder: Encoder, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "tokenise")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[tuple[subprocess.Popen[bytes], bytes]] = queue.SimpleQueue()
        self._ended = False
        tokenizer = encoder.tokenizer()
        try:
            # Wrapped twice, so that a worker which cannot load it still reads it to the end.
            settings = pickle.dumps((tokenizer, encoder.vocabulary, encoder.seq_len, encoder.reserved))
            greeting = pickle.dumps(sys.path) + pickle.dumps(settings)
            for _ in range(count):
                self._processes.append(_start())
                self._idle.put((self._processes[-1], greeting))
        except Exception as error:  # a tokenizer's own code may refuse to be copied in any way
            self._give_up(first_line(error))

    def submit(self, batch: Batch) -> Future[Any] | None:
        return None if self._ended else self._threads.submit(self._ask, batch)

    def close(self) -> None:
        self._ended = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(OSError), process:  # closes its pipes, and waits
                pass
            process.wait()

    def _ask(self, batch: Batch) -> Any:
        process, greeting = self._idle.get()
        assert process.stdin is not None and process.stdout is not None
        try:
            if self._ended:
                return None
            process.stdin.write(greeting + pickle.dumps(batch))
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError, RecursionError) as error:
            answer = f"a worker has ended ({first_line(error)})"
        finally:
            self._idle.put((process, b""))
        return self._give_up(answer) if isinstance(answer, str) else answer

    def _give_up(self, cause: str) -> None:
        ended, self._ended = self._ended, True
        if not ended:
            warn_once(f"Tokenising goes on in one process, which is slower: {cause}")


def _start() -> subprocess.Popen[bytes]:
    """Starts a worker in a session of its own, so that Ctrl-C reaches only the parent."""
    command, pipe = [sys.executable, "-P", "-c", _PROGRAM], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | _ENVIRONMENT, start_new_session=True)


def serve() -> None:
    """Runs a worker. It answers each batch with its rows, the user's mistake, or a string that says why it failed."""
    requests, answers = sys.stdin.buffer, os.dup(1)
    os.dup2(2, 1)  # whatever a library prints must stay out of the answers
    logging.disable(logging.WARNING)  # the parent has said it
    with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), open(answers, "wb") as pipe:
        settings, encoder = pickle.load(requests), None
        while True:
            batch = pickle.load(requests)
            try:
                encoder = encoder or _encoder(*pickle.loads(settings))
                answer: Any = encoder(batch)
            except HeadraceError as error:
                answer = error
            except Exception as error:
                answer = f"a worker failed with {type(error).__name__}: {first_line(error)}"
            pickle.dump(answer, pipe)
            pipe.flush()


def _encoder(tokenizer: Any, vocabulary: int, seq_len: int, reserved: dict[str, int] | None) -> Encoder:
    return Encoder(lambda: tokenizer, vocabulary, seq_len, reserved)
