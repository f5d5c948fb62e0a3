"""`headrace eval`: prints the held-out loss of a run's export or of any model, and its answers to prompts."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from framework.cli.startup import (
    Parser,
    config_from,
    importing,
    is_recipe,
    suggesting_runs,
    waits_shown,
    without_training_notes,
)
from framework.console import write_line
from framework.errors import HeadraceError, require

_EXAMPLES = """examples:
  headrace eval runs/a                              # the run's export, on the run's held-out rows
  headrace eval runs/a data.eval=test.jsonl         # on other rows
  headrace eval HuggingFaceTB/SmolLM2-135M-Instruct data.eval=test.jsonl
  headrace eval recipe.yaml                         # the model that the recipe starts from
"""


def main(words: Sequence[str]) -> None:
    arguments = _parser().parse_job(words)
    subjects = [word for word in arguments.words if Path(word).is_dir() or not ("=" in word or is_recipe(word))]
    settings = [word for word in arguments.words if word not in subjects]
    for file in filter(os.path.isfile, subjects):
        raise HeadraceError(f"{file} is a file, and not a run or a model. For rows to evaluate, give data.eval={file}")
    require(len(subjects) <= 1, f"Give one run or model, and not {' and '.join(subjects)}")
    require(subjects or settings, "Give a run's folder, or a model and data.eval. See `headrace eval --help`.")
    if any(word.startswith("data.eval=") and word != "data.eval=null" for word in settings):
        settings.insert(0, "data.eval_fraction=null")
    subject = subjects[0] if subjects else None
    with waits_shown(), without_training_notes(), suggesting_runs(subject):
        _evaluate(subject, settings, arguments.json)


def _evaluate(subject: str | None, settings: list[str], as_json: bool) -> None:
    with importing():
        from framework.checkpoint.manifest import MANIFEST
        from framework.distributed.world import joined
        from framework.job.evaluation.standalone import evaluate, with_export_of, with_model
        from framework.job.run_folder.folder import CONFIG, RECORD
        from framework.report.metrics import without_nan
        from framework.report.progress import describe_evaluation

    folder, step, began = Path(subject or "").expanduser(), 0, None
    if subject is None:
        config = config_from(settings)
    elif (folder / RECORD).is_file():
        # The run's layout was for its own ranks.
        layout = ["parallel.data=1", "schedule=looped", "schedule.owners=null", "schedule.head_owners=null"]
        began = config_from([*layout, "train.micro_batch_size=null", *settings], folder / CONFIG)
        config, step = with_export_of(folder, began)
    else:
        require(
            not (folder / MANIFEST).exists(), f"{folder} is a checkpoint. `headrace export {folder}` makes a model."
        )
        has_recipe = any(map(is_recipe, settings))
        began = config_from(settings if has_recipe else [f"model.path={subject}", *settings])
        config = with_model(subject, began) if has_recipe else began
    if began and config.model != began.model:
        _refuse_changes_to_the_model(settings)
    has_work = config.data.eval or config.data.eval_fraction or config.report.prompts
    require(has_work, "There is nothing to evaluate. Give data.eval, or report.prompts.")
    with joined(config.device, config.parallel) as world:
        evaluation = evaluate(config, world, step, began)
        line = json.dumps(without_nan(evaluation.as_line()))
        shown = [line] if as_json else describe_evaluation(evaluation, subject or config.model.path or "the model")
        for text in shown if world.rank == 0 else ():
            write_line(sys.stdout, text)


def _refuse_changes_to_the_model(settings: list[str]) -> None:
    """Refuses keys that would describe the model that a job began with, and so not its export."""
    for key in (word.lstrip("+").partition("=")[0] for word in settings):
        has_effect = not key.startswith(("model.", "lora.")) or key in ("model.kernels", "model.trust_remote_code")
        require(has_effect, f"{key} would have no effect on an export. Name its folder, with no run or recipe.")


def _parser() -> Parser:
    parser = Parser(
        prog="headrace eval",
        description="Scores a model on held-out rows, from streamed weights. It trains nothing, and writes no folder.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "words", nargs="*", metavar="RUN | MODEL | RECIPE | key=value", help="what to score, and any keys"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as a line of metrics.jsonl")
    return parser
