"""Runs launch.py as users do."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from framework.distributed.world import World
from framework.job import run as jobs
from framework.job.compose import compose
from tests.support.jobs import Job, Outcome, assert_matches, train_plainly
from tests.support.ranks import free_port

ROOT = Path(__file__).resolve().parents[2]
LAUNCH = ROOT / "launch.py"


def write_rows(path, rows):
    path.write_text(
        "".join(json.dumps({key: part.tolist() for key, part in row._asdict().items()}) + "\n" for row in rows)
    )


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def figures(folder):
    return [line[key] for line in metrics(folder) for key in ("step", "loss", "grad_norm", "eval_loss") if key in line]


def stored(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def assert_same_tensors(folder, other):
    torch.testing.assert_close(stored(folder), stored(other), rtol=0, atol=0)


def base_job(folder, job=None):
    """Saves a job's model and rows. Gives the overrides that train it from there, and a check of an output folder."""
    job = job or Job()
    job.model().save_pretrained(folder / "base")
    write_rows(folder / "rows.jsonl", job.data())
    words = (
        "model.path=base data.train=rows.jsonl data.eval=rows.jsonl data.shuffle=false output_dir=run device=cpu "
        f"train.precision=fp32 train.batch_size={job.batch_size} train.micro_batch_size={job.micro_batch_size} "
        f"train.clip_norm={job.clip_norm} optimizer.lr={job.lr} optimizer.betas=[0.9,0.95] optimizer.eps=1e-4 "
        "optimizer.weight_decay=0.1 train.eval_first=false"
    )

    def check(run):
        *steps, evaluation = metrics(run)
        weights = transformers.AutoModelForCausalLM.from_pretrained(run / "model").named_parameters()
        losses, norms = ([step[key] for step in steps] for key in ("loss", "grad_norm"))
        assert_matches(job, Outcome(losses, norms, evaluation["eval_loss"], dict(weights)), train_plainly(job))

    return words.split(), check


def saved(folder, job, *more):
    """Like `base_job`, with paths that hold in any rank's working directory."""
    words, _ = base_job(folder, job)
    paths = [f"model.path={folder}/base", f"output_dir={folder}/run"]
    return [*words, *paths, *(f"data.{key}={folder}/rows.jsonl" for key in ("train", "eval")), *more]


def run_on(world, words, replicas=1):
    """In this process, which is one of the world's ranks."""
    return jobs.run(compose(words), world.on_mesh(replicas) if replicas > 1 else world)


def run_here(words, recipe=None):
    return jobs.run(compose(words, recipe), World(torch.device("cpu"), threads=2))


def launcher(ranks):
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks}"
    return [sys.executable, *(torchrun.split() if ranks > 1 else [])]


def run_launch(words, folder, ranks=1, status=0, script=LAUNCH, **environment):
    command = [*launcher(ranks), script, *words]
    result = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == status, result.stderr
    return result
