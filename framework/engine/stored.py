"""The part of an engine that works on the store between steps: saving, loading, exporting and editing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.checkpoint.card import ModelCard
from framework.checkpoint.directory import Checkpoint
from framework.checkpoint.export import Stager, export, export_adapter
from framework.checkpoint.model_files import Contents
from framework.checkpoint.parts import Damaged, Piece
from framework.checkpoint.pieces import pieces_of
from framework.checkpoint.staging import Staging
from framework.distributed import activity
from framework.engine.executor import Executor
from framework.errors import require
from framework.model.transforms.lora import Adapter
from framework.ops.streams import Stream
from framework.optim.loss_scale import LossScale
from framework.profiling.planning import Planned
from framework.store.state import State

_LOSS_SCALE = "loss_scale"  # in a manifest's source


class StoredModel:
    """A model whose weights and optimizer state are in the ranks' stores. `Engine` adds the passes that run it."""

    def __init__(self, executor: Executor, planned: Planned) -> None:
        self.world = executor.world
        self.chain = executor.chain
        self.states = executor.shards.states
        self.planned = planned
        self.steps = 0
        self.loss_scale: LossScale | None = None  # only fp16 has one
        self._edit_overflowed = False  # whether `set_gradient` was given more than fp16 holds, in this step
        self._executor: Executor | None = executor
        self._shards = executor.shards
        self._optimizer = executor.optimizer

    def flush(self) -> None:
        """Applies the pending update, if there is one, so that the store can be read."""
        self._optimizer.flush()
        activity.drain(Stream.in_use(self.world.device))

    def state_to_save(self, frozen: bool) -> tuple[dict[str, Piece], dict[str, int]]:
        """Returns this rank's pieces of a checkpoint, and every parameter's Adam count.

        The pieces are views of the store, and hold until the next step. `frozen` includes weights that are not trained.
        """
        self._open_executor()
        self.flush()
        owners, rank = self.planned.planner.owners, self.world.rank
        layers = [layer for layer in owners.layers_of(rank) if owners.holders([layer])[0] == rank]
        counts: dict[str, int] = {}
        for rank_counts in self.world.gather(self._optimizer.counts):
            counts |= rank_counts
        return pieces_of(self.chain, self.states, layers, frozen), counts

    def source_to_save(self) -> dict[str, Any]:
        """Returns what `load` needs in the manifest's `source`, which is the loss scale if there is one."""
        return {_LOSS_SCALE: asdict(self.loss_scale)} if self.loss_scale else {}

    def pieces_on_disk(self) -> Iterator[dict[str, Piece]]:
        """Yields the frozen weights that `state_to_save` lacks, since they are on disk. It reads a bundle at a time."""
        spilled = self._shards.spilled
        for bundle in spilled.layouts:
            yield pieces_of(self.chain, {bundle: spilled.read(bundle)}, layers=(), frozen=True)

    def load(self, checkpoint: Checkpoint, frozen: bool, more: Mapping[str, Piece] | None = None) -> None:
        """Fills the store, and the pieces in `more`, from a checkpoint that any layout may have written.

        If a rank finds its part damaged, all ranks raise `Damaged`, and may then load another.
        """
        self.flush()
        manifest, fault = checkpoint.manifest, None
        layers = {0, *self.planned.planner.owners.layers_of(self.world.rank)}

        def fill(state: State) -> None:
            manifest.fill(checkpoint.folder, pieces_of(self.chain, {0: state}, layers=(), frozen=True))

        with self.world.together():
            try:
                pieces = pieces_of(self.chain, self.states, layers, frozen) | dict(more or {})
                manifest.fill(checkpoint.folder, pieces)
                for bundle in self._shards.spilled.layouts if frozen else ():
                    self._shards.spilled.write(bundle, fill)
            except Damaged as error:
                fault = str(error)
        faults = [text for text in self.world.gather(fault) if text]
        if faults:
            raise Damaged(faults[0])
        names = {name for bundle in self.states for name in self.chain.bundles[bundle].layout.names}
        self._optimizer.counts = Counter({name: count for name, count in manifest.counts.items() if name in names})
        self.steps = manifest.progress.step
        if self.loss_scale:
            self.loss_scale = LossScale(**manifest.source.get(_LOSS_SCALE, {}))

    def export(self, folder: Path, contents: Contents | None = None, stager: Stager = Staging) -> None:
        """Writes a Hugging Face folder in the training precision."""
        self._open_executor()
        self.flush()
        chain = self.chain
        with_weights = {bundle.layers[0] for bundle in chain.bundles}
        layers = [layer for layer in range(chain.head + 1) if layer in with_weights or chain.stored_buffers(layer)]
        export(self.world, contents or Contents(chain.model), layers, self._shards.layer_on_first_rank, folder, stager)

    def export_adapter(
        self,
        folder: Path,
        adapter: Adapter,
        tokenizer: Any = None,
        card: ModelCard | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        """Writes the LoRA adapter as a peft folder, with copies of `files`."""
        self._open_executor()
        self.flush()
        export_adapter(self.world, adapter, tokenizer, self._shards.trained_on_first_rank(), folder, card, files)

    def whole_tensors(self, emptying: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields copies of the master weights and the buffers, on every rank's CPU.

        With `emptying`, the store is freed as it is read.
        """
        self.flush()
        return self._shards.whole_tensors(emptying)

    def whole_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yields copies of the buffers, on every rank's CPU. Those that a checkpoint omits are each rank's own."""
        stored = dict(self._shards.whole_buffers())
        for name, buffer in self.chain.model.named_buffers():
            yield name, stored[name] if name in stored else buffer.to("cpu", copy=True)

    def whole_weight(self, name: str) -> Tensor:
        """Returns a copy of one master weight, on every rank's CPU."""
        if self.chain.parameters[name].requires_grad:
            self.flush()
        return self._shards.whole_weight(name)

    def edit_weight(self, name: str, whole: Tensor) -> None:
        """Writes back the elements that were changed in a copy from `whole_weight`, which may have another dtype."""
        for state, span, part in self._shards.own_part(name, whole):
            state.edit(span, part)

    def whole_gradient(self, name: str) -> Tensor:
        """Returns a copy of one parameter's gradient from the last step, on every rank's CPU.

        It is as the store has it: not clipped, and in fp16 still multiplied by that step's loss scale.
        """
        return self._shards.whole_gradient(name)

    def set_gradient(self, name: str, whole: Tensor) -> None:
        """Overwrites this rank's part of a stored gradient, from the whole tensor. Every rank calls this."""
        if self.loss_scale and not whole.to(self.chain.parameters[name].dtype).isfinite().all():
            self._edit_overflowed = True
        for state, span, part in self._shards.own_part(name, whole):
            state.gradient_of(span).copy_(part)

    @property
    def update_is_pending(self) -> bool:
        return self._optimizer.is_pending

    @property
    def sound(self) -> bool:
        """Whether the engine is open, and no step has failed."""
        return self._executor is not None

    def release_disk(self) -> None:
        """Gives back the space of the weights that are on disk. No step can follow."""
        self._shards.spilled.close()

    def _open_executor(self) -> Executor:
        require(self._executor is not None, "The trainer is closed, or a step has failed")
        assert self._executor is not None
        return self._executor
