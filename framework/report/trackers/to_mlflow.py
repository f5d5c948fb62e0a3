"""Logs a run to MLflow, whose client reads its server and its credentials from the environment."""

import os
import time
from typing import Any

from framework.report.config import DEFAULT_PROJECT, ReportConfig
from framework.report.metrics import SAMPLES, scalars_of
from framework.report.trackers.callbacks import FAILED, FINISHED, STOPPED, RunInfo

_ID_TAG = "headrace.run"
_STATUSES = {FINISHED: "FINISHED", STOPPED: "KILLED", FAILED: "FAILED"}


class MlflowTracker:
    title = "MLflow"

    def __init__(self, config: ReportConfig) -> None:
        self._config = config
        self._id = ""  # MLflow's own, once the run is open

    def open(self, run: RunInfo) -> None:
        import mlflow
        from mlflow.entities import Param, RunTag

        self._client = client = mlflow.MlflowClient()
        project = self._config.project or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        found = client.get_experiment_by_name(project)
        experiment = found.experiment_id if found else client.create_experiment(project)
        earlier = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'")
        name = self._config.name or run.folder.absolute().name
        theirs = earlier[0] if earlier else client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=name)
        self._id = theirs.info.run_id
        client.update_run(self._id, status="RUNNING")
        # A parameter can never change, so what a later launch has changed becomes a tag.
        settings, known = _flat(run.settings), theirs.data.params
        params = [Param(key, value) for key, value in settings.items() if key not in known]
        tags = [RunTag(f"resumed.{key}", value) for key, value in settings.items() if known.get(key, value) != value]
        client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def send(self, lines: list[dict[str, Any]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(key, value, now, line["step"]) for line in lines for key, value in scalars_of(line).items()]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)
        for line in (line for line in lines if SAMPLES in line):
            self._client.log_dict(self._id, {SAMPLES: line[SAMPLES]}, f"{SAMPLES}/step-{line['step']:08}.json")

    def close(self, status: str) -> None:
        if self._id:
            self._client.set_terminated(self._id, _STATUSES[status])


def _flat(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the settings as text, under keys such as `train.steps`."""
    sections = {name: section for name, section in settings.items() if isinstance(section, dict)}
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return {key: str(value) for key, value in (settings | flat).items() if key not in sections}
