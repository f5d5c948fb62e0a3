"""Checkpoints that hold more than a text model, and models that bring their own code."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.model.hf.source import skeleton
from tests.support.jobs import VOCABULARY, Job, tiny_config
from tests.support.launching import ROOT, base_job, run_here, run_on, stored, write_rows

_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# Their towers are larger than the text models.
_TOWERS = {
    "gemma3": {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2},
    "idefics3": {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2},
    # Its tower's three projections are stored as one tensor.
    "qianfan_ocr": {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2},
    "qwen3_5": {"hidden_size": 64, "intermediate_size": 256, "depth": 2, "num_heads": 2, "out_hidden_size": 32},
}


@pytest.mark.parametrize(
    ("kind", "ranks", "more"),
    [
        ("gemma3", 2, []),
        ("qwen3_5", 1, []),
        ("gemma3", 1, ["lora.rank=2"]),
        ("idefics3", 2, []),
        ("qianfan_ocr", 1, []),
    ],
)
def test_a_vision_language_checkpoint_trains_its_text_model_and_exports_whole(
    on_ranks, device, tmp_path, kind, ranks, more
):
    text = _TEXT | ({"linear_num_value_heads": 2, "linear_num_key_heads": 2} if kind == "qwen3_5" else {})
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=_TOWERS[kind])
    base, run = tmp_path / "base", tmp_path / "run/model"
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(base)
    save_file(stored(base) | {"mtp.fc.weight": torch.randn(3, 3)}, base / "model.safetensors")
    (base / "preprocessor_config.json").write_text('{"size": 7}')
    write_rows(tmp_path / "rows.jsonl", Job().data())
    words = (
        f"model.path={base} data.train={tmp_path}/rows.jsonl output_dir={run.parent} optimizer.lr=1e-2 swap=prefetch"
    )
    on_ranks(ranks, device, run_on, [*words.split(), "train.precision=fp32", "train.compile=false", *more])

    before, after = stored(base), stored(run)
    assert before.keys() == after.keys()
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    in_text = {key for key in before if any(part in key for part in ("language_model", "text_model", "lm_head"))}
    assert moved == {key for key in in_text if "_proj" in key or not more}
    assert (run / "preprocessor_config.json").read_text() == '{"size": 7}'
    assert not transformers.AutoModelForImageTextToText.from_pretrained(run, output_loading_info=True)[1][
        "missing_keys"
    ]


_OWN_CODE = """
import pathlib
import transformers

pathlib.Path("it ran").touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_asked_for_and_goes_into_the_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    words, _ = base_job(tmp_path)
    (tmp_path / "base/own.py").write_text(_OWN_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (tmp_path / "base/config.json").write_text(
        json.dumps(json.loads((tmp_path / "base/config.json").read_text()) | own)
    )
    with pytest.raises(HeadraceError, match=r"set model\.trust_remote_code=true"):
        run_here(words)
    assert not (tmp_path / "it ran").exists()
    folder = run_here([*words, "model.trust_remote_code=true"]) / "model"
    assert (folder / "own.py").read_text() == _OWN_CODE
    assert (
        type(transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)).__name__ == "OwnModel"
    )


def test_a_soft_cap_on_attention_is_not_dropped(monkeypatch):
    monkeypatch.setattr(transformers.Gemma2PreTrainedModel, "_supports_sdpa", True)  # as in some releases
    assert skeleton(tiny_config("gemma2"), torch.float32).config._attn_implementation == "eager"


def test_evaluating_on_a_held_out_share_leaves_the_run_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, _ = base_job(tmp_path, Job("gpt2", {"resid_pdrop": 0.1}))
    words += ["data.eval=null", "data.eval_fraction=0.25", "data.shuffle=true", "swap=prefetch"]
    rarely, often = (
        stored(
            run_on(World(torch.device("cpu")), [*words, f"train.eval_every={every}", f"output_dir={every}"]) / "model"
        )
        for every in (99, 1)
    )
    assert (tmp_path / "1/metrics.jsonl").read_text().count("eval_loss") == 3
    torch.testing.assert_close(rarely, often, rtol=0, atol=0)


@pytest.mark.parametrize(
    "kinds",
    [["qwen3_next", "gemma4_text"], pytest.param([], marks=pytest.mark.timeout(3600))],
    ids=["some", "all"],
)
@pytest.mark.slow
def test_the_sweep_over_architectures_finds_no_fault(kinds):
    sweep = subprocess.run(
        [sys.executable, ROOT / "benchmarks/architectures.py", *kinds], capture_output=True, text=True
    )
    assert sweep.returncode == 0, sweep.stderr
    assert sum(line.startswith("match") for line in sweep.stderr.splitlines()) >= (len(kinds) or 120)
