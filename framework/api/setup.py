"""Makes an engine for a user's module, and undoes that afterwards."""

import functools
import logging
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.api.batches import digest, rows_of
from framework.api.loan import Loan
from framework.api.opening import Dealer, Wishes, open_chain
from framework.api.process import entered
from framework.checkpoint.model_files import Contents
from framework.engine import Engine
from framework.errors import HeadraceError, require, warn_once
from framework.model.chain import Chain
from framework.model.conversion import as_stored
from framework.model.module import Rows
from framework.ops.device import own_random_state
from framework.optim.given import Given
from framework.runtime.causes import Refusal
from framework.runtime.interrupts import uninterrupted
from framework.runtime.settings import Settings
from framework.runtime.world import World

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """What a `Trainer` works with."""

    engine: Engine
    deal: Callable[[Any], Sequence[Any]]  # from a batch to its micro-batches
    contents: Contents | None  # of an export
    closing: ExitStack
    loan: Loan | None = None

    def vet(self, batches: Sequence[Any]) -> None:
        """Before a step, since a user may have changed anything since the last. All ranks raise, or none."""
        engine, chain = self.engine, self.engine.chain
        if engine.given is None:
            return
        with engine.world.together():
            engine.require_planned(batches)
            engine.given.require_unchanged()
            for layout in (bundle.layout for bundle in chain.bundles):
                same = all(chain.parameters[name].requires_grad == layout.trainable for name in layout.names)
                require(same, "requires_grad has changed since the Trainer was made. Close it, and make a new one.")
        engine.world.require_same(engine.given.rates(), "The ranks' learning rates differ. Step the scheduler on all.")


def set_up(model: nn.Module, optimizers: Sequence[Optimizer], example: Rows, wishes: Wishes) -> Setup:
    """If this fails, the module is as it was."""
    loan = Loan(model)
    given = Given(optimizers, loan.parameters)
    with ExitStack() as stack:
        world = stack.enter_context(entered(wishes.device, wishes.parallel))
        with world.together():
            stack.enter_context(loan.as_skeleton(given.names, wishes.dtype))
            chain, dealer, limits = open_chain(model, example, wishes, world)
            _settle_parameters(chain, given, world)
        same = _shapes(chain), limits, wishes.clip_norm, wishes.swap.name, wishes.schedule.name
        world.require_same(repr(same), "The ranks differ in their models, examples or arguments")
        # It follows torch's seed, and draws nothing from it.
        seed = world.gather(zlib.crc32(torch.get_rng_state().numpy().data))[0]
        settings = Settings(limits, swap=wishes.swap, schedule=wishes.schedule, clip_norm=wishes.clip_norm, seed=seed)
        with own_random_state(world.device):
            engine = stack.enter_context(closing(Engine(chain, loan.first_weights, world, settings, given)))
        loan.empty(chain.parameters)
        stack.push(functools.partial(_give_back, engine, loan))
        _guard(engine, stack)
        exports = isinstance(model, transformers.PreTrainedModel)
        contents = Contents(model, untrained=functools.partial(_unreached, chain, loan)) if exports else None
        return Setup(engine, functools.partial(_dealt, dealer, world), contents, stack.pop_all(), loan)


def _settle_parameters(chain: Chain, given: Given, world: World) -> None:
    trainable = {name for name, weight in chain.model.named_parameters() if weight.requires_grad}
    require(trainable & chain.parameters.keys(), "The optimizer has no parameter to train")
    chain.bundle(unfused=given.unfused)
    unreached = sorted(trainable - chain.parameters.keys())
    if unreached and world.rank == 0:
        warn_once(f"The example does not reach {unreached[0]}, so {len(unreached)} such parameter(s) are not trained.")


def _shapes(chain: Chain) -> list[Any]:
    return [(bundle.fused, bundle.layout) for bundle in chain.bundles]


def _dealt(dealer: Dealer, world: World, batch: Any) -> Sequence[Any]:
    with world.together():
        dealt = dealer(rows := rows_of(batch))
    world.require_same(
        digest(rows) if world.size > 1 else 0,
        "The ranks were given different batches, but each needs the whole of the same one. Seed them alike, and use no "
        "DistributedSampler.",
    )
    return dealt


def _give_back(engine: Engine, loan: Loan, failure: type[BaseException] | None, *_: object) -> None:
    """After a failure that is not every rank's, the others may be anywhere."""
    together = failure is None or (issubclass(failure, Refusal) and engine.sound)
    if not together and engine.world.size > 1:
        log.warning("After this failure the model cannot get its weights back. Load a checkpoint into a new one.")
        return
    if not engine.sound:
        log.warning("A step failed, so some of the model's layers may lack the update of the step before it.")
    with uninterrupted():
        for name, value in engine.whole_tensors(emptying=True):
            loan.give_back(name, value)


def _guard(engine: Engine, stack: ExitStack) -> None:
    """The module's weights may be stale or elsewhere, and a pending update would be applied on top of new ones."""

    def refuse(*_: object) -> None:
        raise HeadraceError("A Trainer has this model's weights. Use the Trainer's methods, or close it first.")

    model = engine.chain.model
    stack.enter_context(model.register_forward_pre_hook(lambda *_: None if engine.running else refuse()))
    for module in model.modules():
        stack.enter_context(module.register_state_dict_pre_hook(refuse))
        stack.enter_context(module.register_load_state_dict_pre_hook(refuse))


def _unreached(chain: Chain, loan: Loan) -> Iterator[tuple[str, Tensor]]:
    others = {name: weight.detach().cpu() for name, weight in loan.parameters.items() if name not in chain.parameters}
    yield from as_stored(chain.model, others).items() if others else ()
