"""An engine for a model that only runs forward, such as a reference, a teacher, or the model of a chat."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.engine.engine import Engine
from framework.model.chain import Chain
from framework.model.hf.origin import Weights
from framework.objectives.objective import Objective
from framework.plan.policies import SwapConfig
from framework.profiling.settings import Settings


def forward_settings(like: Settings, swap: SwapConfig | None = None) -> Settings:
    """Returns the settings that `forward_only` plans with."""
    swap = swap or SwapConfig("prefetch", like.swap.gpu_memory, like.swap.host_memory, disk=like.swap.disk)
    return Settings(like.limits, swap=swap, seed=like.seed, trains=False, host_to_leave=like.host_to_leave)


@contextlib.contextmanager
def frozen_bundles(chain: Chain, with_head: bool) -> Iterator[None]:
    """Freezes the chain's bundles for a while. It may be about to be trained, and needs optimizer state only then."""
    bundles = chain.bundles
    used = [bundle for bundle in bundles if with_head or bundle.layers != (chain.head,)]
    chain.bundles = [replace(bundle, layout=replace(bundle.layout, trainable=False)) for bundle in used]
    try:
        yield
    finally:
        chain.bundles = bundles


@contextlib.contextmanager
def forward_only(
    chain: Chain,
    weights: Weights,
    finder: Objective,
    world: World,
    like: Settings,
    with_head: bool = True,
    swap: SwapConfig | None = None,
) -> Iterator[Engine]:
    """Loads the model, and yields an engine for `Engine.find`.

    It has the shapes and budgets of the training that it is `like`. Unless `swap` gives another policy, it
    keeps nothing on the GPU but its slots.
    """
    with frozen_bundles(chain, with_head):
        engine = build_engine(chain, finder, weights, world, forward_settings(like, swap))
        with contextlib.ExitStack() as on_failure:
            # After a failure the other ranks may be anywhere, and closing the links to them could hang.
            on_failure.callback(engine.close if world.size == 1 else engine.release_disk)
            yield engine
            on_failure.pop_all()
        engine.close()
