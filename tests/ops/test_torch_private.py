"""torch's private names stay in one module."""

import ast

import pytest
import torch

from tests.support.launching import ROOT

_OBJECTS = (torch.nn.Module(), torch.zeros(1), torch.optim.SGD([torch.zeros(1)]), torch.UntypedStorage())
ATTRIBUTES = {name for each in _OBJECTS for name in dir(each) if name[0] == "_" and name[1] != "_"}


def is_private_path(dotted):
    first, *rest = dotted.partition("(")[0].split(".")
    return first in ("torch", "torch_module") and any(part[:1] == "_" and part[:2] != "__" for part in rest)


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            foreign = node.attr in ATTRIBUTES and ast.unparse(node.value) != "self"
            if foreign or is_private_path(ast.unparse(node)):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(is_private_path, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and node.value in ATTRIBUTES:
            yield node.value


def test_no_other_module_has_one():
    files = [file for file in (ROOT / "framework").rglob("*.py") if file.name != "torch_private.py"]
    assert [(file.name, name) for file in files for name in private_names(file.read_text())] == []


@pytest.mark.parametrize(
    "source", ["torch._C.f()", "block._buffers", "from torch.utils._pytree import f", "getattr(x, '_version')"]
)
def test_one_is_seen_in_any_form(source):
    assert list(private_names(source))
