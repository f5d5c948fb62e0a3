import functools

import pytest
import torch

from framework.ops import fallback, library


@functools.cache
def python_ops():
    fallback.register("headrace_in_python")
    return torch.ops.headrace_in_python


@pytest.fixture(params=["compiled", "python"])
def either_implementation(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(library, "load", python_ops)
    assert (library.load().instruction_sets() == ["python"]) == (request.param == "python")
