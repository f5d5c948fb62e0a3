"""`headrace import`: writes a recipe from one for Axolotl, LLaMA-Factory or TRL, and says what it left out."""

import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from framework.cli.startup import Parser, config_from
from framework.console import write_line
from framework.errors import HeadraceError, require
from framework.report.printable import printable

_TRL_TRAINERS = ("sft", "dpo", "kto", "orpo", "simpo", "reward")


def main(words: Sequence[str]) -> None:
    """Imports the recipe that the words name. It writes nothing unless the result composes, and replaces no file."""
    arguments = _parser().parse_args(words)
    theirs, ours = arguments.theirs, arguments.ours
    require(arguments.gpus is None or arguments.gpus > 0, f"--gpus is {arguments.gpus}, but must be above 0")
    require(ours.suffix.lower() in (".yaml", ".yml"), f"The name of the new recipe must end in .yaml, unlike {ours}")

    from framework.importing.convert import convert
    from framework.importing.writing import recipe_of, remarks_of

    draft = convert(theirs, arguments.gpus, arguments.objective, arguments.dataset_info)
    files = {}
    if draft.template:
        files[ours.with_suffix(".jinja")] = draft.template
        draft.set("data.chat_template", str(ours.with_suffix(".jinja")), "their chat template")
    files[ours] = recipe_of(draft, theirs.name)
    _require_composing(files[ours], theirs)
    _write_new(files)

    wrote = f"Wrote {' and '.join(map(str, reversed(files)))}, from a recipe for {draft.title}."
    recipe = shlex.quote(str(ours))
    next_steps = ["", "To see what it learns, and then to train:", f"  headrace data {recipe}", f"  headrace {recipe}"]
    for line in (wrote, *remarks_of(draft), *next_steps):
        write_line(sys.stdout, printable(line))


def _require_composing(text: str, theirs: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder) / "recipe.yaml"
        trial.write_text(text, encoding="utf-8")
        try:
            config_from([], trial)
        except HeadraceError as error:
            raise HeadraceError(f"Cannot import {theirs}, since Headrace would refuse the result: {error}") from error


def _write_new(files: dict[Path, str]) -> None:
    for file in files:
        require(not os.path.lexists(file), f"{file} exists, and is never replaced. Give the new recipe another name.")
    for file, text in files.items():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("x", encoding="utf-8", errors="backslashreplace", newline="") as stream:
                stream.write(text)
        except OSError as error:
            raise HeadraceError(f"Cannot write {file}: {error.strerror}") from error


def _parser() -> Parser:
    def path(word: str) -> Path:
        return Path(os.path.expanduser(word))

    parser = Parser(
        prog="headrace import",
        description="Turns an Axolotl, LLaMA-Factory or TRL recipe into one for Headrace, and lists what it left out.",
    )
    parser.add_argument("theirs", type=path, metavar="THEIRS", help="their recipe, in YAML or JSON")
    parser.add_argument("ours", type=path, metavar="OURS", help="the YAML file to write, which must not exist")
    parser.add_argument("--gpus", type=int, help="how many GPUs their run had, which its batch grew with; 1 by default")
    parser.add_argument("--objective", choices=_TRL_TRAINERS, help="for TRL, whose recipes do not name their trainer")
    parser.add_argument("--dataset-info", type=path, metavar="FILE", help="for LLaMA-Factory, its dataset_info.json")
    return parser
