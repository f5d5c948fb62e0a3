"""Sets up all that follows a run on its first rank: the console, the metrics files, trackers and callbacks."""

import contextlib
import socket
import uuid
from dataclasses import asdict
from typing import Any

from framework.checkpoint.card import publishable
from framework.errors import require_extra
from framework.job.compose import instantiated
from framework.job.config import Config
from framework.job.plugins import TARGET
from framework.job.run_folder.output import OutputFolder
from framework.plan.plugins.plugin import blaming
from framework.report.metrics import Reporter
from framework.report.progress import ProgressDisplay
from framework.report.summary import Summary
from framework.report.trackers.background import InBackground
from framework.report.trackers.callbacks import Callbacks, RunInfo, require_callback
from framework.report.trackers.to_mlflow import MlflowTracker
from framework.report.trackers.to_wandb import WandbTracker

_TRACKERS: dict[str, Any] = {"wandb": WandbTracker, "mlflow": MlflowTracker}


def callbacks_of(config: Config) -> list[Any]:
    """Makes the trackers and the user's callbacks, or refuses them. None is called yet, so this can come early."""
    callbacks: list[Any] = []
    for name in dict.fromkeys(config.report.to):
        require_extra(name, f"report.to={name}")
        callbacks.append(InBackground(_TRACKERS[name](config.report)))
    for section in config.report.callbacks:
        with blaming("report.callbacks", section[TARGET]):
            callbacks.append(instantiated({"_partial_": False, **section}, config.plugin_dir or "."))
        require_callback(section[TARGET], callbacks[-1])
    return callbacks


def open_reporters(
    config: Config, callbacks: list[Any], output: OutputFolder, step: int, steps: int, stack: contextlib.ExitStack
) -> list[Reporter]:
    """Returns this rank's reporters for a run that goes on after `step` of `steps`. They close with `stack`."""
    if not output.metrics:
        return []
    settings = publishable({name: section for name, section in asdict(config).items() if name != "report"})
    # A run that an earlier release began has no id, and must not share one with all others.
    own_id = output.record.run or uuid.uuid5(uuid.NAMESPACE_URL, f"{socket.gethostname()}{output.path.resolve()}").hex
    run = RunInfo(own_id, output.path, step, steps, settings)
    reporters = [Summary(), Callbacks(callbacks, run), output.metrics, ProgressDisplay(steps, step)]
    for reporter in reporters:
        stack.callback(reporter.close)
    return reporters
