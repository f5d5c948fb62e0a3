"""A `forward` that changes Python state, or has hooks, though the Trainer runs it several times."""

import functools
import os
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.utils.parametrizations import spectral_norm

from framework import HeadraceError, Trainer
from framework.distributed.world import World
from tests.trainer.loops import CPU, Block, Loop, Net, adamw, assert_as_plain, assert_same, batch_of, streamed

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


def log_sizes(run):
    run.log, run.latest = log, latest = [], {}

    def note(name, module, args, output):
        latest[name] = output.detach().square().sum()
        log.append(latest[name].item())

    for name in ("stem", "blocks.1", "head"):
        run.model.get_submodule(name).register_forward_hook(functools.partial(note, name))


def test_a_hook_before_the_blocks_sees_true_values(device):
    loop = Loop(before=log_sizes, between=lambda run: run.seen.append((list(run.log), dict(run.latest))))
    assert_as_plain(device, loop)


def test_hooks_that_share_a_log_let_the_batch_be_split(device):
    assert_as_plain(device, Loop(before=log_sizes, between=lambda run: run.seen.append(sum(run.log)), options=SPLIT))


class Tallying(Block):
    total = 0.0

    def forward(self, hidden):
        self.total += hidden.detach().square().sum().item()
        return super().forward(hidden)


class TallyingNet(Net):
    def __init__(self):
        super().__init__(Tallying)
        self.rows = 0

    def forward(self, x):
        self.rows += len(x)
        return super().forward(x)


@pytest.mark.parametrize("options", [{}, SPLIT])
def test_a_tally_that_the_model_never_reads_is_kept(device, options):
    def note(run):
        run.seen.append((run.model.rows, run.model.blocks[1].total))

    assert_as_plain(device, Loop(TallyingNet, between=note, options=options))


class AveragingLater(Block):
    mean, wanted = 0.0, False

    def forward(self, hidden):
        self.mean = 0.5 * self.mean + 0.5 * hidden.detach().mean()
        return super().forward(hidden - self.centre if self.wanted else hidden)

    @property
    def centre(self):
        return self.mean


def test_a_running_mean_that_is_only_read_later_is_no_tally():
    with pytest.raises(HeadraceError, match="mean follows the rows"):
        streamed(CPU, Loop(net_of(AveragingLater), options=SPLIT))


class AveragingNet(Net):
    mean = 0.0

    def forward(self, x):
        x = self.stem(x)
        self.mean = 0.5 * self.mean + 0.5 * x.detach().mean()
        x = x - self.mean
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def test_a_running_mean_before_the_blocks(device):
    assert_as_plain(device, Loop(AveragingNet, between=lambda run: run.seen.append(run.model.mean)))


class Inheriting(DrawingGlobally):
    def forward(self, hidden):
        return super().forward(hidden) / 2


def test_a_generator_that_only_a_parent_class_names(device):
    assert_as_plain(device, Loop(net_of(Inheriting)))


def with_batch_norm():
    return Net(lambda: torch.nn.Sequential(Block(), torch.nn.BatchNorm1d(8))).eval()


def refused_batch_norm(world):
    with pytest.raises(HeadraceError, match="Batch norm has gone into training mode"):
        streamed(world, Loop(with_batch_norm, between=lambda run: run.model.train()))
    return True


def test_batch_norm_that_begins_to_train_is_not_split_without_a_word(on_ranks, warnings_logged):
    assert all(on_ranks(2, CPU.device, refused_batch_norm))
    streamed(CPU, Loop(with_batch_norm, between=lambda run: run.model.train(), options={"micro_batch_size": 4}))
    assert any("Batch norm sees micro-batches" in warning for warning in warnings_logged())


def test_a_changing_buffer_is_found_in_a_model_that_is_all_torchs(warnings_logged):
    model = torch.nn.Sequential(*(spectral_norm(torch.nn.Linear(4, 4)) for _ in range(3)))
    loss = torch.nn.CrossEntropyLoss()
    with Trainer(model, adamw(model), batch_of(0), loss=loss, device="cpu", micro_batch_size=4):
        assert any("_u sees micro-batches" in warning for warning in warnings_logged())


class Renorming(Block):
    def forward(self, hidden):
        self.weight.data = self.weight.data.renorm(2, 0, 0.1)
        return super().forward(hidden)


class Capped(Net):
    def __init__(self, cap):
        super().__init__()
        self.scale, self.cap = torch.nn.Parameter(torch.tensor(1.0)), cap

    def forward(self, x):
        output = super().forward(x)
        self.scale.data.clamp_(max=self.cap)
        return output * self.scale


class CappedFirst(Capped):
    def forward(self, x):
        self.scale.data.clamp_(max=self.cap)
        return Net.forward(self, x) * self.scale


class Bounded(Net):
    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Embedding(2, 8, max_norm=1.0)

    def forward(self, x):
        return super().forward((x[:, 0] > 0).long())


@pytest.mark.parametrize(
    "make", [net_of(Renorming), functools.partial(Capped, 0.5), functools.partial(CappedFirst, 0.5), Bounded]
)
def test_a_forward_that_changes_its_weights_is_refused(device, make):
    with pytest.raises(HeadraceError, match="as it runs"):
        streamed(World(device), Loop(make))


@pytest.mark.parametrize("kind", [Capped, CappedFirst])
def test_a_clamp_in_forward_that_changes_nothing_is_not(device, kind):
    assert_as_plain(device, Loop(functools.partial(kind, 5.0)))


class Rebinding(Block):
    def forward(self, hidden):
        self.weight.data = self.weight.data.clamp(-5, 5)
        return super().forward(hidden)


@pytest.mark.parametrize("swap", ["prefetch", "resident"])
def test_one_that_gives_a_weight_new_memory_is(device, swap):
    with pytest.raises(HeadraceError, match="as it runs"):
        streamed(World(device), Loop(net_of(Rebinding), options={"swap": swap}))
