"""Plans again when a batch has more rows than memory is planned for, or longer ones.

The new plan is the one that a Trainer would make for the largest batch so far, with a margin on what has grown, so that
the next slightly larger batch fits too. Where that fails, it tries without the margin, and then for this batch alone.
"""

import contextlib
import logging
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from framework.distributed.causes import Refusal
from framework.engine.engine import Engine
from framework.engine.replanning import Replanning
from framework.errors import HeadraceError, require
from framework.model.batch import COMPILED_LENGTH_MULTIPLE, Limits, MicroBatch
from framework.model.hf.source import position_limit
from framework.model.module import ModuleBatch, ModuleChain
from framework.ops.device import own_random_state
from framework.sizes import round_up
from framework.trainer.batches import ModuleDealer, TokenDealer, uncut_parts
from framework.trainer.checks.shapes import Shapes, ShapeTrial, lengths, resized
from framework.trainer.images import pixels_in
from framework.trainer.opening import Opened, TrainerOptions, may_split, micro_batch_size

log = logging.getLogger(__name__)

_MARGIN = 1.25
_MULTIPLE = 8  # of a module's dimension that has a margin


@dataclass(frozen=True)
class _Candidate:
    """A batch to plan for, and the one with a margin that memory is set aside for."""

    needed: ModuleBatch
    planned: ModuleBatch
    images: MicroBatch | None = None  # the row with the most pixels


class Growth:
    """Holds what memory is planned for, and plans again for a larger batch. Every rank makes the same calls."""

    def __init__(
        self, engines: Sequence[Engine], opened: Opened, example: ModuleBatch, options: TrainerOptions
    ) -> None:
        """`engines` are a teacher's, if there is one, and then the model's."""
        self.opened = opened
        self._engines, self._options = engines, options
        self._world, self._chain = engines[-1].world, opened.chain
        self._is_module = isinstance(opened.chain, ModuleChain)
        self._modes = {module: module.training for module in opened.chain.model.modules()}
        self._first = self._needed = self._planned = self._shapes(example)

    def is_outgrown_by(self, batch: ModuleBatch, all_rows: bool, images: MicroBatch | None = None) -> bool:
        """Whether the batch exceeds the plan. Without `all_rows` it may run in parts, so any number of rows fits.

        `images` is its row with the most pixels, for a language model. It refuses a batch of another form than the
        example's.
        """
        shapes, limits = self._shapes(batch), self.opened.limits
        if list(map(len, shapes)) != list(map(len, self._planned)):
            raise Refusal(
                f"A batch has tensors of shapes {shapes}, but the example's are {self._first}. Every batch needs the "
                "example's tensors, each with as many dimensions.",
                0,
            )
        pairs = zip(shapes, self._planned, strict=True)
        first = 1 if batch.by_rows else 0  # of the dimensions that no cut makes smaller
        longer = any(any(map(operator.gt, shape[first:], most[first:])) for shape, most in pairs)
        longer = longer or pixels_in(images) > pixels_in(limits.with_images)
        return longer or (all_rows and batch.size > limits.micro_batches * limits.rows)

    def grow(self, batch: ModuleBatch, all_rows: bool, images: MicroBatch | None = None) -> None:
        """Plans for the batch. If that cannot be done, it raises on all ranks, and the earlier plan holds."""
        before, told = self._described_plan, _described(self._shapes(batch), images)
        if not all_rows:
            batch = batch.taken(slice(_rows_in(self._needed)))
        try:
            with self._as_at_opening():
                self._plan_for_one_of([self._with_images(each, images) for each in self._candidates(batch)])
        except HeadraceError as error:
            if not self._engines[-1].sound:
                raise
            raise Refusal(
                f"A batch of {told} exceeds the {before} that memory is planned for, and no plan could be "
                f"made for it. The Trainer is as it was. {_in_the_trainers_words(str(error))}",
                0,
            ) from error
        if self._world.rank == 0:
            log.warning(
                "A batch of %s exceeds the %s that memory was planned for, so it is planned again, for %s. "
                "To spare that time, give the largest batch as the example.",
                *(told, before, self._described_plan),
            )

    @property
    def _described_plan(self) -> str:
        return _described(self._planned, self.opened.limits.with_images)

    def _with_images(self, candidate: _Candidate, images: MicroBatch | None) -> _Candidate:
        """Gives a candidate the heavier row of the batch's and the plan's, unless the plan's is too long for it."""
        earlier = self.opened.limits.with_images
        if earlier and earlier.input_ids.shape[1] <= self._shapes(candidate.planned)[0][1]:
            images = max(images, earlier, key=pixels_in)
        return replace(candidate, images=images)

    def _candidates(self, batch: ModuleBatch) -> list[_Candidate]:
        """Lists what to plan for, best first. It refuses a batch that the model itself cannot take."""
        trial, shapes = ShapeTrial(self.opened.splitting, batch, self._first, self._world), self._shapes(batch)
        fault = trial.fault_at(shapes)
        require(not fault, f"The model fails on it: {fault}")
        if not batch.by_rows:  # its sizes depend on each other, so no larger one can be made up
            return [_Candidate(batch, batch)]
        needed = [list(map(max, new, old)) for new, old in zip(shapes, self._needed, strict=True)]
        margins = self._with_margin(needed)
        only_rows = [margin[:1] + shape[1:] for margin, shape in zip(margins, needed, strict=True)]
        candidates, tried = [], [shapes]
        # A list of values cannot be stretched along with the tensors.
        for planned in () if uncut_parts(batch) else (margins, only_rows, needed):
            is_like_batch = lengths(planned) == lengths(shapes)
            if planned not in tried and (is_like_batch or trial.passes_at(planned)):
                candidates.append(_Candidate(resized(batch, needed), resized(batch, planned)))
            tried.append(planned)
        return [*candidates, _Candidate(batch, batch)]

    def _with_margin(self, needed: Shapes) -> Shapes:
        """Adds a margin to each dimension that has outgrown the example's."""
        pairs = [list(zip(new, old, strict=True)) for new, old in zip(needed, self._first, strict=True)]
        longest = max((new for shape in pairs for new, old in shape[1:] if new > old), default=0)
        length = round_up(math.ceil(_MARGIN * longest), _MULTIPLE if self._is_module else COMPILED_LENGTH_MULTIPLE)
        has_config = hasattr(getattr(self._chain.model, "config", None), "get_text_config")
        if has_config and longest <= (limit := position_limit(self._chain.model) or 0):
            length = min(length, limit)
        rows = _rows_in(needed)
        if rows > _rows_in(self._first):
            rows = round_up(math.ceil(_MARGIN * rows), self._group)
        # All get the same margin, since one may be another's length less one.
        grown = [[new + (length - longest) * (new > old) for new, old in shape] for shape in pairs]
        return [[rows, *shape[1:]] if shape else [] for shape in grown]

    def _plan_for_one_of(self, candidates: Sequence[_Candidate]) -> None:
        """Takes on the first candidate that can be split and fits. If none does, it raises with the last's cause."""
        replanning, cause = None, None
        try:
            for candidate in candidates:
                try:
                    with self._world.together():
                        opened = self._opened_for(candidate)
                except HeadraceError as error:
                    cause = str(error)
                    continue
                replanning = replanning or Replanning(self._engines)
                if not (cause := self._attempt(replanning, opened, candidate)):
                    return
            raise HeadraceError(cause)
        except HeadraceError:
            if replanning:
                replanning.restore()
            raise
        finally:
            self.opened.splitting.size = self.opened.limits.rows

    def _opened_for(self, candidate: _Candidate) -> Opened:
        """Chooses the micro-batch size as for an example, and tries a split that has not been tried yet."""
        opened, splitting, rows = self.opened, self.opened.splitting, candidate.needed.size
        length = 1 if self._is_module else self._shapes(candidate.needed)[0][1]
        size = splitting.size = micro_batch_size(rows, length, self._options, self._world)
        is_tried = opened.limits.micro_batches > 1 and size == opened.limits.rows
        if size < rows and not is_tried:
            can_be_cut = splitting.asked or not uncut_parts(candidate.needed)
            if not can_be_cut or not may_split(splitting, candidate.needed, self._modes_now):
                size = rows
        most_rows = candidate.planned.size
        if size >= rows:  # a margin must not cause a split, which may not be possible
            asked = self._options.micro_batch_size
            size = most_rows = min(most_rows, asked * self._group) if asked else most_rows
        count = math.ceil(most_rows / size)
        count = round_up(count, self._world.replicas) if count > 1 else count
        dealer = replace(opened.dealer, size=size)
        if isinstance(dealer, TokenDealer):
            length = self._shapes(candidate.planned)[0][1]
            dealer = replace(dealer, length=length)
        return replace(opened, dealer=dealer, limits=Limits(count, size, length, with_images=candidate.images))

    def _attempt(self, replanning: Replanning, opened: Opened, candidate: _Candidate) -> str | None:
        """Plans for a candidate, and takes it on. If it does not fit, this says why, and changes nothing."""
        chain, limits = self._chain, opened.limits
        with contextlib.ExitStack() as on_failure:
            if isinstance(chain, ModuleChain) and isinstance(opened.dealer, ModuleDealer):
                on_failure.callback(chain.plan_for, chain.planned_for)
                chain.plan_for(opened.dealer.ready(candidate.planned.taken(slice(limits.rows))))
            if cause := replanning.attempt(limits):
                return cause
            on_failure.pop_all()
        self.opened = opened
        self._needed = self._shapes(candidate.needed)
        rows = limits.micro_batches * limits.rows
        self._planned = self._shapes(candidate.planned)
        if candidate.planned.by_rows:
            self._planned = [[rows, *shape[1:]] if shape else [] for shape in self._planned]
        if limits.micro_batches > 1:
            opened.splitting.count_once_a_step()
        return None

    @contextlib.contextmanager
    def _as_at_opening(self) -> Iterator[None]:
        """Has trials and measurements leave no trace, and see all that trains at any time, whatever the mode is now."""
        chain = self._chain
        modes, paused = {module: module.training for module in self._modes}, chain.paused
        for module, was_training in self._modes.items():
            module.training |= was_training
        chain.paused, chain.replay.lasting = frozenset(), False
        try:
            with own_random_state(self._world.device):
                yield
        finally:
            chain.paused, chain.replay.lasting = paused, True
            chain.replay.take_effects()
            for module, mode in modes.items():
                module.training = mode

    @property
    def _modes_now(self) -> dict[nn.Module, bool]:
        return {module: module.training for module in self._modes}

    @property
    def _group(self) -> int:
        return getattr(self._options.objective, "group_size", 1)

    def _shapes(self, batch: ModuleBatch) -> Shapes:
        """Returns the shapes that count. A language model's tensors all have one, and its mask may be left out."""
        tensors = batch.tensors if self._is_module else [batch.kwargs["input_ids"]]
        return [list(tensor.shape) for tensor in tensors]


def _rows_in(shapes: Shapes) -> int:
    return next(shape[0] for shape in shapes if shape)


def _described(shapes: Shapes, images: MicroBatch | None) -> str:
    pixels = f" with {pixels_in(images):,} pixel values in a row" if images else ""
    return " x ".join(map(str, max(shapes, key=math.prod))) + pixels


def _in_the_trainers_words(message: str) -> str:
    """Names the Trainer's arguments, where the planner's advice has the command line's keys."""
    for key in ("train.micro_batch_size", "swap.gpu_memory", "swap.host_memory"):
        message = message.replace(key, key.partition(".")[2])
    return message.replace("data.seq_len", "the rows' length").replace("train.batch_size", "the batch's size")
