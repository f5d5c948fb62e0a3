"""Orthogonalises a matrix as `torch.optim.Muon` does, with the same ops in the same order, but in given memory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from framework.ops.device import use_in_this_thread
from framework.ops.streams import Event, Stream

_A, _B, _C = 3.4445, -4.7750, 2.0315
_EPS = 1e-7

_workers: dict[torch.device, tuple[ThreadPoolExecutor, Stream]] = {}
_workers_lock = threading.Lock()


class Products(NamedTuple):
    """The bf16 buffers that the iteration writes to."""

    spare: Tensor  # flat, with as many elements as the matrix
    gram: Tensor  # square, with the matrix's shorter side
    polynomial: Tensor  # likewise

    @staticmethod
    def like(matrix: Tensor) -> "Products":
        side = min(matrix.shape)
        return Products(matrix.new_empty(matrix.numel()), matrix.new_empty(side, side), matrix.new_empty(side, side))


def orthogonalize_(matrix: Tensor, products: Products, steps: int) -> None:
    """Brings the singular values of a contiguous bf16 matrix near 1, in place and in the current stream's order."""
    device = matrix.device
    if device.type != "cuda" or torch.cuda.current_stream(device) == torch.cuda.default_stream(device):
        _iterate(matrix, products, steps)
    else:
        _on_worker(matrix, products, steps)


def claim_workspace(device: torch.device) -> None:
    """Has cuBLAS allocate the worker's memory now, so that a plan counts it among what is there already."""
    if device.type == "cuda":
        matrix = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
        _on_worker(matrix, Products.like(matrix), steps=1)
        Stream.in_use(device).drain()


def stop_workers() -> None:
    """Ends the workers' threads. The next matrix on a side lane starts one again."""
    with _workers_lock:
        while _workers:
            thread, _ = _workers.popitem()[1]
            thread.shutdown()


def _on_worker(matrix: Tensor, products: Products, steps: int) -> None:
    """Iterates on the one thread and stream that all side lanes share.

    cuBLAS keeps up to 32 MiB for each pair of a thread's handle and a stream. Lanes get new threads in every step, so
    matmuls of their own would make more and more pairs.
    """
    thread, stream = _worker(matrix.device)
    caller = Stream.in_use(matrix.device)

    def work() -> Event:
        with stream.current():
            _iterate(matrix, products, steps)
        return stream.record()

    caller.drain()  # if the worker's stream waited instead, this matrix would hold up others that are ready
    caller.wait(thread.submit(work).result())


def _worker(device: torch.device) -> tuple[ThreadPoolExecutor, Stream]:
    with _workers_lock:
        if device not in _workers:
            thread = ThreadPoolExecutor(1, "headrace newton-schulz", use_in_this_thread, (device,))
            _workers[device] = thread, Stream.on(device)
        return _workers[device]


def _iterate(matrix: Tensor, products: Products, steps: int) -> None:
    spare, gram, polynomial = products
    rows, columns = matrix.shape
    wide = matrix.T if rows > columns else matrix
    wide.div_(wide.norm().clamp(min=_EPS))
    # The steps write to the two buffers in turn.
    targets = spare.view(wide.shape), matrix.view(wide.shape)
    current = wide
    for step in range(steps):
        torch.mm(current, current.T, out=gram)
        torch.addmm(gram, gram, gram, beta=_B, alpha=_C, out=polynomial)
        current = torch.addmm(current, polynomial, current, beta=_A, out=targets[step % 2])
    if steps % 2 == 0:  # the result is in the matrix's memory, where it may lie transposed
        current = targets[0].copy_(current)
    wide.copy_(current)
