"""Whole jobs, through the command line."""

import json
import os
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest
import torch
import transformers

from framework.errors import HeadraceError
from framework.job import run as jobs
from framework.job.compose import compose
from tests.support.jobs import Job
from tests.support.launching import LAUNCH, ROOT, base_job, metrics, run_here, run_launch
from tests.support.ranks import free_port, rank_environment

# Runs launch.py, and complains of a new process once the store exists, and of shared memory.
WATCHED = f"""
import os, pathlib, runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from framework.engine import engine

def export(self, *args, export=engine.Engine.export):
    maps = [line.split() for line in pathlib.Path("/proc/self/maps").read_text().splitlines()]
    spans = [[int(end, 16) for end in entry[0].split("-")] for entry in maps if "/dev/shm" in entry[-1] + entry[-2]]
    os.write(1, b"shared bytes: %d\\n" % sum(stop - start for start, stop in spans))  # in one piece, for two ranks
    export(self, *args)

def audit(event, args):
    if event == "mmap.__new__" and args[0] == -1:
        store.append(args)
    if store and event in ("os.fork", "os.forkpty", "os.system", "os.posix_spawn", "subprocess.Popen"):
        print("forked", event, args)

store = []
engine.Engine.export = export
sys.addaudithook(audit)
runpy.run_path({str(LAUNCH)!r}, run_name="__main__")
"""


def test_torchrun_matches_plain_pytorch_with_no_fork_and_no_shared_memory(tmp_path, device):
    words, check = base_job(tmp_path, Job(tied=True))
    (tmp_path / "watched.py").write_text(WATCHED)
    words += [f"device={device.type}", "parallel.share_gpu=true", "train.compile=false"]
    result = run_launch(words, tmp_path, ranks=2, script=tmp_path / "watched.py")
    check(tmp_path / "run")
    assert "forked os.fork" not in result.stdout
    if device.type == "cpu":  # on a GPU, Triton runs its compiler, and NCCL shares a few pages of its own
        assert "forked" not in result.stdout
        assert result.stdout.count("shared bytes: 0\n") == 2
    assert result.stderr.count("AdamW (") == 2
    assert {path.name for path in (tmp_path / "run").iterdir()} - {".lock"} == {
        "checkpoints",
        "config.yaml",
        "metrics.jsonl",
        "model",
        "run.json",
        "tensorboard",
    }
    assert {"step", "loss", "grad_norm", "lr", "tokens", "seconds"} <= metrics(tmp_path / "run")[0].keys()


@pytest.mark.slow
def test_ranks_that_start_apart_under_an_old_launcher_share_one_folder(tmp_path):
    words, check = base_job(tmp_path)
    port, processes = free_port(), []
    for rank in (1, 0):
        environment = os.environ | rank_environment(rank, 2, port)
        del environment["LOCAL_RANK"]
        command = [sys.executable, LAUNCH, f"--local-rank={rank}", *words, "output_dir=null"]
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
        time.sleep(2 * rank)
    assert [process.wait(200) for process in processes] == [0, 0]
    (folder,) = (tmp_path / "runs").iterdir()
    assert "=" not in folder.name
    assert compose([], folder / "config.yaml").output_dir == f"runs/{folder.name}"
    check(folder)


def assert_said_once_and_last(stderr, words):
    """The ranks print the cause once, and torchrun's report ends with it."""
    before, _, root_cause = stderr.partition("Root Cause")
    assert before.count(words) == 1 and words in root_cause.splitlines()[-2]
    assert "framework/" not in stderr


def test_an_error_is_printed_once_with_no_traceback_and_ends_torchruns_report(tmp_path):
    result = run_launch(["model=tiny", "data.train=missing.txt"], tmp_path, ranks=2, status=1)
    assert_said_once_and_last(result.stderr, "Cannot read missing.txt")
    assert list((tmp_path / "runs").iterdir()) == []


def test_so_does_an_error_from_before_the_ranks_have_joined(tmp_path):
    assert_said_once_and_last(run_launch(["trian"], tmp_path, ranks=2, status=1).stderr, "`headrace train`?")


# Runs launch.py with a preview that prints its arguments.
ECHOED = f"""
import runpy, sys
sys.path.insert(0, {str(ROOT)!r})
from framework.cli import plan
from framework.profiling import estimates

estimates.Hardware = dict
plan.preview_for = lambda config, hardware, world: [f"{{config.parallel.data}} {{hardware}} {{world.replicas}}"]
runpy.run_path({str(LAUNCH)!r}, run_name="__main__")
"""


@pytest.mark.slow
def test_one_process_measures_for_described_hardware_with_replicas(tmp_path):
    (tmp_path / "echoed.py").write_text(ECHOED)
    words = "plan model=tiny device=cpu parallel.data=2 --gpus 4 --peer-link 300 --measure"
    result = run_launch(words.split(), tmp_path, script=tmp_path / "echoed.py")
    assert result.stdout == "2 {'gpus': 4, 'peer_link': 300.0, 'p2p': True} 1\n"


def run_expecting_a_refusal(world, config):
    with pytest.raises(HeadraceError) as refusal:
        jobs.run(config, world)
    return str(refusal.value)


def test_one_ranks_refusal_reaches_all_and_leaves_the_folder_free(on_ranks, tmp_path):
    base_job(tmp_path)
    file = tmp_path / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    words = [f"model.path={tmp_path}/base", f"data.train={tmp_path}/rows.jsonl", f"output_dir={tmp_path}/run"]
    config = compose([*words, "schedule.owners=[1,0,1,0,1]"])
    first, second = on_ranks(2, torch.device("cpu"), run_expecting_a_refusal, config)
    assert first == second and "stored values differ" in first
    assert list((tmp_path / "run").iterdir()) == []


def test_the_quickstart_learns_and_its_export_writes_text(tmp_path):
    folder = run_here([f"output_dir={tmp_path}", "train.steps=40"], ROOT / "examples/quickstart.yaml")
    losses = [line["loss"] for line in metrics(folder)]
    assert losses[0] > 5 and max(losses[-5:]) < 3.2
    sample = run_launch([folder / "model", "The ", "--tokens=20"], tmp_path, script=ROOT / "examples/sample.py").stdout
    assert sample.startswith("The ") and len(sample) == 25


def test_epochs_rates_and_evaluations_follow_the_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, _ = base_job(tmp_path)
    lines = metrics(run_here([*words, "train.epochs=1.5", "train.eval_every=2", "lr_schedule=linear"]))
    assert [line["step"] for line in lines if "eval_loss" in line] == [2, 4, 5]
    assert [line["lr"] for line in lines if "loss" in line] == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4, 2e-4])
    lengths = [len(row.input_ids) for row in Job().data()]
    assert sum(line.get("tokens", 0) for line in lines) == sum(lengths + lengths[:9])


def test_a_traced_step_gives_a_trace_a_picture_and_where_the_time_went(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level("INFO", "framework")
    folder = run_here([*base_job(tmp_path)[0], "swap=prefetch", "train.trace_step=3"])
    events = [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert sum(event["name"] == "backward 2" for event in events) == 3
    assert max(event["ts"] + event["dur"] for event in events) <= metrics(folder)[2]["seconds"] * 1e6
    assert len(ElementTree.parse(folder / "timeline.svg").findall("{*}rect")) > 40
    assert ["lost_to_updates" in line for line in metrics(folder)[:3]] == [False, True, True]
    assert "compute lost" in caplog.text and "model TFLOP/s" in caplog.text


def test_a_run_that_stays_non_finite_ends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(HeadraceError, match="5 steps in a row were not finite"):
        run_here([*base_job(tmp_path)[0], "optimizer.lr=1e30", "train.steps=20"])
    assert [line["skipped"] for line in metrics(tmp_path / "run")][-6:] == [False] + [True] * 5


def test_a_run_that_ends_on_a_non_finite_step_fails_but_keeps_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(HeadraceError, match="last step was not finite"):
        run_here([*base_job(tmp_path)[0], "optimizer.lr=1e30", "train.steps=4"])
    assert (tmp_path / "run/model/config.json").exists()


def test_a_config_that_transformers_loads_but_will_not_save_is_exported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, check = base_job(tmp_path)
    file = tmp_path / "base/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"output_attentions": True}))
    check(run_here(words))


def test_rows_past_a_table_of_positions_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, _ = base_job(tmp_path, Job("gpt2", lengths=(70, 70)))
    with pytest.raises(HeadraceError, match="up to 70 tokens, but the model was made for 64"):
        run_here([*words, "data.seq_len=100"])


@pytest.mark.slow
def test_a_pretrained_chat_model_is_fine_tuned_on_two_ranks(tmp_path):
    name, data = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "examples/chats.jsonl"
    words = (
        f"model.path={name} data.train={data} data.shuffle=false train.batch_size=8 train.epochs=6 optimizer.lr=2e-4"
    )
    run_launch([*words.split(), "output_dir=run", "device=cpu"], tmp_path, ranks=2)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats, total, count = [json.loads(line)["messages"] for line in data.read_text().splitlines()], 0, 0
    for messages in chats[:8]:
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        labels = torch.full_like(ids, -100)
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"])
            stop = ids[0].tolist().index(tokenizer.eos_token_id, start) + 1
            labels[0, start:stop] = ids[0, start:stop]
        total += model(ids, labels=labels, num_items_in_batch=1).loss.item()
        count += int((labels != -100).sum())
    first = metrics(tmp_path / "run")[0]["loss"]
    print(f"first loss {first}, and in transformers {total / count}")
    assert first == pytest.approx(total / count, rel=1e-5)

    generate = transformers.pipeline("text-generation", str(tmp_path / "run/model"), device="cpu")
    reply = generate(chats[0][:1], do_sample=False, max_new_tokens=60)[0]["generated_text"][-1]
    print(reply)
    assert reply == chats[0][1]
