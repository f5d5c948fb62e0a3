import pytest

from framework.optim.lr_schedule import LrScheduleConfig, lr_factor


@pytest.mark.parametrize(
    ("config", "factors"),
    [
        (LrScheduleConfig("constant", 2), [0.5, 1, 1, 1, 1]),
        (LrScheduleConfig("linear", 1), [1, 1, 0.75, 0.5, 0.25]),
        (LrScheduleConfig("cosine", 0), [1, 0.75, 0.25]),
        (LrScheduleConfig("linear", 0, final_ratio=0.5), [1, 0.75]),
        (LrScheduleConfig("cosine", 4), [0.25, 0.5]),
    ],
)
def test_factors(config, factors):
    assert [lr_factor(config, step, len(factors)) for step in range(1, len(factors) + 1)] == pytest.approx(factors)
