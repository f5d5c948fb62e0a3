"""AdamW over the store, with an update that overlaps the next step's forward pass.

The overlapped update
---------------------
Exact clipping needs the norm of all gradients, so no weight can change until the backward pass has ended. Updating
everything then would leave the GPU idle for as long as the CPU takes. So a step only *queues* its update, as a
learning rate, a clip factor and Adam counts, and its gradients wait in the store. The next program *takes* that
update, and applies it to each bundle just ahead of that bundle's upload:

                 step n            | step n + 1
    compute      B3 B2 B1          |       F1 F2 F3 ...     B: backward, F: forward
    download        g3 g2 g1       |                        g: a gradient, to the store
    main thread              queue |
    optimizer                      | U1 U2 U3               U: step n's update of a bundle, on the CPU
    upload                         |    w1 w2 w3            w: its new weights

The GPU waits for the first bundle, and after that only where the CPU falls behind. Every forward pass sees fully
updated weights, so nothing is stale. But between steps the store is one update behind, so whatever reads it must call
`flush` first.

A placement may move a bundle's update. A resident one is updated on the device, a relayed one passes through it
(`relay`), a previewed one has its uploaded weights updated ahead of the store (`preview`), a deferred one has its
weights written ahead of its moments (`apply_part`), and an early one is updated under the backward pass, with no
clipping (`apply_now`).
"""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from framework import ops
from framework.ops.arithmetic import Coefficients, Writes
from framework.ops.streams import Stream
from framework.optim.config import OptimizerConfig
from framework.plan.profile import ALIGNMENT
from framework.sizes import round_up
from framework.store.layout import Entry
from framework.store.state import State

AdamWConfig = OptimizerConfig  # its name in earlier releases


class Group(NamedTuple):
    """The settings of some parameters, for one step."""

    lr: float
    betas: tuple[float, ...]
    eps: float
    weight_decay: float


@dataclass(frozen=True)
class Update:
    """One step's update, apart from its gradients, which are in the store."""

    lr: float
    clip: float
    counts: Mapping[str, int]  # the Adam count of each parameter that has a gradient
    groups: Mapping[str, Group] = field(default_factory=dict)  # of those that do not follow the config


class AdamW:
    """Applies AdamW to one rank's shards, and holds the update that is pending between steps."""

    def __init__(self, config: OptimizerConfig, states: Mapping[int, State], threads: int = 1) -> None:
        self._config = config
        self._states = states
        self._threads = threads
        self.counts: Counter[str] = Counter()
        self._pending: Update | None = None

    def queue(
        self, lr: float, clip: float, with_gradient: Collection[str], groups: Mapping[str, Group] | None = None
    ) -> None:
        """Makes this step's update the pending one. No weight changes yet.

        As in torch, a parameter with no gradient is left alone, and its count does not advance.
        """
        assert self._pending is None, "the last update's gradients have been overwritten"
        self._pending = replace(self._counted(lr, clip, with_gradient), groups=groups or {})

    @property
    def is_pending(self) -> bool:
        """Whether a queued update would change any parameter."""
        return self._pending is not None and bool(self._pending.counts)

    def take(self) -> Update | None:
        """Hands over the pending update, which the caller must now apply to every bundle."""
        update, self._pending = self._pending, None
        return update

    def flush(self) -> None:
        """Applies the pending update to all bundles now, if there is one."""
        if update := self.take():
            for bundle in self._states:
                self.apply(bundle, update)

    def close(self) -> None:
        """Lets go of any device memory. AdamW holds none."""

    def apply(self, bundle: int, update: Update, gradient: Tensor | None = None, staging: Tensor | None = None) -> None:
        """Updates one bundle where its state is, from the stored gradient unless another is given.

        `staging` is device memory, for a rule that has temporaries. AdamW has none.
        """
        state = self._states[bundle]
        state = state if gradient is None else replace(state, gradient=gradient)
        for span, coefficients, noise in self._runs(bundle, update):
            scales = state.scales_of(span)
            ops.adamw_(*state.operands(span), coefficients, self._threads, scales=scales, noise=noise + span.start)

    def apply_part(self, bundle: int, update: Update, writes: Writes) -> None:
        """Updates only the weights of a bundle on the host, or only its moments. The weights must come first."""
        state = self._states[bundle]
        for span, coefficients, _ in self._runs(bundle, update):
            ops.adamw_(*state.operands(span), coefficients, self._threads, writes=writes)

    def apply_now(self, bundle: int, lr: float, names: Collection[str], gradient: Tensor) -> None:
        """Updates one bundle at once and with no clipping, from a gradient that is not in the store."""
        self.apply(bundle, self._counted(lr, 1.0, names), gradient)

    def relay(self, bundle: int, update: Update, part: int, parts: int, staging: Tensor) -> None:
        """Updates one of several parts of a bundle on the device, taking it through `staging` piece by piece."""
        state = self._states[bundle]
        staged = state.staged_in(staging)
        for span, coefficients, noise in self._runs(bundle, update):
            for piece in _pieces(span, parts, staged.weights.numel())[part::parts]:
                pairs = self._update_copy(state, piece, staged, coefficients, noise)
                for stored, copy in pairs[:-1]:  # all but the gradient
                    stored.copy_(copy, non_blocking=True)

    def preview(self, bundle: int, update: Update, weights: Tensor, stagings: Sequence[tuple[Stream, Tensor]]) -> None:
        """Updates `weights`, a copy on the device, to what `apply` will make of the store's, which stay as they are.

        Pieces of the state go in turn through each staging memory, on its stream.
        """
        state = self._states[bundle]
        stages = [(stream, state.staged_in(memory)) for stream, memory in stagings]
        limit, turns = min(staged.weights.numel() for _, staged in stages), itertools.cycle(stages)
        for span, coefficients, noise in self._runs(bundle, update):
            for piece, (stream, staged) in zip(_pieces(span, 1, limit), turns, strict=False):
                with stream.current():
                    self._update_copy(state, piece, staged, coefficients, noise, weights[piece])

    def _update_copy(
        self, state: State, piece: slice, staged: State, k: Coefficients, noise: int, weights: Tensor | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """Copies a piece of the state to the front of `staged`, and updates it there. Returns each buffer and its copy.

        With `weights`, the piece's are on the device already.
        """
        front = slice(0, piece.stop - piece.start)
        there = (staged if weights is None else replace(staged, weights=weights)).operands(front)
        scales = staged.scales_of(front)
        both = zip((state.scales_of(piece), *state.operands(piece)), (scales, *there), strict=True)
        pairs = [(stored, copy) for stored, copy in both if stored is not None and copy is not None]
        for stored, copy in pairs:
            if weights is None or copy is not there[0]:
                copy.copy_(stored, non_blocking=True)
        ops.adamw_(*there, k, self._threads, scales=scales, noise=noise + piece.start)
        return pairs

    def _counted(self, lr: float, clip: float, names: Collection[str]) -> Update:
        """Advances the Adam counts of these parameters, and returns their update."""
        self.counts.update(set(names))
        return Update(lr, clip, {name: self.counts[name] for name in names})

    def _runs(self, bundle: int, update: Update) -> Iterator[tuple[slice, Coefficients, int]]:
        """Yields each span of neighbours that can be updated at once, with its coefficients and a noise seed.

        Neighbours go together if they have the same count and settings. The seed is for stochastic rounding.
        """
        layout = self._states[bundle].layout

        def treatment(entry: Entry) -> tuple[int | None, Group]:
            return update.counts.get(entry.name), self._group(update, entry)

        for (count, group), run in itertools.groupby(layout.entries, treatment):
            if count is None:  # these have no gradient
                continue
            entries = list(run)
            span = slice(entries[0].start, entries[-1].with_gap.stop)
            seed = hashlib.blake2b(f"{bundle} {count}".encode(), digest_size=4).digest()
            yield span, _coefficients(group, update.clip, count), int.from_bytes(seed) + layout.first

    def _group(self, update: Update, entry: Entry) -> Group:
        config = self._config
        usual = Group(update.lr, tuple(config.betas), config.eps, config.weight_decay * entry.decays)
        return update.groups.get(entry.name, usual)


def _coefficients(group: Group, clip: float, count: int) -> Coefficients:
    beta1, beta2 = group.betas
    return Coefficients(
        clip=clip,
        beta1=beta1,
        rest1=1 - beta1,
        beta2=beta2,
        rest2=1 - beta2,
        keep=1 - group.lr * group.weight_decay,
        step=group.lr / (1 - beta1**count),
        unbias=(1 - beta2**count) ** -0.5,
        eps=group.eps,
    )


def _pieces(span: slice, parts: int, limit: int) -> list[slice]:
    """Cuts a span into pieces of equal size up to `limit`, as many for each of the parts."""
    length = span.stop - span.start
    count = round_up(math.ceil(length / limit) or 1, parts)
    even_size = math.ceil(length / count) or 1
    size = min(round_up(even_size, ALIGNMENT), limit)
    return [slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size)]


def clip_factor(norm: float, limit: float | None) -> float:
    """Returns what `torch.nn.utils.clip_grad_norm_` would multiply the gradients by."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))
