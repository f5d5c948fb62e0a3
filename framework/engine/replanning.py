"""Gives open engines a plan for larger batches, around the store that they have.

    suspend    the pending update is applied, slots and links are freed, and resident state moves to the host
    plan       layers are measured at the new shape on an empty device, as before the first step
    resume     resident state moves to the device, and slots and links are made

Each layer stays with its ranks, so no state travels between them. It moves a bundle at a time, and is never held twice.
"""

import contextlib
import gc
from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor

from framework.distributed.links import Links
from framework.engine.engine import Engine
from framework.engine.memory import Memory
from framework.errors import HeadraceError, first_line
from framework.model.batch import Limits
from framework.ops.device import held_memory, limit_memory, set_aside
from framework.plan.arrangement import Arrangement
from framework.profiling.budget import check_host_budget, explaining_out_of_memory
from framework.profiling.planning import Planned, plan_here
from framework.profiling.settings import Settings
from framework.store.state import State


class Replanning:
    """Suspends engines that share the ranks, a teacher before its student. Every rank makes the same calls.

    They can run again once `attempt` has succeeded, or after `restore`.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        """Refuses, with nothing changed, if the host has no room for the state that is on the device."""
        world, asked = engines[-1].world, engines[-1].settings.swap.host_bytes
        if world.device.type == "cuda":
            check_host_budget(world, sum(engine.plan.footprint.resident for engine in engines), asked)
        self._world = world
        self._engines = [_Replanned(engine) for engine in engines]
        self._suspend()

    def attempt(self, limits: Limits) -> str | None:
        """Plans for these limits, and resumes. If they do not fit, the engines stay suspended, and it says why."""
        workspace = 0
        try:
            for each in self._engines:
                workspace = each.plan(limits, workspace).workspace.large
            return None
        except HeadraceError as error:
            cause = str(error)
        except Exception as error:  # from the model's own code, at a shape that it has not run at before
            if self._world.size > 1:  # the other ranks may be anywhere
                raise
            cause = f"Measuring the layers failed: {first_line(error)}"
        self._suspend()  # only here is the error gone, whose traceback holds device memory
        return cause

    def restore(self) -> None:
        """Resumes with the plans that the engines had."""
        self._suspend()
        for each in self._engines:
            each.restore()

    def _suspend(self) -> None:
        for each in self._engines:
            each.suspend()


class _Replanned:
    """One engine, and the plan that it had. It has no early updates and nothing on disk, as a `Trainer`'s has not."""

    def __init__(self, engine: Engine) -> None:
        assert not engine.settings.early and not engine.settings.swap.disk and not engine.settings.optimizer.is_muon
        self._engine = engine
        self._earlier = engine.planned, engine.settings
        self._resident = set(engine.plan.training.placement.resident)

    def suspend(self) -> None:
        """Leaves all state on the host, and the parameters on the meta device."""
        engine = self._engine
        engine.suspend()
        engine.chain.unbind(list(engine.chain.parameters))
        self._make_resident(())
        gc.collect()
        held_memory(engine.world.device)

    def plan(self, limits: Limits, least_workspace: int) -> Planned:
        """Measures the layers, plans and resumes."""
        engine, (earlier, settings) = self._engine, self._earlier
        bundles = earlier.planner.profile.bundles
        settings = replace(
            settings,
            limits=limits,
            least_workspace=least_workspace,
            earlier=Arrangement(earlier.planner.owners.positions, placements=()),
            host_in_use=sum(bundles[bundle].state_bytes for bundle in engine.states),
        )
        with contextlib.ExitStack() as open_links:
            planned, links = plan_here(engine.chain, engine.objective, engine.world, settings, False, open_links)
            self._resume(planned, settings, links, open_links)
        return planned

    def restore(self) -> None:
        """Resumes with the earlier plan, which needs no measuring."""
        world, (planned, settings) = self._engine.world, self._earlier
        limit_memory(world.device, planned.rooms[world.rank].budget)
        with contextlib.ExitStack() as open_links:
            channels = planned.planner.channels() if world.size > 1 else ()
            links = open_links.enter_context(contextlib.closing(Links(world, channels)))
            self._resume(planned, settings, links, open_links)

    def _resume(self, planned: Planned, settings: Settings, links: Links, open_links: contextlib.ExitStack) -> None:
        engine, world = self._engine, self._engine.world
        plan = planned.plans[world.rank]
        with world.together(), explaining_out_of_memory(planned.rooms[world.rank].budget):
            # `held_memory` empties the allocator's cache, so that no lasting tensor is cut from a block that is left.
            held_memory(world.device)
            self._make_resident(plan.training.placement.resident)
            held_memory(world.device)
            memory = Memory(engine.chain, planned.planner.profile, plan, engine.states)
            set_aside(world.device, planned.workspace.large + plan.footprint.kept, planned.workspace.small)
        engine.resume(planned, settings, memory, links, open_links.pop_all())

    def _make_resident(self, bundles: Collection[int]) -> None:
        """Moves these bundles' state to the device, and all the others' to the host."""
        engine, device = self._engine, self._engine.world.device
        for bundle in sorted(self._resident ^ set(bundles)):
            state, form = engine.states[bundle], engine.chain.bundles[bundle].form(engine.settings.optimizer.form)
            if bundle in bundles:
                moved = State.on_device(state.layout, device, form)
            else:
                moved = State.on_host(state.layout, device.type == "cuda", form=form)
            for field, buffer in vars(moved).items():
                if isinstance(buffer, Tensor):
                    buffer.copy_(getattr(state, field))
            engine.states[bundle] = moved
            self._resident ^= {bundle}
