import itertools
import math

import pytest
import torch

from framework.ops import fused


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "length"), [(64, 17), (1_000_064, 1_000_003), (4096, 4096)])
def test_summing_and_finishing_match_torch(device, dtype, size, length, warnings_logged):
    torch.manual_seed(0)
    for count, started in itertools.product(range(5), (False, True)):
        total = torch.randn(size, device=device) if started else torch.full((size,), math.nan, device=device)
        parts = [torch.randn(length, device=device).to(dtype) for _ in range(count)]
        expected, rounded = total.nan_to_num(), torch.full_like(total, math.nan, dtype=dtype)
        for part in parts:
            expected[:length] += part
        squares = fused.finish_(total if started else None, parts, rounded)
        fused.accumulate_(total, parts, started)
        assert torch.equal(total, expected)
        assert torch.equal(rounded, expected.to(dtype))
        assert squares.double().sum().item() == pytest.approx(expected.double().square().sum().item(), rel=1e-6)
    assert warnings_logged() == []


@pytest.mark.gpu
def test_without_triton_torch_ops_run_with_one_warning(monkeypatch, warnings_logged):
    monkeypatch.setattr(fused, "_has_kernels", fused._has_kernels.__wrapped__)
    monkeypatch.setattr(fused, "_kernels", lambda: __import__("no_such_triton"))
    total = torch.ones(128, device="cuda")
    assert [fused.finish_(total, [], total.bfloat16()).item() for _ in range(2)] == pytest.approx([128, 128])
    (warning,) = warnings_logged()
    assert "no_such_triton" in warning
