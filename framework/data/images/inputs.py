"""Decodes the images of micro-batches, and has the model's processor turn them into the model's inputs.

    training   |  step 1  |  step 2  |  step 3  |
    threads  |1|  2   |   |  3   |   |  4   |

So memory holds the pixels of two steps, however large the data set is. Pillow and numpy release the GIL as they work.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.data.chat.images import PLACE
from framework.data.chat.template import ChatTemplate
from framework.data.images.files import load_image
from framework.data.preparation import usable_cores
from framework.data.rows import RowImages, images_of
from framework.data.sequences import lacking_bos
from framework.errors import HeadraceError, require
from framework.model.batch import IGNORE, MicroBatch
from framework.model.images.processing import Processor, blank_image

MAX_THREADS = 8

Documents = Sequence[Sequence[Any]]  # those in each row of a micro-batch

_OF_TEXT = ("input_ids", "attention_mask")


class ImageInputs:
    """Adds `image_inputs` to micro-batches."""

    def __init__(self, processor: Processor, tokenizer: Any) -> None:
        self._processor, self._tokenizer, self._bos = processor, tokenizer, lacking_bos(tokenizer)
        self._aligned = processor.token_aligned

    def added_to(self, batch: MicroBatch, rows: Documents) -> MicroBatch:
        """Returns the micro-batch of these rows with its images, if it has any."""
        entries = []  # for the processor: the row and the column at which a document starts, and the document
        for at, row in enumerate(rows):
            starts = np.cumsum([0, *(len(document.input_ids) for document in row)])
            entries += [(at, int(start), document) for start, document in zip(starts, row, strict=False)]
        if batch.position_ids is not None:  # a packed row may have hundreds of documents
            entries = [entry for entry in entries if images_of(entry[2])]
        images = [images_of(document) for *_, document in entries]
        if not any(images):
            return batch
        texts = [each.text if each else "." for each in images]
        add_bos = bool(self._bos(next(filter(None, images)).text))
        made = self._processor(texts, [_loaded(each) if each else [] for each in images], add_bos)
        inputs = {name: value for name, value in made.items() if name not in _OF_TEXT}
        aligned = self._aligned & inputs.keys()
        inputs |= {name: made[name].new_zeros(batch.input_ids.shape + made[name].shape[2:]) for name in aligned}
        for number, ((at, start, document), own) in enumerate(zip(entries, images, strict=True)):
            if own is None:
                continue
            length = len(document.input_ids)
            require(
                np.array_equal(made["input_ids"][number, :length], document.input_ids),
                f"{own.where}: the model's processor gives this row other tokens than its chat template and its "
                "images do. Headrace cannot train with a processor that changes the text around the images.",
            )
            for name in aligned:
                inputs[name][at, start : start + length] = made[name][number, :length]
        return replace(batch, image_inputs=inputs)

    def ahead(self, steps: Iterable[Sequence[tuple[MicroBatch, Documents]]], own: slice) -> Iterator[list[MicroBatch]]:
        """Yields each step's micro-batches, the `own` ones with their images. Threads meanwhile work on the next."""
        threads = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS), "images")
        try:
            pending: list[list[Future[MicroBatch]]] = []
            for step in steps:
                wanted = range(len(step))[own]
                tasks = [(batch, rows if at in wanted else []) for at, (batch, rows) in enumerate(step)]
                pending.append([threads.submit(self.added_to, *task) for task in tasks])
                if len(pending) > 1:
                    yield [future.result() for future in pending.pop(0)]
            for futures in pending:
                yield [future.result() for future in futures]
        finally:
            threads.shutdown(cancel_futures=True)

    def example(self) -> MicroBatch:
        """Makes up a micro-batch of one short chat with one small image, for the trials at start-up."""
        chat = [{"role": "user", "content": f"{PLACE}What is it?"}, {"role": "assistant", "content": "It is black."}]
        text = ChatTemplate(self._tokenizer).render(chat)
        made = self._processor([text], [[blank_image()]], bool(self._bos(text)))
        ids: Tensor = made["input_ids"]
        inputs = {name: value for name, value in made.items() if name not in _OF_TEXT}
        is_reserved = torch.isin(ids, torch.tensor(list(self._processor.reserved_tokens.values())))
        return MicroBatch(
            ids, ids.masked_fill(is_reserved, IGNORE), torch.ones_like(ids, dtype=torch.bool), image_inputs=inputs
        )


def _loaded(images: RowImages) -> list[Any]:
    try:
        return list(map(load_image, images.images))
    except HeadraceError as error:
        raise HeadraceError(f"{images.where}: {error}") from error
