"""Joins the job's ranks, gives this one its device and its cores, and exchanges small values with the others."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from framework.distributed import activity, gpus, machine, membership, signals, wire
from framework.distributed.activity import For
from framework.distributed.causes import Refusal
from framework.distributed.membership import NEVER
from framework.errors import HeadraceError, require, warn_once
from framework.sizes import count_of

Value = TypeVar("Value")


@dataclass(frozen=True)
class ParallelConfig:
    """The `parallel` config group. `data` is the number of replicas of the pipeline, and `timeout` is in seconds."""

    data: int | str = 1  # or `auto`
    share_gpu: bool = False
    timeout: float = 120.0
    numa_bind: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.data, str) and self.data.isdecimal():  # as from an environment variable
            object.__setattr__(self, "data", int(self.data))
        is_valid = self.data == "auto" if isinstance(self.data, str) else self.data >= 1
        require(is_valid, f"parallel.data is {self.data}, but must be at least 1, or auto")
        require(0 < self.timeout <= 1e6, f"parallel.timeout is {self.timeout}, but must be above 0 and at most 1e6")

    @property
    def replicas(self) -> int:
        """The number of replicas, which is 1 until `auto` is settled."""
        return 1 if isinstance(self.data, str) else self.data


@dataclass(frozen=True)
class World:
    """This rank's place in the job, and its exchanges with the other ranks on the host.

    The ranks form `replicas` copies of a pipeline that has `depth` positions. The replicas of one position have
    neighbouring ranks, so that they share a machine where they can.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    threads: int = 1
    gpu_sharers: int = 1
    timeout: float = ParallelConfig.timeout
    replicas: int = 1
    mesh: DeviceMesh | None = field(default=None, compare=False)

    @property
    def depth(self) -> int:
        return self.size // self.replicas

    @property
    def position(self) -> int:
        return self.rank // self.replicas

    @property
    def replica(self) -> int:
        return self.rank % self.replicas

    def on_mesh(self, replicas: int) -> "World":
        """Arranges the same ranks as `replicas` pipelines, and returns that world. Every rank calls this."""
        _require_whole_pipelines(self.size, replicas)
        if self.size == 1:
            return self
        grid = torch.arange(self.size).view(-1, replicas)
        # A mesh that made its own groups would give them torch's default time-out.
        with _meeting():
            groups = [dist.new_subgroups_by_enumeration(lines.tolist(), NEVER, "gloo")[0] for lines in (grid.T, grid)]
        mesh = DeviceMesh.from_group(groups, "cpu", grid, mesh_dim_names=("pipeline", "data"))
        return replace(self, replicas=replicas, mesh=mesh)

    def shard_of(self, whole: Tensor, holders: Sequence[int]) -> Tensor:
        """Returns this rank's part of a flat tensor, as a view. NCCL works in place on a shard at that offset."""
        return whole.view(len(holders), -1)[holders.index(self.rank)]

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value, on every rank. It is also a barrier. `wire.py` says which types can be sent."""
        return _gather(value, self.size)

    def require_same(self, value: object, message: str) -> None:
        """Raises `message` on every rank unless all pass the same value."""
        if any(other != value for other in self.gather(value)):
            raise Refusal(message, 0)

    def gather_replicas(self, value: Value) -> list[Value]:
        """Does `gather` among the ranks at this position in the pipeline."""
        if self.replicas == 1:
            return [value]
        assert self.mesh is not None
        return _gather(value, self.replicas, self.mesh.get_group("data"))

    def carry(self, tensor: Tensor, source: int, target: int) -> None:
        """Sends a contiguous CPU tensor, or receives into it. Only those two ranks call this."""
        data = tensor.detach().view(-1).view(torch.uint8)
        if self.rank == source:
            with activity.waiting(For.PEERS, f"rank {target} to take a tensor", [target]):
                dist.send(data, target)
        else:
            with activity.waiting(For.PEERS, f"rank {source} to send a tensor", [source]):
                dist.recv(data, source)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Fills a contiguous CPU tensor on every rank with that of `source`."""
        if self.size > 1:
            with _meeting():
                dist.broadcast(tensor.view(-1).view(torch.uint8), source)

    def pooled(self, own: Mapping[int, Tensor]) -> list[Tensor]:
        """Returns all ranks' CPU tensors on every rank, in the order of their keys, which no two ranks may share."""
        forms = {key: (tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for key, tensor in own.items()}
        tensors = {}
        for rank, theirs in enumerate(self.gather(forms)):
            for key, (shape, dtype) in theirs.items():
                tensors[key] = own[key].contiguous() if key in own else torch.empty(shape, dtype=getattr(torch, dtype))
                if tensors[key].numel():
                    self.broadcast(tensors[key], rank)
        return [tensors[key] for key in sorted(tensors)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks at the end of the block. If any raises a `HeadraceError` in it, all raise that error.

        The work inside must need no other rank.
        """
        refusal = None
        try:
            yield
        except HeadraceError as error:
            refusal = error
        for rank, message in enumerate(self.gather(refusal and str(refusal))):
            if message:
                raise Refusal(message, rank) from refusal

    def sum(self, values: list[float]) -> list[float]:
        """Sums the values elementwise over the ranks, which all get the same bits."""
        return self.start_sum(torch.tensor(values, dtype=torch.float64))().tolist()

    def start_sum(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts summing a CPU tensor over the ranks, in place. Returns a function that waits for the result."""
        work = dist.all_reduce(tensor, async_op=True) if self.size > 1 else None

        def result() -> Tensor:
            if work is not None:
                with _meeting():
                    work.wait()
            return tensor

        return result


def join(device_name: str, config: ParallelConfig) -> World:
    """Joins the ranks that torchrun started, if any. The default group is gloo; only `links` uses NCCL.

    From here until `leave`, a failure on any rank ends this process.
    """
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    _require_whole_pipelines(size, config.replicas)
    if device_name != "cpu":
        gpus.widen_work_queues(size, config.share_gpu)
    membership.begin(rank, size, config.timeout)
    return settled(device_name, config, rank, size)


def settled(device_name: str, config: ParallelConfig, rank: int, size: int) -> World:
    """Gives this rank its device and its cores, and returns its world."""
    device = gpus.choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    sharers = 1
    if device.type == "cuda":
        uuids = _gather(str(torch.cuda.get_device_properties(device).uuid), size)
        sharers = gpus.count_sharers(uuids, rank, config.share_gpu)
        torch.cuda.set_device(device)
    cores_by_rank = _gather(machine.Cores.of(device), size)
    binding = machine.binding_of(cores_by_rank, rank, machine.cpu_quota(), config.numa_bind)
    if binding.threads < binding.threads_if_unbound and config.numa_bind is None:
        warn_once(
            f"Rank {rank} is bound to its GPU's NUMA node, where it has {binding.threads} cores of its "
            f"{binding.threads_if_unbound}. parallel.numa_bind=false uses them all, with slower memory."
        )
    machine.run_on(binding.cores, binding.threads)
    return World(device, rank, size, binding.threads, sharers, config.timeout).on_mesh(config.replicas)


def leave() -> None:
    """Waits for the other ranks, and closes the connections to them. Every rank calls this."""
    membership.end()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def joined(device_name: str, config: ParallelConfig) -> Iterator[World]:
    """Runs a whole program between `join` and `leave`. Its errors and signals become the job's cause of failure."""
    try:
        world = join(device_name, config)
        signals.catch(membership.report)
        yield world
        leave()
        signals.release()
    except BaseException as error:
        membership.fail(error)


def _meeting() -> contextlib.AbstractContextManager[None]:
    """Marks a wait for all ranks, and names the caller, since ranks that stall here usually took different paths."""
    places = ((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe()))
    callers = (
        f"{code.co_name} ({os.path.basename(code.co_filename)}:{line})"
        for code, line in places
        if code.co_filename not in (__file__, contextlib.__file__)
    )
    return activity.waiting(For.ALL, f"the other ranks, in {next(callers)}")


def _require_whole_pipelines(size: int, replicas: int) -> None:
    require(
        size % replicas == 0,
        f"parallel.data is {replicas}, which does not divide the {count_of(size, 'rank', 'ranks')}. "
        f"Start a multiple of {replicas} ranks.",
    )


def _gather(value: Value, size: int, group: dist.ProcessGroup | None = None) -> list[Value]:
    if size == 1:
        return [value]
    with _meeting():
        return wire.all_gather(value, group)
