"""One training loop, run plainly and through a `Trainer`, with whatever a user does around its steps."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from framework import Trainer
from framework.distributed.world import World
from framework.ops.device import without_tf32

CPU = World(torch.device("cpu"))
STEPS = 4


class Block(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, hidden):
        return hidden + super().forward(hidden).tanh()


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(4, 8), nn.ModuleList(block() for _ in range(3)), nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch_of(step, rows=8):
    source = torch.Generator().manual_seed(step)
    return torch.randn(rows, 4, generator=source), torch.randint(3, (rows,), generator=source)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def nothing(run):
    pass


def usual_loss(run, output, labels):
    return functional.cross_entropy(output, labels)


@dataclass(frozen=True)
class Loop:
    """Its functions take the run, which has `model`, `optimizer`, `step`, `weights` and a list `seen`."""

    make: Callable = Net
    loss: Callable = usual_loss
    before: Callable = nothing  # the Trainer opens
    between: Callable = nothing  # after each step
    optimizer: Callable = adamw
    options: dict = field(default_factory=dict)

    def start(self, device="cpu"):
        torch.manual_seed(0)
        model = self.make().to(device)
        run = SimpleNamespace(model=model, optimizer=self.optimizer(model), step=0, seen=[])
        run.weights = contextlib.nullcontext
        self.before(run)
        return run

    def open(self, world, run):
        def loss(output, labels):
            return self.loss(run, output, labels)

        options = {"swap": "prefetch", "device": world.device.type, "share_gpu": True} | self.options
        trainer = Trainer(run.model, run.optimizer, batch_of(0), loss=loss, **options)
        run.weights = trainer.weights
        return trainer

    def plainly(self, device="cpu", steps=STEPS):
        run = self.start(device)
        for run.step in range(steps):
            inputs, labels = (tensor.to(device) for tensor in batch_of(run.step))
            with without_tf32():
                self.loss(run, run.model(inputs), labels).backward()
            if limit := self.options.get("clip_norm"):
                nn.utils.clip_grad_norm_(run.model.parameters(), limit)
            run.optimizer.step()
            run.optimizer.zero_grad()
            self.between(run)
        return result_of(run)


def result_of(run):
    return {"state": run.model.state_dict(), "seen": run.seen}


def streamed(world, loop):
    run = loop.start()
    with loop.open(world, run) as trainer:
        for run.step in range(STEPS):
            trainer.step(batch_of(run.step))
            loop.between(run)
    return result_of(run)


def assert_same(ours, plain):
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5, check_device=False)


def assert_as_plain(device, loop):
    assert_same(streamed(World(device), loop), loop.plainly(device))
