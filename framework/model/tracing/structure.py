"""What the probe finds out about a model: its layers, what passes between them, and how each block behaves."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

Argument = int | str  # a side argument's position after the hidden state, or its keyword
Entry = tuple[Argument, Hashable]  # a key of a dict that is such an argument


class NotAChain(Exception):
    """The model cannot be run one layer at a time. The message says why."""


@dataclass(frozen=True)
class Boundary:
    """The hidden state between two layers."""

    features: tuple[int, ...]  # the trial's shape, without its tokens
    dtype: torch.dtype
    axis: int = 0  # where the rows are in that shape. The tokens follow them


@dataclass(frozen=True)
class Traits:
    """How a block behaves. The defaults are those of one that the trial skips."""

    extras: int | None = None  # how many values it returns after the hidden state; None if it returns that bare
    random: bool = False
    overwrites_input: bool = False
    clamps: tuple[str, ...] = ()  # those of its parameters that it changes in place
    uses_all_parameters: bool = False
    shared: tuple[Argument, ...] = ()  # its arguments that are dicts in which blocks leave things for later ones
    reads: tuple[Entry, ...] = ()  # of those dicts
    writes: tuple[Entry, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = ()  # of the tensors that it gave in the trial; none if it was skipped
    keeps_shape: bool = True  # whether its hidden state comes out in the shape and dtype that it went in
    hands_on: bool = False  # whether anything that it gives is used, beside the hidden state


@dataclass(frozen=True)
class Pattern:
    """What passes between the layers of a model that hands on more than one hidden state."""

    carried: frozenset[str]  # the places among the blocks' arguments that have a tensor from the stem's weights
    glue: frozenset[tuple[int, str]]  # the operations between blocks: the block that each follows, and its name
    glue_reads_extras: bool  # whether any of them reads more of a block's result than the hidden state
    last: int  # the last block that the trial calls
    head: dict[str, Boundary]  # the values that the head reads, by name
    undifferentiated: frozenset[str]  # values that get no gradient, so that their weights get none either, not zeros


@dataclass(frozen=True)
class Structure:
    """What the probe found out about a model."""

    blocks: tuple[str, ...]  # their names. A block that is called several times is a layer each time
    # The layers that use each parameter. One outside the blocks that the trial never reaches is left out.
    users: dict[str, tuple[int, ...]]
    inputs: dict[int, Boundary]  # of every layer but the stem
    traits: tuple[Traits, ...]
    result: tuple[int, ...]  # the shape of the trial's result
    gathered: frozenset[str]  # tables of the stem that are only looked up
    in_head: frozenset[str]  # modules with buffers that only the head calls
    overwritten: frozenset[str] = frozenset()  # parameters that the model clamps as it runs
    pattern: Pattern | None = None  # None for a plain chain, in which each block hands its output to the next


def layer_holding(blocks: Sequence[str], name: str) -> int:
    """Returns the layer of the block that holds a tensor or module. What is outside the blocks counts as layer 0."""
    return next((layer for layer, block in enumerate(blocks, start=1) if f"{name}.".startswith(f"{block}.")), 0)
