import os

import pytest
import torch
from safetensors.torch import load_file

from framework.checkpoint import parts
from framework.checkpoint.parts import Damaged, Piece, read_part, write_part


@pytest.fixture
def written(tmp_path, monkeypatch, device):
    monkeypatch.setattr(parts, "BLOCK", 4096)
    torch.manual_seed(0)
    tensors = {
        "odd": torch.randn(3001).bfloat16(),
        "matrix": torch.randn(70, 90),
        "empty": torch.zeros(0),
        "count": torch.tensor(7),
    }
    pieces = {key: Piece(100 * (key == "odd"), tensor.to(device)) for key, tensor in tensors.items()}
    return tmp_path / "part", write_part(tmp_path / "part", pieces), tensors


def test_the_library_reads_a_part(written):
    path, part, tensors = written
    assert len(part.checksums) == 8
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


def test_any_run_of_a_tensor_can_be_read(written, device):
    path, part, tensors = written
    odd, row = torch.zeros(2500, dtype=torch.bfloat16, device=device), torch.zeros(90, device=device)
    assert read_part(path, part, {"odd": Piece(50, odd), "matrix": Piece(45 * 90, row)}) == {"odd": 2450, "matrix": 90}
    assert not odd[:50].any() and torch.equal(odd[50:].cpu(), tensors["odd"][:2450])
    assert torch.equal(row.cpu(), tensors["matrix"][45])


def test_a_flipped_bit_is_found_wherever_it_is(written):
    path, part, tensors = written
    intact, wanted = path.read_bytes(), {key: Piece(100 * (key == "odd"), t.clone()) for key, t in tensors.items()}
    for at in [0, 20, *range(4095, len(intact), 4096), len(intact) - 1]:
        path.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        with pytest.raises(Damaged, match=f"byte {at // 4096 * 4096:,} fails its checksum"):
            read_part(path, part, wanted)


def test_a_file_system_with_no_direct_access_works_too(tmp_path, monkeypatch):
    def refusing(path, flags, *mode, original=os.open):
        if flags & os.O_DIRECT:
            raise OSError(22, "Invalid argument")
        return original(path, flags, *mode)

    monkeypatch.setattr(os, "open", refusing)
    part, values = write_part(tmp_path / "part", {"a": Piece(0, torch.arange(5.0))}), torch.zeros(5)
    read_part(tmp_path / "part", part, {"a": Piece(0, values)})
    assert values.tolist() == [0, 1, 2, 3, 4]
