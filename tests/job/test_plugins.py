"""A user's policy or schedule, named by `_target_`."""

import functools
import json
import logging
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest import mock

import pytest
import torch

from framework import HeadraceError, Owners, Turn
from framework.engine.shards import Shards
from framework.job.compose import compose, to_yaml
from framework.plan.passes.checker import ProgramError
from framework.plan.planner import Room
from framework.plan.policies import SwapConfig
from framework.plan.schedules import ScheduleConfig
from tests.plan.models import planner_of, profile_of
from tests.plan.test_soundness import any_placement
from tests.support.jobs import Job, assert_matches, merged, train, train_plainly
from tests.support.launching import ROOT, base_job, figures, run_here, run_launch, run_on, stored

CPU = torch.device("cpu")
BASE = ["model=tiny", "data.train=a.txt"]
BOTH = ["swap._target_=mine.keep_last", "swap.blocks=1", "schedule._target_=mine.in_rounds", "schedule.size=2"]
MORE = """

from framework import Schedule
from framework.plan.schedules import gpipe

STAGED = Schedule(gpipe, one_stage=True)


def ahead(request, by=1, note=None):
    assert note in (None, [1], {"text": "${x}"}) and type(note).__module__ == "builtins"
    yield Placement(lookahead=by)


def factory(by):
    return lambda request: ahead(request, by)


class Ahead:
    def __init__(self, by):
        self.by = 9 // (9 // by)

    def __call__(self, request):
        return ahead(request, self.by)


def loose(request):
    yield Placement(kept=request.blocks)


def forgetful(owners, rank, micro_batches):
    return in_rounds(owners, rank, micro_batches)[:-1]
"""


def write_module(folder):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text((ROOT / "examples/plugins.py").read_text() + MORE)


def as_a_new_process(function, *args):
    """Where no earlier test's module is imported, or on the path."""
    with mock.patch.object(sys, "path", [path for path in sys.path if path]):
        try:
            return function(*args)
        finally:
            sys.modules.pop("mine", None)


def composed(words, recipe=None):
    return as_a_new_process(compose, [*BASE, *words], recipe)


def lookahead_of(config):
    return planner_of(profile_of(2)).choose(0, config.swap.policy, Room()).lookahead


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_module(tmp_path)


@pytest.mark.parametrize(
    "words",
    [
        "swap._target_=mine.ahead swap.by=3",
        "+swap._target_=mine.ahead +swap.by=3 +swap._partial_=true swap.note=[1]",
        "swap._target_=mine.ahead swap.by=${train.steps} train.steps=3 swap.note.text='\\${x}'",
        "swap._target_=mine.factory swap.by=3",
        "swap._target_=mine.Ahead swap._args_=[3]",
    ],
)
def test_a_function_a_factory_or_a_class_takes_its_arguments_also_from_the_saved_config(words, tmp_path):
    config = composed([*words.split(), "swap.gpu_memory=1GiB"])
    assert (lookahead_of(config), config.swap.gpu_memory, config.swap.searches) == (3, "1GiB", True)
    assert config.swap.name.startswith("mine.") and "3" in config.swap.name
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text(to_yaml(config))
    again = composed([], Path("run/config.yaml"))
    assert again == config and lookahead_of(again) == 3


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("swap: {_target_: mine.ahead, by: 3}", []),
        ("swap: mine", []),
        ("{defaults: [override swap: mine], swap: {gpu_memory: 1GiB}}", []),
        ("swap: {name: resident}", ["swap=mine"]),
        ("swap: {_target_: mine.keep_last, blocks: 1}", ["swap=mine"]),
        ("swap: prefetch", ["swap._target_=mine.ahead", "swap.by=3"]),
    ],
)
def test_a_module_and_a_group_file_are_found_beside_the_recipe(recipe, words, tmp_path):
    (tmp_path / "recipes/swap").mkdir(parents=True)
    shutil.move("mine.py", "recipes")
    Path("recipes/swap/mine.yaml").write_text("{_target_: mine.ahead, by: 3}")
    Path("recipes/job.yaml").write_text(recipe)
    config = composed(words, Path("recipes/job.yaml"))
    assert (config.swap.name, lookahead_of(config)) == ("mine.ahead(by=3)", 3)
    Path("saved.yaml").write_text(to_yaml(config))
    assert composed([], Path("saved.yaml")) == config
    built_in = composed(["swap=direct"], Path("saved.yaml")).swap
    assert (built_in.name, built_in.searches, built_in.gpu_memory) == ("direct", False, config.swap.gpu_memory)


@pytest.mark.parametrize(
    "words",
    [
        "schedule._target_=mine.STAGED",
        "schedule._target_=framework.Schedule schedule.one_stage=true schedule.turns._target_=mine.gpipe "
        "schedule.turns._partial_=true",
    ],
)
def test_a_target_may_give_a_whole_schedule(words):
    ours, theirs = composed(words.split()).schedule.schedule, composed(["schedule=gpipe"]).schedule.schedule
    assert ours.one_stage and ours.turns(Owners.of([0, 0, 1]), 0, 2) == theirs.turns(Owners.of([0, 0, 1]), 0, 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("swap._target_=absent.f", r"^swap=absent\.f: no module absent is installed, or lies in the working dir"),
        ("swap._target_=mine.absent", r"^swap=mine\.absent: <module 'mine' from .*> has no absent"),
        ("swap._target_=needy.f", r"^swap=needy\.f: ModuleNotFoundError: .*'absent' \(.*needy\.py, line 1\)"),
        ("schedule._target_=garbled.f", r"^schedule=garbled\.f: SyntaxError: .*garbled\.py, line 1"),
        ("swap._target_=mine", r"must have the form module\.name"),
        ("swap._target_=mine.ahead swap.bye=1", r"^swap=mine\.ahead\(bye=1\): .*unexpected keyword argument 'bye'"),
        ("swap._target_=mine.Ahead swap.by=0", r"^swap=mine\.Ahead: ZeroDivisionError.*mine\.py, line"),
        ("swap._target_=mine.STAGED", r"^swap=mine\.STAGED: it must be a function of \(request\)"),
        ("schedule._target_=mine.loose", r"^schedule=mine\.loose: it must be a function of \(owners, rank"),
        ("schedule._target_=mine.STAGED schedule.size=1", "it is no function, so it cannot take size"),
        ("swap._target_=mine.ahead swap=resident", r"Give swap=resident or swap\._target_=mine\.ahead, not both"),
        ("swap._target_=mine.ahead swap.name=auto", "not both"),
        ("swap._target_=mine.ahead plugin_dir=absent", "plugin_dir is absent, which is not a folder"),
        ("swap.target=mine.ahead", r"Did you mean swap\._target_"),
        ("swap.gpu_memroy=1GiB", r"Did you mean swap\.gpu_memory"),
    ],
)
def test_a_mistake_is_named(words, message, caplog):
    Path("needy.py").write_text("import absent")
    Path("garbled.py").write_text("def f(:")
    with pytest.raises(HeadraceError, match=message):
        composed(words.split())
    assert not caplog.records


def train_in(world, folder, words):
    before = os.getcwd()
    os.chdir(folder)
    try:
        return as_a_new_process(run_on, world, words)
    finally:
        os.chdir(before)


def refusal_in(world, folder, words, second_ranks=(), second_folder=""):
    with mock.patch.object(Shards, "load", side_effect=AssertionError), pytest.raises(HeadraceError) as error:
        train_in(world, folder / (second_folder * world.rank), [*words, *second_ranks * world.rank])
    return str(error.value)


@pytest.mark.parametrize("ranks", [1, 2])
def test_plugins_train_as_the_built_in_ones_do(on_ranks, tmp_path, ranks):
    words, check = base_job(tmp_path)
    on_ranks(ranks, CPU, train_in, tmp_path, [*words, *BOTH])
    on_ranks(ranks, CPU, train_in, tmp_path, [*words, "swap=prefetch", "output_dir=built_in"])
    check(tmp_path / "run")
    assert figures(tmp_path / "run") == pytest.approx(figures(tmp_path / "built_in"), rel=1e-6)
    layout = json.loads(next(tmp_path.glob("run/checkpoints/*/manifest.json")).read_text())["layout"]
    assert (layout["swap"], layout["schedule"]["name"]) == ("mine.keep_last(blocks=1)", "mine.in_rounds(size=2)")
    assert [len(placement["kept"]) for placement in layout["placements"]] == [1] * ranks


def test_a_run_resumes_from_its_saved_config_and_imports_only_what_the_command_names(tmp_path, caplog):
    caplog.set_level(logging.INFO, "framework")
    words = [*base_job(tmp_path)[0], "data.eval=null"]
    as_a_new_process(run_here, [*words, *BOTH, "train.steps=2", "output_dir=unbroken"])
    as_a_new_process(run_here, [*words, *BOTH, "train.steps=1"])
    as_a_new_process(run_here, ["train.steps=2"], Path("run/config.yaml"))
    assert "Resumed from" in caplog.text and "The layout or the micro-batch differs" not in caplog.text
    unbroken = stored(tmp_path / "unbroken/model")
    assert all(torch.equal(weight, unbroken[name]) for name, weight in stored(tmp_path / "run/model").items())

    Path("mine.py").write_text("open('imported', 'w').close()")
    with mock.patch.object(sys, "path", [*sys.path, str(tmp_path)]):
        run_here([*words, "swap=prefetch", "train.steps=3"])
    assert figures(tmp_path / "run")[-3] == 3 and not Path("imported").exists()


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("swap._target_=mine.loose", "swap=mine.loose: kept blocks need their weights"),
        ("schedule._target_=mine.forgetful", "schedule=mine.forgetful: with 3 micro-batches, rank 0 never takes"),
    ],
)
def test_every_rank_is_refused_before_weights_load(on_ranks, tmp_path, word, message):
    for refusal in on_ranks(2, CPU, refusal_in, tmp_path, [*base_job(tmp_path)[0], word]):
        assert refusal.startswith(message)


@pytest.mark.parametrize(
    ("second_ranks", "fact"),
    [
        ("swap.blocks=2", "swap"),
        ("schedule.size=1", "schedule.name"),
        ("lora.merge=false", "lora.merge"),
        ("", "The module of swap._target_"),
    ],
)
def test_ranks_compare_their_plugins_and_what_a_resumed_run_may_change(on_ranks, tmp_path, second_ranks, fact):
    words = [*base_job(tmp_path)[0], *BOTH, *["lora.rank=2"] * fact.startswith("lora")]
    shutil.copytree(tmp_path, tmp_path / "other")
    with open("other/mine.py", "a") as file:
        file.write("" if second_ranks else "edited = True")
    for refusal in on_ranks(2, CPU, refusal_in, tmp_path, words, second_ranks.split(), "other"):
        assert refusal.startswith(f"{fact} differs between rank 0 and rank 1.")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "script"), [(1, ROOT / "launch.py"), (2, "-m")])
def test_each_launcher_finds_a_module_in_the_working_directory(tmp_path, ranks, script):
    words, check = base_job(tmp_path)
    run_launch([*["framework"] * (script == "-m"), *words, *BOTH], tmp_path, ranks, script=script, PYTHONPATH=str(ROOT))
    check(tmp_path / "run")


@pytest.mark.slow
def test_the_command_line_names_a_schedule_whose_programs_deadlock(tmp_path):
    with open("mine.py", "a") as file:
        file.write("from tests.plan.test_plugins import hoarding")
    words = "schedule._target_=mine.hoarding schedule.owners=[0,1,0,1,0] train.micro_batch_size=1 swap=prefetch"
    result = run_launch([*base_job(tmp_path)[0], *words.split()], tmp_path, ranks=2, status=1)
    assert "schedule=mine.hoarding: the ranks' programs would be unsound: deadlock at" in result.stderr


def any_turns(seed, owners, rank, count):
    """Sweeps up and down the layers, and each time takes some of the micro-batches that can go on."""
    random, head = Random(seed), owners.head
    route = [(True, layer) for layer in range(head + 1)] + [(False, layer) for layer in reversed(range(head))]
    done, turns = [0] * len(route), []
    while done[-1] < count:
        for at, (forward, layer) in enumerate(route):
            most = done[at - 1] if at else count
            batches = range(done[at], random.choice([most, random.randint(done[at], most)]))
            done[at], may_join = batches.stop, random.random() < 0.5  # every rank draws alike
            if batches and layer in owners.layers_of(rank):
                joins = turns and turns[-1] == Turn(forward, turns[-1].layers, batches) and may_join
                joins = joins and turns[-1].layers[-1] == layer + (-1 if forward else 1)
                turns.append(Turn(forward, (*(turns.pop().layers if joins else ()), layer), batches))
    return turns


def train_anyhow(world, job, seed):
    """None if it is refused."""
    swap = SwapConfig.of(lambda request: any_placement(Random(seed))(request))
    schedule = ScheduleConfig.of(functools.partial(any_turns, seed))
    settings = replace(job.settings(), swap=swap, schedule=replace(schedule, owners=job.owners))
    try:
        with mock.patch.object(Job, "settings", lambda _: settings):
            return train(world, job)
    except (HeadraceError, ProgramError) as error:
        assert "sends them in the other order" in str(error) or str(error).startswith("deadlock at")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "replicas"), [(1, 1), (2, 1), (2, 2)])
def test_whatever_is_accepted_trains_as_plain_pytorch_does(on_ranks, ranks, replicas):
    accepted = 0
    for seed in range(12):
        owners = [[0, 1, 0, 1, 0], [0, 0, 1, 1, 0], [0, 0, 0, 1, 1]][seed % 3] if ranks > replicas else None
        job = Job(micro_batch_size=1, tied=seed % 2 == 0, replicas=replicas, owners=owners)
        if (outcomes := on_ranks(ranks, CPU, train_anyhow, job, seed))[0]:
            assert_matches(job, merged(outcomes), train_plainly(job))
            accepted += 1
    print(f"{accepted} of 12 were accepted")
    assert accepted >= 6
