"""`headrace export` writes what the run itself would have."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers

from framework import Trainer
from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from tests.checkpoint.test_resume import flip, run_in
from tests.support.jobs import VOCABULARY, Job, tiny_config, tiny_model
from tests.support.launching import assert_same_tensors, base_job, run_here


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
    assert_same_tensors(folder, Path("model"))
    assert (folder / "config.json").read_text() == Path("model/config.json").read_text()
    assert_same_tensors(Path("model-step-3-adapter"), Path("adapter"))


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


class Subclassed(transformers.LlamaForCausalLM):
    pass


def encoder_with_a_pooler():
    """The loss never reaches the pooler, which an export needs all the same."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))


IDS = torch.arange(3, 27).view(4, 6)
TRAINED = {
    "experts": (lambda: tiny_model("mixtral"), {"precision": "bf16"}),
    "tied": (lambda: Subclassed(tiny_config(tie_word_embeddings=True)), {}),
    "encoder": (encoder_with_a_pooler, {"loss": lambda output, _: output.last_hidden_state[..., 0].square().mean()}),
}


def trainer_of(model, **options):
    batch = {"input_ids": IDS, "labels": IDS}
    return Trainer(model, torch.optim.AdamW(model.parameters()), batch, device="cpu", **options), batch


def save_and_export(world, case, folder):
    torch.manual_seed(0)
    make, options = TRAINED[case]
    trainer, batch = trainer_of(make(), replicas=world.size, **options)
    with trainer:
        trainer.step(batch)
        trainer.save(folder / "run")
        trainer.export(folder / "own")


@pytest.mark.parametrize(("case", "ranks"), [("experts", 2), ("tied", 1), ("encoder", 2)])
def test_a_trainers_checkpoint_gives_the_trainers_own_export(on_ranks, tmp_path, case, ranks):
    on_ranks(ranks, torch.device("cpu"), save_and_export, case, tmp_path)
    folder = export_checkpoint(tmp_path / "run", None)
    assert folder == tmp_path / "run/model-step-1"
    assert_same_tensors(folder, tmp_path / "own")
    kind = transformers.AutoModel if case == "encoder" else transformers.AutoModelForCausalLM
    assert not any(kind.from_pretrained(folder, output_loading_info=True)[1].values())


def test_a_trainers_last_save_is_exported_after_a_roll_back(tmp_path):
    trainer, batch = trainer_of(tiny_model())
    with trainer:
        first = trainer.save(tmp_path)
        for steps in (2, 1):
            trainer.load(first)
            for _ in range(steps):
                trainer.step(batch)
            trainer.save(tmp_path)
    assert export_checkpoint(tmp_path, None).name == "model-step-1"


def test_a_model_that_its_config_does_not_describe_is_refused(tmp_path):
    model = tiny_model()
    model.lm_head = torch.nn.Linear(32, VOCABULARY)
    with trainer_of(model)[0] as trainer:
        trainer.save(tmp_path)
    with pytest.raises(HeadraceError, match=r"differs in lm_head\.bias"):
        export_checkpoint(tmp_path, None)
