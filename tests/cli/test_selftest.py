"""`headrace doctor` under torchrun. The quick tests run its parts on the shared ranks, with no children."""

import contextlib
import getpass
import re
import socket
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from framework.cli.selftest import facts, links, run, toy
from framework.cli.selftest.findings import Failure, HostLink, PeerLink, Rank, ToyRun, ToySize
from framework.cli.selftest.privacy import anonymous
from framework.cli.selftest.report import Report
from framework.distributed import machine
from framework.distributed.links import Links
from framework.engine.executor import Executor
from framework.errors import HeadraceError
from framework.plan.program import Kind
from framework.plan.schedules import SCHEDULES
from tests.support.launching import LAUNCH, ROOT, run_launch
from tests.support.machines import HOSTS, Machines

CPU = torch.device("cpu")
SMALL = ToySize(width=32, blocks=2, length=8, micro_batches=4, steps=2)


def verdicts(text):
    return [line[:2] for line in text.splitlines() if line.startswith(("ok", "!!"))]


def time_links(world, spoiled):
    """Rank 0's large messages to the `spoiled` rank lose their last value."""
    carry = Links.carry

    def spoiling(self, channel, tensor):
        carry(self, channel, tensor)
        if channel.ranks == (0, spoiled) and world.rank == spoiled and tensor.dtype == torch.int32:
            tensor[-1] = 0

    with mock.patch.object(Links, "carry", spoiling), mock.patch.multiple(links, _SECONDS=0, _MESSAGES=1):
        return facts.rank(world), links.host_link(world), links.peer_links(world)


def test_every_link_is_timed_and_one_that_spoils_data_is_marked(on_ranks, device):
    ranks, hosts, peers = zip(*on_ranks(3, device, time_links, 2), strict=True)
    found = {(link.source, link.target): link for theirs in peers for link in theirs}
    assert len(found) == 6 and all(link.rate > 0 and link.latency > 0 for link in found.values())
    assert {pair for pair, link in found.items() if link.crowded_rate} == {(0, 1), (1, 2), (2, 0)}
    assert all(min(link[:4]) > 0 for link in hosts)
    report = Report()
    report.ranks(ranks)
    report.host_links(hosts, device.type == "cuda")
    report.peer_links(peers)
    assert verdicts(report.text(0)) == ["ok"] * 3 + ["!!", "ok", "ok"]
    assert "the data reached rank 2 changed" in report.text(0)


@pytest.mark.parametrize(("visible", "access"), [("abc", "rank 2"), ("a", "unknown")])
def test_a_gpu_is_described_by_its_slot_and_peers_and_no_other_variable_is_shown(monkeypatch, visible, access):
    card = {"name": "RTX 4090", "major": 8, "minor": 9, "total_memory": 24 << 30, "is_integrated": 0}
    card |= {"pci_domain_id": 0, "pci_bus_id": 0x1B, "pci_device_id": 0}
    cards = [SimpleNamespace(uuid=uuid, **card) for uuid in visible]
    files = {"max_link_speed": "16.0 GT/s PCIe", "current_link_width": "4", "max_link_width": "16", "numa_node": "-1"}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[getattr(device, "index", device)])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda one, other: other == 2)
    monkeypatch.setattr(machine, "read", lambda path: files[path.name])
    world = SimpleNamespace(device=torch.device("cuda", 0), threads=4)
    world.gather = lambda own: [own, (own[0], "b"), (own[0], "c"), ("elsewhere", "d")]
    variables = {"NCCL_P2P_DISABLE": "1", "NCCL_P2P_LEVEL": "ada", "NCCL_SOCKET_IFNAME": "eth0"}
    with mock.patch.dict("os.environ", variables, clear=True):
        (report := Report()).ranks([facts.rank(world)])
    slot = "PCI 0000:1b:00.0 x4 of x16 at up to 16.0 GT/s, NUMA node ?"
    assert [line.strip() for line in report.lines[2:]] == [
        f"0: RTX 4090, sm_89, 24.0 GiB, {slot}, threads: 4, peer-to-peer access: {access}",
        "NCCL_P2P_DISABLE=1 NCCL_P2P_LEVEL=?",
    ]


def train_toy(world):
    """The last run never sums its gradients over the replicas."""
    runs = [toy.plainly(world, SMALL), toy.on_one_rank(world, SMALL), toy.in_layout(world, SMALL, "looped", 1)]
    with mock.patch.dict(Executor._HANDLERS, {Kind.SCATTER: lambda *args: None}):
        return [*runs, toy.in_layout(world, SMALL, "looped", 2)]


def test_the_toy_tells_a_right_layout_from_a_wrong_one(on_ranks, device):
    plain, alone, pipelined, unsummed = zip(*on_ranks(2, device, train_toy), strict=True)
    report = Report()
    report.trial("one rank", alone[:1], plain[0])
    report.trial("pipelined", pipelined, alone[0])
    report.trial("unsummed", unsummed, alone[0])
    assert report.faults == ["unsummed"]
    assert pipelined[0].forecast > 0 and plain[0].figures[-1] < plain[0].figures[0]


def examined(size, **outcomes):
    """Gives the report on made-up ranks. `outcomes` changes what a function, or a layout's schedule, finds."""
    right = ToyRun([2.0, 1.0], 0.3, 0.2, 1)
    pairs = [
        [PeerLink(other, own, 1e9, 1e-4, 5e8, True) for other in range(size) if other != own] for own in range(size)
    ]
    usual = {"rank": [Rank("CPU", 1, None, {})] * size, "host_link": [HostLink(1, 1, 1, 1, True)] * size}
    usual["peer_links"] = pairs

    def answer(description, function, *arguments):
        name = arguments[1] if function == "toy:in_layout" else function.partition(":")[2]
        return (usual | outcomes).get(name, [right] * size)

    run.examine(answer, report := Report())
    return report


def test_every_schedule_is_tried_with_every_number_of_replicas():
    report = examined(4)
    rows = re.findall(r"ok  (\d x \d \w+) +300 ms +200 ms +1\.50", report.text(0))
    assert rows == [*(f"{grid} {name}" for grid in ("4 x 1", "2 x 2") for name in SCHEDULES), "1 x 4 looped"]
    assert not report.faults


@pytest.mark.parametrize(
    ("outcomes", "faults"),
    [
        ({"peer_links": Failure("It hangs")}, ["the links between ranks"]),
        ({"gpipe": Failure("It hangs")}, ["2 x 1 gpipe"]),
        ({"gpipe": [ToyRun([2.0, 1.0], 1, 1), ToyRun([2.0, float("nan")], 1, 1)]}, ["2 x 1 gpipe"]),
        ({"on_one_rank": [ToyRun([2.1, 1.0], 1, 1), None]}, ["one rank"]),
        ({"on_one_rank": Failure("No memory")}, ["one rank"]),
        ({"plainly": Failure("No memory")}, ["plain PyTorch", "one rank"]),
    ],
)
def test_it_goes_on_after_a_part_that_fails(outcomes, faults):
    report = examined(2, **outcomes)
    assert report.faults == faults
    assert "ok  1 x 2 looped" in report.text(0) and f"Failed: {faults[0]}" in report.text(0)


def hide(world, text):
    own = {"USER": "ada", "HF_TOKEN": "hf_abc123"} if world.rank else {"USER": "bo"}
    with mock.patch.dict("os.environ", own), mock.patch("socket.gethostname", lambda: f"node{world.rank}"):
        return anonymous(text, world)


def test_a_cause_keeps_its_meaning_and_loses_every_ranks_private_words(on_ranks):
    public = "NCCL 2.28.9 at 0000:1b:00.0 (links.py:12): /dev/shm/nccl-a has 3 GB/s, about an adapter"
    private = "Node1.corp.example ada bo hf_abc123 10.1.2.3 fe80::1:2 /home/cy/a.py https://u:p@host/x"
    assert on_ranks(2, CPU, hide, f"\x1b{public} {private}") == [f"\\x1b{public}{' <hidden>' * 8}"] * 2


@pytest.mark.parametrize(("word", "message"), [("model=tiny", "takes only"), ("device=tpu", "must be one of")])
def test_other_words_are_refused(word, message):
    with pytest.raises(HeadraceError, match=message):
        run.main([word])


@pytest.mark.slow
def test_it_reports_under_torchrun(tmp_path, device):
    words = ["doctor", f"device={device.type}", "parallel.share_gpu=true"]
    report = run_launch(words, tmp_path, ranks=2, HF_TOKEN="hf_abc123").stdout
    assert report.startswith("```") and "All results are right" in report
    assert verdicts(report) == ["ok"] * (2 + 2 + 1 + len(SCHEDULES) + 1)
    assert not {socket.gethostname(), getpass.getuser(), "hf_abc123"} & set(re.findall(r"[\w.-]+", report))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_reports_on_two_machines_without_their_names(tmp_path):
    with contextlib.ExitStack() as stack:
        agents = Machines(stack, tmp_path).torchrun([LAUNCH, "doctor", "device=cpu"], 2)
        assert [agent.popen.wait(280) for agent in agents] == [0, 0], agents[0].output
        report = agents[0].output.split("```")[1]
    print(report)
    assert "Machine 1, with ranks 2, 3" in report and not any(host in report for host in HOSTS)
    assert verdicts(report) == ["ok"] * (4 + 4 + 1 + 2 * len(SCHEDULES) + 1)


# multiprocessing runs the script in each child too.
FAULTY = """
import os, socket, torch
from framework.cli import main

if __name__ == "__main__":
    main()
else:
    from framework.cli.selftest import links, toy

    def host_link(world):
        if world.rank == 1:
            raise OSError(f"{socket.gethostname()} has lost {__file__}")
        world.gather(None)

    def peer_links(world):
        if world.rank == 0:
            world.carry(torch.zeros(1), 1, 0)  # which rank 1 never sends

    def in_layout(world, size, schedule, replicas, real=toy.in_layout):
        if schedule == "gpipe" and world.rank == 1:
            os._exit(9)
        return real(world, size, schedule, replicas)

    links.host_link, links.peer_links, toy.in_layout = host_link, peer_links, in_layout
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_it_outlasts_an_error_a_hang_and_a_crash_and_then_fails(tmp_path):
    (script := tmp_path / "faulty.py").write_text(FAULTY)
    report = run_launch(["doctor", "device=cpu"], tmp_path, 2, status=1, script=script, PYTHONPATH=str(ROOT)).stdout
    assert "error on rank 1 (<hidden>): OSError: <hidden> has lost <hidden>" in report
    assert "rank 1 (<hidden>) died without a word" in report
    assert "rank 0 (<hidden>) waits for rank 1 to send a tensor" in report
    assert "Failed: the host's links; the links between ranks; 2 x 1 gpipe." in report
    assert "ok  1 x 2 looped" in report
