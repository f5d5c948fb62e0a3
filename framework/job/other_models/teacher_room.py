"""Sets a teacher's memory aside in plans that are made without loading it."""

from dataclasses import dataclass, replace

from framework.engine.forward.forward_only import forward_settings, frozen_bundles
from framework.engine.forward.teacher import leaving_room
from framework.errors import require
from framework.job.prepare import Prepared
from framework.plan.planner import Room
from framework.profiling.dry_run import Basis
from framework.profiling.estimates import Hardware, estimated_profile
from framework.profiling.planning import Planned
from framework.sizes import format_size


@dataclass(frozen=True)
class TeacherRoom:
    """A teacher's plan by estimate, and the memory that it takes."""

    planned: Planned
    device_bytes: int  # of each GPU

    @staticmethod
    def of(job: Prepared, room: Room, ranks: int) -> "TeacherRoom | None":
        """Plans the job's teacher, if it has one. `room` is what each rank has for both models."""
        if not job.teacher or not job.other_model:
            return None
        settings = forward_settings(leaving_room(job.chain, job.settings, ranks))
        with frozen_bundles(job.other_model.chain, with_head=False):
            profile = estimated_profile(job.other_model.chain, settings.limits, Hardware())
        spill_above = None if room.spill_above is None else room.spill_above - settings.host_to_leave
        basis, replicas = Basis(profile, Room(rates=room.rates, spill_above=spill_above)), job.config.parallel.replicas
        return TeacherRoom(
            basis.plan(settings, ranks // replicas, replicas, only_figures=True), job.teacher_device_bytes
        )

    @property
    def host_bytes(self) -> int:
        """Its host memory on all ranks together."""
        return sum(plan.footprint.host for plan in self.planned.plans)

    @property
    def host_share(self) -> int:
        """Its host memory on the average rank."""
        return self.host_bytes // len(self.planned.plans)

    def describe(self) -> str:
        on_disk = sum(map(self.planned.disk_bytes, range(len(self.planned.plans))))
        disk = f", {format_size(on_disk)} on disk" if on_disk else ""
        device, host = format_size(self.device_bytes), format_size(self.host_bytes)
        return f"about {device} on each GPU{disk} and {host} of host memory in all"

    def taken_from(self, basis: Basis) -> Basis:
        """Returns the basis with only what is left for the student, or raises if nothing is."""

        def less(size: int | None, taken: int) -> int | None:
            return None if size is None else size - taken

        room, share = basis.room, self.host_share
        budget, host = less(room.budget, self.device_bytes), less(room.host, share)
        cause = f"The teacher takes {self.describe()}, which leaves the student no"
        require(budget is None or budget > 0, f"{cause} GPU memory. Raise swap.gpu_memory.")
        remedies = "Raise swap.host_memory, or set objective.teacher_quantize or swap.disk"
        require(host is None or host > 0, f"{cause} host memory. {remedies}.")
        return replace(basis, room=replace(room, budget=budget, host=host, spill_above=less(room.spill_above, share)))
