import pytest
import torch

from framework.distributed.world import ParallelConfig, World, join
from framework.errors import HeadraceError


def place_on_mesh(world, replicas):
    world = world.on_mesh(replicas)
    assert world.mesh.mesh_dim_names == ("pipeline", "data")
    assert world.mesh.shape == (world.depth, replicas)
    assert tuple(world.mesh.get_coordinate()) == (world.position, world.replica)
    return world.position, world.replica, world.gather_replicas(world.rank)


def test_replicas_of_a_position_are_neighbours(on_ranks, device):
    assert on_ranks(4, device, place_on_mesh, 2) == [(0, 0, [0, 1]), (0, 1, [0, 1]), (1, 0, [2, 3]), (1, 1, [2, 3])]
    assert on_ranks(4, device, place_on_mesh, 1) == [(rank, 0, [rank]) for rank in range(4)]
    assert on_ranks(4, device, place_on_mesh, 4) == [(0, rank, [0, 1, 2, 3]) for rank in range(4)]


def test_a_single_rank_has_no_mesh():
    world = World(torch.device("cpu")).on_mesh(1)
    assert (world.mesh, world.depth, world.gather_replicas("own")) == (None, 1, ["own"])


def test_replicas_must_divide_the_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(HeadraceError, match="is 2, which does not divide the 3 rank"):
        join("cpu", ParallelConfig(data=2))
    with pytest.raises(HeadraceError, match="at least 1"):
        ParallelConfig(data=0)


def carry_from_last_to_first(world, sent):
    tensors = [tensor if world.rank == 2 else torch.zeros_like(tensor) for tensor in sent]
    for tensor in tensors if world.rank != 1 else ():
        world.carry(tensor, 2, 0)
    return tensors


def test_a_tensor_of_any_dtype_is_carried_between_two_ranks(on_ranks, device):
    sent = [torch.arange(6).view(2, 3).to(dtype) for dtype in (torch.bfloat16, torch.int16, torch.bool)]
    sent += [torch.tensor(7.0), torch.zeros(0)]
    received = on_ranks(3, device, carry_from_last_to_first, sent)[0]
    assert [tensor.tolist() for tensor in received] == [tensor.tolist() for tensor in sent]
