"""Modules of many kinds, each trained through a `Trainer` and by a plain loop."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from framework import Trainer
from framework.ops.device import without_tf32
from tests.support.jobs import VOCABULARY, tiny_model


def adamw(model):
    weights = list(model.parameters())
    groups = [{"params": weights[::2], "lr": 3e-3, "betas": (0.8, 0.9)}, {"params": weights[1::2], "weight_decay": 0.3}]
    return [torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)]


def muon(model):
    matrices = [weight for name, weight in model.named_parameters() if weight.ndim == 2 and "layers" in name]
    rest = [weight for weight in model.parameters() if not any(weight is matrix for matrix in matrices)]
    # With its usual five rounds in bf16, two plain runs whose weights differ in the last bit end 5% of an update apart.
    return [torch.optim.Muon(matrices, lr=1e-2, ns_steps=2), torch.optim.AdamW(rest, lr=1e-3, eps=1e-3)]


def sgd(model):
    return [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)]


@dataclass(frozen=True)
class Case:
    make: Callable
    batch: Callable  # from a count of rows and a step's number
    options: dict = field(default_factory=dict)
    optimizers: Callable = adamw

    def model(self):
        torch.manual_seed(0)
        return self.make().train()

    def batches(self):
        torch.manual_seed(1)
        return [self.batch(rows, step) for step, rows in enumerate((8, 8, 5))]

    def loss(self, model, batch):
        if isinstance(batch, dict):
            return model(**batch).loss
        return self.options["loss"](model(*batch[:-1]), batch[-1])


def perceptron():
    act = nn.ReLU(inplace=True)
    layers = [nn.Flatten(), nn.Linear(12, 16), act, nn.Linear(16, 24), nn.LayerNorm(24), act, nn.Linear(24, 3)]
    return nn.Sequential(OrderedDict(zip("abcdefg", layers, strict=True)))


class Convolutional(nn.Module):
    """Its blocks change the shape, and all three parts have running statistics."""

    def __init__(self):
        super().__init__()

        def unit(a, b, stride):
            return nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.SiLU())

        self.stem, self.stages = unit(3, 4, 1), nn.Sequential(unit(4, 8, 2), unit(8, 8, 1), unit(8, 6, 2))
        self.norm, self.out = nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, images):
        return self.out(self.norm(self.stages(self.stem(images)).mean((2, 3))))


class TimeFirst(nn.Module):
    """torch's own encoder, whose rows are the second dimension, after a recurrent stem."""

    def __init__(self):
        super().__init__()
        self.table, self.recurrent, self.out = nn.Embedding(20, 16), nn.GRU(16, 16), nn.Linear(16, 20)
        layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.out.weight = self.table.weight

    def forward(self, ids, padding):
        hidden = self.recurrent(self.table(ids.T))[0]
        return self.out(self.encoder(hidden, src_key_padding_mask=padding)).permute(1, 2, 0)


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=VOCABULARY, **sizes, **still))


def vectors(rows, step):
    return torch.randn(rows, 3, 4), torch.randint(3, (rows,))


def images(rows, step):
    return torch.randn(rows, 3, 12 - 3 * step, 12), torch.randint(3, (rows,))


def text(rows, step):
    """The second step's padding is on the left."""
    ids, real = torch.randint(3, 20, (rows, 12 - step)), torch.arange(12 - step) < torch.randint(3, 13, (rows, 1))
    real = real.flip(1) if step == 1 else real
    follows = real & real.roll(1, 1)
    return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.masked_fill(~follows, -100)}


def tagged(rows, step):
    batch = text(rows, step)
    return batch["input_ids"], batch["attention_mask"] == 0, batch["labels"]


def reviews(rows, step):
    return text(rows, step) | {"labels": torch.randint(2, (rows,))}


def with_next(rows, step):
    batch = text(rows, 2 * bool(step))
    return batch["input_ids"][:, :-1], batch["labels"][:, 1:]


def smoothed(output, labels):
    return functional.cross_entropy(output.logits.transpose(1, 2), labels, label_smoothing=0.1)


def tied():
    return tiny_model(tie_word_embeddings=True)


CROSS_ENTROPY = {"loss": functional.cross_entropy, "micro_batch_size": 3}
CASES = {
    "sequential": Case(perceptron, vectors, CROSS_ENTROPY),
    "convolutional": Case(Convolutional, images, CROSS_ENTROPY | {"blocks": "stages", "micro_batch_size": 8}),
    "time first": Case(TimeFirst, tagged, CROSS_ENTROPY, sgd),
    "bert": Case(bert, reviews, {"micro_batch_size": 3}),
    "language": Case(tied, text, {"micro_batch_size": 3}),
    "own loss": Case(tiny_model, with_next, {"loss": smoothed, "micro_batch_size": 3}),
    "muon": Case(tied, text, {"micro_batch_size": 2}, muon),
}
CLIP = 0.5


def open_trainer(world, case, model, optimizers, **options):
    options = {"swap": "prefetch", "compile": False, "clip_norm": CLIP} | case.options | options
    return Trainer(model, optimizers, case.batches()[0], device=world.device.type, share_gpu=True, **options)


def _halving(optimizers):
    return [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]


def train(world, case, options=None):
    """The figures, and the module's own state once the trainer is closed."""
    model, figures = case.model(), []
    schedulers = _halving(optimizers := case.optimizers(model))
    with open_trainer(world, case, model, optimizers, **options or {}) as trainer:
        for batch in case.batches():
            result = trainer.step(batch)
            figures += [result.loss, result.grad_norm]
            for scheduler in schedulers:
                scheduler.step()
        figures.append(trainer.evaluate(case.batches()[1:2]))
    return figures, model.state_dict()


def train_plainly(case, device="cpu"):
    model, figures = case.model().to(device), []
    batches = torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), case.batches())
    schedulers = _halving(optimizers := case.optimizers(model))
    with without_tf32():
        for batch in batches:
            (loss := case.loss(model, batch)).backward()
            figures += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()]
            for part in (*optimizers, *schedulers):
                part.step()
            model.zero_grad()
        figures.append(case.loss(copy.deepcopy(model).eval(), batches[1]).item())
    return figures, model.cpu().state_dict()


def assert_alike(case, ours, theirs, figures=1e-5, update=1e-3):
    """`update` bounds each tensor's error, as a share of how far training moved it."""
    assert ours[0] == pytest.approx(theirs[0], rel=figures)
    start = case.model().state_dict()
    assert ours[1].keys() == start.keys()
    for name, wanted in theirs[1].items():
        error, moved = ((other - wanted).float().norm() for other in (ours[1][name], start[name]))
        assert error <= update * moved + 1e-7, name
