"""Muon over the store, for the blocks' matrices. AdamW updates the rest.

Its update is queued and overlapped as AdamW's is (`adamw.py`). But Newton-Schulz is far too slow on a CPU, so it always
runs on the device, and a bundle on the host is always relayed. A relay lane takes one whole matrix at a time. Only the
matrix's bf16 *direction* is ever whole on the device, and its state passes by in pieces:

    link, up      g m   g m                   w     w           g: gradient, m: momentum, w: master weights
    device           d     d   Newton-Schulz    u     u         d: a piece of the direction, u: of the update
    link, down        m     m                    w     w

Three lanes do that at once, so one's matmuls run under the others' copies. All of it happens in a slot of the plan,
since what a lane allocated would not come from the memory that is set aside for temporaries.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from framework.ops.newton_schulz import Products, orthogonalize_, stop_workers
from framework.optim.adamw import AdamW, Update
from framework.optim.config import OptimizerConfig
from framework.plan.passes import matrices
from framework.store.layout import Entry
from framework.store.state import State


class Muon(AdamW):
    """Applies Muon to the bundles whose state has no second moment, and AdamW to the others."""

    def __init__(self, config: OptimizerConfig, states: Mapping[int, State], threads: int, idle: Tensor | None) -> None:
        """`idle` is staging memory that is free between steps, for `flush`. A rank with no matrices needs none."""
        super().__init__(config, states, threads)
        self._idle = idle

    def close(self) -> None:
        self._idle = None
        stop_workers()

    def apply(self, bundle: int, update: Update, gradient: Tensor | None = None, staging: Tensor | None = None) -> None:
        state = self._states[bundle]
        if not _is_muons(state):
            super().apply(bundle, update, gradient)
            return
        staging = self._idle if staging is None else staging
        assert staging is not None and gradient is None
        for entry in state.layout.entries:
            self._update_matrix(state, entry, update, staging, relayed=state.weights.device != staging.device)

    def relay(self, bundle: int, update: Update, part: int, parts: int, staging: Tensor) -> None:
        state = self._states[bundle]
        if not _is_muons(state):
            super().relay(bundle, update, part, parts, staging)
            return
        entries = state.layout.entries
        for index in matrices.deal([math.prod(entry.shape) for entry in entries], parts)[part]:
            self._update_matrix(state, entries[index], update, staging, relayed=True)

    def _update_matrix(self, state: State, entry: Entry, update: Update, staging: Tensor, relayed: bool) -> None:
        if entry.name not in update.counts:  # it has no gradient
            return
        config, count, side = self._config, math.prod(entry.shape), min(entry.shape)
        scratch = _Scratch(staging, relayed)
        direction = scratch.empty(count, torch.bfloat16)
        pieces = list(zip(_pieces(entry.span), direction.split(matrices.PIECE), strict=True))

        for span, piece in pieces:
            self._advance_momentum(state, span, update.clip, piece, scratch.rest())

        beside = scratch.rest()
        spare = beside.empty(count, torch.bfloat16)
        gram, polynomial = (beside.empty(side * side, torch.bfloat16).view(side, side) for _ in range(2))
        orthogonalize_(direction.view(entry.shape), Products(spare, gram, polynomial), config.ns_steps)

        lr = update.lr if config.muon_lr is None else config.muon_lr * (update.lr / config.lr)
        keep, step = 1 - lr * config.weight_decay, lr * _lr_ratio(config.adjust_lr_fn, entry.shape)
        for span, piece in pieces:
            _move_weights(state, span, keep, step, piece, scratch.rest())

    def _advance_momentum(self, state: State, span: slice, clip: float, direction: Tensor, scratch: "_Scratch") -> None:
        """Adds a span's clipped gradient to its momentum, and writes what is to be orthogonalised to `direction`."""
        assert state.mean is not None
        config = self._config
        gradient, momentum = scratch.fetch(state.gradient_of(span)), scratch.fetch(state.mean[span])
        clipped = scratch.empty(len(gradient), torch.float32).copy_(gradient)
        if clip != 1:
            clipped.mul_(clip)
        momentum.lerp_(clipped, 1 - config.momentum)
        direction.copy_(clipped.lerp_(momentum, config.momentum) if config.nesterov else momentum)
        scratch.put_back(momentum, state.mean[span])


class _Scratch:
    """Cuts buffers from staging memory, one after another. `matrices.scratch_bytes` is what they add up to."""

    def __init__(self, memory: Tensor, relayed: bool) -> None:
        self._memory = memory
        self._relayed = relayed

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        assert size <= len(self._memory), "the plan has too little staging memory"
        buffer, self._memory = self._memory[:size], self._memory[matrices.aligned(size) :]
        return buffer.view(dtype)

    def rest(self) -> "_Scratch":
        """Returns the memory that is left, for buffers that are dead by the next call."""
        return _Scratch(self._memory, self._relayed)

    def fetch(self, stored: Tensor) -> Tensor:
        """Returns a piece of state on the device: a copy if it is relayed, and otherwise itself."""
        return self.empty(len(stored), stored.dtype).copy_(stored, non_blocking=True) if self._relayed else stored

    def put_back(self, fetched: Tensor, stored: Tensor) -> None:
        if self._relayed:
            stored.copy_(fetched, non_blocking=True)


def _move_weights(state: State, span: slice, keep: float, step: float, direction: Tensor, scratch: _Scratch) -> None:
    """Decays a span of the master weights, and moves it against `direction`."""
    weights = scratch.fetch(state.weights[span])
    if state.master is not None:
        master = scratch.fetch(state.master[span])
        weights.copy_(master.mul_(keep).add_(direction, alpha=-step))
        scratch.put_back(master, state.master[span])
    elif state.remainder is None:
        weights.mul_(keep).add_(direction, alpha=-step)
    else:
        # This joins and splits as `ops/arithmetic.py` does, but with no temporaries.
        remainder = scratch.fetch(state.remainder[span])
        master = scratch.empty(len(weights), torch.float32).copy_(weights)
        bits = master.view(torch.int32).add_(remainder)
        master.mul_(keep).add_(direction, alpha=-step)
        remainder.copy_(bits)
        weights.view(torch.int16).copy_(bits.add_(0x8000).bitwise_right_shift_(16))
        scratch.put_back(remainder, state.remainder[span])
    scratch.put_back(weights, state.weights[span])


def _is_muons(state: State) -> bool:
    return state.mean is not None and state.square is None


def _pieces(span: slice) -> list[slice]:
    starts = range(span.start, span.stop, matrices.PIECE)
    return [slice(start, min(start + matrices.PIECE, span.stop)) for start in starts]


def _lr_ratio(adjust_lr_fn: str, shape: tuple[int, ...]) -> float:
    """Returns torch's factor on the learning rate, which evens out the size of updates between shapes."""
    rows, columns = shape
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))
