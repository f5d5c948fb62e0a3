"""Holds the package's imports to the layout in docs/architecture.md, by reading its source."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "framework"

# From the top. A place imports only from later rows, so those in one row do not import each other.
ROWS = [
    "__main__",
    "cli",
    "job preview inspection doctor",
    "compose loop agreement",
    "targets keeper identity",
    "prepare",
    "config __init__",
    "trainer",
    "api",
    "engine",
    "report",
    "data checkpoint",
    "runtime",
    "model optim",
    "store",
    "plan",
    "inference",
    "ops",
    "extras sizes",
    "errors lines version",
]
RANKS = {place: rank for rank, row in enumerate(ROWS) for place in row.split()}


def place_of(module):
    """`framework` itself, and any name that is taken from it, is `__init__`."""
    name = [*module.split("."), "__init__"][1]
    return name if (PACKAGE / name).is_dir() or (PACKAGE / f"{name}.py").is_file() else "__init__"


def imported(source, package):
    """Wherever the statement stands: in a function, or only for the type checker."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    files = [file.relative_to(PACKAGE.parent) for file in sorted(PACKAGE.rglob("*.py"))]
    return {
        ".".join(file.with_suffix("").parts): set(
            imported((PACKAGE.parent / file).read_text(), ".".join(file.parts[:-1]))
        )
        for file in files
    }


def own(names):
    return [name for name in names if name.partition(".")[0] == "framework"]


def upward(imports):
    pairs = ((module, name) for module, names in imports.items() for name in own(names))
    apart = [(module, name) for module, name in pairs if place_of(module) != place_of(name)]
    return sorted(
        f"{module} imports {name}" for module, name in apart if RANKS[place_of(name)] <= RANKS[place_of(module)]
    )


def users_of(imports, *libraries):
    return {module for module, names in imports.items() if any(name.partition(".")[0] in libraries for name in names)}


def test_every_module_has_a_rank(imports):
    assert set(map(place_of, imports)) <= RANKS.keys()


def test_imports_point_down(imports):
    assert upward(imports) == []


@pytest.mark.parametrize(
    "source",
    ["def f():\n import framework.cli", "from .. import cli", "from ..cli import main", "from framework import Turn"],
)
def test_an_upward_import_is_seen_in_any_form(source):
    assert len(upward({"framework.plan.auto": set(imported(source, "framework.plan"))})) == 1


def test_planning_needs_no_tensors(imports):
    """Not through another place either."""
    reached = {"plan", *(place_of(name) for m in imports if place_of(m) == "plan" for name in own(imports[m]))}
    assert reached == {"plan", "errors", "sizes"}
    assert not reached & set(map(place_of, users_of(imports, "torch", "transformers", "numpy")))


def test_only_compose_sees_hydra(imports):
    assert users_of(imports, "hydra", "omegaconf") == {"framework.job.compose"}
