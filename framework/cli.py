"""The command line."""

import argparse
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from framework.errors import HeadraceError
from framework.report.lines import write_line

_EXAMPLE = """example:
  torchrun --nproc-per-node 2 launch.py model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
"""
_SECONDS_BEHIND_FIRST_RANK = 5


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    if arguments.local_rank is not None:
        os.environ.setdefault("LOCAL_RANK", str(arguments.local_rank))
    rank = int(os.environ.get("RANK", 0))
    _set_up_logging(rank)
    try:
        _run(arguments)
        return
    except HeadraceError as error:
        # Most errors strike all ranks alike. The launcher then stops the others before they repeat the first one's.
        time.sleep(_SECONDS_BEHIND_FIRST_RANK if int(os.environ.get("LOCAL_RANK", 0)) else 0)
        message, status = f"error{f' on rank {rank}' if rank else ''}: {error}", 1
    except KeyboardInterrupt:
        message, status = f"Rank {rank} was interrupted", 130
    except Exception as error:
        lost_peer = re.search("Connection (closed|reset) by peer", str(error)) and "gloo" in str(error)
        message, status = f"Rank {rank} stops, because another has" if lost_peer else traceback.format_exc(), 1
    write_line(sys.stderr, message)
    # Lanes may be waiting for other ranks inside torch, where an orderly exit would hang or abort.
    os._exit(status)


def _run(arguments: argparse.Namespace) -> None:
    # Imported late, so that --help does not wait for torch, nor a misspelt key for transformers.
    from framework.compose import compose, to_yaml
    from framework.runtime.world import join, leave

    config = compose(arguments.overrides, _recipe(arguments.config_dir, arguments.config_name))
    if arguments.cfg:
        print(to_yaml(config), end="")
        return
    from framework.job import run

    run(config, join(config.device, config.parallel))
    leave()


def _recipe(folder: Path | None, name: str | None) -> Path | None:
    if folder is None and name is None:
        return None
    return (folder or Path()) / f"{(name or 'config').removesuffix('.yaml')}.yaml"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="headrace",
        description="Trains a model that streams its layers from host memory. docs/configuration.md lists the keys.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("--config-name", "-cn", metavar="RECIPE", help="a YAML file to start from")
    parser.add_argument("--config-dir", "--config-path", "-cd", "-cp", type=Path, help="the folder of that file")
    parser.add_argument("--cfg", nargs="?", const="job", choices=["job"], help="print the config and stop")
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
    return parser


class _Handler(logging.Handler):
    """Looks the stream up each time, since the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        write_line(sys.stderr, f"{'warning: ' if record.levelno >= logging.WARNING else ''}{record.getMessage()}")


def _set_up_logging(rank: int) -> None:
    log = logging.getLogger("framework")
    log.addHandler(_Handler())
    log.setLevel(logging.INFO)
    log.propagate = False
    if rank:
        # These say the same on every rank.
        for name in ("framework.data", "framework.job", "framework.prepare"):
            logging.getLogger(name).setLevel(logging.ERROR)
