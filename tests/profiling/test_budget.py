import pytest
import torch

from framework.distributed.world import World
from framework.profiling import budget

GIB = 2**30
LOWERED, CROWDED = "is free; using that", "Other processes hold most"


@pytest.mark.parametrize(
    ("free", "asked", "given", "causes"),
    [
        (79, None, 78, []),
        (79, 24, 24, []),
        (79, 100, 78, [LOWERED]),
        (30, 24, 24, []),
        (30, None, 29, [CROWDED]),
        (0, 24, 0, [LOWERED, CROWDED]),
    ],
)
def test_a_budget_that_is_lowered_says_why_once(free, asked, given, causes, monkeypatch, warnings_logged):
    monkeypatch.setattr(budget, "free_memory", lambda _: free * GIB)
    monkeypatch.setattr(budget, "total_memory", lambda _: 80 * GIB)
    for _ in range(2):
        assert budget.device_budget(World(torch.device("cpu")), asked and asked * GIB) == given * GIB
    assert all(cause in text for cause, text in zip(causes, warnings_logged(), strict=True))
