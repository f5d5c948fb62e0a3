import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.model.config import ModelConfig
from framework.model.hf.conversion import StoredWeights, as_stored
from framework.model.hf.initialize import random_weights
from framework.model.hf.source import open_model, weight_files
from tests.support.jobs import tiny_model

CPU = torch.device("cpu")
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def load(folder, dtype=torch.float32):
    model = open_model(ModelConfig(str(folder)), dtype)
    names = [name for name, _ in model.named_parameters()]
    return model, dict(StoredWeights(model, weight_files(str(folder)))(names))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("architecture", "changes"), [("llama", {"rope_parameters": LLAMA3}), ("gemma2", {}), ("gpt2", {}), ("mixtral", {})]
)
def test_weights_and_buffers_are_those_of_from_pretrained(tmp_path, architecture, changes, dtype):
    tiny_model(architecture, **changes).save_pretrained(tmp_path, max_shard_size="20KB")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    model, values = load(tmp_path, dtype)
    weights = {name: values[name].to(weight.dtype) for name, weight in model.named_parameters()}
    torch.testing.assert_close(weights, dict(plain.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    stored = {key: tensor for file in weight_files(str(tmp_path)) for key, tensor in load_file(file).items()}
    torch.testing.assert_close(as_stored(model, values), stored, rtol=0, atol=0)


def test_what_a_model_keeps_in_fp32_stays_so(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.GPT2LMHeadModel, "_keep_in_fp32_modules_strict", ["wpe"])
    tiny_model("gpt2").save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    dtypes = {name: weight.dtype for name, weight in load(tmp_path, torch.bfloat16)[0].named_parameters()}
    assert dtypes == {name: weight.dtype for name, weight in plain.named_parameters()}
    assert set(dtypes.values()) == {torch.float32, torch.bfloat16}


@pytest.mark.parametrize(
    ("preset", "billions"),
    [
        ("qwen3_1_7b", 1.72),
        ("qwen3_4b", 4.02),
        ("qwen3_8b", 8.19),
        ("qwen3_14b", 14.77),
        ("qwen3_32b", 32.76),
        ("qwen3_30b_a3b", 30.53),
        ("qwen3_235b_a22b", 235.09),
        ("qwen3_5_9b", 8.95),
        ("qwen3_5_35b_a3b", 34.66),
        ("gpt_oss_20b", 20.91),
        ("gpt_oss_120b", 116.83),
        ("gemma3_12b", 11.77),
        ("llama3_1_8b", 8.03),
    ],
)
def test_presets_have_their_sizes_without_a_network(preset, billions):
    config = compose([f"model={preset}", "model.init=random", "data.train=x"]).model
    assert round(open_model(config, torch.bfloat16).num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize("init", ["null", "random"])
def test_a_presets_shape_is_never_applied_to_another_path(tmp_path, init):
    tiny_model().save_pretrained(tmp_path)
    config = compose(["model=qwen3_4b", f"model.path={tmp_path}", f"model.init={init}", "data.train=x"]).model
    assert config.pretrained == (init == "null")
    assert open_model(config, torch.float32).config.hidden_size == 32


@pytest.mark.parametrize(
    ("word", "message"),
    [("num_hiden_layers=2", r"Did you mean model\.shape\.num_hidden_layers"), ("num_attention_heads=5", "multiple")],
)
def test_a_bad_shape_is_refused_with_the_cause(word, message):
    with pytest.raises(HeadraceError, match=message):
        open_model(compose(["model=tiny", "data.train=x", f"model.shape.{word}"]).model, torch.float32)


def test_random_weights_follow_the_models_initialiser_and_the_seed(tmp_path):
    plain = tiny_model("gpt2", n_embd=128)
    plain.save_pretrained(tmp_path)
    model, _ = load(tmp_path)
    for name, theirs in plain.named_parameters():
        ours, again, other = (dict(random_weights(model, seed, CPU, [name]))[name] for seed in (0, 0, 1))
        assert (ours.mean().item(), ours.std().item()) == pytest.approx(
            (theirs.mean().item(), theirs.std().item()), abs=1e-3
        )
        assert torch.equal(ours, again)
        assert torch.equal(ours, other) == (ours.ndim == 1)


def _drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {key: value for key, value in tensors.items() if key != "model.norm.weight"}, folder / "model.safetensors"
    )


def _change_config(**changes):
    return lambda at: (at / "config.json").write_text(
        json.dumps(json.loads((at / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_drop_a_tensor, r"lacks model\.norm\.weight"),
        (_change_config(intermediate_size=40), "is stored with shape"),
        (_change_config(tie_word_embeddings=True), "stored values differ"),
        (_change_config(quantization_config={"quant_method": "awq"}), "quantized"),
        (_change_config(is_causal=False), "attend to later ones"),
        (_change_config(model_type="bert"), "attend to later ones"),
        (_change_config(model_type="nonesuch"), "Cannot build"),
        (lambda at: (at / "config.json").unlink(), r"has no config\.json"),
        (lambda at: (at / "model.safetensors").write_bytes((at / "model.safetensors").read_bytes()[:-9]), "damaged"),
        (lambda at: (at / "model.safetensors").rename(at / "pytorch_model.bin"), "Pickled weights are never opened"),
    ],
)
def test_a_bad_model_folder_is_refused_with_the_cause(tmp_path, damage, message):
    tiny_model().save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(HeadraceError, match=message):
        load(tmp_path)
