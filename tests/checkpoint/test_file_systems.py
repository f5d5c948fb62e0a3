"""File systems that lack an operation, and disks that fail while a job runs."""

import errno
import fcntl
import os
import resource
from pathlib import Path

import pytest

from framework.checkpoint import directory, export
from framework.errors import HeadraceError
from framework.job.run_folder.folder import held_folder
from tests.checkpoint.meddling import after_step
from tests.checkpoint.test_resume import RUN, STOP_AT_ONCE, assert_same_run, steps_saved
from tests.support.launching import run_here, stored


@pytest.fixture
def refuse(monkeypatch):
    """Makes a function fail with that error number, for those arguments that `when` picks."""

    def patch(owner, name, number, when=lambda *_: True):
        original = getattr(owner, name)

        def refusing(*arguments, **options):
            if when(*arguments):
                raise OSError(number, os.strerror(number))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, refusing)

    return patch


def is_direct(file, *_):
    return fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT


def in_output(file, *_):
    return Path(os.readlink(f"/proc/self/fd/{file}")).is_relative_to(RUN.absolute())


def test_a_mount_that_lacks_all_that_is_optional_gives_the_same_run(words, refuse, warnings_logged):
    whole = run_here([*words, "output_dir=whole"])
    refuse(os, "pwrite", errno.EINVAL, is_direct)
    refuse(os, "preadv", errno.EINVAL, is_direct)
    refuse(os, "chmod", errno.EPERM)
    refuse(os, "fsync", errno.EINVAL, in_output)
    refuse(fcntl, "flock", errno.ENOLCK, in_output)
    run_here([*words, STOP_AT_ONCE])
    run_here(words)
    assert_same_run(RUN, whole)
    assert steps_saved() == ["1", "5"]
    for cause in ("chmod", "fsync", "no locks"):
        assert sum(cause in warning for warning in warnings_logged()) == 1


def test_without_locks_a_second_job_on_this_machine_is_still_refused(tmp_path, refuse, monkeypatch):
    monkeypatch.setattr("framework.job.run_folder.folder._LOCK_SECONDS", 0.1)
    refuse(fcntl, "flock", errno.ENOSYS)
    (tmp_path / ".lock").write_text(f"{os.getpid()} 1 a killed job whose number is in use again")
    with held_folder(str(tmp_path)), pytest.raises(HeadraceError, match="Another job is using"):
        held_folder(str(tmp_path)).__enter__()


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [(Path, "rename", "trial export"), (export, "save_file", "trial export"), (os, "pwrite", "trial checkpoint")],
    ids=["rename", "safetensors", "pwrite"],
)
def test_a_missing_operation_is_found_before_weights_load(words, refuse, monkeypatch, owner, name, message):
    run_here([*words, "output_dir=caches", STOP_AT_ONCE])
    monkeypatch.delattr("framework.engine.shards.Shards.load")
    refuse(owner, name, errno.EOPNOTSUPP)
    with pytest.raises(HeadraceError, match=f"{message}.*not supported"):
        run_here(words)
    assert not os.listdir(RUN)


def test_a_limit_on_the_size_of_files_is_found_before_training(words, monkeypatch):
    limits = resource.getrlimit
    monkeypatch.setattr(
        resource, "getrlimit", lambda kind: (999, 999) if kind == resource.RLIMIT_FSIZE else limits(kind)
    )
    with pytest.raises(HeadraceError, match="ulimit -f"):
        run_here(words)


@pytest.mark.parametrize("failing", ["save_file", "write_model_files"])
def test_a_model_that_the_disk_refuses_goes_to_another(words, refuse, spare_places, warnings_logged, tmp_path, failing):
    def fill_up():
        refuse(export, failing, errno.ENOSPC, lambda _, path: path.absolute().is_relative_to(tmp_path))

    with after_step(1, fill_up):
        run_here([*words, "checkpoint.keep=0"])
    model = spare_places[0] / "run-rescued/model"
    assert stored(model).keys() == stored(Path("base")).keys()
    (warning,) = warnings_logged()
    assert "No space left" in warning and f"goes to {model}" in warning
    assert not list(RUN.glob("model*")) and not list(tmp_path.glob("run-*"))


def test_weights_that_can_be_named_nowhere_stay_where_they_were_written(words, refuse):
    with (
        pytest.raises(HeadraceError, match=r"The weights are in run/model\.partial"),
        after_step(1, lambda: refuse(Path, "rename", errno.EIO)),
    ):
        run_here([*words, "checkpoint.keep=0"])
    assert stored(RUN / "model.partial").keys() == stored(Path("base")).keys()


def test_a_run_that_must_stop_saves_elsewhere_if_its_folder_fails(words, refuse, warnings_logged, caplog, tmp_path):
    whole = run_here([*words, "output_dir=whole"])
    with after_step(1, lambda: refuse(directory, "write_part", errno.ENOSPC, lambda path, _: path.is_relative_to(RUN))):
        run_here([*words, STOP_AT_ONCE])
    assert f"repeat the command with output_dir={tmp_path}/run-rescued" in caplog.text
    ours, theirs = (stored(run / "model") for run in (run_here([*words, "output_dir=run-rescued"]), whole))
    assert all(ours[name].equal(weight) for name, weight in theirs.items())
