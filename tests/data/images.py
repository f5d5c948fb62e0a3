"""Short ways from rows with images to a corpus and its micro-batches, through a toy processor."""

import io
import types

from framework.data.batching.dealing import deal
from framework.data.batching.steps import Batching
from framework.data.config import DataConfig
from framework.data.corpus import open_corpus
from framework.data.images.inputs import ImageInputs
from framework.model.config import ModelConfig
from framework.model.hf.vocabulary.tokenizer import Tokenizer
from framework.model.images.processing import Processor
from tests.data.support import chat
from tests.support.processors import save_processor


class Model:
    """What the data needs of a model of one family."""

    def __init__(self, folder, family="qwen2_5_vl", **settings):
        if not folder.exists():
            save_processor(family, folder)
        self.config, self.settings = ModelConfig(str(folder)), settings
        self.tokenizer = Tokenizer(self.config)

    def processor(self):
        return Processor(self.config, types.SimpleNamespace(config=None), self.tokenizer(), self.settings)

    def corpus(self, train, seq_len=500, kind="text", **keys):
        config = DataConfig(train if isinstance(train, list) else str(train), **keys)
        return open_corpus(config, self.tokenizer, 304, seq_len, kind, self.processor)

    def dealt(self, corpus, batch_size, packed_to=None):
        longest = int(max(corpus.train.lengths.max(), corpus.held_out.lengths.max(initial=0)))
        shape = Batching(batch_size, batch_size, longest, group_size=corpus.train.group_size)
        return deal(corpus, shape, packed_to, None, ImageInputs(corpus.processor, self.tokenizer()))

    def batch(self, corpus, packed_to=None):
        """All the training rows as one micro-batch."""
        dealt = self.dealt(corpus, len(corpus.train) // corpus.train.group_size, packed_to)
        (step,) = dealt.shape.steps(dealt.rows, len(dealt.rows))
        return step.batches[0]


def asking(request, images, reply="Yes."):
    return {"messages": chat(request, reply), "images": images}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
