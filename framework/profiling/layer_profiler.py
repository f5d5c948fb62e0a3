"""Runs each kind of layer before any weights load, to compile it and to measure its time and its memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import transformers
from torch import Tensor

from framework import ops
from framework.console import waiting_for
from framework.model.batch import Feed, Limits
from framework.model.bundle import Bundle
from framework.model.chain import Chain
from framework.model.compiler import with_workers
from framework.model.tensors import in_mode, substituted
from framework.objectives.objective import Objective
from framework.ops.device import own_random_state, peak_of, retained_by, without_tf32
from framework.ops.fused import accumulate_
from framework.ops.torch_private import tree_leaves
from framework.plan.profile import Cost, LayerProfile, Passes, Profile
from framework.plan.saving import Saving
from framework.profiling.budget import explaining_out_of_memory
from framework.profiling.estimates import MIB, with_gaps
from framework.profiling.stopwatch import TimingCache, seconds_of
from framework.sizes import round_up
from framework.store.layout import Layout

_ROUNDING = 256 * MIB  # what the CUDA allocator may add by rounding each long-lived block up to a segment
_SECONDS = 0.3  # of a block's timing: long enough for a GPU to settle at the clock that it can sustain


@dataclass(frozen=True)
class Workspace:
    """Memory for temporaries, in the allocator's two pools."""

    large: int = 0
    small: int = 0

    @property
    def total(self) -> int:
        return self.large + self.small + _ROUNDING

    @staticmethod
    def around(large: int, small: int = 0) -> "Workspace":
        """Returns a workspace for temporaries of these sizes, with room added for updates.

        The small pool gets a margin too, since shorter rows turn large blocks into small ones.
        """
        return Workspace(round_up(large + 192 * MIB, 2 * MIB), round_up(small + 64 * MIB, 2 * MIB))


@contextlib.contextmanager
def profiling(chain: Chain, threads: int, device_budget: int | None) -> Iterator[None]:
    """Sets up for profiling layers, which compiles them, and must compute as the steps will."""
    workers = threads if chain.compiled and chain.device.type == "cuda" else 1
    with with_workers(workers), without_tf32(), explaining_out_of_memory(device_budget):
        yield


class LayerProfiler:
    """Measures layers at the largest shape, once for each kind of layer.

    On the CPU, temporaries are ordinary host memory, and are not planned.
    """

    def __init__(
        self,
        chain: Chain,
        objective: Objective,
        limits: Limits,
        timed: bool,
        rank: int = 0,
        trains: bool = True,
        before_timing: Callable[[], object] = lambda: None,
    ) -> None:
        """Each rank caches its own timings, so that a second launch works from the same ones as the first.

        `before_timing` waits for work in the background that would slow a timing.
        """
        self._before_timing = before_timing
        self._rank = rank
        self._trains = trains
        self._chain = chain
        self._objective = objective
        self._limits = limits
        self._timed = timed
        self._kinds: dict[int, object] = {}
        self._costs: dict[object, dict[Saving, Cost]] = {}  # for each kind, in the order of measuring
        self._measured: set[tuple[int, Saving]] = set()
        self._decoding: dict[object, float | None] = {}
        self._peaks: list[tuple[object, tuple[int, int]]] = []  # of temporaries, for each kind
        self._feed_sizes: list[int] = []
        self._passing = 0  # the most bytes that a wired layer may pack beyond what the measured one of its kind did
        if chain.device.type == "cuda":
            _claim_library_workspaces(chain.device)

    def workspace(self, layers: Iterable[int], feeds: int, least: int = 0) -> Workspace:
        """Returns the workspace for these layers, once profiled, with `feeds` micro-batches on the device."""
        if self._chain.device.type != "cuda":
            return Workspace()
        sizes = self._feed_sizes
        peaks = [(layer, *peak) for layer in layers for kind, peak in self._peaks if kind == self._kinds.get(layer)]
        beside = self._passing + feeds * sum(sizes)
        large = max(with_gaps(self._chain, layer, peak + beside) for layer, peak, _ in peaks)
        small = 2 * max(peak for _, _, peak in peaks) + feeds * sum(min(size, MIB) for size in sizes)
        return Workspace.around(max(large, least), small)

    def has_measured(self, layer: int, saving: Saving) -> bool:
        return (layer, saving) in self._measured

    def run(self, profile: Profile, layers: Sequence[int], saving: Saving = Saving.NOTHING) -> Profile:
        """Measures the layers at one level of saving, and returns the updated profile.

        Each level compiles graphs of its own, so the others stay estimates until they turn out to be of use.
        """
        chain, measured = self._chain, list(profile.layers)
        chain.move_buffers(layers)
        self._measured.update((layer, saving) for layer in layers)
        if chain.device.type != "cuda" and not self._timed:
            return profile
        feed = self._objective.for_profiling(chain.largest(self._limits))
        mode = contextlib.nullcontext() if self._trains else in_mode(chain.model, training=False)
        with own_random_state(chain.device), torch.no_grad(), mode:
            for layer in layers:
                kind = self._kinds[layer] = self._kind(feed, layer)
                if kind not in self._costs:
                    self._costs[kind], self._decoding[kind] = {}, self._measure_decoding(layer, kind)
                if saving not in self._costs[kind]:
                    with waiting_for(self._doing(layer, saving)):
                        passes, kept_bytes = self._measure(feed, layer, kind, saving)
                    self._costs[kind][saving] = Cost(passes or measured[layer].cost(saving).passes, kept_bytes)
                measured[layer] = self._updated(measured[layer], kind)
        tensors = tree_leaves(vars(feed) | {"sides": chain.sides(feed), "buffers": None})
        storages = [tensor.untyped_storage() for tensor in tensors if isinstance(tensor, Tensor)]
        sizes = list({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self._feed_sizes = max(self._feed_sizes, sizes, key=sum)  # a frozen tower leaves its result in the feed
        if chain.wired:
            sizes = [layer.input_bytes for layer in profile.layers[1:]]
            self._passing = max(sizes) - min(sizes)
        return replace(profile, layers=tuple(measured))

    def _doing(self, layer: int, saving: Saving) -> str:
        stem = "the vision tower" if self._limits.with_images else "the embedding"
        name = {0: stem, self._chain.head: "the head"}.get(layer, f"block {layer - 1} and its like")
        how = "" if saving is Saving.NOTHING else ", with activations kept"
        return f"{'Compiling and measuring' if self._chain.compiled else 'Measuring'} {name}{how}"

    def _updated(self, layer: LayerProfile, kind: object) -> LayerProfile:
        """Returns the layer with what has been measured of its kind, and with the estimates scaled to match."""
        known = self._costs[kind]
        first = next(iter(known))
        slower = sum(known[first].passes) / (sum(layer.cost(first).passes) or 1)
        # Estimates of what is saved err alike at all levels. A level that was measured before is right already.
        newest = next(reversed(known))
        larger = known[newest].kept_bytes / (layer.cost(newest).kept_bytes or 1) or 1
        costs = layer.scaled(slower, larger).costs | known
        return replace(layer.with_costs(costs), decoding=self._decoding[kind] or layer.decoding)

    def _kind(self, feed: Feed, layer: int) -> object:
        """Returns a key that is equal for layers which cost the same. The stem and the head are their own kinds."""
        chain = self._chain
        if layer in (0, chain.head):
            return layer
        block = chain.blocks[layer - 1]
        weights = tuple((weight.shape, weight.dtype, weight.requires_grad) for weight in block.parameters())
        sides = tuple(getattr(leaf, "shape", None) for leaf in tree_leaves(chain.sides(feed)[layer - 1]))
        parts = tuple((type(part).__name__, getattr(part, "sliding_window", None)) for part in block.modules())
        encodings = [encoding for bundle in self._packed(layer) for encoding in bundle.encodings.values()]
        if not chain.wired:
            return parts, weights, sides, chain.shape(feed, layer), *encodings
        # What only passes through a layer is left out, or no two would be alike.
        wiring = chain.wiring(feed)
        step, before, after = wiring.steps[layer - 1], wiring.packings[layer], wiring.packings[layer + 1]
        taken = tuple(before.specs[name] for name in step.read)
        given = tuple(after.specs.get(name) for name in step.made)
        return parts, weights, sides, taken, given, *encodings

    def _packed(self, layer: int) -> list[Bundle]:
        return [bundle for bundle in self._chain.bundles if bundle.encodings and bundle.layers[0] == layer]

    def _measure_decoding(self, layer: int, kind: object) -> float | None:
        """Returns the seconds that the layer's packed weights take to decode, if it has any and times are wanted."""
        chain, device = self._chain, self._chain.device

        def zeros(layout: Layout) -> Tensor:
            return torch.zeros(layout.count, dtype=layout.dtype, device=device)

        buffers = [(bundle, zeros(bundle.stored), zeros(bundle.layout)) for bundle in self._packed(layer)]
        if not buffers:
            return None

        def decode() -> None:
            for bundle, packed, values in buffers:
                bundle.decode(packed, values, chain.compiled)

        decode()  # which compiles it
        if device.type == "cuda":
            self._peaks.append((kind, peak_of(decode, device)))
        if not self._timed:
            return None
        cache = TimingCache(device, 1, self._rank, "decoding", kind, chain.compiled)
        if (seconds := cache.get()) is None:
            self._before_timing()
            seconds = cache.put([seconds_of(decode, device, _SECONDS / 10)])
        return seconds[0]

    def _measure(self, feed: Feed, layer: int, kind: object, saving: Saving) -> tuple[Passes | None, int]:
        """Returns the layer's times, if they are wanted, and the bytes that it keeps between its passes."""
        chain, device = self._chain, self._chain.device
        with self._passes_on_noise(feed, layer, saving) as (forward, backward):

            def both() -> None:
                forward()
                backward()

            if device.type == "cuda" or chain.compiled:
                both()  # compiling takes time and memory that later runs do not
            if device.type == "cuda":
                self._peaks.append((kind, peak_of(both, device)))
            kept_bytes = 0 if saving is Saving.NOTHING else retained_by(forward, device, chain.parameters.values())
            feed.graphs.clear()
            if not self._timed:
                return None, kept_bytes
            shape = replace(self._limits, micro_batches=1)
            facts = (
                chain.facts,
                type(self._objective).__name__,
                kind,
                shape,
                chain.compiled,
                chain.router is not None,
                saving,
                self._trains,
            )
            cache = TimingCache(device, 2, self._rank, transformers.__version__, *facts)
            seconds = cache.get()
            if seconds is None:
                ops.load()  # or their build, in the background, would slow the timing
                self._before_timing()
                duration = _SECONDS if layer > 0 and device.type == "cuda" else _SECONDS / 10
                both_seconds = seconds_of(both, device, duration)
                forward_seconds = seconds_of(forward, device, duration / 3)
                seconds = cache.put([forward_seconds, max(both_seconds - forward_seconds, 0.0)])
            feed.graphs.clear()
            return Passes(*seconds), kept_bytes

    @contextlib.contextmanager
    def _passes_on_noise(self, feed: Feed, layer: int, saving: Saving) -> Iterator[tuple[Callable[[], None], ...]]:
        """Yields the layer's two passes, as the executor runs them, with noise for weights and inputs."""
        chain = self._chain

        def noise(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            tensor = torch.zeros(shape, dtype=dtype, device=chain.device)
            return tensor.normal_(std=0.02) if dtype.is_floating_point else tensor

        def hidden_state(index: int) -> Tensor:
            if not chain.wired:
                return noise(*chain.input_spec(feed, index))
            wiring = chain.wiring(feed)
            packing = wiring.packings[index]
            values = {name: wiring.selectors.get(name, noise(*spec)) for name, spec in packing.specs.items()}
            return packing.pack(values)

        hidden = hidden_state(layer) if layer > 0 else None
        gradient = hidden_state(min(layer + 1, chain.head))
        scale = torch.tensor(1e-4, device=chain.device)
        output = torch.empty_like(gradient)
        by_load = torch.zeros(2, chain.router.experts, device=chain.device) if chain.router else None
        sums: dict[str, Tensor] = {}

        def accumulate(gradients: dict[str, Tensor]) -> None:
            for name, part in gradients.items():
                accumulate_(sums[name].view(-1), [part.contiguous().view(-1)], started=True)

        def forward() -> None:
            if layer != chain.head:
                chain.casts.prepare(layer, calls_block=self._trains)  # a pass without gradients is in bf16
                output.copy_(chain.forward(layer, feed, hidden, saving is not Saving.NOTHING, saving))
                feed.loads.clear()
                if saving is not Saving.NOTHING:
                    chain.casts.drop()  # so that only what the graph refers to counts as kept

        def backward() -> None:
            if not self._trains:
                if hidden is not None and layer == chain.head:
                    self._objective.score(chain, feed, hidden)
            elif hidden is not None and layer == chain.head:
                self._objective.score_and_differentiate(chain, feed, hidden, scale, gradient, accumulate)
            else:
                chain.casts.prepare(layer, chain.is_called_in_backward(layer, feed))
                chain.backward(layer, feed, hidden, gradient, by_load)
                chain.casts.drop()

        layouts = [bundle.layout for bundle in chain.bundles if layer in bundle.layers]
        try:
            for layout in layouts:
                chain.bind(layout.views(noise((layout.count,), layout.dtype)))
                if layout.trainable and layer == chain.head:
                    sums |= layout.views(torch.zeros(layout.count, device=chain.device))
            buffers = {name: kept.clone() for name, kept in chain.stored_buffers(layer).items()}
            # Plain PyTorch makes no such calls, so they must leave no trace, such as a generator that has moved on.
            with substituted(chain.model, buffers), chain.replay.undoing(0), chain.replay.undoing(layer):
                yield forward, backward
        finally:
            chain.casts.drop()
            chain.unbind(name for layout in layouts for name in layout.names)


def _claim_library_workspaces(device: torch.device) -> None:
    """Makes cuBLAS allocate its workspaces now, by running a small matmul forward and back.

    It keeps a block for each thread. Cut later from a large cached segment, that would pin all of the segment.
    """
    weight = torch.ones(16, 16, device=device, requires_grad=True)
    with torch.enable_grad():
        torch.nn.functional.linear(weight, weight, weight[0]).sum().backward()
