"""Turns a user's module into a chain, chooses its objective, and decides how its batches are cut.

A transformers language model with the usual loss becomes a `TokenChain`, whose logits are made in chunks. Any other
module becomes a `ModuleChain`. The trials in `checks/` refuse what would not match plain PyTorch.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.distributed.world import ParallelConfig, World
from framework.errors import HeadraceError, require, require_choice, warn_once
from framework.model.batch import COMPILED_LENGTH_MULTIPLE, Limits, usual_micro_batch_size
from framework.model.chain import Chain
from framework.model.hf.source import DTYPES
from framework.model.images.vision import Vision
from framework.model.module import LossFunction, ModuleBatch, ModuleChain, Task, configs_in
from framework.model.router import configured_coefficient
from framework.model.tensors import in_mode
from framework.model.tracing.probe import Trial, blocks_in, blocks_path
from framework.model.tracing.replay import scopes_of
from framework.model.tracing.snapshot import restore
from framework.model.tracing.standins import asks_for_router_logits
from framework.model.transforms.isolation import require_causal
from framework.model.transforms.kernels import plain_chain
from framework.objectives.distillation import Distill
from framework.objectives.loss_reduction import LabelCount, observed_count, require_mean
from framework.objectives.objective import Objective
from framework.objectives.scoring import ScoreObjective
from framework.objectives.sequences import SequenceObjective, require_own_objective
from framework.objectives.supervised import Supervised
from framework.objectives.user_loss import UserLoss
from framework.ops.device import own_random_state
from framework.plan.policies import SwapConfig
from framework.plan.schedules import ScheduleConfig
from framework.trainer.batches import USE_CACHE, Count, ModuleDealer, TokenDealer, is_tokens, suspecting_rows
from framework.trainer.borrowing.borrowed_model import listed_blocks
from framework.trainer.checks.noisy import NoisyModel, differs, snapshots_of
from framework.trainer.checks.own_loss import why_not_usual
from framework.trainer.checks.splitting import Splitting
from framework.trainer.checks.trials import (
    has_usual_loss,
    overwritten_weights,
    require_independent,
    require_self_contained,
    require_usable_hooks,
)
from framework.trainer.images import PIXELS, ImageDealer, heaviest_row, image_token_of, trial_row, without_images
from framework.trainer.scores import ScoreDealer, mean_score, require_scorer, unlabelled
from framework.trainer.sequences import SequenceDealer, tokens_of

Dealer = ModuleDealer | TokenDealer


@dataclass(frozen=True)
class TrainerOptions:
    """The `Trainer`'s keyword arguments, validated. docs/api.md describes them."""

    loss: LossFunction | None
    count: Count | None
    blocks: str | None
    micro_batch_size: int | None
    clip_norm: float | None
    precision: str | None
    compile: bool | None
    swap: SwapConfig
    schedule: ScheduleConfig
    parallel: ParallelConfig
    device: str
    objective: SequenceObjective | ScoreObjective | Distill | None = None

    def __post_init__(self) -> None:
        require_choice("device", self.device, ("auto", "cuda", "cpu"))
        require_choice("precision", self.precision or "fp32", tuple(DTYPES))
        if self.objective is not None:
            require(not (self.loss or self.count or self.blocks), "An objective takes no loss, count or blocks")
            if not isinstance(self.objective, ScoreObjective | Distill):
                require_own_objective(self.objective)
        size, limit = self.micro_batch_size, self.clip_norm
        require(
            size is None or (isinstance(size, int) and size > 0), f"micro_batch_size is {size!r}, but must be above 0"
        )
        require(limit is None or limit > 0, f"clip_norm is {limit}, but must be above 0")

    @property
    def dtype(self) -> torch.dtype | None:
        return DTYPES[self.precision] if self.precision else None


@dataclass(frozen=True)
class Opened:
    """A user's module as the engine will run it, with what the trials found out about it."""

    chain: Chain
    objective: Objective
    dealer: Dealer
    limits: Limits
    splitting: Splitting
    known: set[str]  # what the trials saw: the names of state that changes, and a summary of the loss's graph
    metric_count: Callable[[Any], float] | None = None  # the terms of a metric's mean, if they are not the loss's


def open_chain(model: Any, example: ModuleBatch, options: TrainerOptions, world: World) -> Opened:
    """Divides the model into layers, tries it on the example, and chooses the micro-batch size.

    The model's parameters must be on the meta device.
    """
    whole_example = example
    example = tokens_of(example) if isinstance(options.objective, SequenceObjective) else example
    if scores := isinstance(options.objective, ScoreObjective):
        require_scorer(model, options.objective)
        example = unlabelled(example)
    rows = example.size
    plain = options.loss is None and options.count is None and options.blocks is None
    is_language = plain and (scores or _is_causal(model))
    require(
        not options.objective or PIXELS not in example.kwargs,
        f"The example has images, which the objective {type(options.objective).__name__} does not take",
    )
    image_token = image_token_of(model, example) if is_language else None
    tokens = is_language and (is_tokens(example) or image_token is not None)
    require(example.by_rows or not is_tokens(example), "input_ids, labels and attention_mask must have one shape")
    require(tokens or not scores, "A batch to be scored has input_ids as rows x tokens, an attention_mask and no more")
    length = example.kwargs["input_ids"].shape[1] if tokens else 1
    size = micro_batch_size(rows, length, options, world)
    limits = Limits(math.ceil(rows / size), size, length)
    modes = {module: module.training for module in model.modules()}
    # It is tried in training mode, where it draws the most random numbers.
    with in_mode(model, training=True):
        with _state_restored(model, options.loss):
            if isinstance(options.objective, ScoreObjective):
                opened: Opened | None = _of_scores(model, options.objective, options, limits, world)
            else:
                opened = _of_tokens(model, example, image_token, options, limits, world) if tokens else None
            require(
                opened or not options.objective,
                "An objective needs a transformers causal language model with its usual loss, and a dict of input_ids, "
                "labels and attention_mask as the example",
            )
            opened = opened or _of_module(model, example, options, limits, world)
        example = without_images(example) if isinstance(opened.dealer, ImageDealer) else example
        splitting = opened.splitting
        require_usable_hooks(model, opened.chain.structure.blocks)
        splitting.asked = options.micro_batch_size is not None
        splitting.study(example)
        if size < rows and not may_split(splitting, example, modes):
            opened = _unsplit(opened, example)
        splitting.watch()
        if opened.limits.micro_batches > 1 or world.size > 1:
            splitting.count_once_a_step()
        opened = replace(opened, known=splitting.state.written | _first_graph(opened, example))
    if isinstance(options.objective, SequenceObjective):
        dealer = SequenceDealer(**vars(opened.dealer), objective=options.objective)
        opened = replace(opened, objective=options.objective, dealer=dealer)
    if isinstance(opened.dealer, SequenceDealer | ScoreDealer):
        opened.dealer(whole_example)  # which refuses one that does not suit the objective
    return opened


def micro_batch_size(rows: int, length: int, options: TrainerOptions, world: World) -> int:
    """Returns how many of a batch's rows run at once, if it may be split."""
    group = getattr(options.objective, "group_size", 1)
    usual = usual_micro_batch_size(math.ceil(rows / group), length * group, world.depth, world.replicas)
    return min((options.micro_batch_size or usual) * group, rows)


def _of_tokens(
    model: Any, example: ModuleBatch, image_token: int | None, options: TrainerOptions, limits: Limits, world: World
) -> Opened | None:
    """Opens a causal language model as a `TokenChain`. Returns None, with a warning, if its loss is its own.

    With an `image_token`, the chain takes images like the example's.
    """
    compiled = _compiles(options, world)
    consequence = "a micro-batch's logits are made at once, and blocks are compiled only with compile=True"
    blocks = blocks_in(model, blocks_path(model, _trial_with_labels(model)))
    if reason := why_not_usual(model, blocks):
        warn_once(f"The model's own loss is used, since {reason}. So {consequence}.")
        return None
    router_loss = configured_coefficient(model) if asks_for_router_logits(model) else 0
    vision = None if image_token is None else Vision.of(model, trial_row(example, image_token))
    chain = plain_chain(model, world.device, compiled, router_loss, vision)
    if not has_usual_loss(chain):
        warn_once(f"The model's loss is not the usual one over next tokens, so {consequence}.")
        return None
    require_causal(chain)
    whole = ModuleDealer(limits.rows, LabelCount(first=1), {USE_CACHE: False, **_without_router(model)}, True)
    splitting = _splitting_of(chain, Task(model, _own_loss, options.dtype), whole, world)
    vocabulary = min(chain.vocabulary, model.get_input_embeddings().weight.shape[0])
    dealer = TokenDealer(limits.rows, limits.length, COMPILED_LENGTH_MULTIPLE if compiled else 1, vocabulary)
    if image_token is not None:
        dealer = ImageDealer(**vars(dealer), image_token=image_token)
        limits = replace(limits, with_images=heaviest_row(example, image_token))
    return Opened(chain, Supervised(compiled), dealer, limits, splitting, known=set())


def _of_scores(model: Any, objective: ScoreObjective, options: TrainerOptions, limits: Limits, world: World) -> Opened:
    """Opens a sequence classifier as a `TokenChain`, whose head runs only on each row's last token."""
    reason = why_not_usual(model, blocks_in(model, blocks_path(model)))
    require(not reason, f"{type(objective).__name__} cannot be used, since {reason}. Give the Trainer a loss instead.")
    chain = plain_chain(model, world.device, _compiles(options, world))
    require_causal(chain)
    whole = ModuleDealer(limits.rows, len, {USE_CACHE: False, **_without_router(model)}, False)
    splitting = _splitting_of(chain, Task(model, mean_score, options.dtype), whole, world)
    multiple = COMPILED_LENGTH_MULTIPLE if chain.compiled else 1
    words, pad_token = model.get_input_embeddings().weight.shape[0], model.config.get_text_config().pad_token_id
    dealer = ScoreDealer(limits.rows, limits.length, multiple, words, objective, chain.vocabulary, pad_token)
    return Opened(chain, objective, dealer, limits, splitting, known=set())


def _compiles(options: TrainerOptions, world: World) -> bool:
    return world.device.type == "cuda" if options.compile is None else options.compile


def _splitting_of(chain: Chain, task: Task, whole: ModuleDealer, world: World) -> Splitting:
    """Readies the trials of a transformers model, and tries any code of the user's that is in it."""
    noisy = NoisyModel(task, whole, chain.structure.blocks, world.device)
    if noisy.scopes():
        require_self_contained(chain, Trial.on_tokens(chain.model))
        chain.overwritten = overwritten_weights(chain, Trial.on_tokens(chain.model))
    return Splitting(chain, noisy, whole.size, world.size)


def _of_module(model: Any, example: ModuleBatch, options: TrainerOptions, limits: Limits, world: World) -> Opened:
    """Opens any module as a `ModuleChain`, under the user's loss or the one that the model returns."""
    device = world.device
    configs = configs_in(model)
    extra = _uncached(model, example, bool(configs))
    dealer = ModuleDealer(limits.rows, options.count, extra, options.loss is None, example.by_rows)
    task = Task(model, options.loss or _own_loss, options.dtype, counts=options.count is None, configs=configs)
    pair = _pair(example)
    trial = task.trial(dealer.ready(pair), device)
    path = "" if options.blocks is None and isinstance(model, nn.Sequential) else options.blocks
    with suspecting_rows(example):
        blocks = listed_blocks(model, blocks_path(model, trial) if path is None else path)
        chain = ModuleChain(task, trial, blocks, dealer(example)[0], bool(options.compile))
    require_independent(chain, trial)
    require_self_contained(chain, trial)
    chain.overwritten = overwritten_weights(chain, trial)
    observed = observed_count(task, dealer.ready(pair), device)
    dealer = replace(dealer, count=options.count or observed)
    unweighted = replace(observed, weight=None) if observed and observed.weight is not None else None
    splitting = Splitting(chain, NoisyModel(task, dealer, blocks, device), limits.rows, world.size)
    return Opened(chain, UserLoss(), dealer, limits, splitting, set(), unweighted)


def may_split(splitting: Splitting, example: ModuleBatch, modes: dict[nn.Module, bool]) -> bool:
    """Whether to cut batches into micro-batches.

    A split that would change the result is refused if the user asked for it, and otherwise not made.
    """
    asked, noisy = splitting.asked, splitting.model
    try:
        require(example.by_rows, "The batch cannot be split, since not all of its tensors begin with its rows.")
        if isinstance(splitting.chain, ModuleChain) and not splitting.state.obstacle:
            with _state_restored(noisy.task.model, noisy.task.loss) as restore_state:
                require_mean(noisy.task, _pair(example), noisy.dealer, noisy.device, restore_state)
        obstacle = splitting.obstacle(example)
        require(not obstacle, f"The batch cannot be split into micro-batches, since {obstacle}.")
    except HeadraceError as error:
        if asked:
            raise
        warn_once(f"The batch runs whole, which takes more memory and keeps one rank busy at a time. {error}")
        return False
    statistics = splitting.statistics(modes)
    if statistics and asked:
        splitting.warn_of_split(statistics, example.size)
    elif statistics:
        warn_once(
            f"{statistics} must see the whole batch, which takes more memory and keeps one rank busy at a time. "
            "Give micro_batch_size to split it anyway."
        )
    return asked or not statistics


def _unsplit(opened: Opened, example: ModuleBatch) -> Opened:
    """Makes the whole batch one micro-batch."""
    rows = opened.splitting.size = example.size
    dealer = replace(opened.dealer, size=rows)
    if isinstance(opened.chain, ModuleChain) and isinstance(dealer, ModuleDealer):
        opened.chain.plan_for(dealer.ready(example))
    return replace(opened, dealer=dealer, limits=replace(opened.limits, micro_batches=1, rows=rows))


def _first_graph(opened: Opened, example: ModuleBatch) -> set[str]:
    """Returns a summary of the loss's graph that the trials have covered. A step with another is tried again."""
    chain, dealer = opened.chain, opened.dealer
    if not isinstance(chain, ModuleChain) or not isinstance(dealer, ModuleDealer):
        return set()
    # On rows that are all alike, the trials showed nothing.
    alike = any(tensor.ndim > 1 and tensor.equal(tensor[:1].expand_as(tensor)) for tensor in example.tensors[:1])
    if alike or (opened.limits.micro_batches == 1 and opened.splitting.ranks == 1):
        return set()
    with _state_restored(chain.model, chain.task.loss), own_random_state(chain.device):
        return chain.graphs_of(dealer.ready(_pair(example)))


@contextlib.contextmanager
def _state_restored(model: nn.Module, loss: LossFunction | None) -> Iterator[Callable[[], None]]:
    """Restores the user's counters and generators after a trial. It yields a function that restores them early."""
    snapshots = snapshots_of(scopes_of(model, (), loss, lambda name: True), buffers=False)

    def restore_state() -> None:
        for snapshot in snapshots.values():
            restore(snapshot.changes(differs))

    try:
        yield restore_state
    finally:
        restore_state()


def _pair(example: ModuleBatch) -> ModuleBatch:
    return example.taken([0, example.size - 1])


def _uncached(model: nn.Module, example: ModuleBatch, has_transformers: bool) -> dict[str, bool]:
    """Returns the keyword input that turns the model's cache off, if it has one and takes that."""
    by_default = _takes(model, USE_CACHE) and getattr(getattr(model, "config", None), USE_CACHE, False)
    return {USE_CACHE: False} if by_default or (has_transformers and USE_CACHE in example.kwargs) else {}


def _takes(model: nn.Module, keyword: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _trial_with_labels(model: Any) -> Trial:
    """Returns a trial that passes labels, which a user's own `forward` may need. It ends at the first block."""
    ids = torch.ones(2, 5, dtype=torch.int64)
    mask = {"attention_mask": ids} if _takes(model, "attention_mask") else {}
    return Trial(lambda: model(input_ids=ids, labels=ids, **mask), ids.device)


def _without_router(model: Any) -> dict[str, bool]:
    return {"output_router_logits": False} if asks_for_router_logits(model) else {}


def _own_loss(output: Any, labels: Any) -> Tensor:
    loss = output if isinstance(output, Tensor) else getattr(output, "loss", None)
    require(
        isinstance(loss, Tensor) and loss.numel() == 1, "the model returns no loss. Give the Trainer a loss function"
    )
    assert loss is not None
    return loss


def _is_causal(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder
