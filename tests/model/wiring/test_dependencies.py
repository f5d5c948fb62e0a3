"""What passes between blocks through shared memory, through Python numbers, or with no gradient."""

import functools

import pytest
import torch
from torch import nn

from framework import Trainer
from framework.errors import HeadraceError
from tests.support.faults import placing
from tests.trainer.loops import CPU, Block, Loop, Net, assert_same, batch_of, streamed

slow = pytest.mark.slow


class Flexible(Block):
    """Runs a function of itself and its arguments."""

    def __init__(self, function):
        super().__init__()
        self.function, self.other = function, nn.Linear(8, 8)

    def forward(self, hidden, *others):
        return self.function(self, hidden, *others)


class Scripted(Net):
    """Runs a script of itself, its input and its three blocks."""

    def __init__(self, script, functions):
        super().__init__()
        self.blocks = nn.ModuleList(map(Flexible, functions))
        self.script, self.context, self.gate = script, nn.Linear(4, 8), nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.head(self.script(self, x, *self.blocks))


def loop_of(script, functions, compiled=False):
    return Loop(functools.partial(Scripted, script, functions), options={"compile": compiled, "micro_batch_size": 4})


def adds(block, hidden, other=0):
    return Block.forward(block, hidden + other)


def overwrites(block, hidden):
    return adds(block, hidden.mul_(0.5))


def gives_twice(block, hidden):
    return (adds(block, hidden),) * 2


def gives_two(block, hidden):
    return adds(block, hidden), block.other(hidden)


def gives_a_number(block, hidden):
    return adds(block, hidden), float(hidden.detach().std())


def detaches(block, hidden, other):
    return adds(block, hidden, other.detach())


def detaches_zeros(block, hidden, other):
    return adds(block, hidden, other if hidden.any() else other.detach())


def leaves_keys(block, hidden, shared):
    shared["keys"] = block.other(hidden)
    return adds(block, hidden)


def sometimes_reads(block, hidden, shared):
    return adds(block, hidden, shared.get("keys", 0) if hidden.any() else 0)


def skip_connection(model, x, first, second, third):
    hidden, skip = first(model.stem(x))
    return third(second(hidden), skip)


def skip_and_context(model, x, first, second, third):
    hidden, skip = first(model.stem(x))
    return third(second(hidden, model.context(x)), skip)


def edited_twin(model, x, first, second, third):
    hidden, skip = first(model.stem(x))
    return third(second(hidden.add_(1)), skip)


def view_of_an_input(model, x, first, second, third):
    hidden = model.stem(x)
    column = hidden[:, :1]
    return third(second(first(hidden)), column)


def edited_data(model, x, first, second, third):
    hidden = first(model.stem(x))
    hidden.data.mul_(0.5)
    return third(second(hidden), model.context(x))


def edited_constant(model, x, first, second, third):
    column = x[:, :1].clone()
    return third(second(first(model.stem(x), column) + model.gate, column.add_(1)))


def edited_constant_of_a_plain_chain(model, x, first, second, third):
    column = x[:, :1].clone()
    return third(second(first(model.stem(x), column), column.add_(1)))


def number_in_a_plain_chain(model, x, first, second, third):
    return third(second(*first(model.stem(x))))


def unread_number(model, x, first, second, third):
    return third(second(first(model.stem(x))[0]))


def unread_number_and_context(model, x, first, second, third):
    return third(second(first(model.stem(x))[0], model.context(x)))


def indices_from_weights(model, x, first, second, third):
    context = model.context(x)
    return third(second(first(model.stem(x), context), context.argmax(1, keepdim=True)))


def branch_on_a_weight(model, x, first, second, third):
    hidden = first(model.stem(x)) + model.gate
    return third(second(hidden) if model.gate < 0.5 else hidden)


def number_from_a_weight(model, x, first, second, third):
    scale = model.gate.item()
    return third(second(first(model.stem(x) + model.gate) * scale))


def size_of_a_selection(model, x, first, second, third):
    hidden = first(model.stem(x))
    return third(second(hidden / (1 + len(hidden[hidden > 0]))))


def unseen_alias(model, x, first, second, third):
    hidden = first(model.stem(x))
    return third(second(hidden + torch.Tensor(hidden.detach())))


def shared_dict(model, x, first, second, third):
    shared = {}
    return third(second(2 * first(model.stem(x), shared), shared))


def running_sum(model, x, first, second, third):
    hidden = first(model.stem(x))
    total = torch.zeros_like(hidden).add_(hidden)
    hidden = second(hidden, hidden)
    return third(hidden, total.add_(hidden))


def hard_gate(model, x, first, second, third):
    hidden = first(model.stem(x))
    return third(second(hidden, (hidden > model.gate * model.context(x)).float()))


def stopped_gradient(model, x, first, second, third):
    return third(second(first(model.stem(x))).detach())


ADDING = (adds, adds, adds)
REFUSED = {
    "a twin is edited": (edited_twin, (gives_twice, adds, adds), "memory that another tensor shares"),
    "a block edits a twin": (skip_connection, (gives_twice, overwrites, adds), "block 1 overwrites its input"),
    "a block edits a view": (view_of_an_input, (overwrites, adds, adds), "block 0 overwrites its input"),
    "data is edited": (edited_data, ADDING, "memory that another tensor shares"),
    "a constant is edited": (edited_constant, ADDING, r"overwrites \(add_\) an argument of block 0"),
    "indices": (indices_from_weights, ADDING, "an argument of block 1 comes from the stem's weights"),
    "a branch": (branch_on_a_weight, ADDING, "calls __bool__ on a value from its weights"),
    "a weight's number": (number_from_a_weight, ADDING, "calls item on a value from its weights"),
    "a size": (size_of_a_selection, ADDING, "calls __len__ on a result of block 0"),
    "an alias": (unseen_alias, ADDING, "in a way that could not be traced"),
    "a number": (skip_and_context, (gives_a_number, adds, adds), "block 2 takes a Python value"),
    "an unread number": (unread_number_and_context, (gives_a_number, adds, adds), "block 0 gives a Python float"),
    "a plain chain's number": (number_in_a_plain_chain, (gives_a_number, adds, adds), "block 1 takes a Python value"),
    "a plain chain's constant": (edited_constant_of_a_plain_chain, ADDING, r"overwrites \(add_\) an argument"),
    "a new entry": (shared_dict, (leaves_keys, sometimes_reads, adds), "begun to use entry 'keys'"),
    "a new gradient": (skip_connection, (gives_two, adds, detaches_zeros), "begun to differentiate output 1"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_differ_from_plain_pytorch_is_refused(case):
    script, functions, reason = REFUSED[case]
    with pytest.raises(HeadraceError, match=reason):
        streamed(CPU, loop_of(script, functions))


def test_a_plain_chain_may_return_a_number_that_nothing_reads():
    loop = loop_of(unread_number, (gives_a_number, adds, adds))
    assert_same(streamed(CPU, loop), loop.plainly())


@pytest.mark.parametrize(
    ("script", "functions"),
    [(skip_connection, (gives_two, adds, detaches)), (hard_gate, ADDING), (stopped_gradient, ADDING)],
)
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_weights_that_no_gradient_reaches_do_not_decay(on_ranks, script, functions, ranks):
    loop = loop_of(script, functions)
    for result in on_ranks(ranks, CPU.device, streamed, loop):
        assert_same(result, loop.plainly())


@slow
@pytest.mark.parametrize("kept", [False, True])
def test_nor_do_they_in_compiled_blocks(kept, warnings_logged):
    loop = loop_of(skip_connection, (gives_two, adds, detaches), compiled=True)
    with placing(resident=lambda request: request.bundles, kept=lambda request: request.blocks if kept else []):
        assert_same(streamed(CPU, loop), loop.plainly())
    assert not [warning for warning in warnings_logged() if "torch.compile" in warning]


@slow
@pytest.mark.parametrize("between", [False, True])
def test_functions_that_the_user_has_compiled(between):
    wave = torch.compile(lambda x: 2 * x.sin(), backend="eager")

    def script(model, x, first, second, third):
        hidden = first(model.stem(wave(x)))
        return wave(third(second(wave(hidden) if between else hidden)))

    loop = loop_of(script, (adds, lambda block, hidden: adds(block, wave(hidden)), adds))
    assert_same(streamed(CPU, loop), loop.plainly())


def test_a_sum_in_place_over_blocks():
    loop = loop_of(running_sum, ADDING)
    assert_same(streamed(CPU, loop), loop.plainly())


class Dropping(Net):
    """Is linear in `gate`, so its loss shows the gradient that the forward pass's own noise gives."""

    def __init__(self):
        super().__init__(lambda: Flexible(lambda block, hidden: hidden + 0 * block.other(hidden)))
        self.gate = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        hidden = self.gate * x.repeat(1, 2).abs()
        for block in self.blocks[:2]:
            hidden = nn.functional.dropout(block(hidden), 0.5, self.training)
            hidden = hidden * (torch.rand_like(hidden) + 0.5) if self.training else hidden
        return self.blocks[2](hidden)


@slow
def test_dropout_between_blocks_is_drawn_alike_in_both_passes_and_not_in_evaluation():
    model, batch = Dropping(), batch_of(0)
    options = {"loss": lambda output, labels: output.mean(), "device": "cpu", "compile": False, "micro_batch_size": 3}
    with Trainer(model, torch.optim.SGD([model.gate], lr=0.1), batch, swap="prefetch", **options) as trainer:
        loss = trainer.step(batch).loss
        evaluated = trainer.evaluate([batch])
    assert loss != pytest.approx(2 * batch[0].abs().mean().item())
    assert model.gate.item() == pytest.approx(2 - 0.1 * loss / 2)
    assert evaluated == pytest.approx(model.eval()(batch[0]).mean().item())
