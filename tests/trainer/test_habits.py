"""What users' modules and losses do beside calling their blocks. Each trains as it would plainly, or is refused."""

import os
import queue
import random
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from framework import HeadraceError
from framework.distributed.world import World
from tests.support.jobs import tiny_model
from tests.trainer.models import (
    CASES,
    Case,
    adamw,
    assert_alike,
    open_trainer,
    sgd,
    text,
    train,
    train_plainly,
    vectors,
)
from tests.trainer.test_lifetime import CPU, same


class Block(nn.Linear):
    def forward(self, x, shift=0):
        return x + super().forward(x + shift).tanh()


class Net(nn.Module):
    def __init__(self, way=None):
        super().__init__()
        self.first, self.last = nn.Linear(12, 8), nn.Linear(8, 3)
        self.layers = nn.ModuleList(Block(8, 8) for _ in range(3))
        self.register_buffer("centre", torch.zeros(8))
        self.way = way or (lambda net, hidden: net.body(hidden))

    def body(self, hidden, *args):
        for layer in self.layers:
            hidden = layer(hidden, *args)
        return hidden

    def forward(self, x):
        return self.last(self.way(self, self.first(x.flatten(1))))


def case_of(make, **options):
    return Case(make, vectors, {"loss": functional.cross_entropy, "micro_batch_size": 3} | options, sgd)


def hooked():
    net = Net()
    net.layers[0].register_forward_pre_hook(lambda _, args: (args[0] + 1,))
    net.layers[2].register_forward_hook(lambda _, args, output: output * 2)
    net.layers[1].forward = lambda x: Block.forward(net.layers[1], x) / 3
    return net


def by_keyword(net, hidden):
    return net.layers[2](x=net.layers[1].forward(net.layers[0](x=hidden)))


def weighted(output, labels):
    return functional.cross_entropy(output, labels, torch.tensor([1.0, 5.0, 0.2], device=output.device), ignore_index=1)


def with_other_loss():
    model = tiny_model()
    model.loss_function = lambda logits, labels, **_: functional.cross_entropy(logits.transpose(1, 2), labels)
    return model


def with_positions(rows, step):
    batch = text(rows, 2 * bool(step))
    return batch | {"position_ids": torch.arange(batch["labels"].shape[1]).repeat(rows, 1)}


HABITS = {
    "hooks": case_of(hooked),
    "keywords": case_of(lambda: Net(by_keyword)),
    "detached stem": case_of(lambda: Net(lambda net, hidden: net.body(hidden.detach()))),
    "class weights": case_of(Net, loss=weighted),
    "unshifted loss": replace(CASES["language"], make=with_other_loss),
    "another input": replace(CASES["language"], batch=with_positions),
}


@pytest.mark.parametrize("name", HABITS)
def test_trains_as_it_would_plainly(device, name):
    assert_alike(HABITS[name], train(World(device), HABITS[name]), train_plainly(HABITS[name], device))


def conditioned(net, hidden):
    return net.body(hidden, hidden.detach())


def centring(net, hidden):
    net.centre.lerp_((hidden := net.body(hidden)).detach().mean(0), 0.1)
    return hidden


@pytest.mark.parametrize(
    ("way", "message"),
    [
        (conditioned, "argument of block 0 comes from the stem's weights"),
        (lambda net, hidden: net.body(hidden) + hidden.detach(), "part of the loss comes from"),
        (centring, "centre is changed after the blocks"),
        (torch.no_grad()(Net.body), "under no_grad"),
        (torch.autocast("cpu")(Net.body), "or autocast"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_wrong_is_refused(way, message):
    with pytest.raises(HeadraceError, match=message):
        train(CPU, case_of(lambda: Net(way)))


def test_draws_on_the_host_repeat_within_a_step_and_leave_the_users_own_alone(device):
    draws = queue.SimpleQueue()  # a list's repeated entries would be undone

    def drawing(net, hidden):
        draws.put((np.random.rand(), random.random(), torch.rand(()).item()))
        return net.body(hidden)

    case = case_of(lambda: Net(drawing), micro_batch_size=8)
    with open_trainer(World(device), case, model := case.model(), sgd(model)) as trainer:
        batch, before = case.batches()[0], random.getstate()
        of_trials = draws.qsize()
        trainer.step(batch)
        trainer.step(batch)
        assert random.getstate() == before
    drawn = [draws.get() for _ in range(draws.qsize())][of_trials:]
    assert len(drawn) > len(set(drawn)) == 2


def test_mistakes_between_steps_cost_nothing():
    case = case_of(Net)
    model, batch = case.model(), case.batches()[0]
    model.first.requires_grad_(False)
    with open_trainer(CPU, case, model, adamw(model)) as trainer:
        trainer.step(batch)
        with pytest.raises(HeadraceError, match="must give a number"):
            trainer.evaluate([batch], lambda output, labels: output)
        with pytest.raises(HeadraceError, match="has this model's weights"):
            model.last.load_state_dict({})
        model.first.requires_grad_(True)
        with pytest.raises(HeadraceError, match="requires_grad has changed"):
            trainer.step(batch)
        assert trainer.evaluate([batch], lambda output, labels: 0.25) == 0.25
        trained = trainer.state_dict()
    assert same(model.state_dict(), trained)


def test_ctrl_c_waits_for_the_step():
    def steps(interrupted):
        armed = []

        def loss(output, labels):
            if armed:
                os.kill(os.getpid(), armed.pop())
            return functional.cross_entropy(output, labels)

        case = case_of(Net, loss=loss)
        with open_trainer(CPU, case, model := case.model(), adamw(model)) as trainer:
            armed += [signal.SIGINT] if interrupted else []
            try:
                trainer.step(case.batches()[0])
                assert not interrupted
            except KeyboardInterrupt:
                assert interrupted
            trainer.step(case.batches()[1])
        return model.state_dict()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        assert same(steps(True), steps(False))
    finally:
        signal.signal(signal.SIGINT, before)


def test_frozen_weights_are_not_rounded_for_good():
    case = case_of(Net)
    with open_trainer(CPU, case, model := case.model(), adamw(model.last), precision="bf16") as trainer:
        trainer.step(case.batches()[0])
    assert same(model.layers.state_dict(), case.model().layers.state_dict())


def test_another_runs_checkpoints_are_not_replaced(tmp_path):
    case = case_of(Net)
    with open_trainer(CPU, case, model := case.model(), adamw(model)) as trainer:
        trainer.save(tmp_path)
    with open_trainer(CPU, case, model, adamw(model)) as trainer:
        with pytest.raises(HeadraceError, match="another run's"):
            trainer.save(tmp_path)
        trainer.load(tmp_path)
        assert trainer.save(tmp_path).exists()


def refused_on_all(world):
    case = case_of(Net)
    model = case.model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1 + world.rank)
    with (
        pytest.raises(HeadraceError, match="learning rates differ"),
        open_trainer(world, case, model, optimizer) as own,
    ):
        own.step(case.batches()[0])
    return same(model.state_dict(), case.model().state_dict())


def test_a_refusal_on_all_ranks_still_gives_the_weights_back(on_ranks):
    assert on_ranks(2, CPU.device, refused_on_all) == [True, True]
