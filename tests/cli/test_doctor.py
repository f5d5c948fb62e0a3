import pytest
import torch

from framework.cli.doctor import examine


def test_it_reports_each_topic_and_marks_what_would_hold_a_job_back(monkeypatch, tmp_path):
    assert any(line.startswith("ok  compiler") for line in examine())
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    lines = {line.split()[1]: line for line in examine()}
    assert list(lines) == ["software", "compiler", "cores", "memory", "disk", "GPUs", "pinning", "link"]
    assert [topic for topic, line in lines.items() if line.startswith("!!")] == ["compiler", "GPUs"]
    assert "no-such-compiler, which was not found" in lines["compiler"]


@pytest.mark.gpu
def test_it_measures_a_gpu():
    report = "\n".join(examine())
    assert "ok  pinning" in report and torch.cuda.get_device_name() in report and "GB/s to it" in report
