"""`headrace keys`: prints the config's keys, from the manual's table of them."""

import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

from framework.cli.startup import Parser
from framework.console import write_line
from framework.errors import HeadraceError
from framework.job.wording.advice import unknown_key

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once it is installed, and beside it in a checkout.
MANUAL = _PACKAGE / "docs" if (_PACKAGE / "docs").is_dir() else _PACKAGE.parent / "docs"


def main(words: Sequence[str]) -> None:
    """Prints each key that has the given word in its name or its meaning, or all keys."""
    parser = Parser(prog="headrace keys", description="Lists the config keys, with their defaults and meanings.")
    parser.add_argument("word", nargs="?", default="", help="list only the keys that mention it, such as lora")
    word = parser.parse_args(words).word
    rows = _rows()
    found = [row for row in rows if word.lower() in " ".join(row).lower()]
    if not found:
        raise HeadraceError(unknown_key(word, [key for key, _, _ in rows]))
    width = min(shutil.get_terminal_size().columns, 120)
    for key, default, meaning in found:
        write_line(sys.stdout, f"{key}  (default: {default})")
        write_line(sys.stdout, textwrap.fill(meaning, width, initial_indent="    ", subsequent_indent="    "))
    write_line(sys.stdout, f"\nGive them as key=value, or nested in a YAML recipe. The manual is in {MANUAL}")


def _rows() -> list[list[str]]:
    """Returns each key, its default and its meaning, as plain text."""
    page = (MANUAL / "configuration.md").read_text(encoding="utf-8")
    table = page.partition("\n## Keys\n")[2].partition("\n## ")[0]
    unlinked = re.sub(r"\[([^\[\]]+)\]\([^()]+\)", r"\1", table)
    lines = [line.replace("`", "") for line in unlinked.splitlines() if line.startswith("| `")]
    return [[cell.strip() for cell in line.strip("|").split("|", 2)] for line in lines]
