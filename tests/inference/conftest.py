import pytest
import torch

from framework.inference import measure


@pytest.fixture(autouse=True)
def brief_planning(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "REPEATS", 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
