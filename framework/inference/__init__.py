"""Runs a module that starts in host memory while its layers load, for a quick first call or a model too large to fit.

`streamed.py` is the entry point. `trace.py` learns the order in which weights are used, `plan.py`, `planner.py` and
`measure.py` decide how to copy them, and `loader.py` does so. `guards.py` makes an op wait for a weight that is late.
"""

from framework.inference.streamed import Streamed, stream

__all__ = ["Streamed", "stream"]
