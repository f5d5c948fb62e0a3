"""`lora.adapter` goes on from a peft folder as peft does, or says why it cannot."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from tests.model.test_lora_variants import ALL_AT_ONCE, CASES, IDS, assert_exports_agree, load_adapter
from tests.support import preferences, scoring
from tests.support.adapters import Variant
from tests.support.launching import ROOT, assert_same_tensors, figures, metrics, run_here, run_on, stored
from tests.support.lora import LOAD, assert_run_matches

RICH = {"use_dora": True, "use_rslora": True, "modules_to_save": ["norm"], "trainable_token_indices": [90, 7]}


@dataclass(frozen=True)
class GoingOn(Variant):
    folder: str = ""

    def model(self):
        return peft.PeftModel.from_pretrained(self.base(), self.folder, is_trainable=True)


def saved_by_peft(folder, job=None, **options):
    """Saves an adapter that has moved from its start. Returns the keys of a run that goes on from it."""
    job = job or Variant()
    settings = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "up_proj"]} | options
    model = peft.get_peft_model(job.base(), peft.LoraConfig(**settings))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder / "first")
    return job.words(folder, "lora.rank=null", "lora.alpha=null", f"lora.adapter={folder}/first")


def opened(words):
    return prepare(compose(words), Target(False, 1, None))


@pytest.mark.parametrize(("tied", "ranks"), [(False, 1), pytest.param(True, 2, marks=pytest.mark.slow)])
def test_it_trains_on_as_peft_does(on_ranks, device, tmp_path, tied, ranks):
    job, run = GoingOn(tied=tied, folder=str(tmp_path / "first")), tmp_path / "run"
    on_ranks(ranks, device, run_on, saved_by_peft(tmp_path, job, **RICH))
    assert_run_matches(job, run, 1e-5, [load_adapter(run / "adapter")])
    shutil.rmtree(tmp_path / "first")  # the checkpoint has all of it
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")
    assert_same_tensors(tmp_path / "offline-adapter", run / "adapter")


def test_modules_that_an_older_peft_saved_by_the_end_of_their_names_train_on(tmp_path):
    words = saved_by_peft(tmp_path, modules_to_save=["norm", "input_layernorm"])
    file = tmp_path / "first/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"modules_to_save": ["norm"]}))
    trained = [name for name, weight in opened(words).chain.parameters.items() if weight.requires_grad]
    assert {"model.norm.weight", "model.layers.0.input_layernorm.weight"} < set(trained)


EXPERTS = Variant("qwen3_moe", keys=("lora.experts=true", "lora.targets=[q_proj]"))
OTHERS = [CASES[name] for name in ("tied head", "grown head in full", "spare rows", "transposed dora")]


@pytest.mark.slow
@pytest.mark.parametrize("job", [ALL_AT_ONCE, EXPERTS, *OTHERS])
def test_a_runs_own_adapter_needs_no_other_key(tmp_path, job):
    words = job.words(tmp_path, "train.steps=1", "data.eval=null", "checkpoint.keep=0")
    first = run_here(words)
    words = [word for word in words if not word.startswith(("lora.", "model.add_tokens"))]
    still = run_here([*words, f"lora.adapter={first}/adapter", "optimizer.lr=1e-30", f"output_dir={tmp_path}/still"])
    assert_same_tensors(still / "model", first / "model")
    for name in ("adapter_config.json", *["tokenizer.json"] * bool(job.tokens)):
        assert json.loads((still / "adapter" / name).read_text()) == json.loads((first / "adapter" / name).read_text())


@pytest.mark.slow
def test_a_reward_models_head_goes_on_too(tmp_path):
    words = scoring.ScoringJob("reward", lora=True).saved(tmp_path)
    first = run_here(words)
    still = run_here([*words, f"lora.adapter={first}/adapter", "optimizer.lr=1e-30", f"output_dir={tmp_path}/still"])
    assert_same_tensors(still / "model", first / "model")


@pytest.mark.slow
def test_it_resumes_only_with_the_same_adapter_and_keeps_its_frozen_parts(tmp_path):
    words = [*saved_by_peft(tmp_path, **RICH), "train.freeze=[layers.0,model.norm,embed_tokens]"]
    unbroken = run_here([*words, f"output_dir={tmp_path}/unbroken"])
    run = run_here([*words, "train.steps=1"])
    run_here(["train.steps=null"], run / "config.yaml")
    assert_same_tensors(run / "adapter", unbroken / "adapter")
    assert_exports_agree(run, LOAD(tmp_path / "base")(IDS).logits)
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")
    assert_same_tensors(tmp_path / "offline-adapter", run / "adapter")

    file = tmp_path / "first/adapter_model.safetensors"
    save_file({key: 2 * value for key, value in load_file(file).items()}, file)
    with pytest.raises(HeadraceError, match=r"lora\.adapter has other weights"):
        run_here(words)
    with pytest.raises(HeadraceError, match="has changed"):
        export_checkpoint(run, tmp_path / "again")


@pytest.mark.slow
def test_dpos_reference_has_the_first_adapter(tmp_path):
    words = preferences.job_words(tmp_path, "dpo", {}, "lora.rank=4")
    first = run_here(words)
    words += [f"lora.adapter={first}/adapter"]
    implied = run_here([*words, f"output_dir={tmp_path}/implied"])
    named = run_here([*words, f"objective.reference={first}/model", f"output_dir={tmp_path}/named"])
    losses = [[line.get("loss") or line["eval_loss"] for line in metrics(run)] for run in (implied, named)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return folder, saved_by_peft(folder)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("lora.rank=8", r"lora\.rank is 8, but the adapter .* has 3"),
        ("lora.alpha=8", r"Leave lora\.alpha out"),
        ("lora.dora=true", r"Leave lora\.dora out"),
        ("lora.targets=all-linear", r"Leave lora\.targets out"),
        ("lora.train=[q_proj]", "which has an adapter"),
        ("model.init=random", "needs the pretrained model"),
        ("model.config.intermediate_size=64", "is for another model"),
        ("model.config.num_hidden_layers=1", "has no place"),
    ],
)
def test_a_conflict_is_refused(plain, word, message):
    with pytest.raises(HeadraceError, match=message):
        opened([*plain[1], word])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rank_pattern": {"q_proj": 2}}, "sets rank_pattern"),
        ({"bias": "all"}, "sets bias"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"peft_type": "IA3"}, "only LORA"),
        ({"r": "3"}, "as numbers"),
        ({"modules_to_save": 3}, "list of names"),
        ({"use_dora": True}, "lacks .*lora_magnitude_vector"),
        (None, "Pickled weights are never opened"),
    ],
)
def test_an_adapter_of_another_kind_is_refused(plain, tmp_path, change, message):
    folder = shutil.copytree(plain[0] / "first", tmp_path / "other")
    settings = folder / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | (change or {})), "utf-16")
    if change is None:
        (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(HeadraceError, match=message):
        opened([*plain[1], f"lora.adapter={folder}"])


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_an_adapter_that_has_untied_the_tables_is_refused(tmp_path):
    with pytest.raises(HeadraceError, match=r"has untied model\.embed_tokens\.weight and lm_head\.weight"):
        opened(saved_by_peft(tmp_path, Variant(tied=True), modules_to_save=["lm_head"]))


def test_a_stored_run_with_tokens_and_a_first_adapter_is_exported_and_resumes(tmp_path, monkeypatch):
    """The folder holds step 2 of 4, and what the run ends with. Never change it."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/checkpoint/format_1_tokens", tmp_path / "copy"))
    exported = export_checkpoint(Path("run"), None)
    assert_same_tensors(exported, run_here(["train.steps=2"], Path("recipe.yaml")) / "model")
    run = run_here([], Path("recipe.yaml"))
    assert figures(run) == pytest.approx(json.loads(Path("unbroken.json").read_text()), rel=1e-4)
    torch.testing.assert_close(stored(run / "model"), load_file("unbroken.safetensors"), rtol=0, atol=1e-4)
