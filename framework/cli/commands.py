"""Parses the command line, runs the command that it names, and prints the cause of a failure.

Heavy modules are imported inside the functions, so that `--help` does not wait for torch, and the error for a
misspelt key does not wait for transformers.
"""

import argparse
import difflib
import importlib
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.cli.keys import MANUAL
from framework.cli.startup import Parser, UsageError, config_from, importing, is_recipe, recipe_at, waits_shown
from framework.console import waiting_for, write_line
from framework.distributed.torchrun import record_cause
from framework.errors import HeadraceError, require
from framework.report.printable import printable
from framework.version import VERSION

if TYPE_CHECKING:
    from framework.job.config import Config

_COMMANDS = {
    "train": "train a model. It is the default, so the word may be left out",
    "chat": "talk to a run's model or adapter",
    "eval": "score a model on validation data",
    "plan": "predict a job's memory and speed, without loading weights",
    "data": "show which tokens of the data a job would learn",
    "import": "turn an Axolotl, LLaMA-Factory or TRL recipe into one for Headrace",
    "export": "write a Hugging Face folder from a checkpoint",
    "doctor": "check this machine. Under torchrun, test the ranks and their links",
    "keys": "list the config keys, or with a word those that mention it",
}
# Commands that parse their own words, and the module of `framework.cli` whose `main` runs each.
_MODULES = {"chat": "chat", "eval": "evaluate", "import": "import_recipe", "keys": "keys"}
_OTHER_TOOLS_COMMANDS = {
    **dict.fromkeys(("sft", "dpo", "kto", "run", "fit", "finetune"), "train"),
    **dict.fromkeys(("inference", "generate"), "chat"),
    "evaluate": "eval",
    "preprocess": "data",
    **dict.fromkeys(("merge", "merge-lora"), "export"),
    "env": "doctor",
    "version": "--version",
}
_MISSING_COMMANDS = {
    "resume": "To resume a run, repeat its command with the same output_dir.",
    "serve": "`headrace chat RUN` talks to a model, and a server such as vLLM takes the run's model/ folder.",
}
_EXAMPLES = """examples:
  headrace train train.steps=100        # a demonstration, with no model or data of yours
  headrace train model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl lora.rank=16 output_dir=runs/a
  headrace chat runs/a
  headrace eval runs/a data.eval=test.jsonl
  headrace recipe.yaml optimizer.lr=1e-4
  torchrun --nproc-per-node 2 -m framework recipe.yaml
  headrace plan model=qwen3_8b model.init=random swap.gpu_memory=24GiB --gpus 8 --link pcie4
  headrace import axolotl.yml recipe.yaml
  headrace export runs/a/checkpoints/step-00000100 [FOLDER]
"""
_HARDWARE: tuple[str, ...] = ("gpus", "tflops", "link", "peer_link", "disk_rate", "cores", "measure")
_HARDWARE += ("no_p2p", "link_widths", "host_bandwidth")
_SECONDS_BEHIND_FIRST_RANK = 5
# Loggers that only the first rank need show.
SAME_ON_EVERY_RANK = ("framework.data", "framework.job", "framework.model", "framework.profiling", "framework.report")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command in `argv`, or in `sys.argv`. On an error it prints the cause and ends the process."""
    rank = int(os.environ.get("RANK", 0))
    _set_up_logging(rank)
    # OpenMP threads that spin make a step many times slower once another thread needs a core.
    # This must be set before torch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        _dispatch(sys.argv[1:] if argv is None else argv)
        return
    # These are errors from before the ranks have joined. The watchdog reports later ones.
    except HeadraceError as error:
        # Most errors hit all ranks alike. The others wait, so that torchrun stops them before they repeat the message.
        time.sleep(_SECONDS_BEHIND_FIRST_RANK if int(os.environ.get("LOCAL_RANK", 0)) else 0)
        where = f" on rank {rank}" if rank else ""
        message, status = f"error{where}: {error}", 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        message, status = f"Rank {rank} was interrupted", 130
    except Exception:
        message, status = traceback.format_exc(), 1
    message = printable(message, keep="\n\t")
    write_line(sys.stderr, message)
    record_cause(message)
    # A thread may still be connecting inside torch, where an orderly exit would hang or abort.
    os._exit(status)


def _dispatch(argv: Sequence[str]) -> None:
    """Hands the words to the command that the first of them names."""
    launcher = Parser(prog="headrace", add_help=False, allow_abbrev=False)
    launcher.add_argument("--local-rank", "--local_rank", type=int)  # older launchers put it before all else
    launched, words = launcher.parse_known_args(argv)
    if launched.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(launched.local_rank))
    command = words[0] if words else "train"
    if command in _MODULES:
        importlib.import_module(f"framework.cli.{_MODULES[command]}").main(words[1:])
    elif command == "help":
        _dispatch([*words[1:2], "--help"])
    else:
        _require_command(command)
        _run(_parser().parse_job(words))


def _require_command(word: str) -> None:
    """Refuses a first word that is no command, recipe, override or option."""
    if word in _COMMANDS or "=" in word or word.startswith("-") or is_recipe(word):
        return
    meant = _OTHER_TOOLS_COMMANDS.get(word) or next(iter(difflib.get_close_matches(word, _COMMANDS, 1, 0.7)), None)
    advice = f"Did you mean `headrace {meant}`?" if meant else "See `headrace --help`."
    advice = _MISSING_COMMANDS.get(word, advice)
    raise HeadraceError(f"{word!r} is not a command or a YAML recipe, and not of the form key=value. {advice}")


def _run(arguments: argparse.Namespace) -> None:
    require(
        arguments.overrides[:1] == ["doctor"] or not arguments.disk, "--disk is for `doctor`. Give swap.disk=FOLDER."
    )
    if arguments.overrides[:1] in (["export"], ["doctor"]):
        _run_tool(arguments)
        return
    require(not arguments.trust_remote_code, "--trust-remote-code is for `export`. Give model.trust_remote_code=true.")
    command = arguments.overrides[0] if arguments.overrides[:1] in (["train"], ["plan"], ["data"]) else None
    described = {key: value for key in _HARDWARE if (value := getattr(arguments, key)) is not None}
    option = next(iter(described), "").replace("_", "-")
    remedy = f". To train on {arguments.gpus} GPUs, run torchrun --nproc-per-node {arguments.gpus} -m framework ..."
    remedy = remedy if (arguments.gpus or 1) > 1 else ""
    require(command == "plan" or not described, f"--{option} is an option of `headrace plan`{remedy}")
    require(command == "data" or arguments.samples is None, "--samples is an option of `headrace data`")
    words = arguments.overrides[1:] if command else arguments.overrides
    config = config_from(words, recipe_at(arguments.config_dir, arguments.config_name))
    if arguments.cfg:
        from framework.job.compose import to_yaml

        print(to_yaml(config), end="")
    elif command == "data":
        _show_data(config, arguments.samples)
    elif command == "plan":
        with waits_shown():
            _plan(config, described)
    else:
        with waits_shown():
            _train(config)


def _train(config: "Config") -> None:
    from framework import ops
    from framework.distributed.world import joined

    with joined(config.device, config.parallel) as world:
        # On an empty cache, the ops build while transformers is imported and the model is compiled.
        threading.Thread(target=ops.load, daemon=True).start()
        with importing():
            from framework.job.run import run

        run(config, world)


def _plan(config: "Config", described: dict[str, Any]) -> None:
    """Prints a plan for the hardware that the options describe, or for this machine if there are none."""
    from framework.distributed.world import joined

    elsewhere, measure = bool(described), described.pop("measure", False)
    p2p = not described.pop("no_p2p", False)
    device = "cpu" if elsewhere and not measure else config.device
    parallel = replace(config.parallel, data=1) if elsewhere else config.parallel
    with joined(device, parallel) as world:
        with importing():
            from framework.cli.plan import preview_for, preview_here
            from framework.profiling.estimates import Hardware

        if elsewhere:
            lines = preview_for(config, Hardware(**described, p2p=p2p), world if measure else None)
        else:
            lines = preview_here(world, config)
        if world.rank == 0:
            with waiting_for("Comparing layouts"):
                for line in lines:
                    write_line(sys.stdout, line)


def _show_data(config: "Config", samples: int | None) -> None:
    with importing():
        from framework.cli.data import show_data

    if int(os.environ.get("RANK", 0)) == 0:
        show_data(config, samples)


def _run_tool(arguments: argparse.Namespace) -> None:
    """Runs `doctor` or `export`, the commands that take no config."""
    command, *words = arguments.overrides
    if command == "doctor" and "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ and not arguments.disk:
        with importing():
            from framework.cli.selftest import run

        run.main(words)
        return
    if command == "doctor":
        require(not words, "`headrace doctor` takes no arguments but --disk FOLDER")
        from framework.cli.doctor import examine

        for line in examine(arguments.disk.expanduser() if arguments.disk else None):
            write_line(sys.stdout, line)
        return
    require(len(words) in (1, 2), "Give `headrace export CHECKPOINT`, and a folder to write to if you like")
    with importing():
        from framework.checkpoint.offline import export_checkpoint

    paths = [Path(word).expanduser() for word in words]
    with waits_shown(), waiting_for("Reading the checkpoint"):
        export_checkpoint(paths[0], paths[1] if paths[1:] else None, arguments.trust_remote_code)


def widths(text: str) -> tuple[int, ...]:
    """Reads a list such as 16,16,4 or x16,x16,x4. argparse puts this function's name in its error."""
    return tuple(int(word.strip().removeprefix("x")) for word in text.split(","))


def _parser() -> Parser:
    commands = "\n".join(f"  {name:8}{meaning}" for name, meaning in _COMMANDS.items())
    pointers = f"`headrace keys` lists the config keys, and the manual is in {MANUAL}"
    parser = Parser(
        prog="headrace",
        usage="headrace [COMMAND] [RECIPE.yaml] [key=value ...] [options]",
        description=f"Trains models that do not fit in GPU memory.\n\ncommands:\n{commands}",
        epilog=f"{_EXAMPLES}\n{pointers}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"headrace {VERSION}")
    parser.add_argument("--config", "--config-name", "-cn", dest="config_name", metavar="RECIPE", help="a YAML recipe")
    parser.add_argument("--config-dir", "--config-path", "-cd", "-cp", type=Path, metavar="DIR", help="its folder")
    parser.add_argument("--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
    parser.add_argument("--trust-remote-code", action="store_true", help="for `export`, run a model's own Python files")
    parser.add_argument("--samples", type=int, help="for `data`, how many rows to show; 3 by default")
    parser.add_argument("--disk", type=Path, metavar="FOLDER", help="for `doctor`, a folder to measure for swap.disk")
    hardware = parser.add_argument_group("for `plan`, to describe another machine (swap.gpu_memory sizes each GPU)")
    hardware.add_argument("--gpus", type=int, help="the number of GPUs; 1 by default")
    hardware.add_argument("--tflops", type=float, help="the TFLOP/s that one GPU sustains; 150 by default")
    hardware.add_argument("--link", choices=["pcie3", "pcie4", "pcie5"], help="host to GPU; pcie4 by default")
    hardware.add_argument("--link-widths", type=widths, metavar="16,4,..", help="each GPU's slot; all x16 by default")
    hardware.add_argument("--no-p2p", action="store_true", default=None, help="GPUs talk through the host's memory")
    hardware.add_argument("--peer-link", type=float, help="GB/s between two GPUs; --link's, or half with --no-p2p")
    hardware.add_argument("--host-bandwidth", type=float, help="GB/s of the host's memory; 150 by default")
    hardware.add_argument("--disk-rate", type=float, help="GB/s from the folder of swap.disk; 3 by default")
    hardware.add_argument("--cores", type=int, help="the machine's CPU cores; 16 by default")
    hardware.add_argument(
        "--measure",
        action="store_true",
        default=None,
        help="time the layers on this machine's device, in place of --tflops",
    )
    return parser


class _Handler(logging.Handler):
    """Writes log records to stderr. It looks the stream up each time, since the progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage(), keep="\n\t")
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        write_line(sys.stderr, prefix + message)


def _set_up_logging(rank: int) -> None:
    """Sends the package's log to the console. Only rank 0 prints what all ranks would say alike."""
    log = logging.getLogger("framework")
    log.addHandler(_Handler())
    log.setLevel(logging.INFO)
    log.propagate = False
    if rank:
        for name in SAME_ON_EVERY_RANK:
            logging.getLogger(name).setLevel(logging.ERROR)
