"""`model.revision` and `model.config` reach training and every export, and an encoder gets advice that works."""

import json
import math
import shutil

import huggingface_hub.constants
import pytest
import torch
import transformers

from framework import Trainer
from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from framework.model.config import ModelConfig
from framework.model.hf.overrides import overridden
from framework.model.hf.source import open_model
from tests.support.adapters import Variant, word_tokenizer
from tests.support.jobs import tiny_config, tiny_model
from tests.support.launching import assert_same_tensors, metrics, run_here
from tests.support.lora import LOAD, assert_run_matches
from tests.support.preferences import job_words

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


def test_a_revision_is_read_by_the_run_and_by_a_later_export(tmp_path, monkeypatch):
    job, repository = Variant(tokens="spare"), tmp_path / "hub/models--someone--model"
    words = job.words(tmp_path, "model.path=someone/model", "model.revision=v1")
    (repository / "refs").mkdir(parents=True)
    for name, commit in (("v1", "1" * 40), ("main", "2" * 40)):
        (repository / "refs" / name).write_text(commit)
    shutil.move(tmp_path / "base", repository / "snapshots" / ("1" * 40))
    tiny_model(hidden_size=16).save_pretrained(repository / "snapshots" / ("2" * 40))
    word_tokenizer(50).save_pretrained(repository / "snapshots" / ("2" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    run = run_here(words)
    assert_run_matches(job, run, 1e-5)
    assert len(transformers.AutoTokenizer.from_pretrained(run / "model")) == 131
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")
    for adapter in (run / "adapter", tmp_path / "offline-adapter"):
        assert json.loads((adapter / "adapter_config.json").read_text())["revision"] == "v1"
    with pytest.raises(HeadraceError, match="revision v2"):
        open_model(ModelConfig("someone/model", revision="v2"), torch.float32)


def test_rope_scaling_trains_as_in_transformers_and_is_exported(tmp_path):
    shape = {"max_position_embeddings": 32, "initializer_range": 0.2}
    keys = [f"model.config.rope_parameters.{key}={value}" for key, value in YARN.items()]
    words = Variant(options=None, changes=shape | {"rope_theta": 500.0}).words(tmp_path, *keys)
    run = run_here(words)
    scaled = Variant(options=None, changes=shape | {"rope_parameters": YARN | {"rope_theta": 500.0}})
    assert_run_matches(scaled, run, 1e-5, [LOAD(export_checkpoint(run, tmp_path / "offline"))])
    with pytest.raises(HeadraceError, match="holds another run"):
        run_here([*words, "model.config.rope_parameters.beta_fast=16.0"])


@pytest.mark.slow
def test_a_reference_with_the_models_path_has_its_changes(tmp_path):
    words = job_words(
        tmp_path, "dpo", {"reference": tmp_path / "base"}, "model.config.hidden_act=tanh", "data.eval=null"
    )
    assert metrics(run_here(words))[0]["loss"] == pytest.approx(math.log(2), rel=1e-6)


def gemma():
    return transformers.AutoConfig.for_model("gemma3")


def test_the_names_of_transformers_4_and_a_familys_aliases_are_understood():
    config = overridden(tiny_config(), {"rope_theta": 7.0, "rope_scaling": {"type": "linear", "factor": 2.0}})
    assert config.rope_parameters == {"rope_theta": 7.0, "rope_type": "linear", "factor": 2.0}
    assert overridden(config, {"rope_scaling": None}).rope_parameters == {"rope_theta": 7.0, "rope_type": "default"}
    assert overridden(tiny_config("gpt2"), {"max_position_embeddings": 9}).n_positions == 9


def test_a_wrappers_text_config_is_reached_with_or_without_its_name():
    rope = {"full_attention": {"rope_type": "linear", "factor": 2.0}}
    changes = {"sliding_window": 9, "text_config": {"rope_parameters": rope}, "vision_config": {"patch_size": 7}}
    config, before = overridden(gemma(), changes), gemma().text_config.rope_parameters
    assert (config.text_config.sliding_window, config.vision_config.patch_size) == (9, 7)
    wanted = before | {"full_attention": before["full_attention"] | rope["full_attention"]}
    assert config.text_config.rope_parameters == wanted


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (tiny_config, {"atention_dropout": 0.1}, "nearest are attention_dropout"),
        (tiny_config, {"rope_parameters": {"factr": 2.0}}, "nearest are factor"),
        (tiny_config, {"rope_parameters": {"factor": 2.0}}, "no effect without a rope_type"),
        (tiny_config, {"rope_parameters": {"rope_type": "linear"}}, "transformers refuses.*factor"),
        (tiny_config, {"rope_parameters": {"rope_type": "yran", "factor": 2.0}}, "must be one of.*yarn"),
        (tiny_config, {"rope_parameters": "yarn"}, "has keys of its own"),
        (tiny_config, {"attention_dropout": "much"}, "transformers refuses.*attention_dropout"),
        (tiny_config, {"hidden_size": {"of": 1}}, "has no keys"),
        (tiny_config, {"dtype": "float16"}, r"train\.precision"),
        (lambda: tiny_config("qwen3"), {"sliding_window": 8}, "would have no effect"),
        (gemma, {"rope_parameters": {"factor": 2.0}}, "nearest are .*full_attention"),
        (gemma, {"text_config": {"slidng_window": 2}}, r"text_config\.slidng_window. The nearest are sliding_window"),
    ],
)
def test_a_change_that_would_not_work_is_refused(config, changes, message):
    with pytest.raises(HeadraceError, match=message):
        overridden(config(), changes)


@pytest.mark.parametrize(
    ("kind", "labels"), [("bert", None), ("bert", []), pytest.param("distilbert", None, marks=pytest.mark.slow)]
)
def test_an_encoder_is_sent_to_the_trainer(tmp_path, kind, labels):
    transformers.AutoConfig.for_model(kind, num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(HeadraceError, match=r"is an encoder.*Python Trainer"):
        open_model(ModelConfig(str(tmp_path)), torch.float32, labels)


@pytest.mark.slow
def test_the_trainer_does_train_an_encoder_on_padded_rows():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=30, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    model, ids = transformers.BertForSequenceClassification(config).train(), torch.tensor([[3, 4, 5], [6, 7, 0]])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": torch.tensor([1, 0])}
    first = model(**batch).loss.item()
    with Trainer(model, torch.optim.AdamW(model.parameters(), 1e-3), batch, device="cpu") as trainer:
        losses = [trainer.step(batch).loss for _ in range(2)]
    assert losses[0] == pytest.approx(first, rel=1e-5) and losses[1] < first
