"""Decides whether a batch may be split into micro-batches or over ranks, and has the chain replay the model's state."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch import nn

from framework.errors import HeadraceError, first_line, require, warn_once
from framework.model.chain import Chain
from framework.model.module import ModuleBatch, ModuleChain
from framework.model.tracing.replay import scopes_of
from framework.model.tracing.snapshot import Saved, restore
from framework.ops.torch_private import own_buffers, unsaved_buffers
from framework.trainer.checks.carried_state import CarriedState, blocks_read_what_the_stem_leaves, carried_state
from framework.trainer.checks.coupling import coupling
from framework.trainer.checks.noisy import NORMS, NoisyModel, differs, snapshots_of

Found = TypeVar("Found")

_TOKENS = 64  # of a row, in the trials of a language model whose logits are otherwise never made at once
_WHOLE = "Set micro_batch_size to the batch's size"
_ONE_RANK = "Draw from torch's global generator, and keep such state in a buffer or set it from your loop"


@dataclass
class Splitting:
    """Runs the trials of whether a model's batches may be split, and keeps what they found."""

    chain: Chain
    model: NoisyModel
    size: int  # of a micro-batch
    ranks: int
    asked: bool = False  # whether the user chose that size
    state: CarriedState = field(default_factory=CarriedState)
    _evaluable_size: int = 0  # of the parts that an evaluation has been found to allow

    def study(self, rows: ModuleBatch) -> None:
        """Finds the state that the model carries, and refuses what no layout could train."""
        if not self.model.scopes() and not self._has_other_buffers():
            return
        found = self._tried("What the model's forward changes", lambda model: carried_state(model, self._cut(rows)))
        self.state = found or self.state
        if isinstance(self.chain, ModuleChain):
            self._study_stem(self.chain, rows)
        require(
            self.ranks == 1 or not self.state.obstacle,
            f"The model cannot be trained on several ranks, since {self.state.obstacle}. {_ONE_RANK}.",
        )
        if self.ranks > 1 and self.state.tallies:
            warn_once(f"{self.state.tallies[0]} follows only the rows that its module runs on each rank.")

    def obstacle(self, rows: ModuleBatch) -> str | None:
        """Says why micro-batches would not give the whole batch's result, and the way out. None if they would."""
        if self.state.obstacle:
            return f"{self.state.obstacle}. {_WHOLE}. Or: {_ONE_RANK.lower()}"
        if evidence := self._coupling(rows, training=True):
            return (
                f"its rows depend on each other, or are weighed otherwise than `count` says: {evidence}. {_WHOLE}, or "
                "keep each pair or group within one row"
            )
        return None

    def statistics(self, modes: dict[nn.Module, bool]) -> str | None:
        """Names a statistic that would see one micro-batch at a time, as under plain gradient accumulation."""
        if any(modes[norm] for norm in self._batch_norms):
            return "Batch norm"
        if self.state.buffers:
            return f"The buffer {self.state.buffers[0]}"
        return f"The attribute {self.state.tallies[0]}" if self.state.tallies else None

    def require_statistics_as_planned(self, rows: int) -> None:
        """Refuses a split step with batch norm in training mode, or only warns if the user asked for the split.

        Batch norm may have been in evaluation mode when the split was chosen.
        """
        if any(norm.training for norm in self._batch_norms):
            require(
                self.asked,
                "Batch norm has gone into training mode since the Trainer was made, and would see only micro-batches. "
                "Call `train()` before you make the Trainer, or give micro_batch_size to split it anyway.",
            )
            self.warn_of_split("Batch norm", rows)

    def warn_of_split(self, statistics: str, rows: int) -> None:
        warn_once(f"{statistics} sees micro-batches of {self.size} rows, and not the whole batch of {rows}.")

    @functools.cached_property
    def _batch_norms(self) -> list[nn.Module]:
        return [module for module in self.chain.model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]

    def changing_buffers(self) -> list[str]:
        """Names the buffers that training changes: those of norms, and those that the trials found."""
        model = self.chain.model
        of_norms = [
            name for name, _ in model.named_buffers() if isinstance(model.get_submodule(name.rpartition(".")[0]), NORMS)
        ]
        return [*of_norms, *self.state.buffers]

    def watch(self) -> None:
        """Has the chain record and replay the state that the trials saw change."""
        chain, state = self.chain, self.state
        changed = {name.rpartition(".")[0] for name in state.written}
        chain.watch(scopes_of(chain.model, chain.structure.blocks, self.model.task.loss, changed.__contains__))
        chain.replay.overwritten |= state.overwritten
        chain.replay.by_blocks |= state.by_blocks

    def count_once_a_step(self) -> None:
        """Has the model's own counters advance once a step, and not once for each micro-batch."""
        self.chain.replay.counters = self.state.counters

    def require_still_possible(self, rows: ModuleBatch) -> None:
        """Repeats the trials, after a step in which the loss had a new graph or the model changed new state."""
        self.study(rows)
        if rows.size > self.size:
            obstacle = self.obstacle(rows)
            require(not obstacle, f"The batch cannot be split into micro-batches, since {obstacle}.")
        self.watch()
        self.count_once_a_step()

    def may_evaluate_in_parts(self, rows: ModuleBatch) -> bool:
        """Whether a batch's rows are independent in evaluation mode.

        It is for a Trainer whose steps split nothing, and so never tried this. One pass settles it.
        """
        if self._evaluable_size != self.size and not self._coupling(rows, training=False):
            self._evaluable_size = self.size
        return self._evaluable_size == self.size

    def _has_other_buffers(self) -> bool:
        """Whether the model has saved buffers other than batch norm's.

        Some of torch's own modules change theirs in every call, as spectral norm does.
        """
        return isinstance(self.chain, ModuleChain) and any(
            own_buffers(module).keys() - unsaved_buffers(module) and not isinstance(module, NORMS)
            for module in self.chain.model.modules()
        )

    def _coupling(self, rows: ModuleBatch, training: bool) -> str | None:
        if not isinstance(self.chain, ModuleChain) and not self.model.scopes():
            return None  # it is all transformers' code, and the loss is a sum over tokens
        return self._tried(
            "Whether rows depend on each other", lambda model: coupling(model, self._cut(rows), self.size, training)
        )

    def _study_stem(self, chain: ModuleChain, rows: ModuleBatch) -> None:
        """Notes an obstacle if the stem hands a tensor to a block through Python state.

        The side arguments of all micro-batches are made first, by running the stem with zeros for its weights. So the
        block would get the last micro-batch's tensor.
        """
        snapshots = snapshots_of(self.model.scopes())
        lasting, chain.replay.lasting = chain.replay.lasting, True
        try:
            chain.sides(chain.feed(self.model.dealer.ready(rows.taken([0, rows.size - 1]))))
        finally:
            changes = {layer: snapshot.changes(differs) for layer, snapshot in snapshots.items()}
            left = [saved for layer, own in changes.items() for saved in own if layer and saved.current().tensors]
            restore(saved for own in changes.values() for saved in own)
            chain.replay.lasting = lasting
            chain.replay.take_effects()
        if left and not self.state.obstacle and self._is_handed_over(left, rows):
            self.state.obstacle = f"the model hands {left[0].name} to a block as an attribute, and not as an argument"

    def _is_handed_over(self, left: list[Saved], rows: ModuleBatch) -> bool:
        """Whether a block may read what the stem has left."""
        # A block's own attribute may be read in any later step. Any other holder may be only a log.
        attributes = {id(vars(module)) for block in self.chain.blocks for module in block.modules()}
        if any(id(saved.holder) in attributes for saved in left):
            return True
        read = self._tried("What the blocks read", lambda model: blocks_read_what_the_stem_leaves(model, rows))
        return read is not False

    def _cut(self, rows: ModuleBatch) -> ModuleBatch:
        return rows if isinstance(self.chain, ModuleChain) else rows.mapped(lambda tensor: tensor[:, -_TOKENS:])

    def _tried(self, question: str, trial: Callable[[NoisyModel], Found]) -> Found | None:
        """Runs a trial in fp32, where rounding hides least. If it cannot run at all, warns and returns None."""
        # Some models run only in their own dtypes, or fit only then.
        for exact in (True, False):
            try:
                return trial(replace(self.model, exact=exact))
            except HeadraceError:
                raise
            except Exception as error:  # a model's code may raise anything
                cause = first_line(error)
        warn_once(f"{question} could not be checked, since a trial failed: {cause}")
        return None
