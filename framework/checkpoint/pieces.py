"""Names a rank's state by parameter, as a checkpoint does, so that any layout can load what another has saved."""

import math
from collections.abc import Iterable, Mapping

from framework.checkpoint.parts import Piece
from framework.model.chain import Chain
from framework.ops.compact import BLOCK
from framework.store.state import State

WEIGHTS, BUFFER = "weights", "buffer"
_FIELDS = (WEIGHTS, "remainder", "master", "mean", "square")


def key_of(name: str, field: str) -> str:
    """Returns a checkpoint's key for one field of a parameter, such as its weights or one of Adam's moments."""
    return f"{name}/{field}"


def pieces_of(chain: Chain, states: Mapping[int, State], layers: Iterable[int], frozen: bool) -> dict[str, Piece]:
    """Returns views of this rank's weights and optimizer state, and of these layers' buffers, by key.

    Saving reads the views, and loading fills them. Frozen parameters are included only with `frozen`.
    """
    pieces = {}
    for state in (state for state in states.values() if state.layout.trainable or frozen):
        for field in (field for field in _FIELDS if getattr(state, field) is not None):
            for entry in state.layout.entries:
                values = getattr(state, field)[entry.start : entry.stop]
                whole = values.numel() == math.prod(entry.shape)
                pieces[key_of(entry.name, field)] = Piece(entry.skipped, values.view(entry.shape) if whole else values)
        for entry in state.layout.entries:
            if (scales := state.scales_of(entry.with_gap)) is not None:
                pieces[key_of(entry.name, "scales")] = Piece(entry.skipped // BLOCK * 2, scales)
    for layer in layers:
        for name, buffer in chain.stored_buffers(layer).items():
            buffer.data = buffer.data.contiguous()
            pieces[key_of(name, BUFFER)] = Piece(0, buffer)
    return pieces
