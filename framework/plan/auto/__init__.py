"""`swap=auto`: `search.py` compares candidate placements by simulation, and `candidates.py` makes them."""

from framework.plan.auto.search import auto

__all__ = ["auto"]
