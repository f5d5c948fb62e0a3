"""`Trainer.load(folder)` gives the last save, and no save costs an earlier one."""

import pytest
import torch
from torch import nn

from framework import Trainer
from framework.errors import HeadraceError
from tests.checkpoint.meddling import write
from tests.support.jobs import tiny_model

BATCH = torch.linspace(-1, 1, 48).view(6, 8), torch.arange(6)


@pytest.fixture
def trainer():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with Trainer(model, optimizer, BATCH, loss=nn.functional.cross_entropy, device="cpu", swap="resident") as opened:
        yield opened


def step_and_save(trainer, folder, lr=1e-2):
    trainer.step(BATCH, lr)
    return trainer.save(folder), trainer.state_dict()


def assert_loads(trainer, path, weights):
    trainer.load(path)
    torch.testing.assert_close(trainer.state_dict(), weights, rtol=0, atol=0)


def test_after_a_roll_back_the_last_save_loads_and_so_does_every_other(trainer, tmp_path):
    saves = [step_and_save(trainer, tmp_path) for _ in range(4)]
    for lr in (0.1, 0.2):
        trainer.load(saves[0][0])
        saves.append(step_and_save(trainer, tmp_path, lr))
        assert_loads(trainer, tmp_path, saves[-1][1])
        assert trainer.steps == 2
    for path, weights in saves:
        assert_loads(trainer, path, weights)
    trainer.load(saves[0][0])
    assert trainer.save(tmp_path) == saves[0][0]
    assert_loads(trainer, tmp_path, saves[0][1])


def test_a_save_keeps_what_else_is_in_the_folder(trainer, tmp_path, warnings_logged):
    others = [write(tmp_path / "checkpoints" / name) for name in ("step-00000001/a", "step-00000007", "b.partial")]
    _, weights = step_and_save(trainer, tmp_path)
    trainer.step(BATCH)
    assert_loads(trainer, tmp_path, weights)
    assert all(path.read_text() == "mine" for path in others) and not warnings_logged()


def test_a_save_that_is_not_finite_does_not_take_the_place_of_a_good_one(trainer, tmp_path, warnings_logged):
    _, weights = step_and_save(trainer, tmp_path)
    step_and_save(trainer, tmp_path, lr=1e39)
    assert_loads(trainer, tmp_path, weights)
    assert ["not finite" in warning for warning in warnings_logged()] == [True, True]


def test_weights_that_are_not_finite_are_not_exported(tmp_path):
    model, ids = tiny_model(), torch.arange(12).view(2, 6)
    batch = {"input_ids": ids, "labels": ids}
    with Trainer(model, torch.optim.AdamW(model.parameters(), 1e39), batch, device="cpu") as trainer:
        trainer.step(batch)
        with pytest.raises(HeadraceError, match="is not finite"):
            trainer.export(tmp_path / "model")
    assert not (tmp_path / "model").exists()
