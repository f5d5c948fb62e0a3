"""Finds out whether a model takes rows of another size than the example's, before memory is planned for them.

The model runs on the CPU, since on a GPU an index past a table of positions would end the process.
"""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from framework.distributed.world import World
from framework.errors import first_line
from framework.model.hf.source import position_limit
from framework.model.module import ModuleBatch, ModuleChain
from framework.trainer.batches import uncut_parts
from framework.trainer.checks.noisy import NoisyModel
from framework.trainer.checks.splitting import Splitting

Shapes = list[list[int]]  # of a batch's tensors, or one for all those of a language model


class ShapeTrial:
    """Runs two rows of a batch at a given size, on random weights. Every rank makes the same calls."""

    def __init__(self, splitting: Splitting, batch: ModuleBatch, example: Shapes, world: World) -> None:
        self._chain, self._batch, self._example, self._world = splitting.chain, batch, example, world
        whole = replace(splitting.model, device=torch.device("cpu"))
        # A loss may hold tensors on the GPU, or need more rows.
        without_loss = replace(whole, task=replace(whole.task, observer=lambda output, rows: None))
        self._forms = whole, without_loss

    def fault_at(self, shapes: Shapes) -> str | None:
        """Returns the error that the model raises on the batch at these shapes, if that can be found out."""
        if not self._batch.by_rows:  # it can be tried only as it is
            errors = [self._error_of(model, shapes) for model in self._forms]
            return errors[0] if all(errors) else None
        model = None if self._is_known_to_pass(shapes) else self._working_form
        return self._error_of(model, shapes) if model else None

    def passes_at(self, shapes: Shapes) -> bool:
        """Whether the model is sure to take the batch when it is stretched to these shapes."""
        if self._is_known_to_pass(shapes):
            return True
        model = self._working_form
        return model is not None and not self._error_of(model, shapes)

    def _is_known_to_pass(self, shapes: Shapes) -> bool:
        if isinstance(self._chain, ModuleChain):
            return lengths(shapes) == lengths(self._example)
        model, length = self._chain.model, shapes[0][1]
        is_rotary = getattr(model.config.get_text_config(), "rope_parameters", None)
        return bool(is_rotary) or length <= (position_limit(model) or length)

    @functools.cached_property
    def _working_form(self) -> NoisyModel | None:
        """The first form of the model that runs at the example's size. If none does, trials show nothing."""
        return next((model for model in self._forms if not self._error_of(model, self._example)), None)

    def _error_of(self, model: NoisyModel, shapes: Shapes) -> str | None:
        rows, error_here = self._batch.size if uncut_parts(self._batch) else 2, None
        few_rows = [[rows, *shape[1:]] if shape else [] for shape in shapes]
        try:
            with model.running(), model.undone():
                model.loss(resized(self._batch, few_rows) if self._batch.by_rows else self._batch)
        except Exception as error:  # a model's code may raise anything
            error_here = first_line(error)
        return next(filter(None, self._world.gather(error_here)), None)


def lengths(shapes: Shapes) -> Shapes:
    """Returns the shapes of one row."""
    return [shape[1:] for shape in shapes]


def resized(batch: ModuleBatch, shapes: Shapes) -> ModuleBatch:
    """Makes up a batch of these shapes, or of one for all its tensors, by cutting or repeating the values."""
    wanted = iter(shapes * len(batch.tensors))

    def resize(tensor: Tensor) -> Tensor:
        for dimension, size in enumerate(next(wanted)):
            length = tensor.shape[dimension]
            if length == 0:
                tensor = tensor.new_zeros((*tensor.shape[:dimension], size, *tensor.shape[dimension + 1 :]))
            elif length != size:
                tensor = tensor.index_select(dimension, torch.arange(size, device=tensor.device) % length)
        return tensor

    return batch.mapped(resize)
