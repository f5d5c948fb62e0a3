"""Logs a run to Weights & Biases, whose client reads its login and its mode from its own settings."""

from typing import Any

from framework.errors import require
from framework.report.config import DEFAULT_PROJECT, ReportConfig
from framework.report.metrics import SAMPLES, scalars_of
from framework.report.trackers.callbacks import FAILED, RunInfo


class WandbTracker:
    title = "Weights & Biases"

    def __init__(self, config: ReportConfig) -> None:
        self._config = config
        self._run: Any = None

    def open(self, run: RunInfo) -> None:
        import wandb

        theirs = wandb.setup().settings
        online = theirs.mode not in ("offline", "dryrun", "disabled")
        # Left to itself, `init` would ask for a key on the terminal.
        require(not online or wandb.login(prompt=False), "there is no login. Run `wandb login`, or set WANDB_API_KEY")
        self._run = wandb.init(
            project=self._config.project or theirs.project or DEFAULT_PROJECT,
            name=self._config.name or theirs.run_name or run.folder.absolute().name,
            id=run.id,
            resume="allow" if online else None,  # `wandb sync` joins offline launches by their id
            dir=run.folder,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(run.settings, allow_val_change=True)
        # Its own step count only rises, so it would drop the steps that a killed run takes again.
        self._run.define_metric("*", step_metric="step")

    def send(self, lines: list[dict[str, Any]]) -> None:
        import wandb

        for line in lines:
            values: dict[str, Any] = {"step": line["step"], **scalars_of(line)}
            if samples := line.get(SAMPLES):
                rows = [list(sample.values()) for sample in samples]
                values[SAMPLES] = wandb.Table(columns=list(samples[0]), data=rows)
            self._run.log(values)

    def close(self, status: str) -> None:
        import wandb

        if self._run:
            self._run.finish(exit_code=int(status == FAILED))
        wandb.teardown()  # or it would do so at exit, where nothing limits the wait
