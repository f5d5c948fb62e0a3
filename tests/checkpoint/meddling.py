"""Makes things happen in a job's folder at a chosen moment of the job."""

import contextlib
from unittest import mock

from framework.checkpoint import export
from framework.engine.engine import Engine
from framework.job.evaluation.evaluator import Evaluator


@contextlib.contextmanager
def _once(owner, name, action, ready=lambda *arguments: True):
    original, pending = getattr(owner, name), [action]

    def wrapper(*arguments, **options):
        result = original(*arguments, **options)
        if pending and ready(*arguments):
            pending.pop()()
        return result

    with mock.patch.object(owner, name, wrapper):
        yield
    assert not pending, "the moment never came"


def after_step(number, action):
    return _once(Engine, "step", action, lambda engine, *_: engine.steps == number)


def during_export(action):
    """After its first layer is written."""
    return _once(export, "_write", action, lambda _, path: path.name.startswith("model-00001"))


def during_evaluation(action):
    return _once(Evaluator, "evaluate", action)


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def contents_of(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
