"""Training in fp16 with loss scaling, against plain PyTorch."""

import copy
import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from framework import Trainer
from framework.optim import loss_scale
from framework.optim.loss_scale import LossScale
from tests.engine.test_rounds import in_rounds_of
from tests.support.faults import mixing
from tests.support.jobs import Job, assert_matches, finish, masters, merged, tiny_model, train_plainly

HALF = Job(dtype=torch.float16)
SAFE = LossScale(1024.0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)), nn.Linear(8, 8))


def steep_loss(output, labels):
    return 8 * nn.functional.cross_entropy(output, labels)


BATCH = torch.linspace(-1, 1, 48).view(6, 8), torch.arange(6)
OPTIMIZERS = {"adamw": lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-4)}
OPTIMIZERS["sgd"] = lambda weights: torch.optim.SGD(weights, 0.1, 0.9)


def with_grad_scaler(model, optimizer, steps):
    """The model holds the master weights, and an fp16 copy computes. Yields each step's loss, norm and scale."""
    scaler = torch.amp.GradScaler("cpu", growth_interval=loss_scale.GROWTH_INTERVAL)
    for _ in range(steps):
        half, scale = copy.deepcopy(model).half(), scaler.get_scale()
        loss = steep_loss(half(BATCH[0].half()).float(), BATCH[1])
        scaler.scale(loss).backward()
        for master, weight in zip(model.parameters(), half.parameters(), strict=True):
            master.grad = weight.grad.float()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss.item(), norm.item(), scale


def trainer_of(model, optimizer, **options):
    return Trainer(model, optimizer, BATCH, loss=steep_loss, precision="fp16", device="cpu", **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_trainer_follows_grad_scaler_down_and_up_and_across_a_save(name, monkeypatch, tmp_path):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    plain = network()
    losses, norms, scales = zip(*with_grad_scaler(plain, OPTIMIZERS[name](plain.parameters()), 14), strict=True)
    assert scales[1] < scales[0] and any(b > a for a, b in itertools.pairwise(scales[5:]))

    results = []
    for steps in (5, 9):
        model = network()
        with trainer_of(model, OPTIMIZERS[name](model.parameters()), clip_norm=1.0) as trainer:
            trainer.load(tmp_path) if results else None
            results += [trainer.step(BATCH) for _ in range(steps)]
            trainer.save(tmp_path)
    assert [result.loss_scale for result in results] == list(scales)
    assert [result.overflowed for result in results] == [not math.isfinite(norm) for norm in norms]
    assert [result.loss for result in results] == pytest.approx(losses, rel=1e-4)
    taken = [result.grad_norm for result in results if not result.skipped]
    assert taken == pytest.approx([norm for norm in norms if math.isfinite(norm)], rel=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)


def test_a_hook_sees_unscaled_gradients_and_an_edit_that_overflows_skips_the_step():
    model, plain = network(), network()
    steep_loss(plain(BATCH[0]), BATCH[1]).backward()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def amplify(*_):
        model[3].bias.grad *= 64

    optimizer.register_step_pre_hook(amplify)
    with trainer_of(model, optimizer) as trainer:
        result = next(result for _ in range(12) if not (result := trainer.step(BATCH)).overflowed)
    assert not result.skipped and result.loss_scale <= 1024
    moved = plain[3].bias - model[3].bias
    torch.testing.assert_close(moved, 64e-3 * plain[3].bias.grad, rtol=0, atol=2e-4)


def overflow_then_train(world, job):
    with job.engine(world) as engine:
        before, engine.loss_scale = masters(engine), LossScale(2.0**40)
        result = engine.step(job.steps()[0], job.lr)
        assert result.overflowed and result.skipped and engine.loss_scale == LossScale(2.0**39)
        torch.testing.assert_close(masters(engine), before, rtol=0, atol=0)
        engine.loss_scale = SAFE
        return finish(engine, job)


def assert_follows_fp32(job, outcome, device):
    assert_matches(job, outcome, train_plainly(replace(job, dtype=torch.float32), device), figures=2e-3, update=3e-2)


@pytest.mark.parametrize(("schedule", "replicas"), [("zero_bubble", 1), ("looped", 2)])
def test_all_ranks_skip_an_overflow_and_then_train_as_plain_pytorch_does(on_ranks, device, schedule, replicas):
    job = replace(HALF, tied=True, schedule=schedule, replicas=replicas)
    assert_follows_fp32(job, merged(on_ranks(2, device, overflow_then_train, job)), device)


def in_every_placement(world, job):
    with mixing(), in_rounds_of(2):
        return overflow_then_train(world, job)


def test_every_placement_updates_the_masters_in_rounds(on_ranks, device):
    job = replace(HALF, changes={"num_hidden_layers": 6})
    assert_follows_fp32(job, on_ranks(1, device, in_every_placement, job)[0], device)


def test_a_router_loss_is_scaled_with_the_rest(on_ranks, device):
    job = replace(HALF, architecture="mixtral", router_loss=1.0, rows=6)
    assert_follows_fp32(job, on_ranks(1, device, overflow_then_train, job)[0], device)


def planned_and_held(world, job):
    with job.engine(world) as engine:
        buffers = [each for state in engine.states.values() for each in vars(state).values() if torch.is_tensor(each)]
        planned = sum(bundle.state_bytes for bundle in engine.planned.planner.profile.bundles)
        return planned, sum(buffer.nbytes for buffer in buffers)


def test_the_planner_counts_the_masters(on_ranks):
    [(planned, held)] = on_ranks(1, torch.device("cpu"), planned_and_held, replace(HALF, state={"moments": "8bit"}))
    assert planned == held


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "gpt_oss", "qwen3_moe", "qwen3_5_text", "mamba", "bamba"])
def test_a_family_takes_a_step_as_in_fp32(on_ranks, device, architecture):
    job = replace(HALF, architecture=architecture, rows=6)
    [ours], plain = on_ranks(1, device, overflow_then_train, job), train_plainly(replace(job, dtype=torch.float32))
    assert [*ours.losses, *ours.norms] == pytest.approx([*plain.losses, *plain.norms], rel=5e-3)
    assert ours.eval_loss == pytest.approx(plain.eval_loss, rel=2e-3)


@pytest.mark.parametrize("given_in_fp16", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_trainer_takes_a_language_model(device, given_in_fp16):
    model, ids = tiny_model(), torch.arange(3, 43).view(4, 10)
    batch, options = {"input_ids": ids, "labels": ids}, {"device": device.type, "compile": False, "micro_batch_size": 2}
    (loss := model(**batch).loss).backward()
    norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    model, precision = (model.half(), None) if given_in_fp16 else (model, "fp16")
    with Trainer(model, torch.optim.AdamW(model.parameters()), batch, precision=precision, **options) as trainer:
        result = next(result for _ in range(8) if not (result := trainer.step(batch)).overflowed)
        assert result.loss_scale > 1 and trainer.step(batch).loss < result.loss
    assert [result.loss, result.grad_norm] == pytest.approx([loss.item(), norm.item()], rel=2e-3)
