"""What the commands share: parsing their words into a config, importing quietly, and showing waits."""

import argparse
import contextlib
import difflib
import gc
import glob
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from framework.console import showing_waits, waiting_for
from framework.errors import HeadraceError, require
from framework.job.wording.advice import advice_on, require_own_recipe

if TYPE_CHECKING:
    from framework.job.config import Config

_RECIPE_ENDINGS = (".yaml", ".yml")
_NOTING_TRAINING = ("framework.job.base_model", "framework.job.prepare", "framework.model", "framework.profiling")
_SETTINGS = "model.path=NAME or data.train=FILE"


class UsageError(HeadraceError):
    """Options that cannot be parsed. The command ends with status 2."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises its errors, so that they are printed once and reach torchrun's report."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_job(self, words: Sequence[str]) -> argparse.Namespace:
        """Parses options and overrides in any order. A key that is given as an option gets advice."""
        arguments, others = self.parse_known_intermixed_args(words)
        flag = next((word for word in others if word.startswith("--")), "").partition("=")[0]
        if flag:
            with importing():
                from framework.job.compose import CONFIGS, choices_of, known_keys

            key, known = flag.removeprefix("--"), [*known_keys(), *choices_of([CONFIGS])]
            key = "model.path" if key == "model" else key  # other tools' --model is a path, and ours is a preset
            advice = f"Give {key}=VALUE." if key in known else advice_on(key, known)
            raise UsageError(f"There is no option {flag}: settings have the form key=value. {advice}")
        if others:
            self.error(f"unrecognized arguments: {' '.join(others)}")
        return arguments


def config_from(words: Sequence[str], recipe: Path | None = None) -> "Config":
    """Composes a job's config from `key=value` overrides and a recipe, which may also be one of the words."""
    overrides = [word for word in words if not is_recipe(word)]
    recipes = list(filter(None, [recipe, *(recipe_at(None, word) for word in words if is_recipe(word))]))
    require(len(recipes) < 2, f"Give one recipe, and not {' and '.join(map(str, recipes))}")
    for word in overrides:
        require("=" in word, f"{word!r} is not of the form key=value, as in {_SETTINGS}, with no space around the =")
    if recipe := next(iter(recipes), None):
        require_own_recipe(recipe)
    with importing():
        from framework.job.compose import compose

    return compose(overrides, recipe)


def is_recipe(word: str) -> bool:
    """Tells a recipe's path from an override or a command."""
    if word.lower().endswith(_RECIPE_ENDINGS):
        return "=" not in word or os.path.isfile(word)
    return "=" not in word and any(os.path.isfile(f"{word}{ending}") for ending in _RECIPE_ENDINGS)


def recipe_at(folder: Path | None, name: str | None) -> Path | None:
    """Returns the file that --config-dir and --config-name mean. The name may leave out its .yaml or .yml."""
    if folder is None and name is None:
        return None
    given = (folder or Path()).expanduser() / Path(name or "config").expanduser()
    endings = [given.with_name(f"{given.name}{ending}") for ending in _RECIPE_ENDINGS] if given.name else []
    return next(filter(Path.is_file, endings), given)


@contextlib.contextmanager
def suggesting_runs(name: str | None) -> Iterator[None]:
    """Adds the run that may have been meant to an error, if there is no folder `name`.

    A misspelt run cannot be refused beforehand, since runs/chat also has the form of a hub name.
    """
    try:
        yield
    except HeadraceError as error:
        from framework.job.run_folder.folder import RECORD

        folder = Path(os.path.expanduser(name or "."))
        runs = [] if os.path.exists(folder) else glob.glob(f"*/{RECORD}", root_dir=folder.parent)
        for meant in difflib.get_close_matches(folder.name, list(map(os.path.dirname, runs)), 1):
            raise HeadraceError(f"There is no run {name}. Did you mean {folder.parent / meant}?\n{error}") from error
        raise


@contextlib.contextmanager
def without_training_notes() -> Iterator[None]:
    """Hides the log's notes on what would be trained, for a command that only runs a model. Warnings still show."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _NOTING_TRAINING):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
        yield


def waits_shown() -> contextlib.AbstractContextManager[None]:
    """Has the first rank say what it is waiting for, whenever the console has been silent for a while."""
    return contextlib.nullcontext() if int(os.environ.get("RANK", 0)) else showing_waits()


@contextlib.contextmanager
def importing() -> Iterator[None]:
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
