"""The simulator: `clock.py` plays programs, at the `prices.py` of their actions and under `contention.py`."""

from framework.plan.simulator.clock import simulate

__all__ = ["simulate"]
