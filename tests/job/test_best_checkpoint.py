"""`checkpoint.best` where it meets the model card, and machines that share no disk."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml

from framework.errors import HeadraceError
from framework.job.evaluation.selection import ModelSelection
from tests.job.test_evaluation import OVERFITTING, RUN, losses, plain_figures, words  # noqa: F401
from tests.support.launching import run_here, run_on

BEST = [*OVERFITTING, "checkpoint.best=true", "train.early_stopping=1", "checkpoint.keep=1"]


def results_on_card(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("```yaml")[-1].strip("`\n"))


def test_the_card_names_the_step_that_was_exported(words):  # noqa: F811
    run_here([*words, *BEST])
    best = min(losses(), key=losses().get)
    assert best < max(losses()) and results_on_card(RUN / "model") == {"step": best, "eval_loss": losses()[best]}


def on_own_disk(world, folder, keys, loses_best):
    real = ModelSelection.load_best

    def load_best(self, last):
        if loses_best and world.rank == 1:
            shutil.rmtree(RUN / f"checkpoints/step-{self.history.best():08}")
        return real(self, last)

    os.chdir(folder / f"machine{world.rank}")
    with mock.patch.object(ModelSelection, "load_best", load_best):
        run_on(world, keys)


@pytest.mark.slow
@pytest.mark.parametrize("loses_best", [False, True])
def test_machines_need_no_shared_disk_and_one_may_lose_the_best(on_ranks, words, tmp_path, loses_best):  # noqa: F811
    for rank in range(2):
        Path(f"machine{rank}").mkdir()
        for name in ("base", "rows.jsonl", "held.jsonl"):
            Path(f"machine{rank}", name).symlink_to(tmp_path / name)
    on_ranks(2, torch.device("cpu"), on_own_disk, tmp_path, [*words, *BEST], loses_best)
    run = "machine0" / RUN
    found = losses(run)
    step = max(found) if loses_best else min(found, key=found.get)
    assert plain_figures(run / "model", "held.jsonl")[0] == pytest.approx(found[step], rel=1e-5)
    assert results_on_card(run / "model")["step"] == step


def with_own_prompts(world, folder, keys):
    os.chdir(folder)
    with pytest.raises(HeadraceError, match=r"report\.max_new_tokens differs between rank 0 and rank 1"):
        run_on(world, [*keys, "model.tokenizer=bytes", "report.prompts=[a]", f"report.max_new_tokens={world.rank + 1}"])


@pytest.mark.slow
def test_ranks_that_would_answer_differently_are_refused(on_ranks, words, tmp_path):  # noqa: F811
    on_ranks(2, torch.device("cpu"), with_own_prompts, tmp_path, words)
