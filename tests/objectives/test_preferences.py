"""Each objective over log-probabilities, and distillation, takes the steps that plain PyTorch does."""

import json
import math
from unittest import mock

import pytest
import torch
import transformers

from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.errors import HeadraceError
from framework.job.compose import compose, to_yaml
from framework.objectives.mismatch import partner_of
from framework.objectives.sequences import LogProbs
from tests.support.jobs import tiny_config
from tests.support.launching import ROOT, assert_same_tensors, figures, metrics, run_here, run_on
from tests.support.preferences import job_words, other_model, train_plainly

CASES = {
    "dpo": ("dpo", {"beta": 0.3}),
    "dpo_smoothed_with_sft": ("dpo", {"beta": 0.3, "label_smoothing": 0.2, "sft_weight": 0.5}),
    "ipo": ("dpo", {"beta": 0.3, "loss": "ipo"}),
    "hinge": ("dpo", {"beta": 2.0, "loss": "hinge"}),
    "orpo": ("orpo", {"beta": 0.5}),
    "simpo": ("simpo", {"beta": 2.0, "gamma": 0.7}),
    "kto": ("kto", {"beta": 0.5, "desirable_weight": 1.5, "undesirable_weight": 0.7}),
    "distill": ("distill", {"temperature": 2.0, "sft_weight": 0.3}),
}
LORA = ("lora.rank=4", "lora.alpha=6")
LAYOUTS = {"alone": (1, 1), "pipeline": (2, 1), "replicas": (2, 2)}
IN_CI = {(case, False, "alone") for case in CASES} | {("dpo", True, "replicas"), ("kto", True, "pipeline")}
IN_CI |= {("distill", False, "pipeline")}
GRID = [
    pytest.param(*key, marks=() if key in IN_CI else pytest.mark.slow, id="-".join(map(str, key)))
    for key in ((case, lora, layout) for case in CASES for lora in (False, True) for layout in LAYOUTS)
]


@pytest.fixture(autouse=True)
def own_references(tmp_path, monkeypatch):
    monkeypatch.setattr("framework.job.other_models.reference.cache_folder", lambda: tmp_path / "cache")


def assert_same_lines(run, wanted, tolerance=2e-4):
    lines = metrics(run)
    for ours, theirs in zip(lines, wanted, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=tolerance, abs=2e-5)


def with_other(folder, key, **changes):
    other_model(**changes).save_pretrained(folder / "other")
    return f"objective.{key}={folder}/other"


@pytest.mark.parametrize(("case", "lora", "layout"), GRID)
def test_three_steps_and_an_evaluation_equal_plain_pytorchs(on_ranks, device, tmp_path, case, lora, layout):
    (name, keys), (ranks, replicas) = CASES[case], LAYOUTS[layout]
    more = [*(LORA if lora else ()), f"parallel.data={replicas}"]
    more += [with_other(tmp_path, "teacher")] if name == "distill" else []
    on_ranks(ranks, device, run_on, job_words(tmp_path, name, keys, *more), replicas)
    assert_same_lines(tmp_path / "run", train_plainly(name, keys, lora, other_model() if name == "distill" else None))


@pytest.mark.parametrize(("name", "lora"), [("dpo", True), ("kto", False)])
def test_another_model_may_be_the_reference(device, tmp_path, name, lora):
    more = [with_other(tmp_path, "reference"), *(LORA if lora else ()), "train.micro_batch_size=3"]
    run_on(World(device), job_words(tmp_path, name, {"beta": 0.1}, *more))
    wanted = train_plainly(name, {"beta": 0.1}, lora, other_model())
    assert name != "kto" or max(line.get("kl", 0) for line in wanted) > 0.1
    assert_same_lines(tmp_path / "run", wanted)


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_packing_changes_no_step_that_has_all_the_rows(device, tmp_path, name):
    def lines(pack):
        more = (
            f"data.pack={pack}",
            "data.seq_len=40",
            "train.batch_size=12",
            "train.epochs=1",
            "train.micro_batch_size=2",
        )
        folder = run_on(World(device), job_words(tmp_path, name, {}, *more, f"output_dir={tmp_path}/{pack}"))
        return [
            {key: line[key] for key in line if "loss" in key or "norm" in key or "prob" in key}
            for line in metrics(folder)
        ]

    for packed, plain in zip(lines("true"), lines("false"), strict=True):
        assert packed == pytest.approx(plain, rel=2e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "lora"), [("dpo", False), ("kto", True), ("distill", False)])
def test_with_a_gpus_defaults(tmp_path, case, lora, warnings_logged, monkeypatch):
    monkeypatch.setattr("tests.support.preferences.LR", 3e-3)  # at the usual rate, each step multiplies bf16's rounding
    name, keys = CASES[case]
    more = ["train.precision=null", "train.compile=null", "swap=auto", "train.micro_batch_size=2"]
    more += [*(LORA if lora else ()), *([with_other(tmp_path, "teacher")] if name == "distill" else ())]
    run_on(World(torch.device("cuda", 0)), job_words(tmp_path, name, keys, *more))
    wanted = train_plainly(name, keys, lora, other_model() if name == "distill" else None)
    for ours, theirs in zip(metrics(tmp_path / "run"), wanted, strict=True):
        keys = theirs.keys() & {"loss", "grad_norm", "eval_loss"}
        assert {key: ours[key] for key in keys} == pytest.approx({key: theirs[key] for key in keys}, rel=0.03)
    assert not [warning for warning in warnings_logged() if "gave up" in warning]


@pytest.mark.parametrize(("count", "batch_size"), [(2, 1), (7, 1), (9, 4), (8, 4), (3, 16)])
def test_no_row_is_mismatched_with_itself(count, batch_size):
    partners = [partner_of(number, count, batch_size) for number in range(count)]
    assert all(partner != number and 0 <= partner < count for number, partner in enumerate(partners))


def test_mismatched_rows_are_packed_too(tmp_path):
    sizes, find = [], Engine.find
    words = job_words(tmp_path, "kto", {}, *LORA, "data.pack=true", "data.seq_len=128", "train.batch_size=1")
    with mock.patch.object(Engine, "find", lambda *args: sizes.append(len(args[1])) or find(*args)):
        run_here(words)
    assert 1 <= max(sizes) <= 2


class Killed(Exception):
    pass


def test_the_reference_is_found_once_and_never_from_trained_weights(tmp_path):
    words = job_words(tmp_path, "dpo", {}, "data.shuffle=true", "checkpoint.every=1", "train.steps=5")
    calls, find = [], Engine.find

    def counting(engine, batches, finder, most=math.inf):
        assert isinstance(finder, LogProbs) and not engine.settings.trains
        if len(calls) == most:
            raise Killed
        calls.append(None)
        return find(engine, batches, finder)

    def forget():
        for file in tmp_path.glob("cache/references/*"):
            file.unlink()

    whole = run_here([*words, f"output_dir={tmp_path}/whole"])
    forget()
    with mock.patch.object(Engine, "find", lambda *args: counting(*args, most=2)), pytest.raises(Killed):
        run_here(words)
    for file in tmp_path.glob("cache/references/*"):
        file.write_bytes(file.read_bytes() + b"[[0, 1], [-3.")
    with mock.patch.object(Engine, "find", counting):
        run_here([*words, "train.steps=2"])
        assert len(calls) == 2 + 3  # only the held-out rows were missing
        run_here([*words, "train.steps=3"])
        assert len(calls) == 6
        forget()
        resumed = run_here(words)
    assert [line for line in metrics(resumed) if "loss" in line][4]["margin"] == metrics(whole)[4]["margin"]
    assert figures(resumed)[-5:] == figures(whole)[-5:]
    assert_same_tensors(resumed / "model", whole / "model")


def test_a_run_is_not_resumed_under_another_objective_or_reference(tmp_path):
    words = job_words(tmp_path, "dpo", {}, with_other(tmp_path, "reference"), "train.steps=1")
    run_here(words)
    with pytest.raises(HeadraceError, match=r"objective\.beta was null, and is 0\.5"):
        run_here([*words, "objective.beta=0.5"])
    with pytest.raises(HeadraceError, match=r"objective\.reference has other weights"):
        run_here([*words, with_other(tmp_path, "reference", initializer_range=0.1)])


def test_a_quantized_teacher_teaches_nearly_the_same(tmp_path):
    teacher = with_other(tmp_path, "teacher", hidden_size=128, intermediate_size=128, initializer_range=0.05)
    words = job_words(tmp_path, "distill", {}, teacher, "train.steps=1")
    plain, packed = (
        metrics(run_here([*words, f"objective.teacher_quantize={kind}", f"output_dir={tmp_path}/{kind}"]))[0]["loss"]
        for kind in ("null", "nf4")
    )
    assert plain != packed == pytest.approx(plain, rel=0.05)


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    with pytest.raises(HeadraceError, match="has 140 tokens, but the model has 131"):
        run_here(job_words(tmp_path, "distill", {}, with_other(tmp_path, "teacher", vocab_size=140)))


def test_the_refusal_of_a_teacher_s_checkpoint_names_its_key(tmp_path):
    transformers.AutoModelForSequenceClassification.from_config(tiny_config()).save_pretrained(tmp_path / "judge")
    with pytest.raises(HeadraceError, match=r"objective\.teacher=.*judge must be a whole language model.*a classifier"):
        run_here(job_words(tmp_path, "distill", {"teacher": tmp_path / "judge"}))


def test_an_objective_of_ones_own_trains_and_its_recipe_comes_back(tmp_path):
    own = "objective._target_=plugins.SquaredMargin", "objective.target=3", f"plugin_dir={ROOT}/examples"
    words = job_words(tmp_path, "", {}, *own)
    first, *_, evaluation = metrics(run_here(words))
    assert first["loss"] == pytest.approx(9) and evaluation["eval_margin"] > 0.5
    assert to_yaml(compose([], tmp_path / "run/config.yaml")) == (tmp_path / "run/config.yaml").read_text()
    assert json.loads((tmp_path / "run/run.json").read_text())["job"]["objective.name"].endswith("(target=3)")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("objective.beta=0.1", "objective.beta has no effect with objective=sft"),
        ("objective=orpo objective.reference=x", "objective.reference has no effect with objective=orpo"),
        ("objective=distill", "needs objective.teacher"),
        ("objective=dpo objective.beta=0", "must be above 0"),
        ("objective=dpo objective.loss=ipo objective.label_smoothing=0.1", "needs the sigmoid loss"),
        ("objective=dpo objective.bta=1", "Did you mean objective.beta"),
        ("objective._target_=builtins.dict", "is not a SequenceObjective"),
    ],
)
def test_bad_keys_are_refused_before_any_model_is_opened(words, message):
    with pytest.raises(HeadraceError, match=message):
        compose(words.split())
