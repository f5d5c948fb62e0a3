"""A run that is stopped and resumed ends as the unbroken one does."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework.checkpoint.directory import readable
from framework.checkpoint.manifest import Manifest
from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from tests.checkpoint.conftest import NOISY
from tests.support.jobs import Job, tiny_model
from tests.support.launching import (
    assert_same_tensors,
    base_job,
    figures,
    metrics,
    run_here,
    run_on,
    stored,
    write_rows,
)
from tests.support.sweeps import slowly

RUN = Path("run")
SMALLEST = ["train.precision=bf16", "optimizer.moments=8bit", "optimizer.weights=stochastic"]
STOP_AT_ONCE = "train.time_limit=0s"


def steps_saved(run=RUN):
    return [path.name.removeprefix("step-").lstrip("0") for path in sorted((run / "checkpoints").iterdir())]


def assert_same_run(one, other):
    assert figures(one) == figures(other)
    assert_same_tensors(one / "model", other / "model")


@pytest.mark.parametrize(
    "more", [*slowly(["train.precision=bf16", "swap=auto"]), SMALLEST, ["lora.rank=2", "lora.dropout=0.1"]], ids=str
)
def test_stopping_after_every_step_changes_no_bit(words, device, more):
    """Both within an epoch and at its end."""
    words += [*more, "train.eval_every=2", "train.compile=false"]
    whole = run_on(World(device), [*words, "output_dir=whole"])
    for step in range(1, 6):
        assert not (RUN / "model").exists()
        run_on(World(device), [*words, STOP_AT_ONCE])
        assert steps_saved() == [str(at) for at in range(max(step - 1, 1), step + 1)]
    assert sum(line.get("tokens", 0) for line in metrics(RUN)[:4]) == sum(len(row.input_ids) for row in NOISY.data())
    assert_same_run(RUN, whole)


def run_in(world, folder, words, replicas=1):
    os.chdir(folder.format(rank=world.rank))
    return run_on(world, words, replicas)


@pytest.mark.parametrize("more", [[], pytest.param(["lora.rank=2"], marks=pytest.mark.slow)], ids=["full", "lora"])
def test_a_run_saved_on_two_ranks_goes_on_in_any_layout(on_ranks, device, words, tmp_path, more):
    words += [*more, "train.compile=false"]
    whole = run_on(World(device), [*words, "output_dir=whole"])
    for _ in range(2):
        on_ranks(2, device, run_in, str(tmp_path), [*words, STOP_AT_ONCE])
    layouts = [(1, 1, "swap=resident"), (3, 1, "swap=on_demand schedule=1f1b"), (4, 2, "swap=resident parallel.data=2")]
    for ranks, replicas, layout in layouts:
        run = shutil.copytree(RUN, Path(str(ranks)))
        on_ranks(ranks, device, run_in, str(tmp_path), [*words, *layout.split(), f"output_dir={run}"], replicas)
        assert figures(run) == pytest.approx(figures(whole), rel=1e-5)
        start, ours, theirs = (stored(folder) for folder in (Path("base"), run / "model", whole / "model"))
        for name, weight in theirs.items():
            assert (ours[name] - weight).norm() <= 1e-3 * (weight - start[name]).norm(), name


def test_smaller_state_is_cut_anew_for_other_ranks(on_ranks, words, tmp_path):
    """The export holds the weights as they are stored, and the last checkpoint all the rest."""
    words += [*SMALLEST, "checkpoint.retune=true"]
    on_ranks(2, torch.device("cpu"), run_in, str(tmp_path), [*words, STOP_AT_ONCE, "parallel.data=2"], 2)
    shards = [load_file(file) for file in sorted(RUN.glob("checkpoints/*/*.safetensors"))]
    with pytest.raises(HeadraceError, match=r'optimizer\.moments was "8bit"'):
        run_here([*words, "optimizer.moments=fp32"])
    job = prepare(compose(words), Target(False, 1, None))
    with contextlib.closing(
        build_engine(job.chain, job.objective, job.origin.weights(), World(torch.device("cpu")), job.settings)
    ) as one:
        one.load(readable(RUN / "checkpoints")[0][0], frozen=False)
        pieces = one.state_to_save(frozen=False)[0]
        assert {key.rpartition("/")[2] for key in pieces} == {"weights", "mean", "square", "scales"}
        for key, (_, values) in pieces.items():
            assert torch.equal(values.flatten(), torch.cat([part[key].flatten() for part in shards if key in part]))


def test_machines_need_no_shared_disk(on_ranks, words, tmp_path):
    for rank in range(2):
        (tmp_path / f"machine{rank}").mkdir()
        for name in ("base", "rows.jsonl"):
            (tmp_path / f"machine{rank}" / name).symlink_to(tmp_path / name)
    words += ["schedule.owners=[0,1,0,1,0]"]
    for more in (["output_dir=whole"], [STOP_AT_ONCE], ["checkpoint.every=1"]):
        on_ranks(2, torch.device("cpu"), run_in, f"{tmp_path}/machine{{rank}}", [*words, *more])
    assert_same_run(Path("machine0/run"), Path("machine0/whole"))
    assert steps_saved(Path("machine1/run")) == ["4", "5"]
    assert [path.name for path in Path("machine1/run").glob("*/*5/*.safetensors")] == ["rank-00001.safetensors"]


def test_the_placement_is_repeated_while_it_fits(words, warnings_logged):
    def placement():
        return Manifest.read(max((RUN / "checkpoints").iterdir())).layout["placements"]

    words += ["swap=auto", STOP_AT_ONCE]
    run_here([*words, "swap.gpu_memory=500KiB"])
    tight = placement()
    run_here([*words, "swap.gpu_memory=100MiB"])
    assert placement() == tight and not warnings_logged()
    run_here([*words, "swap.gpu_memory=300KiB"])
    assert placement() != tight and "no longer fits" in warnings_logged()[0]


def test_metrics_and_tensorboard_have_one_value_for_each_step(words):
    run_here([*words, STOP_AT_ONCE, "train.eval_every=1"])
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "loss": 99.0}\n{"step": 2, "eval_loss": 99.0}\n{"step": 3, "lo')
    run_here([*words, "train.eval_every=1"])
    board = EventAccumulator(str(RUN / "tensorboard")).Reload()
    for key, tag in (("loss", "train/loss"), ("eval_loss", "eval/loss")):
        lines = [line for line in metrics(RUN) if key in line]
        assert [line["step"] for line in lines] == [point.step for point in board.Scalars(tag)] == [1, 2, 3, 4, 5]
        assert [point.value for point in board.Scalars(tag)] == pytest.approx([line[key] for line in lines])


def test_a_stop_file_and_an_interval_each_save(words):
    RUN.mkdir()
    (RUN / "STOP").touch()
    run_here(words)
    assert steps_saved() == ["1"] and not (RUN / "STOP").exists()
    run_here([*words, "checkpoint.interval=0s", "checkpoint.keep=3"])
    assert steps_saved() == ["3", "4", "5"]


def test_a_finished_run_stays_as_it_is_and_can_be_extended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [*base_job(tmp_path)[0], "swap=prefetch"]
    run_here(words)

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in RUN.rglob("[!.]*") if path.is_file()}

    before, first = snapshot(), stored(RUN / "model")
    run_here(words)
    assert snapshot() == before
    with pytest.raises(HeadraceError, match="is at step 3, past this job's end"):
        run_here([*words, "train.steps=2"])
    run_here([*words, "train.epochs=2"])
    tokens = [line["tokens"] for line in metrics(RUN) if "tokens" in line]
    assert tokens[3:] == tokens[:3]
    torch.testing.assert_close(stored(RUN / "model-step-3"), first, rtol=0, atol=0)
    shutil.rmtree(RUN / "checkpoints")
    with pytest.raises(HeadraceError, match="no checkpoint to go on from"):
        run_here([*words, "train.epochs=3"])


def test_another_job_is_refused_with_the_difference(words):
    run_here([*words, STOP_AT_ONCE])
    write_rows(Path("other.jsonl"), Job().data())
    shutil.copytree("base", "moved")
    model = tiny_model("gpt2", resid_pdrop=0.1, attn_pdrop=0.1)
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained("tuned")
    tiny_model("gpt2", n_embd=16).save_pretrained("narrow")
    for word, message in {
        "optimizer.lr=0.5": r"optimizer\.lr was 0\.001, and is 0\.5.*checkpoint\.retune=true",
        "data.train=other.jsonl": r"data\.train gives other tokens\. Give another output_dir\.",
        "model.path=tuned": "starts from other weights",
        "model.path=narrow": "the model's n_embd was 32, and is 16",
        "lora.rank=2": r"lora\.rank was null",
        "train.seed=1": r"train\.seed was 0",
    }.items():
        with pytest.raises(HeadraceError, match=message):
            run_here([*words, word])
    assert steps_saved() == ["1"]
    run_here([*words, "model.path=moved", "optimizer.lr=0.5", "checkpoint.retune=true", STOP_AT_ONCE])
    assert metrics(RUN)[1]["lr"] > 0.4


def test_a_run_that_diverges_keeps_its_good_checkpoints(words):
    words += ["train.steps=20", "checkpoint.every=1", "checkpoint.retune=true"]
    run_here([*words, STOP_AT_ONCE])
    with pytest.raises(HeadraceError, match=r"5 steps in a row were not finite.*checkpoint\.retune=true"):
        run_here([*words, "optimizer.lr=1e30"])
    assert steps_saved() == ["1", "2"]
    shutil.rmtree(RUN / "checkpoints/step-00000002")
    run_here([*words, "train.steps=3"])
    assert [line["skipped"] for line in metrics(RUN) if "loss" in line] == [False] * 3


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size - 9)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("rank-00000.safetensors", flip, "fails its checksum"),
        ("rank-00000.safetensors", truncate, "but was written with"),
        ("rank-00000.safetensors", Path.unlink, "No such file"),
        ("manifest.json", flip, "manifest.json"),
        ("manifest.json", truncate, "cannot be read"),
        ("model/config.json", flip, "has changed"),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(words, warnings_logged, name, damage, message):
    whole = run_here([*words, "output_dir=whole"])
    for _ in range(2):
        run_here([*words, STOP_AT_ONCE])
    damage(RUN / "checkpoints/step-00000002" / name)
    run_here(words)
    (warning,) = warnings_logged()
    assert "step-00000002 is damaged" in warning and message in warning
    assert steps_saved() == ["1", "2.damaged", "5"]
    assert_same_run(RUN, whole)


def test_with_no_whole_checkpoint_nothing_is_touched(words):
    run_here([*words, STOP_AT_ONCE])
    flip(RUN / "checkpoints/step-00000001/rank-00000.safetensors")
    with pytest.raises(HeadraceError, match=r"No checkpoint is whole: in .*1, rank-00000\.safetensors has changed"):
        run_here(words)
    assert steps_saved() == ["1"] and len(metrics(RUN)) == 1


def test_a_full_disk_costs_only_the_new_checkpoint(words, monkeypatch, warnings_logged):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    words += ["checkpoint.keep=1"]
    run_here([*words, STOP_AT_ONCE])
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(HeadraceError, match=r"Step 2 is not saved.*No space left.*last checkpoint is of step 1"):
        run_here([*words, STOP_AT_ONCE])
    run_here([*words, "checkpoint.every=4"])
    assert ["the run goes on" in warning for warning in warnings_logged()] == [True, True]
    assert steps_saved() == ["1"] and (RUN / "model").exists()


def test_too_little_disk_is_reported_before_weights_load(words, monkeypatch, warnings_logged):
    size = 4 * tiny_model("gpt2").num_parameters()
    usage = shutil.disk_usage(".")._replace(free=8 * size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with monkeypatch.context() as patch, pytest.raises(HeadraceError, match="must hold 3 checkpoints of"):
        patch.delattr("framework.engine.shards.Shards.load")
        run_here([*words, "checkpoint.every=1"])
    run_here([*words, "checkpoint.interval=0s"])
    assert "Only 1 will be kept" in warnings_logged()[0] and steps_saved() == ["5"]


def test_a_later_format_is_refused_and_not_taken_for_damage(words, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("framework.checkpoint.manifest.FORMAT", 99)
        run_here([*words, STOP_AT_ONCE])
    with pytest.raises(HeadraceError, match="has format 99"):
        run_here(words)
