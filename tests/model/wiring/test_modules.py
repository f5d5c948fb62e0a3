"""Any module whose blocks hand on more than a hidden state trains as in plain PyTorch, or is refused."""

import functools

import pytest
import torch
import transformers
from torch import nn

from framework.distributed.world import World
from framework.errors import HeadraceError
from tests.support.faults import placing
from tests.trainer.loops import CPU, Block, Loop, Net, assert_same, streamed
from tests.trainer.models import Case, assert_alike, text, train, train_plainly


class Sharing(nn.Linear):
    """The first leaves keys for the others. Each picks features by the order that the one before it found."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, hidden, context, table, order, shared):
        if "keys" not in shared:
            shared["keys"] = hidden.sin(), super().forward(hidden)
        picked = hidden if order is None else hidden.gather(1, order)
        mixed = super().forward(picked * context + table) + shared["keys"][0] * shared["keys"][1]
        return hidden + mixed.tanh(), mixed.argsort(1), mixed.mean(1, keepdim=True)


class Wired(Net):
    def __init__(self):
        super().__init__(Sharing)
        self.contexts, self.table, self.norm = nn.Linear(4, 24), nn.Parameter(torch.randn(8)), nn.LayerNorm(8)

    def forward(self, x):
        hidden, contexts, order, shared = self.stem(x), self.contexts(x), None, {}
        for index, block in enumerate(self.blocks):
            hidden, order, mean = block(hidden, contexts[:, 8 * index :][:, :8], self.table, order, shared=shared)
            if index < 2:
                hidden = self.norm(hidden - mean)
                hidden[x[:, 0] > 0] = hidden[x[:, 0] > 0] + self.table
        return self.head(hidden)


class Between(Net):
    """Does something between its blocks."""

    def __init__(self, action, block=Block):
        super().__init__(block)
        self.action, self.norm = action, nn.BatchNorm1d(8)

    def forward(self, x):
        x = self.blocks[0](self.stem(x))
        return self.head(self.blocks[2](self.blocks[1](self.action(self, x))))


class Attending(Block):
    def forward(self, hidden, context):
        return super().forward(hidden + context)


class Skipping(Net):
    """Its last two blocks run only for some batches, and their weights otherwise get no gradient."""

    def __init__(self):
        super().__init__(Attending)
        self.context = nn.Linear(4, 8)
        self.is_skipping = False

    def forward(self, x):
        hidden, context = self.stem(x), self.context(x)
        for block in self.blocks[: 1 if self.is_skipping else 3]:
            hidden = block(hidden, context)
        return self.head(hidden)


def toggle_skipping(run):
    run.model.is_skipping = not run.model.is_skipping


@pytest.mark.parametrize("ranks", [1, 2])
def test_keys_indices_tables_and_work_between_blocks(on_ranks, device, ranks):
    loop = Loop(Wired, options={"micro_batch_size": 3, "compile": False})
    for result in on_ranks(ranks, device, streamed, loop):
        assert_same(result, loop.plainly(device))


def test_kept_blocks(device):
    loop = Loop(Wired, options={"micro_batch_size": 3, "compile": False})
    with placing(resident=lambda request: request.bundles, kept=lambda request: request.blocks):
        assert_same(streamed(World(device), loop), loop.plainly(device))


def test_skipped_blocks_get_no_gradient():
    loop = Loop(Skipping, between=toggle_skipping)
    assert_same(streamed(CPU, loop), loop.plainly())


def test_many_weights_between_blocks_are_warned_of(monkeypatch, warnings_logged):
    monkeypatch.setattr("framework.model.tracing.observer._FEW_WEIGHTS", 16)
    streamed(CPU, Loop(Wired))
    assert any("uses 24 parameters between its blocks" in warning for warning in warnings_logged())


def t5():
    sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def translations(rows, step):
    return text(rows, 0) | {"labels": torch.randint(3, 20, (rows, 6))}


def test_an_encoder_decoder():
    """The encoder is the stem. The decoder's first block makes the position biases of the others."""
    case = Case(t5, translations, {"micro_batch_size": 3})
    assert_alike(case, train(CPU, case), train_plainly(case))


def overwrite_a_view(model, x):
    x[:, 0].zero_()
    return x


def without_gradient(model, x):
    with torch.no_grad():
        scale = x.norm(dim=1, keepdim=True)
    return x / scale


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (lambda model, x: x * (2 if x.sum() > 0 else 3), "calls __bool__ on a result of block 0"),
        (overwrite_a_view, "overwrites output 0 of block 0 between blocks"),
        (without_gradient, "under no_grad"),
        (lambda model, x: model.norm(x), "calls norm, which has buffers, between blocks"),
        (lambda model, x: x * model.blocks[1].bias, "blocks.1.bias is used outside the layer that holds it"),
        (lambda model, x: model.blocks[0](x), "calls block 0 out of turn"),
    ],
    ids=["branch", "view", "no_grad", "buffers", "a block's weight", "twice"],
)
def test_what_a_layer_could_not_repeat_is_refused(action, reason):
    with pytest.raises(HeadraceError, match=reason):
        streamed(CPU, Loop(functools.partial(Between, action)))


def test_work_between_blocks_that_the_example_did_not_show_is_refused():
    def change(run):
        run.model.action = lambda model, x: x.tanh()

    loop = Loop(functools.partial(Between, lambda model, x: 2 * x), between=change)
    with pytest.raises(HeadraceError, match=r"computes \(tanh\), which it did not do on the example"):
        streamed(CPU, loop)
