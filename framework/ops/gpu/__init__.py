"""Triton kernels for parts of a block. They are imported late, since CPU builds of torch come without Triton."""

# Every kernel multiplies with Ampere's instructions, on later GPUs too. The assembler in Triton 3.6 and 3.7 miscompiles
# Hopper's own for some narrow tiles, into wrong results or illegal reads (triton#11366). So all GPUs run the same code.
ARCH = "sm80"
