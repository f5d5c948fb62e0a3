import pytest

from framework.job.run_folder import output
from tests.support.jobs import Job
from tests.support.launching import base_job

NOISY = Job("gpt2", {"resid_pdrop": 0.1, "attn_pdrop": 0.1}, tied=True, rows=24, batch_size=3)


@pytest.fixture
def words(tmp_path, monkeypatch):
    """Five steps with dropout, shuffling and packing. An epoch has three."""
    monkeypatch.chdir(tmp_path)
    more = "data.shuffle=true data.pack=true data.seq_len=43 train.steps=5 lr_schedule=cosine swap=prefetch"
    return [*base_job(tmp_path, NOISY)[0], *more.split()]


@pytest.fixture(autouse=True)
def spare_places(tmp_path_factory, monkeypatch):
    """Weights that cannot go where they should must not reach the real home or temporary directory."""
    home, scratch = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(output, "_home_and_scratch", lambda: [home, scratch])
    return home, scratch
