"""Reading and editing a model between steps, and the optimizer's hooks."""

import copy
import functools
import io
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.optim.optimizer import register_optimizer_step_post_hook

from framework import HeadraceError
from framework.distributed.world import World
from tests.trainer.loops import (
    CPU,
    Block,
    Loop,
    Net,
    adamw,
    assert_as_plain,
    assert_same,
    batch_of,
    result_of,
    sgd,
    streamed,
)


@torch.no_grad()
def clamp(run):
    for weight in run.model.parameters():
        weight.clamp_(-0.2, 0.2)


def through_data(run):
    run.model.head.weight.data.mul_(0.5)
    run.model.stem.bias.data = run.model.stem.bias.data + 1


def take_references(run):
    run.weights_then, run.state_then = list(run.model.parameters()), run.model.state_dict()


def use_references(run):
    run.seen.append([weight.detach().clone() for weight in run.weights_then[:2]])


def use_old_state(run):
    run.seen.append(run.state_then["head.weight"].clone())
    run.state_then["stem.weight"].mul_(0.9)


def keep_a_view(run):
    if run.step == 0:
        run.view = run.model.head.weight.data[1]
    run.seen.append(run.view.clone())


def start_average(run):
    run.average = torch.optim.swa_utils.AveragedModel(run.model)


def average(run):
    run.average.update_parameters(run.model)
    run.seen.append(copy.deepcopy(run.average.module.state_dict()))


def freeze_for_a_while(run):
    for part in (run.model.stem, run.model.blocks[1], run.model.head.bias):
        part.requires_grad_(run.step >= 2)


UNANNOUNCED = {
    "clamping": Loop(between=clamp),
    "clamping under sgd": Loop(between=clamp, optimizer=sgd),
    "resident": Loop(between=clamp, options={"swap": "resident"}),
    "data": Loop(between=through_data),
    "old references": Loop(before=take_references, between=use_references),
    "old state dict": Loop(before=take_references, between=use_old_state),
    "kept view": Loop(between=keep_a_view),
    "average": Loop(before=start_average, between=average),
    "freezing": Loop(between=freeze_for_a_while, options={"clip_norm": 0.1}),
}


@pytest.mark.parametrize("name", UNANNOUNCED)
def test_on_one_rank_parameters_are_simply_current(device, name):
    assert_as_plain(device, UNANNOUNCED[name])


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, hidden):
        return super().forward(self.norm(hidden))


def normed():
    return Net(Normed)


def everything(run):
    with run.weights():
        if run.step == 0:
            run.first = copy.deepcopy(run.model)
        if run.step == 2:
            run.model.load_state_dict(run.first.state_dict())
        clamp(run)
        run.seen.append(pickle.loads(pickle.dumps(run.model)).state_dict())
        inputs = batch_of(9)[0].to(run.model.stem.weight.device)
        run.seen.append(run.model(inputs).detach())  # which moves the running statistics
    freeze_for_a_while(run)


WHOLE = Loop(normed, between=everything)


def test_inside_weights_the_model_is_an_ordinary_one(device):
    assert_as_plain(device, WHOLE)


@pytest.mark.parametrize("options", [{}, {"replicas": 2}], ids=str)
def test_and_so_on_two_ranks(on_ranks, device, options):
    loop = replace(WHOLE, make=Net if options else normed, options=options)
    for ours in on_ranks(2, device, streamed, loop):
        assert_same(ours, loop.plainly(device))


def misuse_on_ranks(world):
    loop = Loop(normed)
    with loop.open(world, run := loop.start()) as trainer:
        trainer.step(batch_of(0))
        assert sum(weight.numel() for weight in run.model.parameters()) == 331
        for tensor in (run.model.head.weight, run.model.blocks[0].norm.running_mean):
            with pytest.raises(HeadraceError, match=r"with trainer\.weights"):
                tensor.sum()
        with trainer.weights(), torch.no_grad():
            bias = run.model.head.bias.clone()
            run.model.head.bias += world.rank
        with pytest.raises(HeadraceError, match="same edits on every rank"):
            trainer.step(batch_of(1))
        with trainer.weights(), torch.no_grad():
            run.model.head.bias.copy_(bias)
        trainer.step(batch_of(1))
    return result_of(run)


def test_on_two_ranks_other_ways_are_refused_and_cost_nothing(on_ranks, device):
    for ours in on_ranks(2, device, misuse_on_ranks):
        assert_same(ours, Loop(normed).plainly(device, steps=2))


def test_the_trainer_works_inside_weights_too(device):
    loop, batch = Loop(), batch_of(0)
    with loop.open(World(device), run := loop.start()) as trainer, trainer.weights() as model:
        trainer.step(batch)
        nn.init.constant_(model.stem.weight, 0.3)
        wanted = functional.cross_entropy(model(batch[0]), batch[1]).item()
        assert trainer.evaluate([batch]) == pytest.approx(wanted, rel=1e-5)
        assert trainer.state_dict()["stem.weight"].eq(0.3).all()
    assert all(type(weight) is nn.Parameter for weight in run.model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_in_bf16_an_edit_leaves_the_other_master_weights_exact(device, dtype):
    loop = Loop(lambda: Net().to(dtype), options={"precision": "bf16"})
    with loop.open(World(device), run := loop.start()) as trainer:
        trainer.step(batch_of(0))
        wanted = trainer.state_dict()
        with trainer.weights(), torch.no_grad():
            assert torch.equal(run.model.head.weight, wanted["head.weight"].to(dtype))
            run.model.head.weight[0] = wanted["head.weight"][0] = 0.25
        torch.testing.assert_close(trainer.state_dict(), wanted, rtol=0, atol=0)
        assert not torch.equal(wanted["head.weight"], wanted["head.weight"].bfloat16().float())


def test_nothing_in_reach_is_a_view_of_the_store(device):
    loop = Loop()
    with loop.open(World(device), run := loop.start()) as trainer:
        trainer.step(batch_of(0))
        store = {state.weights.untyped_storage().data_ptr() for state in trainer._setup.engine.states.values()}

        def batches():
            assert not store & {weight.untyped_storage().data_ptr() for weight in run.model.parameters()}
            yield batch_of(0)

        trainer.evaluate(batches())


def test_looking_at_shapes_is_free_and_quiet(warnings_logged):
    loop = Loop()
    with loop.open(CPU, run := loop.start()) as trainer:
        trainer.step(batch_of(0))
        weight = run.model.head.weight
        assert (weight.shape, weight.dtype, weight.requires_grad, weight.grad) == ((3, 8), torch.float32, True, None)
        run.optimizer.zero_grad()
        assert "Linear" in repr(run.model)
        assert not warnings_logged()
        assert weight.isfinite().all()
        assert "between steps" in warnings_logged()[0]


@pytest.mark.parametrize(
    "use",
    [copy.deepcopy, pickle.dumps, lambda model: torch.save(model, io.BytesIO()), lambda model: model.state_dict()],
)
def test_what_needs_the_whole_model_is_refused_with_the_way(use):
    loop = Loop()
    with loop.open(CPU, run := loop.start()):
        for module in (run.model, run.model.head):
            with pytest.raises(HeadraceError, match=r"with trainer\.weights"):
                use(module)
    use(run.model)


@pytest.mark.parametrize("what", ["head", "block", "weight"])
def test_a_replacement_is_refused_and_survives_closing(what):
    loop = Loop()
    with loop.open(CPU, run := loop.start()) as trainer:
        trainer.step(batch_of(0))
        owner, key, new = {
            "head": (run.model, "head", nn.Linear(8, 5)),
            "block": (run.model.blocks, "1", Block()),
            "weight": (run.model.head, "weight", nn.Parameter(torch.ones(3, 8))),
        }[what]
        setattr(owner, key, new)
        for use in (lambda: trainer.step(batch_of(1)), lambda: trainer.evaluate([batch_of(1)]), trainer.state_dict):
            with pytest.raises(HeadraceError, match=f"{key} was replaced"):
                use()
    assert getattr(owner, key) is new
    assert run.model(batch_of(0)[0]).isfinite().all()
    assert_same(run.model.stem.weight.data, loop.plainly(steps=1)["state"]["stem.weight"])


def sparse_table():
    model = Net()
    model.stem = nn.Embedding(4, 8, sparse=True)
    return model


def one_memory():
    model = Net()
    model.blocks[1].weight.data = model.blocks[0].weight.data
    return model


@pytest.mark.parametrize(("make", "message"), [(sparse_table, "sparse=False"), (one_memory, "share their memory")])
def test_weights_that_the_store_cannot_hold_are_refused(make, message):
    with pytest.raises(HeadraceError, match=message):
        streamed(CPU, Loop(make))


def add_hooks(run):
    def before(optimizer, args, kwargs):
        with run.weights():
            run.seen.append(run.model.head.weight.grad.clone())
            run.model.stem.weight.grad *= 3
            run.model.head.bias.grad = None

    def after(optimizer, args, kwargs):
        with run.weights():
            clamp(run)
            run.seen.append(run.model.stem.weight.detach().clone())

    if run.step == 0:
        run.optimizer.register_step_pre_hook(before)
        run.optimizer.register_step_post_hook(after)


@pytest.mark.parametrize("optimizer", [adamw, sgd])
@pytest.mark.parametrize("when", ["before", "between"])
def test_step_hooks_run_once_and_see_weights_and_gradients(device, optimizer, when):
    assert_as_plain(device, Loop(optimizer=optimizer, options={"clip_norm": 0.1}, **{when: add_hooks}))


@pytest.mark.parametrize("optimizer", [adamw, sgd])
def test_step_hooks_on_two_ranks(on_ranks, device, optimizer):
    loop = Loop(optimizer=optimizer, before=add_hooks)
    for ours in on_ranks(2, device, streamed, loop):
        assert_same(ours, loop.plainly(device))


def test_a_global_hook_reads_the_optimizers_own_parameters(device):
    seen = []

    def note(optimizer, args, kwargs):
        weight = optimizer.param_groups[0]["params"][0]
        seen.append((weight.detach().clone(), weight.grad.clone()))

    with register_optimizer_step_post_hook(note):
        assert_as_plain(device, Loop())
    assert len(seen) == 8
    assert_same(seen[:4], seen[4:])


def test_a_step_that_is_replaced_on_the_optimizer_runs(device):
    def halving(run):
        def step():
            for weight in run.optimizer.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight.grad /= 2
            return torch.optim.AdamW.step(run.optimizer)

        run.optimizer.step = step

    assert_as_plain(device, Loop(before=halving))


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_is_refused_until_it_is_removed(register):
    loop = Loop()
    with loop.open(CPU, run := loop.start()) as trainer:
        handle = getattr(run.model.head.weight, register)(lambda _: None)
        with pytest.raises(HeadraceError, match="register_step_pre_hook"):
            trainer.step(batch_of(0))
        handle.remove()
        trainer.step(batch_of(0))
    assert_same(result_of(run), loop.plainly(steps=1))


@pytest.mark.parametrize("change", [functools.partial(prune.l1_unstructured, amount=0.5), parametrizations.weight_norm])
def test_a_parameter_that_is_wrapped_is_refused_and_kept_at_closing(change):
    loop, inputs = Loop(), batch_of(0)[0]
    with loop.open(CPU, run := loop.start()) as trainer:
        trainer.step(batch_of(0))
        with trainer.weights():
            change(run.model.blocks[0], "weight")
            expected = run.model(inputs)
        with pytest.raises(HeadraceError, match="replaced, added or removed"):
            trainer.step(batch_of(1))
    assert_same(run.model(inputs), expected)
