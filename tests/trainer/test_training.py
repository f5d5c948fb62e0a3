"""A `Trainer` gives what a plain loop gives."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from framework import Placement
from framework.distributed.world import World
from tests.trainer.models import CASES, assert_alike, open_trainer, sgd, train, train_plainly, vectors

# Muon orthogonalises in bf16, where a last bit of the gradient can move a whole step of rounding.
MUON = {"figures": 1e-4, "update": 1e-2}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("swap", ["prefetch", "resident"])
def test_on_one_rank(device, name, swap):
    case = CASES[name]
    ours = train(World(device), case, {"swap": swap})
    assert_alike(case, ours, train_plainly(case, device), **MUON if name == "muon" else {})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sequential", {"schedule": "1f1b"}),
        ("convolutional", {"swap": "auto"}),
        ("time first", {}),
        ("time first", {"replicas": 2}),
        ("bert", {"schedule": "gpipe"}),
        ("muon", {"replicas": 2}),
    ],
    ids=str,
)
def test_on_two_ranks_each_of_which_gets_the_whole_model_back(on_ranks, device, name, options):
    case = CASES[name]
    for ours in on_ranks(2, device, train, case, options):
        assert_alike(case, ours, train_plainly(case, device), **MUON if name == "muon" else {})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["language", "bert"])
def test_compiled_under_auto(name):
    case, device = CASES[name], torch.device("cuda", 0)
    options = {"swap": "auto", "compile": True, "gpu_memory": "2GiB"}
    assert_alike(case, train(World(device), case, options), train_plainly(case, device))


@pytest.mark.parametrize("kind", ["Adafactor", "Adagrad", "Adam", "ASGD", "NAdam", "RMSprop", "amsgrad"])
def test_any_optimizer(device, kind, warnings_logged):
    def optimizers(model):
        if kind == "amsgrad":
            return [torch.optim.AdamW(model.parameters(), lr=1e-2, amsgrad=True)]
        return [getattr(torch.optim, kind)(model.parameters(), lr=1e-2)]

    case = replace(CASES["sequential"], optimizers=optimizers)
    assert_alike(case, train(World(device), case), train_plainly(case, device))
    assert any("has no fused form" in warning for warning in warnings_logged())


def test_what_the_optimizer_is_not_given_stays_as_it_is(device):
    case = CASES["sequential"]
    model, start = case.model(), case.model().state_dict()
    with open_trainer(World(device), case, model, torch.optim.AdamW(model.d.parameters())) as trainer:
        trainer.step(case.batches()[0], lr=0.1)
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, start[name])}
    assert changed == {"d.weight", "d.bias"}
    assert (model.d.bias - start["d.bias"]).abs().max().item() == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize("name", ["convolutional", "language"])
def test_bf16_over_fp32_masters(device, name):
    case = replace(CASES[name], optimizers=sgd)
    (figures, state), (plain, _) = train(World(device), case, {"precision": "bf16"}), train_plainly(case)
    assert figures[::2] == pytest.approx(plain[::2], rel=2e-2)
    assert figures != pytest.approx(plain, rel=1e-5)
    weight = next(iter(state.values()))
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.bfloat16().float())


def test_another_optimizer_steps_a_bf16_model_in_fp32(device):
    """Each step alone is too small for bf16."""
    case = CASES["sequential"]
    model, (inputs, labels) = case.model().bfloat16(), case.batches()[0]
    start, optimizer = model.e.weight.detach().float(), torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.5)
    with open_trainer(World(device), case, model, optimizer, precision="bf16") as trainer:
        trainer.step((inputs, labels))
        assert 0 < (trainer.state_dict()["e.weight"] - start).abs().max() < 1e-4
    assert model.e.weight.dtype == torch.bfloat16


def test_count_weighs_the_micro_batches(device):
    weight = torch.tensor([1.0, 5.0, 0.2])
    options = {
        "loss": lambda output, labels: functional.cross_entropy(output, labels, weight.to(output.device)),
        "count": lambda labels: weight[labels.cpu()].sum(),
        "micro_batch_size": 3,
    }
    case = replace(CASES["sequential"], options=options)
    assert_alike(case, train(World(device), case), train_plainly(case, device))


def test_evaluation_takes_another_function_and_larger_batches(device):
    case = CASES["sequential"]
    model, (inputs, labels) = case.model(), vectors(50, 0)
    wanted = (model(inputs).argmax(1) == labels).float().mean().item()
    with open_trainer(World(device), case, model, sgd(model)) as trainer:
        accuracy = trainer.evaluate([(inputs, labels)], lambda output, y: (output.argmax(1) == y).float().mean())
        assert accuracy == pytest.approx(wanted)
        assert trainer.evaluate([(inputs, labels)]) > 1 > accuracy


class Denoiser(nn.Module):
    """Its loss is zero only if the noise in it is the one that the blocks were given."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))
        for layer in self.layers:
            nn.init.eye_(layer.weight)

    def forward(self, clean):
        hidden = clean.add_(noise := torch.randn_like(clean)).clone()
        for layer in self.layers:
            hidden = layer(hidden)
        return (hidden - noise).square().mean()


def test_noise_from_before_the_blocks_reaches_the_loss_and_inputs_are_left_alone(device):
    batch = {"clean": torch.zeros(8, 4)}
    case = replace(CASES["sequential"], make=Denoiser, batch=lambda *_: batch, options={"micro_batch_size": 4})
    with open_trainer(World(device), case, model := case.model(), sgd(model)) as trainer:
        assert trainer.step(batch).loss == 0
    assert not batch["clean"].any()


def test_a_policy_is_a_function(device):
    def keep_all(request):
        yield Placement(resident=frozenset(request.bundles), kept=frozenset(request.blocks))

    case = CASES["convolutional"]
    assert_alike(case, train(World(device), case, {"swap": keep_all}), train_plainly(case, device))
