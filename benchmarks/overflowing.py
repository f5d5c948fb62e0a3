"""Runs launch.py with the fp16 loss scale pushed far too high before one step, to show that the run recovers.

python benchmarks/overflowing.py STEP [key=value ...]
"""

import runpy
import sys
from typing import Any

from launching import LAUNCH

TOO_HIGH = 2.0**26


def main() -> None:
    sys.path.insert(0, str(LAUNCH.parent))
    from framework.engine.engine import Engine, StepResult
    from framework.optim.loss_scale import LossScale

    at, step = int(sys.argv.pop(1)), Engine.step

    def overflowing(engine: Engine, *arguments: Any) -> StepResult:
        if engine.steps + 1 == at:
            engine.loss_scale = LossScale(TOO_HIGH)
        return step(engine, *arguments)

    Engine.step = overflowing  # type: ignore[method-assign, assignment]
    runpy.run_path(str(LAUNCH), run_name="__main__")


if __name__ == "__main__":
    main()
