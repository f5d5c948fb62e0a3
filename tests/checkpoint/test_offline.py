"""`headrace export` writes what the run itself would have."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from tests.checkpoint.test_resume import flip, run_in
from tests.support.jobs import Job
from tests.support.launching import base_job, run_here, stored


@pytest.mark.parametrize(
    ("job", "more"),
    [
        (Job("mixtral"), "train.precision=bf16"),
        (Job(tied=True), "lora.rank=2"),
        (Job(), "train.freeze=[embed_tokens,layers.1.mlp]"),
        (Job(), "model.init=random lora.rank=2"),
    ],
    ids=["experts", "lora", "frozen", "random"],
)
def test_it_equals_the_runs_own_export(on_ranks, tmp_path, monkeypatch, job, more):
    monkeypatch.chdir(tmp_path)
    words = [*base_job(tmp_path, job)[0], "swap=prefetch", "parallel.data=2", *more.split()]
    on_ranks(2, torch.device("cpu"), run_in, str(tmp_path), words, 2)
    monkeypatch.chdir(tmp_path / "run")
    folder = export_checkpoint(Path("checkpoints/step-00000003"), None)
    assert folder == tmp_path / "run/model-step-3"
    torch.testing.assert_close(stored(folder), stored(Path("model")), rtol=0, atol=0)
    assert (folder / "config.json").read_text() == Path("model/config.json").read_text()
    torch.testing.assert_close(stored(Path("model-step-3-adapter")), stored(Path("adapter")), rtol=0, atol=0)


def test_a_full_fine_tune_needs_nothing_but_the_checkpoint(words):
    run_here([*words, "model.tokenizer=bytes"])
    shutil.rmtree("base")
    folder = export_checkpoint(Path("run"), Path("out"))
    assert not any(transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)[1].values())
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == "<|end of text|>"


def test_what_is_missing_or_damaged_is_named(words):
    with pytest.raises(HeadraceError, match="neither a checkpoint nor a run"):
        export_checkpoint(Path("base"), None)
    run_here([*words, "train.freeze=[wpe]"])
    Path("base").rename("away")
    with pytest.raises(HeadraceError, match="must come from the first model"):
        export_checkpoint(Path("run"), Path("out"))
    Path("away").rename("base")
    flip(Path("run/checkpoints/step-00000005/rank-00000.safetensors"))
    with pytest.raises(HeadraceError, match="step-00000005 is damaged"):
        export_checkpoint(Path("run"), Path("out"))
    assert not Path("out").exists()
