"""What an installed Headrace holds and needs."""

import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest

from framework.data.reading.sources import find_source
from framework.errors import EXTRAS, HeadraceError
from framework.version import VERSION
from tests.support.launching import LAUNCH, ROOT, metrics, run_here

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def python(*words, folder=ROOT, **environment):
    result = subprocess.run(
        [sys.executable, *words], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(("option", "answer"), [("--help", "usage: headrace"), ("--version", f"headrace {VERSION}\n")])
def test_help_and_version_wait_for_no_large_import(option, answer):
    result = python("-X", "importtime", LAUNCH, option)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith(answer) and "framework.cli" in modules
    assert not modules & {"torch", "transformers", "hydra", "numpy"}


@pytest.mark.parametrize(("extra", "package"), EXTRAS.items())
def test_an_extra_installs_the_package_that_its_message_names(extra, package):
    assert [each.partition(">")[0] for each in PROJECT["project"]["optional-dependencies"][extra]] == [package]


def test_lora_without_peft_is_refused_before_the_data_is_opened(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(HeadraceError, match=r"LoRA needs the `peft` package: pip install peft"):
        run_here(["model=tiny", "lora.rank=2", "data.train=absent.txt", f"output_dir={tmp_path}"])


def test_parquet_without_pyarrow_is_refused_before_any_file_is_read(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for name in ("a.txt", "b.parquet", "unnamed"):
        (tmp_path / name).write_bytes(b"PAR1\x15")
    with pytest.raises(HeadraceError, match=r"b\.parquet needs .* pip install pyarrow"):
        find_source(str(tmp_path))
    with pytest.raises(HeadraceError, match=r"unnamed needs .* pip install pyarrow"):
        run_here(["model=tiny", f"data.train={tmp_path / 'unnamed'}", f"output_dir={tmp_path / 'run'}"])


def sources_in(folder):
    files = (file for file in (ROOT / folder).rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {str(file.relative_to(ROOT)) for file in files}


@pytest.mark.slow
def test_both_archives_are_whole_and_a_wheel_from_the_sdist_trains(tmp_path):
    tools, site = tmp_path / "tools", tmp_path / "site"
    python("-m", "pip", "install", "--target", tools, *PROJECT["build-system"]["requires"])
    python("-m", "hatchling", "build", "--directory", tmp_path, PYTHONPATH=str(tools))
    (sdist,), (wheel,) = tmp_path.glob("*.tar.gz"), tmp_path.glob("*.whl")
    code, configs, about = sources_in("framework"), sources_in("configs"), f"headrace-{VERSION}.dist-info"
    assert {"framework/py.typed", "framework/ops/csrc/handoff.cpp", "framework/ops/csrc/adamw.h"} <= code
    with tarfile.open(sdist) as archive:
        assert code | configs | {"LICENSE", "launch.py"} <= {name.partition("/")[2] for name in archive.getnames()}
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if not name.startswith(about)}
        assert packaged == code | {f"framework/{name}" for name in configs | sources_in("docs")}
        assert b"License-Expression: Apache-2.0" in archive.read(f"{about}/METADATA")
        assert archive.read(f"{about}/licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()

    python("-m", "pip", "install", "--no-deps", "--target", site, sdist)
    assert all((site / name).is_file() for name in packaged)
    assert "optimizer.lr" in python(site / "bin/headrace", "keys", folder=tmp_path, PYTHONPATH=str(site)).stdout
    python(site / "bin/headrace", "train.steps=3", "output_dir=run", folder=tmp_path, PYTHONPATH=str(site))
    assert [line["step"] for line in metrics(tmp_path / "run")] == [1, 2, 3]
