"""Makes an engine for a user's module, and undoes that afterwards."""

import copy
import functools
import logging
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import nn
from torch.optim import Optimizer

from framework.distributed.causes import Refusal
from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.engine.engine import Engine
from framework.engine.forward.teacher import StreamedTeacher
from framework.engine.interrupts import uninterrupted
from framework.errors import require, warn_once
from framework.model.chain import Chain
from framework.model.hf.source import skeleton
from framework.model.module import ModuleBatch
from framework.model.tokens import TokenChain
from framework.model.transforms.fp8 import plain_again, require_fp8, use_fp8
from framework.objectives.distillation import Distill, Distillation
from framework.objectives.objective import Objective
from framework.ops.device import own_random_state
from framework.optim.given import Given
from framework.profiling.settings import Settings
from framework.sizes import count_of
from framework.trainer.batches import TokenDealer, digest, rows_of
from framework.trainer.borrowing.access import Access
from framework.trainer.borrowing.borrowed_model import BorrowedModel, without_shortcuts
from framework.trainer.growing import Growth
from framework.trainer.images import ImageDealer, heaviest_row, without_images
from framework.trainer.opening import Dealer, Opened, TrainerOptions, open_chain
from framework.trainer.process import entered
from framework.trainer.scores import ScoreDealer, unlabelled
from framework.trainer.sequences import BatchPasses, is_its_base, tokens_of
from framework.trainer.supervisor import Supervisor

log = logging.getLogger(__name__)

Cut = Callable[[Dealer, ModuleBatch], Sequence[Any]]  # cuts a batch otherwise than the dealer itself would


@dataclass(frozen=True)
class Setup:
    """The parts of an open `Trainer`. Closing `closing` gives the module its weights back."""

    engine: Engine
    borrowed: BorrowedModel
    growth: Growth
    access: Access
    supervisor: Supervisor
    options: TrainerOptions
    closing: ExitStack
    began_as_base: bool
    example_length: int

    @property
    def opened(self) -> Opened:
        return self.growth.opened

    @property
    def passes(self) -> BatchPasses:
        multiple = getattr(self.opened.dealer, "multiple", 1)
        return BatchPasses(self.engine, multiple, self.began_as_base, self.example_length)

    def model_inputs(self, batch: Any) -> ModuleBatch:
        """Returns the batch as trials take it: without what only the objective reads, or a `TokenChain`'s images."""
        rows, dealer = rows_of(batch), self.opened.dealer
        if isinstance(dealer, ScoreDealer):
            return unlabelled(rows)
        if isinstance(dealer, TokenDealer):
            return without_images(tokens_of(rows))
        return replace(rows, by_rows=dealer.by_rows)

    def deal(self, batch: Any, all_rows: bool = False, cut: Cut | None = None) -> Sequence[Any]:
        """Cuts a batch into micro-batches, and refuses it unless every rank has the same.

        If it outgrows the plan, it gets a new one. `all_rows` says that its micro-batches must fit in one step.
        """
        world, cut = self.engine.world, cut or (lambda dealer, rows: dealer(rows))
        with world.together():
            rows, dealer = rows_of(batch), self.opened.dealer
            # A batch that is to be refused must not cost a plan. With more rows, it may yet run whole.
            size = max(rows.size, dealer.size) if all_rows and self.opened.limits.micro_batches == 1 else dealer.size
            micro_batches = cut(replace(dealer, size=size), rows)
        world.require_same(
            ([list(tensor.shape) for tensor in rows.tensors], digest(rows.tensors)) if world.size > 1 else 0,
            "The ranks were given different batches, but each needs the whole of the same one. Seed them alike, and "
            "use no DistributedSampler.",
        )
        inputs = self.model_inputs(batch)
        images = heaviest_row(rows, dealer.image_token) if isinstance(dealer, ImageDealer) else None
        if self.growth.is_outgrown_by(inputs, all_rows, images):
            with uninterrupted(), self.access.driving():
                with world.together():
                    self.supervisor.before_run()
                self.growth.grow(inputs, all_rows, images)
        elif size == dealer.size:
            return micro_batches
        with world.together():
            return cut(self.opened.dealer, rows)


def set_up(model: nn.Module, optimizers: Sequence[Optimizer], example: ModuleBatch, options: TrainerOptions) -> Setup:
    """Joins the ranks, borrows the module, and builds its engine. If this fails, the module is as it was."""
    borrowed = BorrowedModel(model)
    began_as_base = options.objective is not None and is_its_base(model)
    given = Given(optimizers, borrowed.parameters)
    borrowed.require_trainable(given.names)
    with ExitStack() as stack:
        stack.callback(given.unpin_state)
        world = stack.enter_context(entered(options.device, options.parallel))
        last = stack.enter_context(ExitStack())  # it ends after the module has its own tensors again
        with without_shortcuts(model):
            with world.together():
                stack.enter_context(borrowed.as_skeleton(given.names, options.dtype))
                opened = open_chain(model, example, options, world)
                chain = opened.chain
                _settle_parameters(chain, given, world)
                if options.precision == "fp8":
                    require_fp8(world.device)
                    stack.enter_context(plain_again(model))
                    chain.casts = use_fp8(chain.blocks, world.device.type == "cuda", chain.compiled)
            settings = _settings(opened, options, world)
            with own_random_state(world.device):
                objective, teachers = opened.objective, []
                if isinstance(options.objective, Distill):
                    objective, settings, teacher = _with_teacher(options.objective, chain, world, settings, stack)
                    teachers.append(teacher)
                engine = build_engine(chain, objective, borrowed.first_weights, world, settings, given)
                stack.callback(engine.close)
        if options.precision != "fp16" and not _trains_fp16(chain):
            engine.loss_scale = None  # fp32 adapters on a base that came in fp16 train as plain PyTorch has them
        chain.replay.lasting = True
        access = Access(engine, borrowed, opened.splitting.changing_buffers())
        stack.push(functools.partial(_give_back, engine, borrowed, access, last))
        for optimizer in given.fused:
            stack.enter_context(optimizer.register_state_dict_pre_hook(_warn_of_moments))
        supervisor = Supervisor(engine, borrowed, access, opened)
        growth = Growth([*teachers, engine], opened, example, options)
        parts = engine, borrowed, growth, access, supervisor, options
        return Setup(*parts, stack.pop_all(), began_as_base, opened.limits.length)


def _settings(opened: Opened, options: TrainerOptions, world: World) -> Settings:
    same = _shapes(opened.chain), opened.limits, options.clip_norm, options.swap.name, options.schedule.name
    world.require_same(repr(same), "The ranks differ in their models, examples or arguments")
    # It follows torch's seed, and draws nothing from it.
    seed = world.gather(zlib.crc32(torch.get_rng_state().numpy().data))[0]
    return Settings(opened.limits, swap=options.swap, schedule=options.schedule, clip_norm=options.clip_norm, seed=seed)


def _with_teacher(
    distill: Distill, student: Chain, world: World, settings: Settings, stack: ExitStack
) -> tuple[Objective, Settings, Engine]:
    """Loads a copy of the teacher's weights onto an engine of its own, which `stack` closes."""
    assert isinstance(student, TokenChain)
    with world.together():
        is_known = isinstance(distill.teacher, transformers.PreTrainedModel) and distill.teacher is not student.model
        require(is_known, "The teacher must be a transformers language model, and not the student")
        require(not getattr(distill.teacher, "is_quantized", False), "Only the command line takes a quantized teacher")
        copied = skeleton(copy.deepcopy(distill.teacher.config), distill.teacher.dtype).requires_grad_(False)
        chain, values = TokenChain(copied, world.device, student.compiled), distill.teacher.state_dict()
        require(
            chain.parameters.keys() <= values.keys(), "The teacher has adapters or other changes. Merge them first."
        )
        sizes = chain.vocabulary, student.vocabulary
        require(sizes[0] == sizes[1], f"The teacher has {sizes[0]:,} tokens, but the model has {sizes[1]:,}")
        teacher = StreamedTeacher(chain)
        objective = Distillation(teacher, student.compiled, distill.temperature, distill.sft_weight)
    loaded = teacher.loaded(lambda names: [(name, values[name]) for name in names], student, world, settings)
    return objective, stack.enter_context(loaded), teacher.engine


def _trains_fp16(chain: Chain) -> bool:
    return any(bundle.layout.trainable and bundle.layout.dtype == torch.float16 for bundle in chain.bundles)


def _warn_of_moments(optimizer: Optimizer) -> None:
    warn_once("The optimizer's state_dict lacks AdamW's moments, which the Trainer holds. `Trainer.save` writes them.")


def _settle_parameters(chain: Chain, given: Given, world: World) -> None:
    """Groups the parameters into bundles by their optimizer, and warns of any that the example does not reach."""
    trainable = {name for name, weight in chain.model.named_parameters() if weight.requires_grad}
    require(trainable & chain.parameters.keys(), "The optimizer has no parameter to train")
    chain.bundle(unfused=given.unfused)
    unreached = sorted(trainable - chain.parameters.keys())
    if unreached and world.rank == 0:
        parameters = count_of(len(unreached), "such parameter is", "such parameters are")
        warn_once(f"The example does not reach {unreached[0]}, so {parameters} not trained.")


def _shapes(chain: Chain) -> list[Any]:
    return [(bundle.fused, bundle.layout) for bundle in chain.bundles]


def _give_back(
    engine: Engine,
    borrowed: BorrowedModel,
    access: Access,
    last: ExitStack,
    failure: type[BaseException] | None,
    *_: object,
) -> None:
    """Returns the trained weights to the module, as the Trainer closes."""
    fetched = access.close(last)
    # Collecting them needs all ranks. After a failure that is not every rank's, the others may be anywhere.
    together = failure is None or (issubclass(failure, Refusal) and engine.sound)
    if not together and engine.world.size > 1:
        if not fetched:
            log.warning("After this failure the model cannot get its weights back. Load a checkpoint into a new one.")
        return
    if not engine.sound:
        log.warning("A step failed, so some of the model's layers may lack the update of the step before it.")
    with uninterrupted():
        for name, value in engine.whole_tensors(emptying=True):
            if name not in fetched:
                borrowed.give_back(name, value)
        for name, buffer in borrowed.model.named_buffers():
            # Of those that a checkpoint leaves out, only the user's own code changes any for good.
            if name in borrowed.tensors and name in engine.chain.replay.changed:
                borrowed.give_back(name, buffer.to("cpu", copy=True))
