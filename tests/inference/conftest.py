import pytest
import torch

from framework.inference import measure


@pytest.fixture(autouse=True)
def brief_planning(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 1)
    monkeypatch.setattr(measure, "REPEATS", 1)


@pytest.fixture(autouse=True)
def one_thread():
    """At these sizes more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
