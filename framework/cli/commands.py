"""Parses the command line, and runs training or one of the commands `plan`, `data`, `export` and `doctor`.

Heavy modules are imported inside the functions, so that `--help` does not wait for torch, and the error for a
misspelt key does not wait for transformers.
"""

import argparse
import contextlib
import gc
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.console import showing_waits, waiting_for, write_line
from framework.errors import HeadraceError, require
from framework.report.printable import printable
from framework.version import VERSION

if TYPE_CHECKING:
    from framework.job.config import Config

_EXAMPLE = """examples:
  headrace train.steps=100                                        # a demonstration, with no model or data of yours
  torchrun --nproc-per-node 2 -m framework model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
  headrace data model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
  headrace plan model=qwen3_8b model.init=random swap.gpu_memory=24GiB --gpus 8 --link pcie4
  headrace export runs/chat/checkpoints/step-00000100 [FOLDER]    # a Hugging Face folder from a checkpoint
  headrace doctor [--disk FOLDER]                                 # check this machine, and a folder for swap.disk
"""
_HARDWARE = ("gpus", "tflops", "link", "peer_link", "disk_rate", "cores", "measure")
_SECONDS_BEHIND_FIRST_RANK = 5
# Loggers that only the first rank need show.
SAME_ON_EVERY_RANK = ("framework.data", "framework.job", "framework.model", "framework.profiling", "framework.report")
_RECIPE_ENDINGS = (".yaml", ".yml")


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command in `argv`, or in `sys.argv`. On an error it prints the cause and ends the process."""
    arguments = _parser().parse_intermixed_args(argv)
    if arguments.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(arguments.local_rank))
    rank = int(os.environ.get("RANK", 0))
    _set_up_logging(rank)
    # OpenMP threads that spin make a step many times slower once another thread needs a core.
    # This must be set before torch is imported.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        _run(arguments)
        return
    # These are errors from before the ranks have joined. The watchdog reports later ones.
    except HeadraceError as error:
        # Most errors hit all ranks alike. The others wait, so that torchrun stops them before they repeat the message.
        time.sleep(_SECONDS_BEHIND_FIRST_RANK if int(os.environ.get("LOCAL_RANK", 0)) else 0)
        where = f" on rank {rank}" if rank else ""
        message, status = f"error{where}: {error}", 1
    except KeyboardInterrupt:
        message, status = f"Rank {rank} was interrupted", 130
    except Exception:
        message, status = traceback.format_exc(), 1
    write_line(sys.stderr, printable(message, keep="\n\t"))
    # A thread may still be connecting inside torch, where an orderly exit would hang or abort.
    os._exit(status)


def _run(arguments: argparse.Namespace) -> None:
    require(
        arguments.overrides[:1] == ["doctor"] or not arguments.disk, "--disk is for `doctor`. Give swap.disk=FOLDER."
    )
    if arguments.overrides[:1] in (["export"], ["doctor"]):
        _run_tool(arguments)
        return
    require(not arguments.trust_remote_code, "--trust-remote-code is for `export`. Give model.trust_remote_code=true.")
    command = arguments.overrides[0] if arguments.overrides[:1] in (["plan"], ["data"]) else None
    described = {key: value for key in _HARDWARE if (value := getattr(arguments, key)) is not None}
    option = next(iter(described), "").replace("_", "-")
    require(command == "plan" or not described, f"--{option} is an option of `headrace plan`")
    require(command == "data" or arguments.samples is None, "--samples is an option of `headrace data`")
    with _importing():
        from framework.job.compose import compose, to_yaml

    overrides = arguments.overrides[1:] if command else arguments.overrides
    config = compose(overrides, _recipe(arguments.config_dir, arguments.config_name))
    if arguments.cfg:
        print(to_yaml(config), end="")
    elif command == "data":
        _show_data(config, arguments.samples)
    elif command == "plan":
        with _waits_shown():
            _plan(config, described)
    else:
        with _waits_shown():
            _train(config)


def _waits_shown() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if int(os.environ.get("RANK", 0)) else showing_waits()


def _train(config: "Config") -> None:
    from framework import ops
    from framework.distributed.world import joined

    with joined(config.device, config.parallel) as world:
        # On an empty cache, the ops build while transformers is imported and the model is compiled.
        threading.Thread(target=ops.load, daemon=True).start()
        with _importing():
            from framework.job.run import run

        run(config, world)


def _plan(config: "Config", described: dict[str, Any]) -> None:
    """Prints a plan for the hardware that the options describe, or for this machine if there are none."""
    from framework.distributed.world import joined

    elsewhere, measure = bool(described), described.pop("measure", False)
    device = "cpu" if elsewhere and not measure else config.device
    parallel = replace(config.parallel, data=1) if elsewhere else config.parallel
    with joined(device, parallel) as world:
        with _importing():
            from framework.cli.plan import preview_for, preview_here
            from framework.profiling.estimates import Hardware

        if elsewhere:
            lines = preview_for(config, Hardware(**described), world if measure else None)
        else:
            lines = preview_here(world, config)
        if world.rank == 0:
            with waiting_for("Comparing layouts"):
                for line in lines:
                    write_line(sys.stdout, line)


def _show_data(config: "Config", samples: int | None) -> None:
    with _importing():
        from framework.cli.data import show_data

    if int(os.environ.get("RANK", 0)) == 0:
        show_data(config, samples)


def _run_tool(arguments: argparse.Namespace) -> None:
    """Runs `doctor` or `export`, the commands that take no config."""
    command, *words = arguments.overrides
    if command == "doctor":
        require(not words, "`headrace doctor` takes no arguments but --disk FOLDER")
        from framework.cli.doctor import examine

        for line in examine(arguments.disk.expanduser() if arguments.disk else None):
            write_line(sys.stdout, line)
        return
    require(len(words) in (1, 2), "Give `headrace export CHECKPOINT`, and a folder to write to if you like")
    with _importing():
        from framework.checkpoint.offline import export_checkpoint

    paths = [Path(word).expanduser() for word in words]
    with _waits_shown(), waiting_for("Reading the checkpoint"):
        export_checkpoint(paths[0], paths[1] if paths[1:] else None, arguments.trust_remote_code)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Hides the objects that imports create from Python's garbage collector.

    They are many and they last, so each full collection would pause every thread of a step to scan them.
    """
    gc.disable()
    try:
        with waiting_for("Importing libraries"):
            yield
    finally:
        gc.freeze()
        gc.enable()


def _recipe(folder: Path | None, name: str | None) -> Path | None:
    """Returns the file that --config-dir and --config-name mean. The name may leave out its .yaml or .yml."""
    if folder is None and name is None:
        return None
    given = (folder or Path()).expanduser() / Path(name or "config").expanduser()
    endings = [given.with_name(f"{given.name}{ending}") for ending in _RECIPE_ENDINGS] if given.name else []
    return next(filter(Path.is_file, endings), given)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="headrace",
        description="Trains models that do not fit in GPU memory. docs/configuration.md lists the config keys.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="config overrides. Put `plan` first to predict memory and speed, or `data` to see what is learned",
    )
    parser.add_argument("--version", action="version", version=f"headrace {VERSION}")
    parser.add_argument("--config-name", "-cn", metavar="RECIPE", help="a YAML file to start from")
    parser.add_argument("--config-dir", "--config-path", "-cd", "-cp", type=Path, help="the folder of that file")
    parser.add_argument("--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--trust-remote-code", action="store_true", help="for `export`, run a model's own Python files")
    parser.add_argument("--samples", type=int, help="for `data`, how many rows to show; 3 by default")
    parser.add_argument("--disk", type=Path, metavar="FOLDER", help="for `doctor`, a folder to measure for swap.disk")
    hardware = parser.add_argument_group("for `plan`, to describe another machine (swap.gpu_memory sizes each GPU)")
    hardware.add_argument("--gpus", type=int, help="the number of GPUs; 1 by default")
    hardware.add_argument("--tflops", type=float, help="the TFLOP/s that one GPU sustains; 150 by default")
    hardware.add_argument("--link", choices=["pcie3", "pcie4", "pcie5"], help="host to GPU; pcie4 by default")
    hardware.add_argument("--peer-link", type=float, help="GB/s between two GPUs; that of --link by default")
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
