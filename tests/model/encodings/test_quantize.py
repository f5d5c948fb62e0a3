import pytest
import torch

from framework.errors import HeadraceError
from framework.model.encodings import matrices
from framework.model.encodings.quantize import NAMES, encode, encoding_for
from tests.model.encodings.test_decoders import Operations, weights
from tests.support.quantized import pack_bnb

CPU = torch.device("cpu")


def round_trip(name, value, transposed=False, device=CPU):
    encoding = encoding_for(name, value.shape, transposed)
    out = torch.empty(value.shape, device=device)
    encoding.decode(encode(encoding, value, device), out)
    return out.cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(700, 512), (301, 77)])
def test_nf4_has_the_bytes_of_bitsandbytes(monkeypatch, device, shape, transposed, dtype):
    monkeypatch.setattr(matrices, "_CHUNK", 1000)
    value = weights(*shape, dtype=dtype)
    value[3] = 0
    theirs, _ = pack_bnb(value)
    parameter = value.T.contiguous() if transposed else value  # transformers packs a Conv1D as a Linear
    encoding = encoding_for("nf4", parameter.shape, transposed)
    packed = encode(encoding, parameter, device)
    assert packed.device == device
    for section, suffix in zip(encoding.split(packed.cpu()), ("", ".quant_map", ".absmax"), strict=True):
        assert torch.equal(section.flatten(), theirs[suffix].flatten())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("name", "error"), [("nf4", 0.11), ("mxfp4", 0.13), ("fp8", 0.03)])
def test_weights_come_back_within_the_formats_error(device, name, error, transposed):
    value = weights(3, 160, 96, dtype=torch.bfloat16)
    value[1] = 0
    decoded = round_trip(name, value, transposed, device)
    assert (decoded - value).norm() < error * value.float().norm()
    assert not decoded[1].any()


@pytest.mark.parametrize("name", NAMES)
def test_the_bytes_depend_on_neither_the_chunks_nor_the_device(monkeypatch, device, name):
    value = weights(3, 300, 96, dtype=torch.bfloat16)
    encoding = encoding_for(name, value.shape, transposed=False)
    at_once = encode(encoding, value, CPU)
    monkeypatch.setattr(matrices, "_CHUNK", 1000)
    assert torch.equal(encode(encoding, value, device).cpu(), at_once)


def test_mxfp4_clips_nothing_and_rounds_ties_to_even():
    value = torch.zeros(2, 32)
    value[0, :9] = torch.tensor([6, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5, 0.3])
    value[1, :2] = torch.tensor([7.5, 1.1])
    decoded = round_trip("mxfp4", value)
    assert decoded[0, :9].tolist() == [6, 0, 1, 1, -2, 2, 4, -4, 0.5]
    assert decoded[1, :2].tolist() == [8, 1]


@pytest.mark.parametrize("name", NAMES)
def test_packing_a_large_weight_has_small_temporaries(name):
    value = torch.empty(2, 4096, 4096, dtype=torch.bfloat16, device="meta")
    encoding = encoding_for(name, value.shape, transposed=True)
    with Operations() as operations:
        encode(encoding, value, value.device)
    operations.sizes.remove(encoding.nbytes)
    assert max(operations.sizes) <= 16 << 20


def test_shapes_that_cannot_be_packed_have_no_encoding():
    assert [encoding_for(name, (64,), False) for name in NAMES] == [None] * 3
    assert encoding_for("mxfp4", (64, 48), transposed=False) is None
    assert encoding_for("mxfp4", (64, 48), transposed=True)


def test_an_unknown_format_is_refused():
    with pytest.raises(HeadraceError, match="'int3', but must be one of: nf4, mxfp4, fp8"):
        encoding_for("int3", (64, 64), transposed=False)
