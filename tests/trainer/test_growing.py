"""A batch that outgrows the example gets a new plan, and the results stay those of a plain loop."""

import copy
import gc
import itertools
import weakref
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from framework import KTO, Distill, HeadraceError, Placement, Trainer
from framework.distributed import machine
from framework.distributed.world import World
from framework.store.state import State
from tests.support.jobs import tiny_model
from tests.trainer.loops import Net, batch_of
from tests.trainer.models import CASES, Case, adamw, assert_alike, sgd, train, train_plainly, vectors

CPU = World(torch.device("cpu"))


def tokens(rows, length):
    ids = torch.randint(3, 20, (rows, length), generator=torch.Generator().manual_seed(rows * length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


BATCHES = {
    "language": tokens,
    "bert": lambda rows, length: tokens(rows, length) | {"labels": torch.arange(rows) % 2},
    "own loss": lambda rows, length: (tokens(rows, length)["input_ids"],) * 2,
    "sequential": lambda rows, length: vectors(rows, 0),
    "convolutional": lambda rows, length: (torch.randn(rows, 3, length, 12), torch.arange(rows) % 3),
}


@dataclass(frozen=True)
class Growing(Case):
    def batches(self):
        torch.manual_seed(1)
        return [self.batch(*shape) for shape in ((4, 6), (4, 12), (9, 7), (3, 5))]


def growing(name, **options):
    case = CASES[name]
    options = {key: value for key, value in case.options.items() if key != "micro_batch_size"} | options
    return Growing(case.make, BATCHES[name], options, case.optimizers)


def for_ranks(name):
    return replace(growing(name), optimizers=sgd if name == "sequential" else adamw)


def train_by_name(world, name, options):
    return train(world, for_ranks(name), options)


def replans(warnings):
    return [warning for warning in warnings if "planned again" in warning]


def every_other_time_resident():
    times = itertools.count()

    def policy(request):
        yield Placement(resident=frozenset(request.bundles[next(times) % 2 :: 2]))

    return policy


@pytest.mark.parametrize(
    ("name", "options"),
    [("language", {}), ("bert", {"micro_batch_size": 6}), ("convolutional", {}), ("own loss", {"micro_batch_size": 3})],
    ids=str,
)
def test_longer_and_more_rows_train_as_in_a_plain_loop(device, name, options, warnings_logged):
    case = growing(name, **options)
    ours = train(World(device), case, {"swap": every_other_time_resident()})
    assert_alike(case, ours, train_plainly(case, device))
    assert len(replans(warnings_logged())) == 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("language", {}),
        ("sequential", {"replicas": 2}),
        pytest.param("bert", {"schedule": "1f1b"}, marks=pytest.mark.slow),
        pytest.param("convolutional", {"swap": "auto"}, marks=pytest.mark.slow),
        pytest.param("language", {"replicas": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_on_two_ranks(on_ranks, device, name, options):
    case = for_ranks(name)
    for ours in on_ranks(2, device, train_by_name, name, options):
        assert_alike(case, ours, train_plainly(case, device))


@pytest.mark.gpu
def test_compiled_in_bf16_under_auto():
    case, device = replace(growing("language"), optimizers=sgd), torch.device("cuda", 0)
    figures, _ = train(World(device), case, {"swap": "auto", "compile": None, "precision": "bf16"})
    assert figures[::2] == pytest.approx(train_plainly(case, device)[0][::2], rel=2e-2)


def opened(model, example, **options):
    return Trainer(model, adamw(model), example, **{"swap": "prefetch", "device": "cpu"} | options)


def test_a_new_plan_changes_no_bit_of_dropout_or_of_bf16_masters_and_draws_nothing():
    def run(example):
        model = tiny_model(attention_dropout=0.3).train()
        with opened(model, example, micro_batch_size=2, precision="bf16", swap=every_other_time_resident()) as trainer:
            losses = [trainer.step(tokens(*shape)).loss for shape in ((2, 6), (2, 5), (6, 20), (2, 6))]
            return losses, trainer.state_dict(), trainer.steps, torch.get_rng_state()

    torch.testing.assert_close(run(tokens(2, 6)), run(tokens(6, 20)), rtol=0, atol=0)


def test_evaluate_and_predict_take_longer_rows_and_leave_a_metric_alone(warnings_logged):
    case, seen = growing("own loss"), []
    plain, short, long, longer = case.model().eval(), case.batch(2, 5), case.batch(5, 12), case.batch(3, 40)

    def metric(output, labels):
        seen.append(len(labels))
        return case.options["loss"](output, labels)

    with opened(case.model(), short, **case.options) as trainer:
        assert trainer.evaluate([long], metric) == pytest.approx(case.loss(plain, long).item(), rel=1e-5)
        torch.testing.assert_close(trainer.predict(longer), plain(longer[0]).logits)
    assert seen == [2, 2, 1] and len(replans(warnings_logged())) == 2


def test_slightly_larger_batches_share_a_plan_that_stays_within_the_positions(warnings_logged):
    with opened(tiny_model("gpt2", n_positions=50), tokens(8, 10)) as trainer:
        for rows, length in ((9, 11), (10, 12), (11, 30), (12, 50)):
            trainer.step(tokens(rows, length))
        with pytest.raises(HeadraceError, match=r"12 x 51 exceeds.*The model fails on it: index out of range"):
            trainer.step(tokens(12, 51))
        assert not trainer.step(tokens(2, 50)).skipped and trainer.steps == 5
    (told,) = replans(warnings_logged())
    assert "9 x 11 exceeds the 8 x 10" in told and "for 12 x 50" in told


class Positioned(Net):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(10, 4)

    def forward(self, x):
        return super().forward(x + self.positions(torch.arange(x.shape[1], device=x.device))).mean(1)


def test_no_margin_is_planned_that_the_model_cannot_take(device):
    def batch(length, features=4):
        return torch.randn(2, length, features), torch.arange(2)

    with opened(Positioned(), batch(5), loss=functional.cross_entropy, device=device.type, swap="auto") as trainer:
        with pytest.raises(HeadraceError, match="The model fails on it"):
            trainer.step(batch(5, features=6))
        with pytest.raises(HeadraceError, match="each with as many dimensions"):
            trainer.step(batch_of(0))
        assert not trainer.step(batch(10)).skipped


def contrastive(output, labels):
    return functional.cross_entropy(output @ output.T, torch.arange(len(output)))


def test_rows_that_depend_on_each_other_stay_together_or_are_refused():
    plain = copy.deepcopy(model := Net())
    with opened(model, batch_of(0, 4), loss=contrastive, micro_batch_size=6) as trainer:
        assert trainer.step(batch_of(1, 6)).loss == pytest.approx(contrastive(plain(batch_of(1, 6)[0]), None).item())
        with pytest.raises(HeadraceError, match=r"as it was.*set micro_batch_size to the batch"):
            trainer.step(batch_of(2, 12))
        assert not trainer.step(batch_of(2, 6)).skipped


def train_past_a_refusal(world, refused):
    model, budget = tiny_model().train(), "1GiB" if world.device.type == "cuda" else "600KiB"
    options = {"gpu_memory": budget, "micro_batch_size": 64, "device": world.device.type, "share_gpu": True}
    with opened(model, tokens(4, 6), swap="resident", compile=False, **options) as trainer:
        trainer.step(tokens(4, 6))
        if refused:
            with pytest.raises(HeadraceError, match=r"A batch of 64 x \d+ exceeds.*as it was.*aise gpu_memory"):
                trainer.step(tokens(64, 32000 if world.device.type == "cuda" else 30))
        return trainer.step(tokens(4, 5)).loss, trainer.steps, trainer.state_dict()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_batch_that_cannot_fit_costs_nothing(on_ranks, device, ranks):
    ours, unrefused = (on_ranks(ranks, device, train_past_a_refusal, refused) for refused in (True, False))
    torch.testing.assert_close(ours, unrefused)


def test_the_state_is_never_held_twice_nor_counted_twice(monkeypatch):
    alive, most = weakref.WeakValueDictionary(), []
    real = State.__init__

    def noting(self, *args, **kwargs):
        real(self, *args, **kwargs)
        alive[id(self)] = self
        most.append(len(alive))

    monkeypatch.setattr(State, "__init__", noting)
    model = tiny_model(num_hidden_layers=12)
    with opened(model, tokens(2, 6), swap=every_other_time_resident()) as trainer:
        gc.collect()
        bundles, size = len(alive), 16 * model.num_parameters()
        monkeypatch.setattr(machine, "free_host_memory", lambda: size // 2)
        trainer.predict(tokens(2, 7))
    assert max(most) == bundles + 1


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls / 10)


def test_a_counter_an_edit_a_frozen_layer_and_a_checkpoint_outlast_a_new_plan(tmp_path):
    def run(rows, resumes):
        torch.manual_seed(0)
        model = Counting()
        with opened(model, batch_of(0, rows), loss=functional.cross_entropy, micro_batch_size=4) as trainer:
            trainer.step(batch_of(0, 4))
            model.head.requires_grad_(False)
            trainer.step(batch_of(1, 4))
            with trainer.weights():
                model.stem.bias.data.zero_()
                trainer.step(batch_of(2, 12))
            model.head.requires_grad_(True)
            if resumes:
                trainer.load(trainer.save(tmp_path))
            trainer.step(batch_of(3, 12))
        return model.calls, model.state_dict()

    torch.testing.assert_close(run(4, resumes=True), run(12, resumes=False), rtol=0, atol=0)


def test_a_teacher_grows_with_its_student():
    def losses(example):
        teacher = tiny_model(initializer_range=0.3)
        with opened(tiny_model(), example, objective=Distill(teacher)) as trainer:
            return [trainer.step(batch).loss for batch in (tokens(2, 6), tokens(5, 14))]

    assert losses(tokens(2, 6)) == pytest.approx(losses(tokens(5, 14)), rel=1e-5)


def test_a_reference_holds_after_the_plan_has_grown():
    def verdicts(length):
        batch = tokens(2, length)
        prompts = torch.arange(length) < torch.tensor([[1], [length - 2]])
        return batch | {"labels": batch["labels"].masked_fill(prompts, -100), "desirable": torch.tensor([True, False])}

    with opened(tiny_model(), verdicts(8), objective=KTO()) as trainer:
        before = trainer.with_reference(verdicts(8))["reference"]
        trainer.with_reference(verdicts(20))
        torch.testing.assert_close(trainer.with_reference(verdicts(8))["reference"], before)
