"""One AdamW step over flat buffers, wherever they are."""

from torch import Tensor

from framework.ops import library
from framework.ops.arithmetic import Coefficients
from framework.ops.fused import adamw_on_device_


def instruction_sets() -> list[str]:
    """The CPU kernels that this machine can run. The first is the one in use."""
    return library.load().instruction_sets()


def adamw_(
    weight: Tensor,
    remainder: Tensor | None,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    coefficients: Coefficients,
    threads: int = 1,
    instruction_set: str | None = None,
) -> None:
    """With a remainder, `weight` and `gradient` are bf16; without, fp32."""
    if weight.is_cpu:
        kernel = instruction_set or instruction_sets()[0]
        library.load().adamw_(weight, remainder, mean, square, gradient, list(coefficients), threads, kernel)
    else:
        adamw_on_device_(weight, remainder, mean, square, gradient, coefficients)
