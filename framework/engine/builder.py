"""Makes an engine. The command line and the `Trainer` both start here."""

import contextlib

import torch

from framework import ops
from framework.console import waiting_for
from framework.distributed.world import World
from framework.engine.engine import Engine, release_memory
from framework.engine.executor import Executor
from framework.engine.memory import Memory
from framework.engine.shards import Shards
from framework.engine.unfused import Unfused
from framework.errors import warn_once
from framework.model.chain import Chain
from framework.model.hf.origin import Weights
from framework.objectives.objective import Objective
from framework.ops.device import held_memory, set_aside
from framework.ops.torch_private import cpu_has_bf16_matmul
from framework.optim.adamw import AdamW
from framework.optim.given import Given
from framework.optim.loss_scale import LossScale
from framework.optim.muon import Muon
from framework.profiling.budget import explaining_out_of_memory
from framework.profiling.planning import Planned, plan_here
from framework.profiling.settings import Settings
from framework.store.reserve import Reserve


@waiting_for("Setting memory aside")
def build_engine(
    chain: Chain, objective: Objective, weights: Weights, world: World, settings: Settings, given: Given | None = None
) -> Engine:
    """Plans the step, loads this rank's weights into the store, and allocates all memory. Every rank calls it.

    The chain's parameters are on the meta device, and `weights` gives their values. `given` holds the user's own
    optimizers; without it, `settings.optimizer` applies. If anything fails, all memory and links are returned.
    """
    if settings.optimizer.is_muon:
        chain.use_muon()
        if world.device.type == "cpu" and not cpu_has_bf16_matmul():
            warn_once("Muon multiplies in bf16, which takes about 100 times as long on a CPU like this one. Use a GPU.")
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(release_memory, chain)
        open_links = on_failure.enter_context(contextlib.ExitStack())
        reserve = on_failure.enter_context(contextlib.closing(Reserve(world.device)))
        planned, links = plan_here(chain, objective, world, settings, timed=False, stack=open_links, reserve=reserve)

        owners = planned.planner.owners
        chain.bundles = [bundle.cut_into(len(owners.holders(bundle.layers))) for bundle in chain.bundles]
        shards = Shards(chain, world, owners)
        on_failure.callback(shards.close)
        with waiting_for("Compiling the C++ ops"):
            ops.load()
        with world.together(), explaining_out_of_memory(planned.rooms[world.rank].budget):
            memory = _load_and_allocate(shards, weights, chain, planned, world, settings, reserve)

        optimizer = AdamW(settings.optimizer, shards.states, world.threads)
        if settings.optimizer.is_muon:
            idle = memory.largest_staging(planned.plans[world.rank].training)
            optimizer = Muon(settings.optimizer, shards.states, world.threads, idle)
        unfused = Unfused(given, chain, shards, world, planned.workspace.large) if given else None
        executor = Executor(world, chain, objective, memory, links, optimizer, shards)
        engine = Engine(executor, planned, settings, given, unfused, open_links.pop_all())
        if any(weight.dtype == torch.float16 for weight in chain.parameters.values()):
            engine.loss_scale = LossScale()
        on_failure.pop_all()
    return engine


def _load_and_allocate(
    shards: Shards, weights: Weights, chain: Chain, planned: Planned, world: World, settings: Settings, reserve: Reserve
) -> Memory:
    """Fills the store, and then makes the slots and the workspace."""
    plan, device = planned.plans[world.rank], world.device
    # `held_memory` empties the allocator's cache, so that no lasting tensor is cut from a block that is left over.
    held_memory(device)
    shards.load(weights, plan.training.placement, settings.optimizer.form, settings.swap.disk, reserve)
    held_memory(device)
    memory = Memory(chain, planned.planner.profile, plan, shards.states)
    set_aside(device, planned.workspace.large + plan.footprint.kept, planned.workspace.small)
    return memory
