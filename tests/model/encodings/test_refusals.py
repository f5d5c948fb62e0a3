"""An unknown or damaged checkpoint is refused, by name, when it is opened."""

import copy
import functools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import core_model_loading as loading

from framework.errors import HeadraceError
from framework.model.hf.source import skeleton
from tests.model.encodings.test_checkpoints import opened
from tests.support.jobs import tiny_config, tiny_model
from tests.support.quantized import RECIPES, pack_bnb, quantizable_model, save_quantized

QUERY = "model.layers.0.self_attn.q_proj.weight"
EXPERT = "model.layers.0.mlp.experts.3.up_proj.weight"
FUSED = "model.layers.0.mlp.experts.down_proj"
STATE = f"{QUERY}.quant_state.bitsandbytes__nf4"


def int4(group=(), **weights):
    config = copy.deepcopy(RECIPES["int4"].config)
    config["config_groups"]["group_0"].update(group)
    config["config_groups"]["group_0"]["weights"].update(weights)
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "gptq"}, "quantized by gptq"),
        ({"bits": 4}, "an unnamed method"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes in 8 bits"),
        ({"load_in_8bit": True}, "bitsandbytes in 8 bits"),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_block_size=None"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt=e5m2"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "activation_scheme=static"),
        ({"quant_method": "compressed-tensors"}, "no config_groups"),
        (int4() | {"format": "float-quantized"}, "format=float-quantized"),
        (int4() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (int4() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (int4() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (int4({"format": "nvfp4-pack-quantized"}), "nvfp4"),
        (int4({"input_activations": {"num_bits": 8}}), "input_activations"),
        (int4(num_bits=8), "num_bits=8"),
        (int4(type="float"), "type=float"),
        (int4(strategy="tensor"), "strategy=tensor"),
        (int4(actorder="group"), "actorder=group"),
        (int4(group_size=0), "group_size=0"),
    ],
)
def test_an_unknown_method_is_refused_by_name(config, message):
    with pytest.raises(HeadraceError, match=message):
        skeleton(tiny_config(quantization_config=config), torch.float32)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives the tensors and the config of a checkpoint in some format."""

    @functools.cache
    def files(format):
        folder = tmp_path_factory.mktemp(format)
        save_quantized(quantizable_model(format, "qwen3_moe", num_hidden_layers=1), format, folder)
        return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())

    return lambda format: tuple(dict(part) for part in files(format))


def assert_refused(folder, tensors, config, message):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(HeadraceError, match=message):
        opened(folder)


def drop(*starts):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if not key.startswith(starts)}


def change(key, function):
    return lambda tensors: tensors | {key: function(tensors.get(key))}


def as_bytes(text):
    return torch.tensor(list(text), dtype=torch.uint8)


def change_state(**changes):
    return change(STATE, lambda state: as_bytes(json.dumps(json.loads(bytes(state.tolist())) | changes).encode()))


def repack_expert(tensors):
    packed, _ = pack_bnb(torch.ones(16, 32), block=128)
    return tensors | {EXPERT + suffix: tensor for suffix, tensor in packed.items()}


@pytest.mark.parametrize(
    ("format", "damage", "message"),
    [
        ("nf4", drop(f"{QUERY}.absmax"), f"lacks {QUERY}.absmax"),
        ("nf4", drop(STATE), f"lacks {STATE}"),
        ("nf4", drop(f"{QUERY}."), rf"{QUERY} \(U8\), but they lack their scales"),
        ("nf4", change(QUERY, lambda codes: codes[1:]), rf"{QUERY} is stored with shape \[511, 1\]"),
        ("nf4", change(f"{QUERY}.absmax", torch.Tensor.half), "absmax is stored as F16"),
        ("nf4", change(f"{QUERY}.quant_map", torch.neg), "does not hold the levels of nf4"),
        ("nf4", change(f"{QUERY}.nested_absmax", lambda _: torch.ones(1)), "nested_absmax, for which its nf4"),
        ("nf4", change(STATE, lambda _: as_bytes(b"\x80\x04 no JSON")), f"{STATE} is unreadable"),
        ("nf4", change(STATE, lambda _: as_bytes(b"[]")), "holds no mapping"),
        ("nf4", change_state(blocksize=0), "its blocksize is 0"),
        ("nf4", change_state(quant_type="af4"), "its quant_type is 'af4'"),
        ("nf4", change_state(shape=None), "its shape is None"),
        ("nf4", change_state(shape=[16, 64]), r"shape \[16, 64\], but the config gives \[32, 32\]"),
        ("nf4", repack_expert, "differ in shape or in how they are quantized"),
        ("nf4-double", drop(f"{QUERY}.nested_quant_map"), "lacks .*nested_quant_map"),
        ("nf4-double", change_state(nested_offset="x"), "its nested_offset is 'x'"),
        ("mxfp4", drop(f"{FUSED}_scales"), f"lacks {FUSED}_scales"),
        ("mxfp4", drop(f"{FUSED}_blocks"), f"lacks {FUSED}_blocks"),
        ("mxfp4", change(f"{FUSED}_blocks", lambda blocks: blocks.flatten(2)), "_blocks is stored with shape"),
        ("mxfp4", change(f"{FUSED}_scales", lambda scales: scales.mT), "_scales is stored with shape"),
        ("fp8", drop(f"{EXPERT}_scale_inv"), f"lacks {EXPERT}_scale_inv"),
        ("fp8", drop(EXPERT), r"lacks a part of .*gate_up_proj: its projections have \[4, 3\] experts"),
        ("fp8", drop("model.layers.0.mlp.experts.3."), r"is stored with shape \[3, "),
        ("fp8", change(QUERY, torch.Tensor.bfloat16), f"{QUERY} is stored as BF16"),
        ("fp8", change(QUERY, lambda codes: codes.view(torch.float8_e5m2)), "is stored as F8_E5M2"),
        ("fp8", change(f"{QUERY}_scale_inv", lambda scales: scales[:1]), "_scale_inv is stored with shape"),
        ("fp8", lambda tensors: drop(EXPERT)(tensors) | {EXPERT: torch.ones(16, 32)}, f"plain ones, such as {EXPERT}"),
        ("int4", drop(f"{QUERY}_shape"), f"lacks {QUERY}_shape"),
        ("int4", change(f"{QUERY}_shape", torch.zeros_like), "which is no shape"),
        ("int4", change(f"{QUERY}_scale", lambda scales: scales[:, :1]), "_scale is stored with shape"),
        ("int4", change(f"{QUERY}_g_idx", lambda _: torch.arange(32)), "g_idx, but int4 with actorder"),
        ("int4-asymmetric", drop(f"{QUERY}_zero_point"), f"lacks {QUERY}_zero_point"),
    ],
)
def test_damage_is_refused_by_name(tmp_path, published, format, damage, message):
    tensors, config = published(format)
    assert_refused(tmp_path, damage(tensors), config, message)


@pytest.mark.parametrize("format", ["nf4", "mxfp4", "fp8", "int4"])
def test_quantized_tensors_need_the_config_of_their_method(tmp_path, published, format):
    tensors, config = published(format)
    del config["quantization_config"]
    assert_refused(tmp_path, tensors, config, "has quantized tensors, .* has no quantization_config")
    config["quantization_config"] = RECIPES["fp8" if format == "nf4" else "nf4"].config
    assert_refused(tmp_path, tensors, config, "has quantized tensors, .* are not those of")


def test_a_config_of_another_size_is_refused_on_opening(tmp_path, published):
    tensors, config = published("fp8")
    assert_refused(tmp_path, tensors, config | {"moe_intermediate_size": 32}, "experts.* but the config gives")


def test_a_rearrangement_that_would_cut_through_blocks_is_refused(tmp_path, monkeypatch):
    interleaving = loading.WeightConverter("q_proj.weight", "q_proj.weight", [loading.Interleave()])
    monkeypatch.setattr(
        "framework.model.hf.conversion.get_model_conversion_mapping", lambda model: [copy.deepcopy(interleaving)]
    )
    save_quantized(tiny_model(num_hidden_layers=1), "fp8", tmp_path)
    with pytest.raises(HeadraceError, match=rf"{QUERY} is stored in fp8, .*\(Interleave\)"):
        opened(tmp_path)


def test_packed_copies_of_a_tied_weight_must_agree(tmp_path):
    save_quantized(tiny_model(num_hidden_layers=1), RECIPES["fp8"]._replace(keys="lm_head|embed"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HeadraceError, match="stored values differ"):
        opened(tmp_path)[1].packed("model.embed_tokens.weight")
