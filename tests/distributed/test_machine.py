import math
import os

import pytest
import torch

from framework.distributed import machine
from framework.distributed.world import ParallelConfig, World, settled
from framework.errors import HeadraceError
from framework.profiling import budget

GIB = 1 << 30


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_ranks_split_the_cores_that_they_may_use():
    everything, left, right = frozenset(range(16)), frozenset(range(8)), frozenset(range(8, 16))
    assert machine.share_of([("a", everything)] * 2 + [("b", everything)], 0) == 8
    assert [machine.share_of([("a", left), ("a", left), ("a", right)], rank) for rank in range(3)] == [4, 4, 8]
    assert machine.share_of([("a", everything)] * 2, 0, quota=6) == 3
    assert machine.share_of([("a", frozenset({0}))] * 3, 0) == 1


def threads_of(world):
    return world.threads, torch.get_num_threads(), os.environ["OMP_NUM_THREADS"]


def test_a_rank_takes_its_share_despite_omp_num_threads(on_ranks, device):
    cores = machine.binding_of([machine.Cores.of(device)] * 2, 0, machine.cpu_quota()).cores
    share = max(int(min(len(cores), machine.cpu_quota()) / 2), 1)
    assert on_ranks(2, device, threads_of) == [(share, share, "1")] * 2


def test_the_cores_of_a_gpus_numa_node(tmp_path):
    files = {
        "sys/bus/pci/devices/0000:1b:00.0/numa_node": 1,
        "sys/bus/pci/devices/0000:2c:00.0/numa_node": -1,
        "sys/devices/system/node/node1/cpulist": "4-6,12",
    }
    assert machine.cores_of_node("0000:1b:00.0", tree(tmp_path, files)) == {4, 5, 6, 12}
    assert machine.cores_of_node("0000:2c:00.0", tmp_path) == set()


def test_a_rank_narrows_its_cores_to_its_gpus_node(monkeypatch):
    gpu = type("Properties", (), {"pci_domain_id": 0, "pci_bus_id": 0x1B, "pci_device_id": 0})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(machine, "cores_of_node", {"0000:1b:00.0": frozenset({2, 3, 4})}.get)
    for allowed, chosen in (({0, 1, 2, 3}, {2, 3}), ({0, 1}, {0, 1})):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, allowed=allowed: allowed)
        assert machine.cores_near(torch.device("cuda", 0)) == chosen


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": 1000,
            "sys/fs/cgroup/job/memory.current": 700,
            "sys/fs/cgroup/job/memory.stat": "anon 500\ninactive_file 150\nactive_file 50",
            "sys/fs/cgroup/job/cpu.max": "250000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job",
            "sys/fs/cgroup/memory/job/memory.limit_in_bytes": 1000,
            "sys/fs/cgroup/memory/job/memory.usage_in_bytes": 700,
            "sys/fs/cgroup/memory/job/memory.stat": "total_inactive_file 200",
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": 250000,
            "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2", "v1"],
)
def test_control_groups_limit_the_supply(tmp_path, files):
    assert machine.free_host_memory(tree(tmp_path, files)) == 500
    assert machine.cpu_quota(tmp_path) == 2.5


def test_a_store_past_the_host_budget_is_refused():
    world = World(torch.device("cpu"))
    with pytest.raises(HeadraceError, match=r"1\.0 GiB for the store .* has 1\.0 GiB\. Raise swap\.host_memory"):
        budget.check_host_budget(world, GIB, GIB)
    with pytest.raises(HeadraceError, match="Free some memory"):
        budget.check_host_budget(world, 1 << 50, None)


def on_one_machine(allowed, *nodes):
    return [machine.Cores("a", frozenset(range(allowed)), frozenset(node)) for node in nodes]


@pytest.mark.parametrize(
    ("ranks", "threads", "cores"),
    [
        (on_one_machine(32, range(2)), 32, 32),  # Slurm gave cores on another node
        (on_one_machine(64, range(16)), 64, 64),  # four nodes in one socket
        (on_one_machine(8, range(4)), 8, 8),
        (on_one_machine(64, range(32)), 32, 32),  # two large sockets
        (on_one_machine(16, range(8), range(8, 16)), 8, 8),
        (on_one_machine(16, range(14), range(14, 16)), 8, 16),  # the other rank would starve
    ],
)
def test_a_rank_is_bound_to_its_node_only_if_all_keep_enough_cores(ranks, threads, cores):
    binding = machine.binding_of(ranks, 0, math.inf)
    assert (binding.threads, len(binding.cores)) == (threads, cores)


def test_binding_can_be_forced_or_forbidden():
    assert machine.binding_of(on_one_machine(32, range(2)), 0, math.inf, bind=True).threads == 2
    assert machine.binding_of(on_one_machine(64, range(32)), 0, math.inf, bind=False).threads == 64


@pytest.mark.parametrize(("bind", "threads", "warnings"), [(None, 32, 1), (True, 32, 0), (False, 64, 0)])
def test_a_rank_that_gives_up_cores_unasked_says_so(monkeypatch, warnings_logged, bind, threads, warnings):
    monkeypatch.setattr(machine.Cores, "of", lambda device: on_one_machine(64, range(32))[0])
    monkeypatch.setattr(machine, "cpu_quota", lambda: math.inf)
    monkeypatch.setattr(machine, "run_on", lambda cores, threads: None)
    assert settled("cpu", ParallelConfig(numa_bind=bind), 0, 1).threads == threads
    assert ["32 cores of its 64. parallel.numa_bind=false" in text for text in warnings_logged()] == [True] * warnings
