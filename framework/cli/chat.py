"""`headrace chat`: talks to a run's model or adapter, with one message on each line of standard input."""

import argparse
import codecs
import contextlib
import io
import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, cast

from framework.cli.startup import Parser, config_from, importing, suggesting_runs, waits_shown, without_training_notes
from framework.console import waiting_for, write_line
from framework.errors import HeadraceError, require
from framework.report.printable import printable

if TYPE_CHECKING:
    from framework.engine.engine import Engine
    from framework.job.config import Config
    from framework.job.talking.conversation import Conversation

log = logging.getLogger(__name__)

_KEYS = (
    *("device", "swap.gpu_memory", "swap.host_memory", "swap.disk", "train.precision", "model.quantize"),
    *("model.path", "model.revision", "model.tokenizer", "model.kernels", "model.trust_remote_code"),
)
_OPTIONS = ("--system", "--max-new-tokens", "--temperature")
_EXAMPLES = """examples:
  headrace chat runs/chat
  echo "What is a headrace?" | headrace chat runs/chat/adapter --temperature 0.7
  headrace chat Qwen/Qwen3-32B swap.gpu_memory=16GiB
"""
_MOST_CHARACTERS = 1 << 20  # in a line
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def main(words: Sequence[str]) -> None:
    """Runs the command. It ends at the end of the input, at Ctrl-C, or when the output's reader has gone."""
    arguments = _parser().parse_intermixed_args(words)
    require(arguments.max_new_tokens > 0, f"--max-new-tokens is {arguments.max_new_tokens}, but must be above 0")
    require(0 <= arguments.temperature < math.inf, f"--temperature is {arguments.temperature}, but must be 0 or more")
    try:
        _chat(arguments)
    except KeyboardInterrupt:
        write_line(sys.stdout, "")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain


def _chat(arguments: argparse.Namespace) -> None:
    with without_training_notes(), contextlib.ExitStack() as stack:
        with waits_shown():
            name, config, base = _settings(arguments.words)
            with importing():
                import torch

                from framework.distributed.world import settled
                from framework.job.talking.conversation import Conversation
                from framework.job.talking.opening import ChatModel

            has_no_gpu = config.device == "auto" and not torch.cuda.device_count()
            world = settled("cpu" if has_no_gpu else config.device, config.parallel, rank=0, size=1)
            with waiting_for("Opening the model"), suggesting_runs(name):
                model = ChatModel.open(name, config, world, base)
            conversation = Conversation(model, arguments.system, arguments.max_new_tokens, arguments.temperature)
            engine = stack.enter_context(model.loaded(world))
        if not model.prompter.as_chat:
            log.info("The model has no chat template, so it continues each line as text.")
        _talk(conversation, engine)


def _settings(words: Sequence[str]) -> tuple[str, "Config", str | None]:
    """Returns the run's name, a config with the keys that were given, and the `model.path` if that is among them."""
    require(int(os.environ.get("WORLD_SIZE", 1)) == 1, "`headrace chat` is one process. Start it without torchrun.")
    overrides = [word for word in words if "=" in word and not os.path.isdir(word)]
    names = [word for word in words if word not in overrides]
    require(
        len(names) == 1 and names[0],
        "Give one run, model or adapter to talk to, as in `headrace chat runs/chat`. "
        "Messages are typed after it starts, or piped in.",
    )
    keys = [word.partition("=")[0] for word in overrides]
    for key in keys:
        option = f"--{key.replace('_', '-')}"
        require(option not in _OPTIONS, f"`headrace chat` takes {key} as an option: give {option} VALUE")
        require(key in _KEYS, f"`headrace chat` has no key {key}. It takes {', '.join(_KEYS)}.")
    if "model.path" not in keys:
        return names[0], config_from([*overrides, "model.path=RUN"]), None  # a config must name a model
    config = config_from(overrides)
    return names[0], config, config.model.path


def _talk(conversation: "Conversation", engine: "Engine") -> None:
    """Answers each line. At a terminal, a line that cannot be used does not end the conversation."""
    from framework.job.talking.conversation import UnusableMessage

    at_terminal = sys.stdin.isatty()
    for number, line in enumerate(_typed_lines() if at_terminal else _piped_lines(), start=1):
        if not line.strip():
            continue
        try:
            for piece in conversation.reply(engine, line):
                _show(printable(piece, keep="\n\t"))
        except UnusableMessage as error:
            if not at_terminal:
                raise HeadraceError(f"Line {number} of the input: {error}") from error
            log.warning("%s", error)
            continue
        _show("\n")
        if conversation.was_cut:
            log.info("(cut short at --max-new-tokens, or at the most tokens that the model takes)")


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing and a history)

    log.info("Type a message, and press Enter. Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    _show("\n")


def _piped_lines() -> Iterator[str]:
    """Yields each line as soon as it has come. The input is UTF-8, unless a byte-order mark says otherwise."""
    stream = cast(io.BufferedReader, sys.stdin.buffer)
    start = stream.peek(4)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    text = io.TextIOWrapper(stream, encoding, errors="replace" if encoding != "utf-8-sig" else "surrogateescape")
    while line := text.readline(_MOST_CHARACTERS + 1):
        require(len(line) <= _MOST_CHARACTERS, f"A line of the input is past {_MOST_CHARACTERS:,} characters")
        require("\0" not in line, "The input has a NUL character, so it is not text. Give it as UTF-8.")
        yield line.removesuffix("\n")


def _parser() -> Parser:
    parser = Parser(
        prog="headrace chat",
        usage="headrace chat RUN [key=value ...] [options]",
        description="Talks to a model, with one message on each line. What does not fit the GPU is streamed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RUN",
        help=f"a run's folder, a model, an adapter or a hub name, and then any of these keys: {', '.join(_KEYS)}",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="in a reply; 512 by default")
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="0, the default, takes the most likely tokens"
    )
    return parser
