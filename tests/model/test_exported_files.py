"""An export's config and tokenizer mean the same to transformers 4 and 5."""

import copy
import json
import math
from types import SimpleNamespace

import pytest
import transformers

from framework.model.hf.config_file import write_config
from framework.model.hf.vocabulary.tokenizer import pretrained_tokenizer
from framework.model.hf.vocabulary.tokenizer_files import write_tokenizer
from tests.data.support import CHATML, STOP, tokenizer_with

LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONG = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
GEMMA = {"rope_theta": 3e5, "rope_local_base_freq": 2e4, "rope_scaling": LINEAR}


def written(config, folder, stop_tokens=()):
    write_config(SimpleNamespace(config=config), stop_tokens, folder / "config.json")
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("kind", "as_in_version_4"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": None, "torch_dtype": "bfloat16"}),
        ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN, "max_position_embeddings": 2048}),
        ("phi", {"rope_theta": 2e4, "partial_rotary_factor": 0.25}),
        ("phi3", {"rope_theta": 2e4, "rope_scaling": LONG}),
        ("gpt_neox", {"rotary_emb_base": 5e4, "rotary_pct": 0.5}),
        ("gemma3_text", GEMMA),
        ("gemma3", {"text_config": GEMMA}),
        ("modernbert-decoder", {"global_rope_theta": 3e5, "local_rope_theta": 2e4}),
        ("mamba2", {"time_step_limit": [0.0, math.inf]}),
        ("granitemoehybrid", {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}),
    ],
)
def test_the_config_has_the_keys_of_version_4_and_reads_back_unchanged(
    tmp_path, warnings_logged, kind, as_in_version_4
):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(as_in_version_4))
    values, wanted = written(config, tmp_path), as_in_version_4.get("text_config", as_in_version_4)
    assert {key: values.get("text_config", values)[key] for key in wanted} == wanted
    read = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config().to_dict()
    before = json.loads(json.dumps(config.get_text_config().to_dict()))
    keys = before.keys() - {"architectures", "_name_or_path", "id2label"}
    assert {key: json.loads(json.dumps(read[key])) for key in keys} == {key: before[key] for key in keys}
    assert not warnings_logged()


def test_keys_that_version_5_would_read_otherwise_are_left_out_with_a_warning(tmp_path, warnings_logged):
    class Doubling(transformers.LlamaConfig):
        def convert_rope_params_to_dict(self, **kwargs):
            if "rope_theta" in kwargs:
                self.rope_parameters["rope_theta"] = 2 * kwargs.pop("rope_theta")
            return super().convert_rope_params_to_dict(**kwargs)

    assert "rope_theta" not in written(Doubling(), tmp_path)
    assert "transformers 4" in warnings_logged()[0]


@pytest.mark.parametrize("tied", [False, True])
def test_a_nested_text_config_says_whether_the_embeddings_are_tied(tmp_path, tied):
    values = written(transformers.Qwen2VLConfig(tie_word_embeddings=tied), tmp_path)
    assert values["text_config"]["tie_word_embeddings"] == tied
    assert transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings == tied


def test_stop_tokens_reach_a_nested_text_config(tmp_path):
    values = written(transformers.Gemma3Config(), tmp_path, [106])
    assert (values["eos_token_id"], values["text_config"]["eos_token_id"]) == ([106], [1, 106])


@pytest.mark.parametrize(("listed", "named"), [(["<|start|>"], {}), ([], {"image_token": "<|stop|>"})])
def test_the_tokenizer_has_the_settings_of_version_4_and_reads_back_unchanged(tmp_path, listed, named):
    first = tokenizer_with(CHATML)
    first.add_special_tokens({"extra_special_tokens": listed})
    first.save_pretrained(tmp_path / "base")
    path = tmp_path / "base/tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    before = pretrained_tokenizer(str(tmp_path / "base"))
    write_tokenizer(before, tmp_path / "model")

    settings = json.loads((tmp_path / "model/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings.get("additional_special_tokens", []) == listed
    assert settings.get("extra_special_tokens", {}) == named
    assert settings["added_tokens_decoder"][str(STOP)]["special"]
    assert (settings["add_bos_token"], settings["add_eos_token"]) == (True, False)
    after = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert after.backend_tokenizer.to_str() == before.backend_tokenizer.to_str()
    assert (after.special_tokens_map, after.extra_special_tokens) == (before.special_tokens_map, listed)
