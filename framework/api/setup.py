"""Makes an engine for a user's module, and undoes that afterwards."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from framework.api.batches import digest, rows_of
from framework.api.loan import Loan
from framework.api.opening import Dealer, Wishes, open_chain
from framework.api.process import entered
from framework.checkpoint.export import Contents
from framework.engine import Engine
from framework.errors import require, warn_once
from framework.model.chain import Chain
from framework.model.conversion import as_stored
from framework.model.module import Rows
from framework.optim.given import Given
from framework.runtime.settings import Settings
from framework.runtime.world import World


@dataclass(frozen=True)
class Setup:
    """What a `Trainer` works with."""

    engine: Engine
    deal: Callable[[Any], Sequence[Any]]  # from a batch to its micro-batches
    contents: Contents | None  # of an export
    closing: ExitStack
    loan: Loan | None = None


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
        require(len(set(world.gather(repr(same)))) == 1, "The ranks differ in their models, examples or arguments")
        settings = Settings(limits, swap=wishes.swap, schedule=wishes.schedule, clip_norm=wishes.clip_norm)
        settings = replace(settings, seed=world.gather(torch.initial_seed())[0])
        engine = stack.enter_context(closing(Engine(chain, loan.first_weights, world, settings, given)))
        loan.empty(chain.parameters)
        stack.push(functools.partial(_give_back, engine, loan))
        stack.enter_context(model.register_forward_pre_hook(functools.partial(_refuse_use, engine)))
        stack.enter_context(model.register_state_dict_pre_hook(functools.partial(_refuse_use, engine)))
        exports = isinstance(model, transformers.PreTrainedModel)
        contents = Contents(model, untrained=functools.partial(_unreached, chain, loan)) if exports else None
        return Setup(engine, functools.partial(_dealt, dealer, world), contents, stack.pop_all(), loan)


def _settle_parameters(chain: Chain, given: Given, world: World) -> None:
    require(
        any(weight.requires_grad for weight in chain.parameters.values()), "The optimizer has no parameter to train"
    )
    chain.bundle(unfused=given.unfused)
    unreached = sorted(
        name for name in given.names - chain.parameters.keys() if chain.model.get_parameter(name).requires_grad
    )
    if unreached and world.rank == 0:
        warn_once(f"The example does not reach {unreached[0]}, so {len(unreached)} such parameter(s) are not trained.")


def _shapes(chain: Chain) -> list[Any]:
    return [(bundle.fused, bundle.layout) for bundle in chain.bundles]


def _dealt(dealer: Dealer, world: World, batch: Any) -> Sequence[Any]:
    with world.together():
        dealt = dealer(rows := rows_of(batch))
    require(
        world.size == 1 or len(set(world.gather(digest(rows)))) == 1,
        "The ranks were given different batches, but each needs the whole of the same one. Seed them alike, and use no "
        "DistributedSampler.",
    )
    return dealt


def _give_back(engine: Engine, loan: Loan, failure: type[BaseException] | None, *_: object) -> None:
    """After a failure the other ranks may be anywhere, so only a single rank can still do this."""
    if failure is None or engine.world.size == 1:
        for name, value in engine.whole_tensors(emptying=True):
            loan.give_back(name, value)


def _refuse_use(engine: Engine, *_: object) -> None:
    require(not engine.sound, "A Trainer has this model's weights. Use the Trainer's methods, or close it first.")


def _unreached(chain: Chain, loan: Loan) -> Iterator[tuple[str, Tensor]]:
    others = {name: weight.detach().cpu() for name, weight in loan.parameters.items() if name not in chain.parameters}
    yield from as_stored(chain.model, others).items() if others else ()
