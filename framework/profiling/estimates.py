"""What a model costs, worked out from its shapes alone, for hardware that is absent or not yet measured."""

import math
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch

from framework.errors import require
from framework.model.batch import Limits
from framework.model.bundle import Bundle
from framework.model.chain import Chain
from framework.model.tokens import TokenChain
from framework.model.transforms.tiling import Tiled
from framework.model.wiring.packing import ALIGNMENT
from framework.ops.device import own_random_state
from framework.optim.config import OptimizerConfig
from framework.plan.profile import BundleProfile, Cost, LayerProfile, Passes, Profile, Rates, Route
from framework.plan.saving import Saving
from framework.profiling.flops import Flops
from framework.sizes import round_up
from framework.store.state import FULL

MIB = 1 << 20
_TRACED_SIZES: WeakKeyDictionary[Chain, dict[str, dict[int, int]]] = WeakKeyDictionary()
LINKS = {"pcie3": 12e9, "pcie4": 25e9, "pcie5": 55e9}  # bytes a second, each way, in an x16 slot
LINK_WIDTHS = (1, 2, 4, 8, 16)

_BACKWARD, _RECOMPUTATION = 2.1, 0.8  # in forward passes. A recomputation drops its last matmul
# The share of a block's activations that each level saves, and the share of its forward pass that is done again.
_PARTIAL = {Saving.NARROW: (0.27, 0.46), Saving.MATMULS: (0.58, 0.1)}
_CORE_UPDATE, _MACHINE_UPDATE = 7e9, 63e9  # bytes of state a second, from one core, and where memory is the limit
_HALF_UPDATE = 0.75  # the share of an update's time that writing only the weights takes, at best
_HOST_BANDWIDTH = 150.0  # GB/s. An H200's host gave about so much to an update and two copies together
_THROUGH_HOST = 0.5  # the share of a link's rate that a message is taken to reach without peer-to-peer access
_BYTES_PER_FLOP = 1 / 180  # a GPU's memory bandwidth goes roughly with its arithmetic
_EAGER_ACTIVATIONS = 1.6
_SAVED_INPUTS = 8  # what a block of any module keeps, in sizes of its input
_LATENCY = 1e-3  # seconds for two ranks to agree on a message
_RAMP_TOKENS = 512  # what a pass loses at the starts and ends of its kernels, in tokens' worth of time
_ADAMW = OptimizerConfig()


@dataclass(frozen=True)
class Hardware:
    """A described machine, with a GPU for each rank."""

    gpus: int = 1
    tflops: float = 150.0  # what a GPU sustains on a block, in the training precision
    link: str = "pcie4"
    cores: int = 16
    peer_link: float | None = None  # GB/s between two GPUs; above the rate of `link`, it is a connection of its own
    disk_rate: float = 3.0  # GB/s from `swap.disk`, which the ranks share
    p2p: bool = True  # whether GPUs reach each other's memory. GeForce cards do not, so messages pass through the host
    link_widths: tuple[int, ...] = ()  # of each GPU's slot, such as 4 for x4; by default all are x16
    host_bandwidth: float | None = None  # GB/s of the host's memory, which the ranks share

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            fine = isinstance(value, str | bool | tuple | None) or 0 < value < math.inf
            require(fine, f"--{name.replace('_', '-')} is {value}, but must be above 0")
        widths = self.link_widths
        require(
            len(widths) in (0, self.gpus) and set(widths) <= set(LINK_WIDTHS),
            f"--link-widths needs one of {', '.join(map(str, LINK_WIDTHS))} for each GPU, and --gpus is {self.gpus}",
        )
        require(
            self.p2p or (self.peer_link or 0) * 1e9 <= LINKS[self.link],
            f"With --no-p2p messages cross the link, so --peer-link cannot exceed its {LINKS[self.link] / 1e9:g} GB/s",
        )

    @property
    def route(self) -> Route:
        """The way that messages take between its GPUs."""
        if self.gpus == 1 or (self.peer_link or 0) * 1e9 > LINKS[self.link]:
            return Route.APART
        return Route.LINKS if self.p2p else Route.HOST

    @property
    def rates(self) -> Rates:
        """The transfer and update rates that a rank would see in an x16 slot."""
        return self._rates_at(16)

    @property
    def rates_by_rank(self) -> tuple[Rates, ...]:
        return tuple(map(self._rates_at, self.link_widths or [16] * self.gpus))

    def _rates_at(self, width: int) -> Rates:
        # Each further rank takes a core to feed its GPU. The first one's is allowed for in the rate of a core.
        cores = max(self.cores - (self.gpus - 1), self.cores / 2) / self.gpus
        update = cores * _CORE_UPDATE if self.host_bandwidth else min(cores * _CORE_UPDATE, _MACHINE_UPDATE)
        # One rank's contention with itself is in `busy_link` and `busy_update`.
        bandwidth = self.host_bandwidth or (_HOST_BANDWIDTH if self.gpus > 1 else math.inf)
        link = LINKS[self.link] * width / 16
        on_device = self.tflops * 1e12 * _BYTES_PER_FLOP / 2
        peer = self.peer_link * 1e9 if self.peer_link else link * (1 if self.p2p else _THROUGH_HOST)
        disk = self.disk_rate * 1e9 / self.gpus
        # Half an update is faster only where memory is the limit, and not the cores.
        half_update = max(update / (cores * _CORE_UPDATE), _HALF_UPDATE)
        rates = Rates(link, link, update, on_device, busy_link=0.7, busy_update=0.6, half_update=half_update)
        rates = replace(rates, peer=peer, latency=_LATENCY, disk=disk, newton_schulz=self.tflops * 1e12)
        return replace(rates, route=self.route, host_bandwidth=bandwidth * 1e9 / self.gpus)


def estimated_profile(chain: Chain, limits: Limits, hardware: Hardware, optimizer: OptimizerConfig = _ADAMW) -> Profile:
    """Returns a profile whose sizes of bundles are exact, and whose times and activations are estimates."""

    def described(bundle: Bundle) -> BundleProfile:
        count, dtype = bundle.layout.count, bundle.layout.dtype
        if bundle.encodings:
            return BundleProfile(bundle.layers, bundle.stored.count, 1, False, decoded_bytes=count * dtype.itemsize)
        form = bundle.form(optimizer.form) if bundle.fused else FULL  # a user's optimizer is taken to need as much
        spared = (FULL.bytes_of(count, dtype) - form.bytes_of(count, dtype)) / count
        trainable = bundle.layout.trainable
        sizes = BundleProfile(bundle.layers, count, dtype.itemsize, trainable, bundle.gathered, spared=spared)
        sizes = replace(sizes, fp16=dtype == torch.float16)
        if not bundle.muon:
            return sizes
        matrices = tuple(entry.shape for entry in bundle.layout.entries)
        return replace(sizes, matrices=matrices, ns_steps=optimizer.ns_steps)

    bundles = [described(bundle) for bundle in chain.bundles]
    speed = hardware.tflops * 1e12
    layers = (
        _language_model_layers(chain, limits, speed)
        if isinstance(chain, TokenChain)
        else _module_layers(chain, limits, speed)
    )
    for bundle in (bundle for bundle in bundles if bundle.decoded_bytes):
        layer = layers[bundle.layers[0]]
        seconds = (bundle.count + bundle.decoded_bytes) / hardware.rates.device_update
        layers[bundle.layers[0]] = replace(layer, decoding=layer.decoding + seconds)
    head_has_state = bool(chain.stored_buffers(chain.head))
    return Profile(tuple(layers), tuple(bundles), pooled=chain.router is not None, head_has_state=head_has_state)


def input_sizes(chain: Chain, limits: Limits) -> dict[int, int]:
    """Returns the bytes of each layer's input, after the stem, for the largest micro-batch."""
    layers = range(1, chain.head + 1)
    if isinstance(chain, TokenChain) and not chain.wired:
        inputs, tokens = chain.structure.inputs, limits.rows * limits.length
        return {layer: tokens * math.prod(inputs[layer].features) * inputs[layer].dtype.itemsize for layer in layers}
    if not chain.wired:
        feed = chain.largest(limits)
        return {layer: chain.input_spec(feed, layer).nbytes for layer in layers}
    chain.move_buffers([])
    # A trace at full size takes seconds on a CPU. Only a language model's largest micro-batch follows from the limits.
    known = _TRACED_SIZES.setdefault(chain, {}) if isinstance(chain, TokenChain) else {}
    key = repr(replace(limits, micro_batches=1))
    if key not in known:
        with own_random_state(chain.device):
            wiring = chain.wiring(chain.largest(limits))
        # Another micro-batch may put a tensor of any dtype there.
        known[key] = {layer: round_up(wiring.packings[layer].slot.nbytes, ALIGNMENT) for layer in layers}
    return known[key]


def _module_layers(chain: Chain, limits: Limits, speed: float) -> list[LayerProfile]:
    """Estimates any module's layers from their inputs' sizes. It is rough, since they are measured later."""
    layers = [LayerProfile(input_bytes=0)]
    for layer, size in input_sizes(chain, limits).items():
        forward = size / (speed * _BYTES_PER_FLOP)
        recomputing, keeping = Passes(forward, forward * (_BACKWARD + 1)), Passes(forward, forward * _BACKWARD)
        kept_bytes = 0 if layer == chain.head else _SAVED_INPUTS * size
        layers.append(LayerProfile(size, recomputing, keeping, kept_bytes))
    return layers


def _language_model_layers(chain: TokenChain, limits: Limits, speed: float) -> list[LayerProfile]:
    """Estimates a language model's layers from their arithmetic. The stem is free unless it reads images."""
    flops = Flops.of(chain)
    tokens = limits.rows * limits.length
    stem = chain.stem_cost(limits)
    in_stem = Passes(stem.forward_flops / speed, stem.backward_flops / speed)
    layers = [LayerProfile(0, in_stem, in_stem)]
    for layer, size in input_sizes(chain, limits).items():
        trained = sum(weight.numel() for weight in chain.trained_by(layer).values())
        forward = flops.forward(layer, 1, limits.length) * (tokens + _RAMP_TOKENS) / speed
        # The head adds each chunk's gradient to its accumulator. Other sums are actions of their own.
        chunks = math.ceil(tokens / chain.logits_chunk(tokens, chain.compiled)) if layer == chain.head else 0
        spared = flops.spared(layer, tokens + _RAMP_TOKENS) / speed
        backward = forward * _BACKWARD - spared + chunks * 10 * trained / (speed * _BYTES_PER_FLOP)
        kept_bytes = 0 if layer == chain.head else _activations(chain, layer, tokens)
        cast = chain.casts.bytes_of(layer) // 2  # the half that a backward pass reads
        partial = [
            (level, Cost(Passes(forward, backward + forward * redone), int(kept_bytes * share) + cast))
            for level, (share, redone) in _PARTIAL.items()
            if chain.compiled and layer != chain.head
        ]
        layers.append(
            LayerProfile(
                input_bytes=size,
                recomputing=Passes(forward, backward + forward * (1 if layer == chain.head else _RECOMPUTATION)),
                keeping=Passes(forward, backward),
                kept_bytes=kept_bytes + cast,
                partial=tuple(partial),
            )
        )
    return layers


def with_gaps(chain: Chain, layer: int, peak: int) -> int:
    """Returns the size of the allocator's segment that a pass needs if it holds `peak` bytes at once.

    A weight's gradient does not shrink with the rows, so it may fit none of the gaps that shorter ones leave.
    """
    return peak + max([peak // 4, *(weight.nbytes for weight in chain.trained_by(layer).values())])


def estimated_temporaries(chain: TokenChain, limits: Limits, profile: Profile) -> int:
    """Estimates the most memory that the temporaries of any one pass over a layer take."""

    def gradients(layer: int) -> int:
        return sum(profile.bundles[bundle].weight_bytes for bundle in profile.bundles_of([layer]))

    itemsize = chain.structure.inputs[chain.head].dtype.itemsize
    tokens = limits.rows * limits.length
    logits = min(chain.logits_chunk(tokens, chain.compiled), tokens) * chain.vocabulary
    logit_temporaries = logits * (itemsize + (0 if chain.compiled else 12))
    head = logits * itemsize + max(logit_temporaries, gradients(chain.head))
    blocks = [
        profile.layers[layer].kept_bytes * 3 // 2 + gradients(layer) + chain.casts.bytes_of(layer)
        for layer in range(chain.head)
    ]
    blocks[0] += chain.stem_cost(limits).temporaries
    hidden = 4 * max(layer.input_bytes for layer in (profile.layers if chain.wired else profile.layers[:2]))
    return max(with_gaps(chain, layer, peak + hidden) for layer, peak in enumerate([*blocks, head]))


def _activations(chain: Chain, layer: int, tokens: int) -> int:
    """Estimates what a block keeps. If compiled, that is about the input and the output of each matrix."""
    block = chain.blocks[layer - 1]
    tiles = {id(weight): mlp.tiles for mlp in block.children() if isinstance(mlp, Tiled) for weight in mlp.parameters()}
    matrices = [weight for weight in block.parameters() if weight.ndim > 1]
    size = tokens * sum(sum(weight.shape[-2:]) * weight.itemsize / tiles.get(id(weight), 1) for weight in matrices)
    return int(size * (1 if chain.compiled else _EAGER_ACTIVATIONS))
