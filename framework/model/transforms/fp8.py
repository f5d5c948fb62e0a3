"""`train.precision=fp8`: makes the blocks' linear layers multiply in FP8, and casts their weights for them.

The weights stay bf16 in the store and in their slots. A block's are cast when its turn begins, and the cast serves all
the turn's micro-batches. Only one block's cast exists at a time, besides what kept activations refer to:

    compute   c1 F1a F1b  c2 F2a F2b  loss  c2 B2a B2b  c1 B1a B1b          c: the cast of a block's weights

With no cast a layer computes in bf16. Evaluation does that, and so scores the model that is exported.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from framework.errors import require, warn_once
from framework.model.compiler import Compiled
from framework.model.kernels import fp8

log = logging.getLogger(__name__)

_OLDEST_GPU = (8, 9)  # compute capability
_SLENDER = 16  # in a matrix that is this many times as long as it is wide, casting costs more than it saves


class Fp8Linear(nn.Linear):
    """A linear layer that multiplies in FP8 while it has a cast of its weight."""

    cast: fp8.CastWeight | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.cast is None or input.numel() == 0:
            return super().forward(input)
        return fp8.linear(input, self.weight, self.cast, self.bias)


class WeightCasts:
    """Gives the FP8 layers of the block that is running their casts. With no such layers it does nothing."""

    def __init__(self, blocks: Sequence[nn.Module] = (), compiled: bool = False) -> None:
        self._linears: Mapping[int, list[Fp8Linear]] = {
            layer: [module for module in block.modules() if isinstance(module, Fp8Linear)]
            for layer, block in enumerate(blocks, start=1)
        }
        self._cast = Compiled("the casts to FP8", fp8.cast_weights, fp8.cast_weights, compiled)
        self._current: list[Fp8Linear] = []

    def prepare(self, layer: int, calls_block: bool = True) -> None:
        """Is called before each pass in training. A pass that does not call the block only frees another's cast."""
        linears = self._linears.get(layer, [])
        if linears is self._current:
            return
        self.drop()
        if linears and calls_block:
            with torch.no_grad():
                casts = self._cast([linear.weight for linear in linears])
            for linear, cast in zip(linears, casts, strict=True):
                linear.cast = cast
            self._current = linears

    def drop(self) -> None:
        """Frees the cast. That must happen before the weights change."""
        for linear in self._current:
            del linear.cast
        self._current = []

    def bytes_of(self, layer: int) -> int:
        """Returns the size of a block's cast."""
        return sum(2 * linear.weight.numel() for linear in self._linears.get(layer, ()))


def require_fp8(device: torch.device) -> None:
    """Refuses a GPU that has no FP8 matmuls."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        require(
            capability >= _OLDEST_GPU,
            f"FP8 needs a GPU of compute capability 8.9 or later, such as an RTX 4090 or an H100, but the "
            f"{torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}. Train in bf16.",
        )


def use_fp8(blocks: Sequence[nn.Module], on_gpu: bool, compiled: bool) -> WeightCasts:
    """Turns the blocks' linear layers into FP8 ones where that can pay, and says how much of the blocks that is."""
    named = [pair for block in blocks for pair in block.named_modules()]
    chosen = {module: module.weight for name, module in named if _suits(name, module)}
    require(
        chosen,
        f"FP8 applies to the blocks' nn.Linear layers whose sizes are multiples of {fp8.MULTIPLE}, but this model has "
        "none. Train in bf16.",
    )
    matrices = sum(weight.numel() for block in blocks for weight in block.parameters() if weight.ndim > 1)
    share = sum(weight.numel() for weight in chosen.values()) / matrices
    log.info(
        "FP8 matmuls cover %.0f%% of the blocks' matrices. Fused experts, adapters, slender matrices, attention, the "
        "head and evaluation stay in bf16.",
        100 * share,
    )
    if not on_gpu:
        warn_once("A CPU only emulates FP8, so it is slower than bf16 there.")
    elif not compiled:
        warn_once("Without compiled blocks the casts to FP8 are not fused, and cost more time than FP8 saves.")
    for module in chosen:
        module.__class__ = Fp8Linear
    return WeightCasts(blocks, compiled)


@contextlib.contextmanager
def plain_again(model: nn.Module) -> Iterator[None]:
    """Turns the model's FP8 layers back into plain ones at the end."""
    try:
        yield
    finally:
        for module in model.modules():
            if isinstance(module, Fp8Linear):
                vars(module).pop("cast", None)
                module.__class__ = nn.Linear  # type: ignore[assignment]


def _suits(name: str, module: nn.Module) -> bool:
    """Whether the module is a plain bf16 linear layer of a good shape. Routers are too slender for that."""
    if type(module) is not nn.Linear or "lora_" in name or module.weight.dtype != torch.bfloat16:
        return False
    short, long = sorted(module.weight.shape)
    return short % fp8.MULTIPLE == long % fp8.MULTIPLE == 0 and short * _SLENDER > long
