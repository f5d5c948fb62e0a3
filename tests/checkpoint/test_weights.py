"""Base weights that have changed, and trained weights that are not finite, are never passed off as good."""

import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from framework.checkpoint.finite import first_not_finite
from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from framework.model.hf import fingerprint
from framework.model.hf.conversion import StoredWeights
from framework.model.hf.fingerprint import WeightDigests
from tests.checkpoint.meddling import after_step, contents_of
from tests.checkpoint.test_resume import RUN, STOP_AT_ONCE, run_in, steps_saved
from tests.support.launching import run_here, stored

FILE = Path("base/model.safetensors")
TABLE, MATRIX, EXTRA = "transformer.wpe.weight", "transformer.h.1.mlp.c_fc.weight", "draft.weight"


@pytest.fixture(autouse=True)
def sparse_samples(monkeypatch):
    """Samples would cover all of a toy's file, and they cover next to nothing of a real one."""
    monkeypatch.setattr(fingerprint, "_SAMPLE_BYTES", 1)
    monkeypatch.setattr(fingerprint, "_SAMPLES", 1)


def flip_one_bit(name):
    tensors = {key: value.clone() for key, value in load_file(FILE).items()}
    tensors[name].view(torch.int32).view(-1)[-1] ^= 1
    save_file(tensors, FILE, {"format": "pt"})


def add_an_unused_tensor():
    save_file({**load_file(FILE), EXTRA: torch.ones(3)}, FILE, {"format": "pt"})


@pytest.mark.parametrize(
    ("more", "name"),
    [("lora.rank=2", MATRIX), ("lora.rank=2", TABLE), ("train.freeze=[wpe]", TABLE), ("train.seed=0", EXTRA)],
)
def test_one_changed_bit_refuses_a_resume_and_an_export(words, more, name):
    add_an_unused_tensor()
    run_here([*words, more, STOP_AT_ONCE])
    flip_one_bit(name)
    before, changed = contents_of(RUN), rf"{name.removesuffix('.weight')}\S* has changed"
    with pytest.raises(HeadraceError, match=changed):
        run_here([*words, more])
    with pytest.raises(HeadraceError, match=changed):
        export_checkpoint(RUN, Path("out"))
    assert contents_of(RUN) == before and not Path("out").exists()
    flip_one_bit(name)
    shutil.move("base", "moved")
    run_here([*words, more, "model.path=moved"])


def test_a_resume_reads_each_tensor_once_and_notices_a_trained_one_too(words, monkeypatch):
    run_here([*words, STOP_AT_ONCE])
    reads, read = Counter(), StoredWeights._tensor
    monkeypatch.setattr(StoredWeights, "_tensor", lambda self, key: reads.update([key]) or read(self, key))
    run_here([*words, STOP_AT_ONCE])
    assert reads == Counter(load_file(FILE).keys())
    flip_one_bit(MATRIX)
    with pytest.raises(HeadraceError, match=f"{MATRIX} has changed"):
        run_here(words)


def run_with_sparse_samples(world, folder, words, replicas=1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprint, "_SAMPLE_BYTES", 1)
        patch.setattr(fingerprint, "_SAMPLES", 1)
        run_in(world, folder, words, replicas)


def run_on_own_copy(world, folder, words):
    with pytest.raises(HeadraceError, match=f"{MATRIX} differs on rank 1"):
        run_with_sparse_samples(world, folder, [*words, f"model.path={('copy', 'base')[world.rank]}"], 2)


def test_replicas_whose_files_differ_in_one_bit_are_refused(on_ranks, words, tmp_path):
    shutil.copytree("base", "copy")
    flip_one_bit(MATRIX)
    on_ranks(2, torch.device("cpu"), run_on_own_copy, str(tmp_path), [*words, "parallel.data=2"])


def test_a_layer_that_another_rank_read_is_checked_in_the_next_layout(on_ranks, words, tmp_path):
    words += ["lora.rank=2", STOP_AT_ONCE]
    on_ranks(2, torch.device("cpu"), run_with_sparse_samples, str(tmp_path), [*words, "schedule.owners=[0,0,1,0,0]"])
    flip_one_bit(MATRIX)
    with pytest.raises(HeadraceError, match=r"h\.1\.mlp\.c_fc.* has changed"):
        run_here(words)


def test_a_base_that_goes_while_the_job_runs_does_not_cost_the_trained_weights(words, spare_places):
    trained = load_file(FILE).keys()
    add_an_unused_tensor()
    with pytest.raises(HeadraceError, match="weights are in run/model-incomplete"), after_step(1, FILE.unlink):
        run_here([*words, "checkpoint.keep=0"])
    assert stored(RUN / "model-incomplete").keys() == trained
    assert not any(contents_of(place) for place in spare_places)


@pytest.mark.parametrize("tensor", [torch.tensor(1.0), torch.ones(5, 3).bfloat16().T, torch.ones(5, dtype=torch.bool)])
def test_a_change_in_any_block_of_any_tensor_is_noticed(tensor, monkeypatch):
    monkeypatch.setattr(fingerprint, "_BLOCK", 4)
    digests = WeightDigests({}, "{name} changed")
    assert dict(digests.of_chain([("a", tensor), ("empty", torch.ones(0))]))["a"] is tensor
    for at in range(tensor.numel()):
        other = tensor.contiguous().clone()
        other.view(-1)[at] = 0
        with pytest.raises(HeadraceError, match="a changed"):
            list(digests.of_chain([("a", other)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_found_anywhere(device, dtype, value):
    largest = torch.full((131,), torch.finfo(dtype).max, dtype=dtype, device=device)
    for at in range(len(largest)):
        spoiled = largest.clone()
        spoiled[at] = value
        assert first_not_finite({"a": largest, "b": spoiled}) == "b"
        assert first_not_finite({"b": spoiled}, buffers={"b"}) == ("b" if math.isnan(value) else None)


@pytest.mark.parametrize(("more", "name"), [("train.seed=0", "model"), ("lora.rank=2", "adapter")])
def test_a_last_update_that_overflows_fails_and_displaces_no_checkpoint(words, more, name):
    words += [more, "train.steps=2", "checkpoint.keep=1", "checkpoint.retune=true", "lr_schedule=constant"]
    run_here([*words, STOP_AT_ONCE])
    with pytest.raises(HeadraceError, match=f"is not finite, so run/{name} is not written.*{name}-not-finite"):
        run_here([*words, "optimizer.lr=1e39"])
    assert steps_saved() == ["1"] and not (RUN / name).exists()
    with pytest.raises(HeadraceError, match=r"Step 2 is not saved.*is not finite.*last checkpoint is of step 1"):
        run_here([*words, "optimizer.lr=1e39", "train.steps=3", STOP_AT_ONCE])
    run_here(words)
    assert all(weight.isfinite().all() for weight in stored(RUN / name).values())


def test_a_checkpoint_that_is_not_finite_is_not_exported(words, monkeypatch):
    monkeypatch.setattr("framework.job.checkpoint_manager.diverged_parameter", lambda *_: None)
    run_here([*words, "optimizer.lr=1e39", STOP_AT_ONCE])
    with pytest.raises(HeadraceError, match="is not finite, so out is not written"):
        export_checkpoint(RUN, Path("out"))
    assert not Path("out").exists()
