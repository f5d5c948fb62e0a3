"""Checks each decoder against its format's own library, and the fused kernels against the eager code."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from framework.model.encodings import matrices
from framework.model.encodings.bnb import Bnb4Bit
from framework.model.encodings.fp8 import BlockFp8
from framework.model.encodings.int4 import PackedInt4
from framework.model.encodings.mxfp4 import Mxfp4
from tests.support.quantized import bitsandbytes, pack_bnb, pack_fp8, pack_int4

DTYPES = [torch.float32, torch.bfloat16]
FUSED = [
    Bnb4Bit((3, 70, 33), nested_block=8, parts=2),
    Mxfp4((3, 64, 40), transposed=True),
    BlockFp8((3, 70, 40), (16, 32), torch.bfloat16, parts=2),
    PackedInt4((3, 36, 48), 16, symmetric=False, parts=2),
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that chunks start within bytes, blocks and tiles."""
    monkeypatch.setattr(matrices, "_CHUNK", 1000)


def weights(*shape, dtype):
    torch.manual_seed(0)
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1)).to(dtype)


def noise(encoding, device):
    torch.manual_seed(0)
    return torch.randint(256, (encoding.nbytes,), dtype=torch.uint8).to(device)


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_decodes(encoding, tensors, expected, device):
    pieces = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    packed = torch.cat([torch.nn.functional.pad(piece, (0, -len(piece) % 64)) for piece in pieces]).to(device)
    for compiled in (False, True) if device.type == "cuda" else (False,):
        out = torch.zeros(encoding.shape, dtype=expected.dtype, device=device)
        encoding.decode(packed, out, compiled)
        assert_equal(out, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(
    ("shape", "block", "double"), [((24, 128), 64, False), ((301, 77), 32, True), ((70, 130), 4096, False)]
)
def test_four_bits_are_those_of_bitsandbytes(device, kind, shape, block, double, dtype):
    stored, expected = pack_bnb(weights(*shape, dtype=dtype), kind, double, block)
    tensors = [stored[""], stored[".quant_map"], stored[".absmax"]]
    if double:
        state = bitsandbytes().utils.unpack_tensor_to_dict(stored[f".quant_state.bitsandbytes__{kind}"])
        tensors += [stored[".nested_quant_map"], stored[".nested_absmax"], torch.tensor(state["nested_offset"])]
    assert_decodes(Bnb4Bit(shape, kind, block, 256 if double else None), tensors, expected, device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_mxfp4_is_that_of_transformers_for_every_code_and_exponent(device, dtype):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.arange(256, dtype=torch.uint8).view(16, 16).expand(3, 85, 16, 16).contiguous()
    scales = torch.arange(255, dtype=torch.uint8).view(3, 85, 1).expand(3, 85, 16).contiguous()  # 255 is no number
    expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    assert_decodes(Mxfp4((3, 512, 85), transposed=True), [blocks, scales], expected, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "block"), [((256, 128), (128, 128)), ((3, 50, 70), (16, 32))])
def test_fp8_is_that_of_transformers(device, shape, block, dtype):
    stored, expected = pack_fp8(weights(*shape, dtype=dtype), block, dtype)
    assert_decodes(BlockFp8(shape, block, dtype), [stored[""], stored["_scale_inv"]], expected, device)


def test_every_fp8_code_is_that_of_torch(device):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    assert_decodes(BlockFp8((2, 128)), [codes, torch.ones(1)], codes.view(torch.float8_e4m3fn).float(), device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("shape", "group"), [((43, 96), 32), ((43, 77), None)])
def test_int4_is_that_of_compressed_tensors(device, shape, group, symmetric, dtype):
    stored, expected = pack_int4(weights(*shape, dtype=dtype), group, symmetric)
    tensors = [stored[suffix] for suffix in ("_packed", "_scale", "_zero_point") if suffix in stored]
    assert_decodes(PackedInt4(shape, group or shape[1], dtype, symmetric), tensors, expected, device)


@pytest.mark.parametrize("encoding", FUSED, ids=lambda encoding: encoding.name)
def test_one_compilation_decodes_any_bytes_as_eager_code_does(device, encoding, warnings_logged):
    expected = torch.empty(encoding.shape, dtype=torch.bfloat16, device=device)
    # Both in one buffer, and then in tensors of their own.
    buffer = torch.cat([noise(encoding, device), torch.zeros(expected.nbytes, dtype=torch.uint8, device=device)])
    packed, out = buffer[: encoding.nbytes], buffer[encoding.nbytes :].view(torch.bfloat16).view(encoding.shape)
    encoding.decode(packed, expected)
    encoding.decode(packed, out, compiled=True)
    assert_equal(out, expected)
    parameter = torch.nn.Parameter(torch.zeros_like(expected))
    with torch.compiler.set_stance("fail_on_recompile"):
        encoding.decode(packed.clone(), parameter, compiled=True)
    assert_equal(parameter, expected)
    assert not warnings_logged()


def test_each_shape_gets_a_kernel_of_its_own(monkeypatch, warnings_logged):
    inputs_of_graphs = []
    monkeypatch.setattr("framework.model.compiler._GRAPH_LIMIT", 1)

    def backend(graph, given):
        inputs_of_graphs.append(given)
        return graph

    monkeypatch.setattr("framework.model.compiler._backend", lambda tuned, saving: backend)
    for rows in (2, 3, 5):
        encoding = Mxfp4((rows, 32))
        encoding.decode(noise(encoding, "cpu"), torch.empty(rows, 32), compiled=True)
    assert [len(inputs) for inputs in inputs_of_graphs] == [3, 3, 3]  # the tensors, and no size that may vary
    assert not warnings_logged()


class Operations(TorchDispatchMode):
    """Notes how many bytes each operation has returned, unless it gave a view or wrote in place."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view and not function._schema.is_mutable:
            self.sizes.append(result.nbytes)
        return result


def operations_of(encoding):
    """Decodes on the meta device, where reading a value on the host is an error."""
    packed = torch.empty(encoding.nbytes, dtype=torch.uint8, device="meta")
    out = torch.empty(encoding.shape, device="meta")
    with Operations() as operations:
        encoding.decode(packed, out)
    return operations.sizes


@pytest.mark.parametrize("kind", [Bnb4Bit, Mxfp4, BlockFp8, PackedInt4])
def test_eager_work_is_divided_by_size_and_not_by_expert(monkeypatch, kind):
    monkeypatch.setattr(matrices, "_CHUNK", 1 << 16)
    assert len(operations_of(kind((16, 32, 128), parts=2))) <= len(operations_of(kind((2, 32, 128), parts=2)))
    assert max(operations_of(kind((2, 512, 512)))) <= 8 << 16


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("encoding", FUSED, ids=lambda encoding: encoding.name)
def test_decoding_never_waits_for_the_gpu(encoding, compiled):
    packed, out = noise(encoding, "cuda"), torch.empty(encoding.shape, dtype=torch.bfloat16, device="cuda")
    encoding.decode(packed, out, compiled)
    torch.cuda.set_sync_debug_mode("error")
    try:
        encoding.decode(packed, out, compiled)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "encoding",
    [
        Bnb4Bit((8, 2048, 2048), parts=2),
        Mxfp4((8, 2880, 2880), transposed=True),
        BlockFp8((8, 2048, 2048), parts=2),
        PackedInt4((8, 2048, 2048), parts=2),
    ],
    ids=lambda encoding: encoding.name,
)
def test_a_fused_decoder_has_no_large_temporary(encoding, warnings_logged):
    packed, out = noise(encoding, "cuda"), torch.empty(encoding.shape, dtype=torch.bfloat16, device="cuda")
    encoding.decode(packed, out, compiled=True)
    torch.cuda.reset_peak_memory_stats()
    encoding.decode(packed, out, compiled=True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < out.nbytes / 8
    assert not warnings_logged()
