"""Each recipe in examples/, at toy size and with no network."""

import json
import runpy
import sys

import pytest
import torch
import transformers

from framework.job.compose import compose
from framework.model.hf.source import open_model
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from tests.support.jobs import tiny_model
from tests.support.launching import ROOT, metrics, run_here, stored
from tests.support.vision import save_vision_model

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def of(recipe, words):
        folder = run_here([*words.split(), f"output_dir={tmp_path / 'run'}"], EXAMPLES / recipe)
        losses = [line["loss"] for line in metrics(folder) if "loss" in line]
        assert losses[-1] < losses[0]
        return folder

    return of


@pytest.fixture
def base(tmp_path):
    """In place of the hub's chat model."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(tmp_path / "base")
    tiny_model(vocab_size=257, num_hidden_layers=1).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_chat_fine_tuning_learns_only_the_replies(run, base):
    folder = run("chat.yaml", f"model.path={base} train.epochs=2")
    assert all(0 < line["targets"] < line["tokens"] for line in metrics(folder))
    assert transformers.AutoTokenizer.from_pretrained(folder / "model").chat_template


def test_lora_changes_only_its_targets(run, base):
    folder, before = run("lora.yaml", f"model.path={base} train.epochs=2"), stored(base)
    changed = [name for name, weight in stored(folder / "model").items() if not torch.equal(weight, before[name])]
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert json.loads((folder / "adapter/adapter_config.json").read_text())["r"] == 16


def test_the_assistants_recipe_mixes_samples_and_keeps_its_best(run, base):
    toy = f"model.path={base} data.chat_template=null report.to=[] report.max_new_tokens=2 train.batch_size=16"
    folder = run("assistant.yaml", f"{toy} train.epochs=2")
    assert {"eval_loss/crafts", "eval_loss/chats", "samples"} < metrics(folder)[-1].keys()
    assert json.loads((folder / "run.json").read_text())["best"] == 5


def test_dpo_comes_to_prefer_the_chosen_replies_of_held_out_pairs(run, base):
    folder = run("dpo.yaml", f"model.path={base} optimizer.lr=1e-3 train.steps=3 train.eval_every=null")
    assert metrics(folder)[-1]["eval_accuracy"] > 0.8 and metrics(folder)[-1]["eval_margin"] > 0.1


def test_pretraining_packs_and_evaluates(run, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": f"Mill {at}."}) + "\n" for at in range(100)))
    shape = "vocab_size=257 hidden_size=32 intermediate_size=32 num_hidden_layers=1 head_dim=4 eos_token_id=256"
    toy = " ".join(f"model.shape.{word}" for word in f"{shape} bos_token_id=null".split())
    short = "data.seq_len=32 train.steps=3 train.batch_size=4 lr_schedule.warmup_steps=1"
    folder = run("pretrain.yaml", f"{toy} {short} model.tokenizer=bytes data.train={tmp_path / 'a.jsonl'}")
    _, first, *_, last = metrics(folder)
    assert first["tokens"] > 4 * 16 and last["eval_loss"] < first["loss"]


def test_a_custom_policy_is_found_beside_its_recipe(run):
    folder = run("custom_policy.yaml", "train.steps=2 data.seq_len=16")
    layout = json.loads(next(folder.glob("checkpoints/*/manifest.json")).read_text())["layout"]
    assert (layout["schedule"]["name"], layout["placements"][0]["kept"]) == ("plugins.in_rounds(size=2)", [2])


def test_the_demonstration_trains(tmp_path):
    first, second = metrics(run_here(["train.steps=2", "data.seq_len=16", f"output_dir={tmp_path}"]))
    assert second["loss"] < first["loss"]


def test_the_shapes_recipe_trains_on_its_drawings(run, tmp_path):
    runpy.run_path(str(EXAMPLES / "shapes.py"))["draw"](tmp_path, count=9)
    sizes = "size.longest_edge=16 max_image_size.longest_edge=16 image_seq_len=4"
    toy = " ".join(f"data.processor.{word}" for word in sizes.split())
    base = save_vision_model("idefics3", tmp_path / "base", num_hidden_layers=1)
    folder = run(
        "shapes.yaml", f"{toy} model.path={base} data.train={tmp_path / 'rows.jsonl'} train.batch_size=8 train.epochs=2"
    )
    for export in ("model", "adapter"):
        images = transformers.AutoProcessor.from_pretrained(folder / export).image_processor
        assert (images.do_image_splitting, images.size["longest_edge"]) == (False, 16)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_smolvlm_learns_the_shapes_names_and_its_export_gives_them_for_new_drawings(run, tmp_path):
    script = runpy.run_path(str(EXAMPLES / "shapes.py"))
    script["draw"](tmp_path)
    assert script["ask"](run("shapes.yaml", f"data.train={tmp_path / 'rows.jsonl'}") / "model") >= 0.9


def test_the_image_classifier_learns():
    assert runpy.run_path(str(EXAMPLES / "image_classifier.py"))["main"](epochs=2) > 0.9


@pytest.mark.parametrize(
    "recipe", sorted([*EXAMPLES.glob("models/*.yaml"), *EXAMPLES.glob("quantized/*.yaml")]), ids=lambda path: path.stem
)
def test_a_models_recipe_builds_its_shape_with_no_warning(recipe, warnings_logged):
    config = compose(["model.init=random", "lora.merge=true"], recipe)
    assert open_model(config.model, torch.bfloat16).num_parameters() > 8e9 and warnings_logged() == []
