"""Jobs that train on a mix: what they learn, and how they resume."""

import shutil

import pytest
import torch

from framework.distributed.world import World
from framework.errors import HeadraceError
from tests.support.jobs import Job
from tests.support.launching import assert_same_tensors, metrics, run_here, run_on, saved, write_rows
from tests.support.preferences import job_words


@pytest.fixture(autouse=True)
def own_references(tmp_path, monkeypatch):
    monkeypatch.setattr("framework.job.other_models.reference.cache_folder", lambda: tmp_path / "cache")


def losses(run):
    return [line["loss"] for line in metrics(run) if "loss" in line]


def mix_of(path, weights="[3,1]", at=3):
    return [f"data.train=[{path}[:{at}],{path}[{at}:]]", f"data.weights={weights}", "train.epochs=null"]


def test_a_mix_trains_as_a_file_with_its_rows_in_their_turns(device, tmp_path):
    words, rows = saved(tmp_path, Job(), "train.steps=2", "data.eval=null"), Job().data()
    write_rows(tmp_path / "turns.jsonl", [rows[at] for at in (0, 1, 3, 2, 0, 1, 4, 2, 0, 1, 5, 2)])
    mixed = run_on(World(device), [*words, *mix_of(tmp_path / "rows.jsonl")])
    plain = run_on(World(device), [*words, f"data.train={tmp_path}/turns.jsonl", f"output_dir={tmp_path}/plain"])
    assert losses(mixed) == pytest.approx(losses(plain), rel=1e-5)


def test_a_packed_mix_resumes_exactly_and_on_another_layout_but_not_with_other_shares(on_ranks, tmp_path):
    more = ["data.shuffle=true", "data.pack=true", "data.seq_len=32", "train.batch_size=3", "checkpoint.every=2"]
    path = tmp_path / "rows.jsonl"
    words = saved(tmp_path, Job(), *more, *mix_of(path), "data.eval=null", "data.eval_fraction=0.2", "train.steps=6")
    whole = run_here([*words, f"output_dir={tmp_path}/whole"])
    run = run_here([*words, "train.steps=2"])
    for change, message in [
        (mix_of(path, "[1,1]"), r"data\.weights was \[0\.75, 0\.25\], and is \[0\.5, 0\.5\]"),
        (["data.weights=null"], r"data\.weights was \[0\.75, 0\.25\], and is null"),
    ]:
        with pytest.raises(HeadraceError, match=message):
            run_here([*words, *change])
    run_here([*words, "train.steps=4", "data.weights=[6,2]"])
    assert losses(run) == losses(whole)[:4]
    on_ranks(2, torch.device("cpu"), run_on, words)
    assert losses(run) == pytest.approx(losses(whole), rel=1e-4)


@pytest.mark.parametrize(("name", "packs"), [pytest.param("dpo", False, marks=pytest.mark.slow), ("kto", True)])
def test_the_reference_covers_rows_that_come_only_in_later_epochs(tmp_path, name, packs):
    words = job_words(tmp_path, name, {}, "data.shuffle=true", f"data.pack={packs}", "data.seq_len=24")
    path = next(word for word in words if word.startswith("data.train=")).partition("=")[2]
    words += [*mix_of(path), f"data.eval=[{path}[:5],{path}[5:]]", "checkpoint.every=5", "train.steps=7"]
    # Nothing is learned, so the model stays its own reference, and each row's reward is 0.
    unchanged = run_here([*words, "optimizer.lr=1e-30", f"output_dir={tmp_path}/unchanged"])
    found = [value for line in metrics(unchanged) for key, value in line.items() if "reward" in key]
    assert len(losses(unchanged)) == 7 and found == pytest.approx([0] * len(found), abs=1e-4) and found


@pytest.mark.slow
def test_a_longer_reference_pass_changes_no_bit_of_a_run_that_is_extended(tmp_path):
    words = job_words(tmp_path, "dpo", {}, "data.shuffle=true", "checkpoint.every=2", "train.micro_batch_size=2")
    path = next(word for word in words if word.startswith("data.train=")).partition("=")[2]
    words += [*mix_of(path), "train.steps=7"]
    whole = run_here([*words, f"output_dir={tmp_path}/whole"])
    shutil.rmtree(tmp_path / "cache")
    run_here([*words, "train.steps=2"])
    assert_same_tensors(run_here(words) / "model", whole / "model")


@pytest.mark.gpu
def test_a_packed_mix_with_a_gpus_defaults(tmp_path):
    more = [*mix_of(tmp_path / "rows.jsonl"), "data.pack=true", "data.seq_len=32", "train.steps=3"]
    words = saved(tmp_path, Job(), *more, "data.eval=null", "data.eval_fraction=0.2")
    on_cpu = run_here([*words, f"output_dir={tmp_path}/cpu"])
    on_gpu = run_on(World(torch.device("cuda", 0)), [*words, "device=cuda", "train.precision=null"])
    assert losses(on_gpu) == pytest.approx(losses(on_cpu), rel=0.02)
