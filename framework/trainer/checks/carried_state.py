"""Finds the state that a user's `forward` carries from one call to the next, by watching what some calls change.

`model/tracing/replay.py` makes such state right for one micro-batch on one rank. With more, a counter can still advance
once a step, but a generator or a running mean would see other calls than plain PyTorch makes.
"""

import contextlib
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from framework.errors import require
from framework.model.module import ModuleBatch
from framework.model.tracing.snapshot import GENERATORS, Saved, Snapshot, restore
from framework.model.tracing.standins import Side, call_real_block, hidden_state, standing_in
from framework.ops.torch_private import tree_leaves, unsaved_buffers
from framework.trainer.checks.noisy import NoisyModel, differs, snapshots_of

Place = tuple[int, Any]
_ROUNDING = 1e-5


@dataclass
class CarriedState:
    """What a model's `forward` changes, sorted by what that means for splitting a batch."""

    written: set[str] = field(default_factory=set)  # the names of all that a call changes
    by_blocks: set[str] = field(default_factory=set)
    overwritten: set[str] = field(default_factory=set)  # tensors, in place
    counters: dict[Place, tuple[str, Saved]] = field(default_factory=dict)  # numbers that do not follow the data
    running: dict[Place, str] = field(default_factory=dict)  # attributes that do, such as a running mean
    tallies: list[str] = field(default_factory=list)  # others that do, but that the model reads only to update them
    buffers: list[str] = field(default_factory=list)  # saved buffers that change, apart from batch norm's
    obstacle: str | None = None  # to micro-batches and to several ranks


@dataclass
class _Call:
    """What one call of the model gave, and the state that it changed."""

    loss: float
    last: Tensor  # the last block's output
    before: dict[Place, Saved]
    after: dict[Place, Saved]
    layers: Counter[Place]  # how many layers can reach each changed place


def carried_state(model: NoisyModel, rows: ModuleBatch) -> CarriedState:
    """Calls the model several times, on the same rows and on others, and sorts the state that the calls change."""
    pair, found = rows.taken([0, rows.size - 1]), CarriedState()
    with model.running():
        with model.undone():
            buffers = {name: buffer.clone() for name, buffer in model.task.model.named_buffers()}
            first = _call(model, pair, found)
            found.buffers = _changed_buffers(model, buffers)
            second = _call(model, pair, found) if first.after else first
        with model.undone():
            _require_repeatable(model, first, _call(model, pair, found))
        if not first.after:
            return found
        with model.undone():
            other = _call(model, rows.taken([rows.size // 2] * 4), found, seed=1)
        found.counters = _counters(first, second, other)
        with model.undone():
            first = _call(model, pair, found)
            # With the counters put back, whatever still differs in the second call follows the data.
            restore(saved for _, saved in found.counters.values())
            second = _call(model, pair, found)
        for place, name in _running(model, first, second).items():
            if any(scope.reads(name.rpartition(".")[2]) for scope in model.scopes().values()):
                found.running[place] = name
            else:
                found.tallies.append(name)
        found.obstacle = _obstacle(first, second, other, found) or _between_blocks(model, pair, first)
    return found


def blocks_read_what_the_stem_leaves(model: NoisyModel, rows: ModuleBatch) -> bool:
    """Whether the blocks' output depends on Python state that the stem changes.

    They may only share a holder with it, such as the dict that some hooks write to.
    """
    pair = rows.taken([0, rows.size - 1])
    with model.running():
        with model.undone():
            first = _call(model, pair, CarriedState())
        with model.undone(), contextlib.suppress(Exception):  # a block may fail on what is then missing
            return not _alike(first.last, _call(model, pair, CarriedState(), stemless=True).last, 10 * _ROUNDING)
    return True


def _call(
    model: NoisyModel,
    rows: ModuleBatch,
    found: CarriedState,
    seed: int = 0,
    alone: bool = False,
    stemless: bool = False,
) -> _Call:
    """Calls the model once, and adds what it changes to `found`.

    With `alone`, no block sees what an earlier one has changed. With `stemless`, none sees what the stem has.
    """
    scopes, outputs = model.scopes(), list[Tensor]()
    blocks = [model.task.model.get_submodule(name) for name in model.blocks]
    snapshots = snapshots_of(scopes)

    def run(index: int, hidden: Tensor, side: Side) -> Any:
        if stemless and index == 0:
            restore(_changes(snapshots))
        own = snapshots_of({0: scopes[index + 1]} if index + 1 in scopes else {})
        result = call_real_block(blocks[index], hidden, side)
        outputs[:] = [hidden_state(result).clone()]
        for changes in (snapshot.changes(differs) for snapshot in own.values()):
            found.by_blocks |= {saved.name for saved in changes}
            restore(changes if alone else ())
        return result

    with standing_in(blocks, run):
        loss, _ = model.loss(rows, seed)
    changes = _changes(snapshots)
    found.written |= {saved.name for saved in changes}
    found.overwritten |= {saved.name for saved in changes if isinstance(saved.holder, Tensor)}
    before = {saved.place: saved for saved in changes}
    after = {place: saved.current() for place, saved in before.items()}
    return _Call(loss, outputs[0], before, after, Counter(saved.place for saved in changes))


def _changes(snapshots: dict[int, Snapshot]) -> list[Saved]:
    return [saved for snapshot in snapshots.values() for saved in snapshot.changes(differs)]


def _changed_buffers(model: NoisyModel, before: dict[str, Tensor]) -> list[str]:
    names = []
    for name, buffer in model.task.model.named_buffers():
        path, _, key = name.rpartition(".")
        stored = key not in unsaved_buffers(model.task.model.get_submodule(path))
        if stored and name in before and not _alike(before[name], buffer, tolerance=0):
            names.append(name)
    return names


def _require_repeatable(model: NoisyModel, first: _Call, again: _Call) -> None:
    """Refuses a model whose two calls differ, though they began from the same seeds and the same known state."""
    repeats = not model.exact or not (first.last - again.last).norm() > 10 * _ROUNDING * first.last.norm()
    require(
        repeats,
        f"{type(model.task.model).__name__} gives other values when it runs again from the same seeds and state, so it "
        "cannot be recomputed. Draw from torch's global generator, and keep state in attributes or buffers.",
    )


def _counters(first: _Call, second: _Call, other: _Call) -> dict[Place, tuple[str, Saved]]:
    """Finds the numbers that one layer changes in every call, and by the same amount whatever the rows."""
    counters: dict[Place, tuple[str, Saved]] = {}
    for place, saved in first.before.items():
        after, in_others = first.after[place].value, other.after.get(place)
        numbers = all(isinstance(leaf, int | float) for leaf in tree_leaves((saved.value, after)))
        same_form = len(tree_leaves(saved.value)) == len(tree_leaves(after))
        steady = numbers and same_form and in_others is not None and in_others.value == after
        if steady and place in second.after and second.after[place].value != after and first.layers[place] == 1:
            counters[place] = f"{saved.name} {len(counters)}", saved
    return counters


def _running(model: NoisyModel, first: _Call, second: _Call) -> dict[Place, str]:
    """Finds the modules' own numbers and tensors that a second call on the same rows changes again."""
    modules = {name for scope in model.scopes().values() for name in scope.modules}
    return {
        place: saved.name
        for place, saved in second.after.items()
        if saved.name.rpartition(".")[0] in modules
        and isinstance(saved.value, Tensor | int | float)
        and not isinstance(saved.holder, GENERATORS)
        and _is_attribute(model, saved.name)
        and place in first.after
        and not _alike(first.after[place].value, saved.value)
    }


def _is_attribute(model: NoisyModel, name: str) -> bool:
    """Whether it is a module's attribute. A global or a closure's variable may be a tally of the training loop's."""
    path, _, key = name.rpartition(".")
    return hasattr(model.task.model.get_submodule(path), key)


def _obstacle(first: _Call, second: _Call, other: _Call, found: CarriedState) -> str | None:
    """Says why the state rules out micro-batches and several ranks, if it does."""
    for saved in first.after.values():
        if isinstance(saved.holder, GENERATORS):
            return f"the model draws from a generator of its own, {saved.name}"
    for name in found.running.values():
        return f"{name} follows the rows of each call"
    for place, saved in first.after.items():
        once = place not in second.after and place in other.after and isinstance(saved.value, Tensor | float)
        comparable = once and _shape(saved.value) == _shape(other.after[place].value)
        if comparable and not _alike(saved.value, other.after[place].value):
            return f"{saved.name} is set from the rows of the first call"
    if not _alike(first.loss, second.loss):
        names = [saved.name for place, saved in first.after.items() if place not in found.counters]
        return f"the loss depends on earlier calls, through {' or '.join(dict.fromkeys(names))[:200]}"
    return None


def _between_blocks(model: NoisyModel, pair: ModuleBatch, first: _Call) -> str | None:
    """Says through which Python state the blocks pass values to each other, if they do."""
    shared = [saved.name for place, saved in first.after.items() if first.layers[place] > 1]
    if not shared:
        return None
    with model.undone(), contextlib.suppress(Exception):  # a block may fail on what is then missing
        if _alike(first.last, _call(model, pair, CarriedState(), alone=True).last, 10 * _ROUNDING):
            return None
    return f"the blocks pass values to each other through {shared[0]}"


def _shape(value: Any) -> object:
    return getattr(value, "shape", ())


def _alike(a: Any, b: Any, tolerance: float = _ROUNDING) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a.shape != b.shape:
            return False
        a, b = a.double().nan_to_num(), b.double().nan_to_num()
        return bool((a - b).norm() <= tolerance * b.norm())
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b))
    return type(a) is type(b) and a == b
