"""`parallel.data=auto` and `schedule=auto`."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import yaml

from framework.checkpoint.directory import readable
from framework.cli.plan import preview_for
from framework.errors import HeadraceError
from framework.job import layout
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.plan.schedules import ScheduleConfig
from framework.profiling.estimates import Hardware
from framework.report.layouts import Candidate, describe_choice
from tests.support.jobs import Job
from tests.support.launching import base_job, run_on, saved

AUTO = ["parallel.data=auto", "schedule=auto"]
SMALL = ["model=qwen3_4b", "model.init=random", "model.shape.num_hidden_layers=4", "swap=prefetch"]
SMALL += ["swap.gpu_memory=24GiB", "train.batch_size=8", "train.micro_batch_size=1"]


def recorded(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    return config["parallel"]["data"], config["schedule"]["name"]


def run_favouring(world, words, favourite):
    """Every layout is really planned, and then one is made the fastest. Gives how many this rank has planned."""
    tried = layout._tried

    def biased(*arguments):
        candidate = tried(*arguments)
        assert 0 < candidate.seconds < 100
        return candidate if (candidate.replicas, candidate.schedule) == favourite else replace(candidate, seconds=100)

    with mock.patch.object(layout, "_tried", side_effect=biased) as trials:
        run_on(world, words)
    return trials.call_count


@pytest.mark.parametrize("favourite", [(2, "looped"), pytest.param((1, "1f1b"), marks=pytest.mark.slow)])
def test_ranks_share_out_the_search_train_in_its_choice_and_keep_it(on_ranks, device, tmp_path, favourite):
    job, run = Job(rows=12), tmp_path / "run"
    words = saved(tmp_path, job, *AUTO, "swap=prefetch", "train.compile=false")
    assert all(on_ranks(2, device, run_favouring, words, favourite))
    assert recorded(run) == favourite
    base_job(tmp_path, job)[1](run)

    assert on_ranks(2, device, run_favouring, [*words, "train.epochs=2"], (1, "gpipe")) == [0, 0]
    newest = readable(run / "checkpoints")[0][0].manifest
    assert newest.progress.step == 4
    assert (newest.layout["replicas"], newest.layout["schedule"]["name"]) == recorded(run) == favourite


def test_there_is_no_choice_for_one_rank_and_a_new_one_for_other_ranks():
    config = compose(["model=tiny", "data.seq_len=16", *AUTO])
    alone = prepare(config, Target(False, 1, None), may_stay_open=True).config
    assert (alone.parallel.data, alone.schedule.name) == (1, "looped")
    earlier = {"ranks": 2, "replicas": 2, "schedule": {"name": "looped"}}
    assert prepare(config, Target(False, 4, None), earlier, may_stay_open=True).has_open_layout


def chosen(words, **hardware):
    text = "\n".join(preview_for(compose([*SMALL, *words]), Hardware(gpus=2, cores=64, **hardware)))
    choice = re.search(r"Chose parallel.data=(\d) schedule=(\w+), since", text)
    assert f"schedule={choice[2]} parallel.data={choice[1]}," in text
    rows = re.findall(r"^ +\d +(\d) +(\w+) +\d +([\d,]+) ", text, re.MULTILINE)
    assert max(rows, key=lambda row: int(row[2].replace(",", "")))[:2] == choice.groups()
    return choice.groups(), {row[:2] for row in rows}


def test_the_choice_follows_the_links():
    untied = [*AUTO, "model.shape.tie_word_embeddings=false"]
    assert chosen(untied, peer_link=400)[0] == ("2", "looped")
    assert chosen(untied, peer_link=0.2)[0] in (("1", "gpipe"), ("1", "1f1b"))


def test_what_the_config_fixes_stays():
    assert chosen(["parallel.data=auto", "schedule=gpipe"])[1] == {("1", "gpipe"), ("2", "gpipe")}
    _, tried = chosen([*AUTO, "schedule.owners=[0,1,0,1,0,1]"])
    assert ("1", "looped") in tried and not tried & {("2", "looped"), ("1", "gpipe")}


def test_if_nothing_seems_to_fit_the_defaults_are_tried():
    lines = describe_choice([Candidate(2, 1, "looped", refusal="No."), Candidate(1, 2, "looped", refusal="No.")], 1)
    assert "takes the defaults, parallel.data=1 schedule=looped" in next(lines)
    with pytest.raises(HeadraceError, match=r"needs at least .* of GPU memory"):
        chosen([*AUTO, "swap.gpu_memory=2GiB"])


def test_other_words_are_refused(monkeypatch):
    for value in ("best", "0", "1.5"):
        with pytest.raises(HeadraceError, match=r"parallel\.data"):
            compose([*SMALL, f"parallel.data={value}"])
    with pytest.raises(HeadraceError, match="must be one of"):
        ScheduleConfig.of("auto")
    monkeypatch.setenv("REPLICAS", "2")
    assert compose([*SMALL, "parallel.data=${oc.env:REPLICAS}"]).parallel.data == 2
