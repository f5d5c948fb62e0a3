"""Fits a job to its hardware: chooses the micro-batch size, and whether MLPs run in tiles."""

import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from framework.console import waiting_for
from framework.data.batching.steps import Batching
from framework.distributed.world import World
from framework.job.config import Config
from framework.job.precision import lacks_bf16
from framework.model.batch import usual_micro_batch_size
from framework.model.tokens import TokenChain
from framework.model.transforms.tiling import tile_mlps, tiles_for
from framework.plan.passes.spilling import spillable
from framework.plan.rounds import MOST_IN_A_ROUND
from framework.profiling.budget import device_budget
from framework.profiling.dry_run import likely_seconds, seems_to_fit
from framework.profiling.estimates import Hardware, estimated_profile
from framework.profiling.settings import Settings

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Target:
    """The hardware that a job is to run on, real or described."""

    on_gpu: bool
    ranks: int
    budget: int | None  # each rank's device memory
    device: torch.device = _CPU  # of this process, which may only be describing GPUs
    without_bf16: bool = False  # whether any rank's GPU lacks it

    @staticmethod
    def of(world: World, config: Config) -> "Target":
        """Describes the running ranks, by the smallest of their budgets. Every rank calls this."""
        budgets = world.gather(device_budget(world, config.swap.gpu_bytes))
        budget, without_bf16 = min(filter(None, budgets), default=None), any(world.gather(lacks_bf16(world.device)))
        return Target(world.device.type == "cuda", world.size, budget, world.device, without_bf16)


def layout_of(config: Config, ranks: int) -> dict[str, Any]:
    """Returns the settings that must be unchanged for a resumed run to be arranged as it was."""
    choices = {"swap": config.swap.name, "update": config.train.update, "schedule": asdict(config.schedule)}
    return {"ranks": ranks, "replicas": config.parallel.data, **choices}


def tile_if_needed(config: Config, chain: TokenChain, shape: Batching, target: Target) -> None:
    """Makes the MLPs run in tiles if not even the smallest micro-batch seems to fit."""
    smallest = replace(shape, micro_batch_size=config.train.micro_batch_size or 1)
    replicas = config.parallel.replicas
    tiles = tiles_for(smallest.limits.rows * smallest.limits.length)
    # A router's tokens are counted in one call, so a model with a router loss is not tiled.
    if tiles == 1 or chain.router or not target.on_gpu or target.budget is None:
        return
    fits = seems_to_fit(chain, settings_of(config, smallest), target.ranks // replicas, replicas, target.budget)
    if not fits and tile_mlps(chain.blocks, chain.structure.inputs[1].features, tiles):
        log.warning(
            "To fit swap.gpu_memory, each MLP runs in %d tiles. That costs it one more forward pass, and its gradient "
            "is rounded for each tile.",
            tiles,
        )


def batching_as_before(
    config: Config, chain: TokenChain, shape: Batching, target: Target, earlier: Mapping[str, Any] | None
) -> Batching | None:
    """Returns the batching of the run that is resumed, or None if the layout differs or it no longer fits."""
    if earlier is None:
        return None
    batching = replace(shape, micro_batch_size=earlier["micro_batch_size"])
    replicas = config.parallel.replicas
    same_settings = layout_of(config, target.ranks).items() <= earlier.items()
    same = same_settings and len(earlier["positions"]) == chain.head + 1
    if same and config.train.micro_batch_size:
        same = config.train.micro_batch_size == batching.micro_batch_size
    elif same and target.on_gpu and target.budget is not None:
        depth = target.ranks // replicas
        in_rounds = bool(earlier.get("round_size"))
        same = seems_to_fit(chain, settings_of(config, batching), depth, replicas, target.budget, in_rounds)
    if not same:
        log.info("The layout or the micro-batch differs from the checkpoint's, so results will differ by rounding.")
    return batching if same else None


@waiting_for("Choosing the micro-batch size")
def choose_batching(config: Config, chain: TokenChain, shape: Batching, target: Target) -> Batching:
    """Chooses the micro-batch size, unless the config gives it.

    It goes by estimates, since measuring a size means compiling for it.
    """
    train, budget, length = config.train, target.budget, shape.length * shape.group_size

    def of_size(size: int) -> Batching:
        return replace(shape, micro_batch_size=size)

    if chain.takes_one_row:
        return of_size(1)
    replicas = config.parallel.replicas
    depth = target.ranks // replicas
    rows = math.ceil(train.batch_size / replicas)
    size = usual_micro_batch_size(train.batch_size, length, depth, replicas)
    if train.micro_batch_size or not target.on_gpu or budget is None:
        return of_size(train.micro_batch_size or size)

    def seconds(tried: int) -> float:
        # A short step is enough. Longer ones only repeat it, and take longer to plan.
        short = replace(of_size(tried), batch_size=min(train.batch_size, 4 * size * replicas))
        return likely_seconds(chain, settings_of(config, short), replicas, budget)

    # More tokens at once run a little faster, but leave less memory for keeping blocks. They also rule out the
    # shortest rounds, which spare a disk most.
    may_double = depth == 1 and 2 * size <= rows and not _may_spare_disk(chain, settings_of(config, of_size(size)))
    if may_double and seconds(2 * size) < seconds(size):
        return of_size(2 * size)
    # Rounds take host memory, so a smaller micro-batch that needs none comes first.
    halvings = [size >> times for times in range(size.bit_length())]
    at_once = [(tried, False) for tried in halvings if rows <= tried * MOST_IN_A_ROUND]
    with_rounds = [(tried, True) for tried in halvings]
    for tried, in_rounds in at_once + with_rounds:
        if seems_to_fit(chain, settings_of(config, of_size(tried)), depth, replicas, budget, in_rounds):
            return of_size(tried)
    return of_size(1)


def _may_spare_disk(chain: TokenChain, settings: Settings) -> bool:
    """Whether rounds could keep weights off the disk. Only frozen ones ever go there."""
    if not settings.weighs_rounds:
        return False
    return bool(spillable(estimated_profile(chain, settings.limits, Hardware()), range(chain.head)))


def settings_of(config: Config, batching: Batching) -> Settings:
    train = config.train
    early = train.update == "early"
    return Settings(batching.limits, config.optimizer, config.swap, config.schedule, train.clip_norm, train.seed, early)
