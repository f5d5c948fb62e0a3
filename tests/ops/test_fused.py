import pytest
import torch

from framework.ops import fused


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [64, 1_000_064])
def test_summing_and_finishing_match_torch(device, dtype, size, warnings_logged):
    torch.manual_seed(0)
    total, part = torch.randn(size, device=device), torch.randn(size, device=device).to(dtype)
    expected, rounded = total + part, torch.empty_like(part)
    fused.accumulate_(total, part)
    square = fused.finish_(total, rounded)
    assert torch.equal(total, expected)
    assert torch.equal(rounded, expected.to(dtype))
    assert square.item() == pytest.approx(expected.double().square().sum().item(), rel=1e-6)
    assert warnings_logged() == []


@pytest.mark.gpu
def test_without_triton_torch_ops_run_with_one_warning(monkeypatch, warnings_logged):
    monkeypatch.setattr(fused, "_has_kernels", fused._has_kernels.__wrapped__)
    monkeypatch.setattr(fused, "_kernels", lambda: __import__("no_such_triton"))
    total = torch.ones(128, device="cuda")
    assert [fused.finish_(total, total.bfloat16()).item() for _ in range(2)] == pytest.approx([128, 128])
    (warning,) = warnings_logged()
    assert "no_such_triton" in warning
