"""Saving, closing, and what a `Trainer` refuses."""

import gc
import os
import subprocess
import sys
import threading
from dataclasses import replace

import psutil
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from framework import HeadraceError, Trainer
from framework.checkpoint.offline import export_checkpoint
from framework.distributed.world import World
from tests.support.jobs import tiny_model
from tests.support.launching import ROOT
from tests.trainer.models import CASES, adamw, open_trainer, sgd, vectors

CPU = World(torch.device("cpu"))
SEQUENTIAL = CASES["sequential"]


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(value, b[name]) for name, value in a.items())


def with_dropout():
    return tiny_model(tie_word_embeddings=True, attention_dropout=0.3)


def go_on(world, case, folder, start, stop, options=None):
    model, batches = case.model(), case.batches()
    torch.manual_seed(start)
    with open_trainer(world, case, model, case.optimizers(model), **options or {}) as trainer:
        if start:
            trainer.load(folder)
        for batch in batches[trainer.steps : stop]:
            trainer.step(batch)
        if not start:
            trainer.save(folder)
        return trainer.state_dict()


@pytest.mark.parametrize(
    "case", [replace(CASES["muon"], make=with_dropout), CASES["convolutional"]], ids=["muon", "norm"]
)
def test_a_loaded_trainer_goes_on_bit_for_bit(device, case, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    whole, half = go_on(World(device), case, tmp_path / "a", 0, 3), go_on(World(device), case, tmp_path / "b", 0, 1)
    assert not same(whole, half)
    assert same(whole, go_on(World(device), case, tmp_path / "b", 1, 3))


def test_another_optimizers_state_moves_between_layouts(on_ranks, device, tmp_path):
    case = CASES["time first"]
    on_ranks(2, device, go_on, case, tmp_path / "a", 0, 2, {"replicas": 2})
    resumed, whole = go_on(World(device), case, tmp_path / "a", 2, 3), go_on(World(device), case, tmp_path / "b", 0, 3)
    torch.testing.assert_close(resumed, whole)


def test_a_damaged_checkpoint_gives_way_and_a_foreign_one_is_refused(tmp_path, warnings_logged):
    with open_trainer(CPU, SEQUENTIAL, model := SEQUENTIAL.model(), adamw(model)) as trainer:
        trainer.save(tmp_path)
        first = trainer.state_dict()
        trainer.step(SEQUENTIAL.batches()[0])
        os.truncate(trainer.save(tmp_path) / "rank-00000.safetensors", 100)
        trainer.load(tmp_path)
        assert (trainer.steps, same(trainer.state_dict(), first)) == (0, True)
        assert "is damaged" in warnings_logged()[-1]
    with open_trainer(CPU, SEQUENTIAL, model, sgd(model)) as trainer:
        with pytest.raises(HeadraceError, match=r"b\.bias was .*fused AdamW, and is .*SGD"):
            trainer.load(tmp_path)
        with pytest.raises(HeadraceError, match="holds no checkpoint"):
            trainer.load(tmp_path / "nothing")
        with pytest.raises(HeadraceError, match="Only a transformers model"):
            trainer.export(tmp_path / "model")
    with pytest.raises(HeadraceError, match="from a Python script"):
        export_checkpoint(tmp_path, None)


@pytest.mark.parametrize("name", ["language", "bert"])
def test_an_export_loads_as_the_closed_model_is(name, tmp_path):
    case = CASES[name]
    with open_trainer(CPU, case, model := case.model(), adamw(model)) as trainer:
        trainer.step(case.batches()[0])
        trainer.export(tmp_path / "model")
    assert same(type(model).from_pretrained(tmp_path / "model").state_dict(), model.state_dict())
    assert not same(case.model().state_dict(), model.state_dict())


def test_a_pretrained_model_with_adapters_trains_only_those(tmp_path):
    peft = pytest.importorskip("peft")
    tiny_model().save_pretrained(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    base.gradient_checkpointing_enable()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"])).train()
    start, case = {name: value.clone() for name, value in model.state_dict().items()}, CASES["language"]
    with open_trainer(CPU, case, model, adamw(model)) as trainer:
        losses = [trainer.step(case.batches()[0]).loss for _ in range(3)]
    assert losses == sorted(losses, reverse=True)
    assert all(torch.equal(value, start[name]) != ("lora" in name) for name, value in model.state_dict().items())
    assert base.is_gradient_checkpointing


def test_closing_returns_memory_and_threads(device):
    def state():
        gc.collect()
        on_gpu = torch.cuda.memory_reserved() if device.type == "cuda" else 0
        return psutil.Process().memory_info().rss, on_gpu, {*threading.enumerate()}, torch.get_num_threads()

    def wide():
        return nn.Sequential(nn.Flatten(), nn.Linear(12, 3072), nn.Linear(3072, 3072), nn.Linear(3072, 3))

    case = replace(SEQUENTIAL, make=wide)
    model, trainers, states = case.model(), [], []
    for _ in range(3):
        trainers.append(open_trainer(World(device), case, model, adamw(model)))
        trainers[-1].step(case.batches()[0])
        during = state()
        trainers[-1].close()
        states.append(state())
    store = 16 * 3072**2
    assert during[0] - states[2][0] > store // 2 > states[2][0] - states[0][0]
    assert states[2][1] <= states[1][1] <= during[1] // 2
    assert states[2][2] <= states[0][2]
    assert not [thread for thread in states[2][2] if thread.name.startswith("headrace")]
    trainers[-1].close()
    with pytest.raises(HeadraceError, match="closed"):
        trainers[-1].step(case.batches()[0])


def test_the_weights_come_back_after_an_error_and_from_a_dropped_trainer():
    def failing(output, labels):
        assert len(labels) != 7, "a fault of the user's"
        return functional.cross_entropy(output, labels)

    case = replace(SEQUENTIAL, options={"loss": failing})
    trainer = open_trainer(CPU, case, model := case.model(), adamw(model))
    trainer.step(case.batches()[0])
    trained = trainer.state_dict()
    del trainer
    assert same(model.state_dict(), trained)
    with pytest.raises(AssertionError, match="a fault"), open_trainer(CPU, case, model, adamw(model)) as trainer:
        trainer.step(vectors(7, 0))
    assert same(model.state_dict(), trained)


def test_the_model_refuses_other_use_while_it_is_lent():
    model, (inputs, _) = SEQUENTIAL.model(), SEQUENTIAL.batches()[0]
    wanted, optimizers = model(inputs), adamw(model)
    with open_trainer(CPU, SEQUENTIAL, model, optimizers):
        for use in (lambda: model(inputs), model.state_dict, lambda: open_trainer(CPU, SEQUENTIAL, model, optimizers)):
            with pytest.raises(HeadraceError, match="has this model's weights"):
                use()
    assert torch.equal(model(inputs), wanted)
    assert optimizers[0].param_groups[0]["params"][0] is model.b.weight


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(4, 1), nn.ModuleList([nn.Linear(3, 3)])

    def forward(self, x):
        return self.layers[0](early := self.first(x)[..., 0]) + early


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": None}, "a trial run failed"),
        ({"loss": lambda output, labels: output}, "one number"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "Make it a mean"),
        ({"blocks": "layers"}, "blocks is 'layers'"),
        ({"precision": "fp4"}, "precision is 'fp4'"),
        ({"precision": "fp8"}, "this model has none"),
        ({"micro_batch_size": 0}, "micro_batch_size is 0"),
        ({"gpu_memory": "1KiB"}, "needs at least"),
        ({"example": torch.ones(3)}, "A batch must be"),
        ({"example": (torch.ones(3, 12), torch.ones(4))}, "begin with its rows"),
        ({"optimizer": lambda model: torch.optim.LBFGS(model.parameters())}, "needs a closure"),
        ({"optimizer": lambda model: sgd(Skipping())}, "not the model's"),
        ({"optimizer": lambda model: sgd(model) + adamw(model)}, "twice"),
        ({"make": Skipping}, "depends on more than the last block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_leaves_the_model_as_it_was(changes, message):
    options = SEQUENTIAL.options | {"example": SEQUENTIAL.batches()[0], "swap": "prefetch", "device": "cpu"} | changes
    case = replace(SEQUENTIAL, make=options.pop("make", SEQUENTIAL.make))
    model = case.model()
    with pytest.raises(HeadraceError, match=message):
        Trainer(model, options.pop("optimizer", adamw)(model), **options)
    assert same(model.state_dict(), case.model().state_dict())


def step_on_own_batch(world):
    with open_trainer(world, SEQUENTIAL, model := SEQUENTIAL.model(), adamw(model)) as trainer:
        with pytest.raises(HeadraceError, match="different batches"):
            trainer.step(SEQUENTIAL.batches()[world.rank])
        return trainer.step(SEQUENTIAL.batches()[0]).loss


def test_ranks_with_different_batches_are_refused(on_ranks):
    assert len(set(on_ranks(2, CPU.device, step_on_own_batch))) == 1


TWICE = """
import threading, torch, torch.distributed as dist
from framework import Trainer
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
batch = torch.eye(4), torch.arange(4)
for _ in range(2):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    with Trainer(model, optimizer, batch, loss=torch.nn.functional.cross_entropy, device="cpu") as trainer:
        losses = [trainer.step(batch).loss for _ in range(5)]
    assert torch.nn.functional.cross_entropy(model(batch[0]), batch[1]) < losses[-1] < losses[0]
    assert threading.active_count() == 1 and not dist.is_initialized(), threading.enumerate()
"""


@pytest.mark.slow
def test_a_script_under_torchrun_opens_and_closes_two_trainers(tmp_path):
    (tmp_path / "script.py").write_text(TWICE)
    command = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 {tmp_path}/script.py"
    done = subprocess.run(
        [sys.executable, *command.split()], env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_another_optimizers_state_is_ordinary_memory_after_close():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1, 0.9), (torch.ones(4, 8), torch.arange(4))
    with Trainer(model, optimizer, batch, loss=nn.functional.cross_entropy) as trainer:
        trainer.step(batch)
        (pinned, *_) = (state["momentum_buffer"] for state in optimizer.state.values())
        assert pinned.is_pinned()
    (ordinary, *_) = (state["momentum_buffer"] for state in optimizer.state.values())
    assert not ordinary.is_pinned() and torch.equal(ordinary, pinned)
