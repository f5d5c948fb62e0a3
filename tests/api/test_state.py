"""A `forward` that changes Python state, or has hooks, though the Trainer runs it several times."""

import functools
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from framework import HeadraceError
from tests.api.loops import CPU, Block, Loop, Net, assert_as_plain, assert_same, batch_of, streamed

SPLIT = {"micro_batch_size": 3}
SOURCE = torch.Generator()


class Drawing(Block):
    def __init__(self, source):
        super().__init__()
        self.source = source()

    def forward(self, hidden):
        own = isinstance(self.source, torch.Generator)
        return super().forward(hidden * (torch.rand((), generator=self.source).item() if own else self.source.random()))


class DrawingGlobally(Block):
    def __init__(self):
        super().__init__()
        SOURCE.manual_seed(1)

    def forward(self, hidden):
        return super().forward(hidden * draw(hidden))


def draw(like):
    return torch.rand(like.shape, generator=SOURCE).to(like.device)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mask", torch.ones(8), persistent=False)

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden * self.mask * min(self.calls / 3, 1))


class CountingInPlace(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(8), persistent=False)

    def forward(self, hidden):
        self.calls += 1
        return super().forward(hidden / self.calls)


class Averaging(Block):
    def __init__(self):
        super().__init__()
        self.mean = 0.0

    def forward(self, hidden):
        self.mean = 0.5 * self.mean + 0.5 * hidden.detach().mean()
        return super().forward(hidden - self.mean)


class CountingNet(Net):
    def __init__(self):
        super().__init__(Counting)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls) / self.calls


class SharingNet(Net):
    """The stem, the blocks and the head draw from one generator."""

    def __init__(self):
        super().__init__(DrawingGlobally)

    def forward(self, x):
        output = super().forward(x * draw(x))
        return output * draw(output)


def net_of(block, *args):
    return functools.partial(Net, functools.partial(block, *args))


def note_calls(run):
    run.seen.append([run.model.calls, *(block.calls for block in run.model.blocks)])


OWN_GENERATOR = net_of(Drawing, torch.Generator)
COUNTERS = Loop(CountingNet, between=note_calls)
STATEFUL = {
    "torch": Loop(OWN_GENERATOR),
    "python": Loop(net_of(Drawing, lambda: random.Random(1))),
    "numpy": Loop(net_of(Drawing, lambda: np.random.default_rng(1))),
    "old numpy": Loop(net_of(Drawing, lambda: np.random.RandomState(1))),
    "shared": Loop(SharingNet),
    "counters": COUNTERS,
    "counters, split": replace(COUNTERS, options=SPLIT),
    "in place": Loop(net_of(CountingInPlace)),
    "running mean": Loop(net_of(Averaging)),
}


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("swap", ["prefetch", "resident"])
def test_state_advances_as_it_would_plainly(device, name, swap):
    loop = STATEFUL[name]
    assert_as_plain(device, replace(loop, options=loop.options | {"swap": swap}))


def test_counters_advance_once_a_step_on_every_rank(on_ranks, device):
    for ours in on_ranks(2, device, streamed, COUNTERS):
        assert_same(ours, COUNTERS.plainly(device))


@pytest.mark.parametrize(
    ("name", "message"), [("torch", "generator of its own"), ("running mean", "mean follows the rows")]
)
def test_state_that_a_split_would_change_is_refused(name, message):
    with pytest.raises(HeadraceError, match=message):
        streamed(CPU, replace(STATEFUL[name], options=SPLIT))


def refused_generator(world):
    with pytest.raises(HeadraceError, match="several ranks, since the model draws"):
        streamed(world, STATEFUL["torch"])
    return True


def test_and_so_on_two_ranks(on_ranks):
    assert all(on_ranks(2, CPU.device, refused_generator))


class Unrepeatable(Block):
    def forward(self, hidden):
        return super().forward(hidden * int.from_bytes(os.urandom(4)) / 2**32)


def test_state_out_of_reach_is_refused():
    with pytest.raises(HeadraceError, match="cannot be recomputed"):
        streamed(CPU, Loop(net_of(Unrepeatable)))


class Reading(Block):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, hidden):
        output = super().forward(hidden + self.shared.get("last", 0))
        self.shared["last"] = output.sin()
        return output


class Handing(Net):
    def __init__(self):
        shared = {}
        super().__init__(lambda: Reading(shared))
        self.shared = shared

    def forward(self, x):
        self.shared.clear()
        return super().forward(x)


def test_a_gradient_between_blocks_that_bypasses_the_hidden_state_is_refused():
    with pytest.raises(HeadraceError, match="neither its input nor its own weight"):
        streamed(CPU, Loop(Handing))


class Scaled(Block):
    def forward(self, hidden):
        return super().forward(hidden * self.scale)


class Setting(Net):
    def __init__(self):
        super().__init__(Scaled)

    def forward(self, x):
        for block in self.blocks:
            block.scale = x[:, :1].sin()
        return super().forward(x)


def test_an_input_that_is_handed_over_as_an_attribute_needs_the_whole_batch(device):
    assert_as_plain(device, Loop(Setting))
    with pytest.raises(HeadraceError, match="as an attribute"):
        streamed(CPU, Loop(Setting, options={"micro_batch_size": 4}))


def add_hooks(run):
    def note(module, args, output):
        run.seen.append(output.detach().clone())

    if run.step == 1:
        run.model.blocks[0].register_forward_hook(lambda module, args, output: output / 2)
        run.model.blocks[1].register_forward_hook(note)
        run.model.blocks[2].register_full_backward_pre_hook(lambda module, gradients: (3 * gradients[0],))
        run.model.head.register_forward_pre_hook(lambda module, args: (args[0].tanh(),))


def test_module_hooks_may_come_later_and_leave_one_record_a_call(device):
    assert_as_plain(device, Loop(between=add_hooks))


def test_a_backward_hook_around_the_blocks_is_refused():
    loop = Loop()
    with loop.open(CPU, run := loop.start()) as trainer:
        run.model.register_full_backward_hook(lambda *_: None)
        with pytest.raises(HeadraceError, match="has a backward hook"):
            trainer.step(batch_of(0))


class Logging(Block):
    def forward(self, hidden):
        output = super().forward(hidden)
        self.size = output.square().mean()
        return output


@pytest.mark.slow
def test_compiled_blocks_leave_tensors_behind_and_refuse_a_later_hook(device):
    loop = Loop(net_of(Logging), options={"compile": True})
    assert_as_plain(device, loop)
    with loop.open(replace(CPU, device=device), run := loop.start()) as trainer:
        run.model.blocks[0].register_forward_hook(lambda module, args, output: output / 2)
        with pytest.raises(HeadraceError, match="compile=False"):
            trainer.step(batch_of(0))
