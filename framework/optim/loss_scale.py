"""Dynamic loss scaling for fp16, with the rule and the defaults of `torch.amp.GradScaler`.

fp16 rounds anything below 3e-8 to zero, which would take most of a gradient. So the loss is multiplied by a *scale*
before it is differentiated, and the update divides that out again, in fp32 and together with the clip factor. The best
scale is the largest at which nothing overflows, and the only way to find it is to try:

    scale    65536  32768  16384  16384  ...  16384  32768  16384
    step       x      x      1      2    ...   2000    x      1       x: it overflowed, and changes no weights
"""

from dataclasses import dataclass

FIRST = 2.0**16
LEAST = 1.0  # a gradient that overflows with no scaling has diverged
GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class LossScale:
    """The scale of the next step. Checkpoints hold both fields under these names."""

    scale: float = FIRST
    good_steps: int = 0  # since the scale last changed

    @property
    def can_shrink(self) -> bool:
        return self.scale > LEAST

    def after(self, overflowed: bool) -> "LossScale":
        """Returns the scale that follows a step: half after an overflow, and double after a long time without one."""
        if overflowed:
            return LossScale(max(self.scale / 2, LEAST))
        if self.good_steps + 1 >= GROWTH_INTERVAL:
            return LossScale(self.scale * 2)
        return LossScale(self.scale, self.good_steps + 1)
