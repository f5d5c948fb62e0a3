"""Reads checkpoints as each format's library writes them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from framework.model.config import ModelConfig
from framework.model.hf.config_file import write_config
from framework.model.hf.conversion import StoredWeights, as_stored
from framework.model.hf.source import open_model, skeleton, weight_files
from tests.support.jobs import tiny_config, tiny_model
from tests.support.quantized import (
    FORMATS,
    RECIPES,
    bitsandbytes,
    bnb_format,
    fp8_format,
    int4_format,
    pack_fp8,
    pack_int4,
    quantizable_model,
    save_quantized,
)


def opened(folder, dtype=torch.float32):
    model = open_model(ModelConfig(str(folder)), dtype)
    return model, StoredWeights(model, weight_files(str(folder)))


def values_of(model, stored):
    return dict(stored([name for name, _ in model.named_parameters()]))


def assert_reads(folder, expected, dtype=torch.float32):
    model, stored = opened(folder, dtype)
    values = values_of(model, stored)
    torch.testing.assert_close(values, {name: expected[name] for name, _ in model.named_parameters()}, rtol=0, atol=0)
    assert stored.encodings
    for name, encoding in stored.encodings.items():
        out = torch.empty(encoding.shape, dtype=dtype)
        encoding.decode(stored.packed(name), out)
        assert torch.equal(out, expected[name])
    return stored


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", FORMATS)
def test_a_mixture_reads_as_its_library_decodes_it(tmp_path, format, dtype):
    model = quantizable_model(format, "qwen3_moe", num_hidden_layers=1, num_experts=11).to(dtype)
    stored = assert_reads(tmp_path, save_quantized(model, format, tmp_path), dtype)
    assert stored.quantization == format.partition("-")[0]
    attention = set() if format == "mxfp4" else {f"self_attn.{letter}_proj.weight" for letter in "qkvo"}
    names = {name.removeprefix("model.layers.0.") for name in stored.encodings}
    assert names == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj", *attention}
    assert not list(stored.unused())


@pytest.mark.parametrize(
    "format",
    [
        bnb_format("fp4", double=True, block=128),
        bnb_format(storage=torch.bfloat16),
        fp8_format((20, 24), scale_dtype=torch.bfloat16),
    ],
)
def test_experts_that_no_block_divides_keep_their_own_scales(tmp_path, format):
    model = tiny_model("mixtral", num_hidden_layers=1, intermediate_size=27, hidden_size=36)
    assert_reads(tmp_path, save_quantized(model, format, tmp_path))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_what_transformers_saves_with_bitsandbytes_is_read(tmp_path, architecture):
    library = bitsandbytes()
    tiny_model(architecture, num_hidden_layers=1).save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "packed", max_shard_size="8KB")
    expected = dict(theirs.named_parameters())
    for name, weight in expected.items():
        if isinstance(weight, library.nn.Params4bit):
            values = library.functional.dequantize_4bit(weight.data, weight.quant_state)
            expected[name] = values.T if architecture == "gpt2" else values
    assert_reads(tmp_path / "packed", expected)


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "int4-asymmetric"])
def test_transformers_reads_the_same_weights_from_the_folder(tmp_path, format):
    save_quantized(quantizable_model(format, num_hidden_layers=1).bfloat16(), format, tmp_path)
    config = {
        "mxfp4": lambda: transformers.Mxfp4Config(dequantize=True),
        "fp8": lambda: transformers.FineGrainedFP8Config(dequantize=True),
        "int4-asymmetric": lambda: transformers.CompressedTensorsConfig(dequantize=True),
    }[format]()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert_reads(tmp_path, theirs.state_dict(), torch.bfloat16)


@pytest.mark.parametrize("stored_transposed", [False, True])
def test_experts_that_are_stored_fused_are_transposed_if_transformers_would(tmp_path, stored_transposed):
    text = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "moe_intermediate_size": 24}
    text |= {"num_experts": 3, "num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"out_hidden_size": 32})
    fp8 = fp8_format((16, 8))

    def pack(weight):
        return fp8.pack(weight.mT if stored_transposed else weight)

    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    expected = save_quantized(model, fp8._replace(pack=pack, keys=r"experts\.\w+_proj$"), tmp_path)
    stored = assert_reads(tmp_path, expected)
    assert [encoding.transposed for encoding in stored.encodings.values()] == [stored_transposed] * 2


def test_layers_may_differ_in_their_int4_scheme(tmp_path):
    def pack(weight):
        return pack_int4(weight, group=8, symmetric=False) if len(weight) == 48 else pack_int4(weight)

    config = int4_format().config
    config["config_groups"]["other"] = int4_format(8, symmetric=False).config["config_groups"]["group_0"]
    expected = save_quantized(tiny_model(), int4_format()._replace(pack=pack, config=config), tmp_path)
    assert {encoding.group for encoding in assert_reads(tmp_path, expected).encodings.values()} == {8, 16}


def test_the_published_bytes_are_only_concatenated(tmp_path):
    save_quantized(tiny_model("qwen3_moe", num_hidden_layers=1), "fp8", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    keys = [f"model.layers.0.mlp.experts.{expert}.{part}_proj.weight" for expert in range(4) for part in ("gate", "up")]
    published = [tensors[key + suffix].flatten().view(torch.uint8) for suffix in ("", "_scale_inv") for key in keys]
    assert torch.equal(opened(tmp_path)[1].packed("model.layers.0.mlp.experts.gate_up_proj"), torch.cat(published))


@pytest.mark.parametrize("format", ["nf4-double", "mxfp4", "fp8", "int4"])
def test_the_decoded_weights_export_as_a_plain_bf16_model(tmp_path, format):
    model = quantizable_model(format, "qwen3_moe", num_hidden_layers=1).bfloat16()
    expected = save_quantized(model, format, tmp_path / "packed")
    ours, stored = opened(tmp_path / "packed", torch.bfloat16)
    exported = {key: value.contiguous().clone() for key, value in as_stored(ours, values_of(ours, stored)).items()}
    save_file(exported, tmp_path / "model.safetensors", {"format": "pt"})
    write_config(ours, [], tmp_path / "config.json")
    assert "quantization" not in (tmp_path / "config.json").read_text()
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(theirs.state_dict(), expected, rtol=0, atol=0)


def test_a_quantized_weight_that_the_model_does_not_load_is_copied_decoded(tmp_path):
    save_quantized(tiny_model(num_hidden_layers=1), "fp8", tmp_path)
    tensors, decoded = pack_fp8(torch.randn(16, 32).bfloat16())
    drafting = {f"mtp.fc.weight{suffix}": tensor for suffix, tensor in tensors.items()}
    save_file(load_file(tmp_path / "model.safetensors") | drafting, tmp_path / "more.safetensors")
    (tmp_path / "more.safetensors").replace(tmp_path / "model.safetensors")
    torch.testing.assert_close(dict(opened(tmp_path)[1].unused()), {"mtp.fc.weight": decoded}, rtol=0, atol=0)


def test_the_first_columns_of_a_quantized_head_are_decoded(tmp_path):
    expected = save_quantized(tiny_model(num_hidden_layers=1), RECIPES["nf4"]._replace(keys="lm_head"), tmp_path)
    assert torch.equal(opened(tmp_path)[1].first_columns("lm_head.weight", 5), expected["lm_head.weight"][:, :5])


@pytest.mark.parametrize("format", ["nf4", "mxfp4", "fp8", "int4"])
def test_a_quantization_config_over_plain_tensors_changes_nothing(tmp_path, format):
    plain = quantizable_model(format, num_hidden_layers=1)
    plain.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": RECIPES[format].config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, stored = opened(tmp_path)
    assert (stored.encodings, stored.quantization) == ({}, None)
    torch.testing.assert_close(values_of(model, stored), dict(plain.named_parameters()), rtol=0, atol=0)


def test_the_skeleton_leaves_the_callers_config_as_it_was():
    config = tiny_config(quantization_config=transformers.FineGrainedFP8Config())
    assert not hasattr(skeleton(config, torch.float32).config, "quantization_config")
    assert config.quantization_config
