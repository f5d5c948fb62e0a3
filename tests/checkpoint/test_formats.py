"""What a release has written opens in every later one. Never change the stored folders.

All but the roll-back, fp16 and the Trainer's model hold a run after step 2 of 4. The `unbroken` files are what the
release that wrote them gave without a stop.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from framework import Trainer
from framework.checkpoint.directory import readable
from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from framework.job import run as jobs
from framework.job.compose import compose
from tests.support.launching import figures, metrics, run_here, stored

RUN, RECIPE = Path("run"), Path("recipe.yaml")


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Makes a copy of a stored folder the working directory."""
    return lambda name: monkeypatch.chdir(shutil.copytree(Path(__file__).parent / name, tmp_path / "copy"))


def unbroken_figures():
    return json.loads(Path("unbroken.json").read_text())


def assert_ends_unbroken(weights, tolerance):
    torch.testing.assert_close(weights, load_file("unbroken.safetensors"), rtol=0, atol=tolerance)


def test_a_bare_checkpoint_of_two_stages_resumes(enter):
    enter("format_1")
    run_here([], RECIPE)
    assert [line["step"] for line in metrics(RUN)] == [3, 4]
    assert figures(RUN) == pytest.approx(unbroken_figures(), rel=1e-2)


@pytest.mark.parametrize(
    ("name", "words", "tolerance"),
    [
        ("format_1_small_state", [], 1e-2),  # bf16 kernels differ between CPUs
        ("format_1_muon", [], 5e-3),  # and Newton-Schulz is in bf16
        ("format_1_lora", [], 1e-4),
        ("format_1_replicas", ["parallel.data=1"], 1e-4),
    ],
)
def test_a_run_folder_resumes(enter, name, words, tolerance):
    enter(name)
    before = metrics(RUN)
    run_here(words, RECIPE)
    assert metrics(RUN)[:2] == before
    assert figures(RUN) == pytest.approx(unbroken_figures(), rel=tolerance)
    assert_ends_unbroken(stored(RUN / "model"), tolerance)


def test_an_fp16_run_resumes_with_its_masters_and_its_loss_scale(enter):
    """It is after step 6 of 8, with another scale than a new run's."""
    enter("format_1_fp16")
    then = readable(RUN / "checkpoints")[0][0].manifest.source["loss_scale"]
    assert then["scale"] < 2**16 and then["good_steps"] > 0
    run_here([], RECIPE)
    now = readable(RUN / "checkpoints")[0][0].manifest.source["loss_scale"]
    assert now == {"scale": then["scale"], "good_steps": then["good_steps"] + 2}
    assert figures(RUN) == pytest.approx(unbroken_figures(), rel=1e-2)  # fp16 kernels differ between CPUs
    assert_ends_unbroken(stored(RUN / "model"), 2e-3)


def test_a_run_remembers_its_best_evaluation(enter):
    enter("format_1_best")
    run_here([], RECIPE)
    assert figures(RUN) == pytest.approx(unbroken_figures(), rel=1e-4)
    assert json.loads((RUN / "run.json").read_text())["best"] == 1
    assert_ends_unbroken(stored(RUN / "model"), 0)


@pytest.mark.parametrize("weights", ["nf4-double", "mxfp4", "fp8", "int4", "random"])
def test_a_run_over_packed_weights_resumes(enter, weights):
    """Its digests hold the packed bytes to their order. The random weights were on disk, so have parts of their own."""
    enter(f"format_1_packed/{weights}")
    run_here([], RECIPE)
    assert figures(RUN) == pytest.approx(unbroken_figures(), rel=1e-4)
    assert_ends_unbroken(stored(RUN / "adapter"), 1e-4)


def resume_as_replicas(world, folder):
    with contextlib.chdir(folder):
        jobs.run(compose(["train.time_limit=null"], RUN / "config.yaml"), world.on_mesh(2))


def test_two_replicas_resume_from_the_runs_own_config(enter, on_ranks):
    enter("format_1_replicas")
    on_ranks(2, torch.device("cpu"), resume_as_replicas, Path.cwd())
    assert figures(RUN) == pytest.approx(unbroken_figures(), rel=1e-4)
    assert_ends_unbroken(stored(RUN / "model"), 1e-4)


def test_a_checkpoint_is_exported_with_the_weights_that_it_holds(enter):
    enter("format_1_small_state")
    exported = stored(export_checkpoint(RUN, None))
    saved = load_file(RUN / "checkpoints/step-00000002/rank-00000.safetensors")
    assert exported.keys() == load_file("unbroken.safetensors").keys()
    assert all(torch.equal(weight, saved[f"{name}/weights"]) for name, weight in exported.items())


def test_a_trainer_with_two_optimizers_goes_on(enter):
    enter("format_1_trainer")
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    batch = torch.linspace(-1, 1, 48).view(6, 8), torch.arange(6)
    optimizers = [torch.optim.AdamW(model[:2].parameters(), 1e-2), torch.optim.SGD(model[2:].parameters(), 0.1, 0.9)]
    with Trainer(model, optimizers, batch, loss=nn.functional.cross_entropy, clip_norm=1.0, device="cpu") as trainer:
        trainer.load(RUN)
        assert [trainer.step(batch).loss for _ in range(2)] == pytest.approx(unbroken_figures(), rel=1e-5)
        assert_ends_unbroken(trainer.state_dict(), 1e-5)


def test_a_finished_run_knows_its_export_and_its_config_and_can_be_extended(enter, caplog, warnings_logged):
    enter("format_1_digests")
    run_here(["train.steps=2"], RECIPE)
    assert "The adapter is in run/adapter" in caplog.text
    run_here([], RECIPE)
    assert figures(RUN) == pytest.approx(unbroken_figures(), rel=1e-4)
    assert_ends_unbroken(stored(RUN / "adapter"), 1e-4)
    assert stored(RUN / "adapter-step-2") and not list(RUN.glob("config-*"))


def test_stored_digests_notice_a_change_that_samples_miss(enter, monkeypatch):
    enter("format_1_digests")
    sampled = json.loads((RUN / "run.json").read_text())["job"]["model.path"]
    monkeypatch.setattr("framework.model.hf.origin.fingerprint_of", lambda files: sampled)
    file = Path("base/model.safetensors")
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)
    with pytest.raises(HeadraceError, match="has changed in base"):
        run_here([], RECIPE)


def test_checkpoints_that_name_no_run_are_still_pruned(enter):
    enter("format_1_lora")
    run_here(["checkpoint.every=1", "train.time_limit=0s"], RECIPE)
    run_here(["checkpoint.every=1"], RECIPE)
    assert sorted(path.name for path in (RUN / "checkpoints").iterdir()) == ["step-00000003", "step-00000004"]


def test_a_trainer_that_was_rolled_back_loads_its_last_save(enter):
    enter("format_1_rollback")
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    batch = torch.linspace(-1, 1, 48).view(6, 8), torch.arange(6)
    optimizer = torch.optim.AdamW(model.parameters())
    with Trainer(model, optimizer, batch, loss=nn.functional.cross_entropy, device="cpu") as trainer:
        trainer.load(RUN)
        assert trainer.steps == 1
        assert_ends_unbroken(trainer.state_dict(), 0)


def test_a_run_of_the_first_rules_goes_on_with_other_targets_if_asked(enter, monkeypatch, warnings_logged):
    enter("format_1_lora")
    identity_of = jobs.identity_of
    monkeypatch.setattr(jobs, "identity_of", lambda job: identity_of(job) | {"data.train": "corrected"})
    with pytest.raises(HeadraceError, match=r"chose other targets.*checkpoint\.retune=true"):
        run_here([], RECIPE)
    run_here(["checkpoint.retune=true", "train.time_limit=0s"], RECIPE)
    assert [line["step"] for line in metrics(RUN)] == [1, 2, 3]
    assert any("goes on with these" in warning for warning in warnings_logged())

    monkeypatch.setattr(jobs, "identity_of", identity_of)
    with pytest.raises(HeadraceError, match=r"other tokens\. Give another output_dir\.$"):
        run_here(["checkpoint.retune=true"], RECIPE)


def test_every_stored_setting_and_placement_field_is_still_known(enter):
    """A resume passes over names that only one side has, so a renamed one would no longer be checked or repeated."""
    enter("format_1_lora")
    then = readable(RUN / "checkpoints")[0][0].manifest
    run_here([], RECIPE)
    now = readable(RUN / "checkpoints")[0][0].manifest
    own = {key for key in then.job if not key.startswith("the model's")}  # transformers may drop a key of its own
    assert len(own) > 20 and own <= now.job.keys()
    assert then.layout.keys() <= now.layout.keys()
    assert then.layout["placements"][0].keys() <= now.layout["placements"][0].keys()


def test_a_trainers_checkpoint_of_a_transformers_model_is_exported(enter):
    enter("format_1_trainer_model")
    assert_ends_unbroken(stored(export_checkpoint(RUN, None)), 0)
