"""Losses that are a model's own, that couple rows, or that gain a term in the course of training."""

import functools
import types
from dataclasses import replace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.loss.loss_utils import ForCausalLMLoss

from framework import HeadraceError, Trainer
from framework.distributed.world import World
from tests.support.jobs import tiny_model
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
    streamed,
)
from tests.trainer.models import CASES, assert_alike, open_trainer, train, train_plainly

RARE = 17  # a token that no trial uses


def without_rare(labels):
    return None if labels is None else labels.masked_fill(labels == RARE, -100)


def own_forward(self, input_ids=None, labels=None, **rest):
    output = transformers.LlamaForCausalLM.forward(self, input_ids=input_ids, **rest)
    targets = labels[:, 1:].masked_fill(labels[:, 1:] == -100, RARE).flatten()
    output.loss = functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), targets, ignore_index=RARE)
    return output


def subclassed():
    model = tiny_model()
    model.__class__ = type("Mine", (type(model),), {"forward": own_forward})
    return model


def patched():
    model = tiny_model()
    model.forward = functools.wraps(model.forward)(functools.partial(own_forward, model))
    return model


def with_loss_function():
    model = tiny_model()
    model.loss_function = lambda logits, labels, **rest: ForCausalLMLoss(logits, without_rare(labels), **rest)
    return model


def hooked():
    def hook(module, args, kwargs):
        return args, kwargs | {"labels": without_rare(kwargs.get("labels"))}

    model = tiny_model()
    model.register_forward_pre_hook(hook, with_kwargs=True)
    return model


@pytest.mark.parametrize("make", [subclassed, patched, with_loss_function, hooked])
@pytest.mark.parametrize("size", [8, 3])
def test_a_language_models_own_loss_is_the_one_trained(device, make, size, warnings_logged):
    case = replace(CASES["language"], make=make, options={"micro_batch_size": size})
    assert (case.batches()[0]["labels"] == RARE).any()
    assert_alike(case, train(World(device), case), train_plainly(case, device))
    assert any("own loss is used" in warning for warning in warnings_logged())


def test_a_subclass_or_a_block_that_leaves_the_loss_alone_keeps_it_in_chunks(device, warnings_logged):
    def make():
        model = tiny_model()
        model.__class__ = type("Mine", (type(model),), {})
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output / 2)
        return model

    case = replace(CASES["language"], make=make)
    assert_alike(case, train(World(device), case), train_plainly(case, device))
    assert not warnings_logged()


def test_a_loss_that_is_replaced_after_opening_is_refused():
    case = CASES["language"]
    with open_trainer(CPU, case, model := case.model(), adamw(model)) as trainer:
        model.loss_function = with_loss_function().loss_function
        with pytest.raises(HeadraceError, match="own loss_function"):
            trainer.step(case.batches()[0])
        model.loss_function = ForCausalLMLoss
        model.forward = types.MethodType(own_forward, model)
        with pytest.raises(HeadraceError, match="not transformers' own"):
            trainer.step(case.batches()[0])
        del model.forward
        assert not trainer.step(case.batches()[0]).skipped


def halves(run, output, labels):
    chosen, rejected = output[:, 0].chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean()


def neighbours(run, output, labels):
    return -functional.logsigmoid(output[::2, 0] - output[1::2, 0]).mean()


def contrastive(run, output, labels):
    return (output @ output.T).logsumexp(1).mean() - output.square().sum(1).mean()


def spread(run, output, labels):
    return functional.cross_entropy(output, labels) - 0.1 * output.std(0).mean()


class Centring(Block):
    def forward(self, hidden):
        return super().forward(hidden - hidden.mean(0).detach())


class Dropping(Block):
    def forward(self, hidden):
        return super().forward(functional.dropout(hidden, 0.3, self.training))


class Mixing(Net):
    def forward(self, x):
        return super().forward(x.lerp(x.roll(1, 0), torch.rand(()).item()) if self.training else x)


COUPLED = {
    "halves": Loop(loss=halves),
    "contrastive": Loop(loss=contrastive),
    "spread": Loop(loss=spread),
    "in a block": Loop(functools.partial(Net, Centring)),
    "under dropout": Loop(functools.partial(Net, Dropping), halves),
    "mixup": Loop(Mixing),
}


@pytest.mark.parametrize("name", COUPLED)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_split_that_would_part_coupled_rows_is_refused(device, name, precision):
    loop = replace(COUPLED[name], options={"micro_batch_size": 4, "precision": precision})
    with pytest.raises(HeadraceError, match="micro_batch_size to the batch's size"):
        loop.open(World(device), loop.start())


def test_pairs_that_stay_together_may_be_split_and_dropout_couples_nothing(device, warnings_logged):
    assert_as_plain(device, Loop(loss=neighbours, options={"micro_batch_size": 4}))
    streamed(World(device), Loop(functools.partial(Net, Dropping), options={"micro_batch_size": 3}))
    assert not warnings_logged()
    with pytest.raises(HeadraceError, match="cannot be split"):
        streamed(World(device), Loop(loss=neighbours, options={"micro_batch_size": 3}))


@pytest.mark.parametrize(("name", "options"), [("halves", {}), ("contrastive", {"replicas": 2})], ids=str)
def test_by_default_two_ranks_keep_coupled_rows_together(on_ranks, device, name, options):
    loop = replace(COUPLED[name], options=options)
    for ours in on_ranks(2, device, streamed, loop):
        assert_same(ours, loop.plainly(device))


def test_coupled_rows_are_not_evaluated_in_parts():
    loop = COUPLED["halves"]
    plain, (inputs, labels) = loop.start(), batch_of(0, rows=16)
    wanted = loop.loss(plain, plain.model(inputs), labels).item()
    with loop.open(CPU, loop.start()) as trainer:
        assert trainer.evaluate([batch_of(0)]) > 0
        assert trainer.evaluate([(inputs, labels)]) == pytest.approx(wanted, rel=1e-5)


class Auxiliary(Block):
    def forward(self, hidden):
        output = super().forward(hidden)
        self.aux = output.square().mean()
        return output


def auxiliary(run):
    return sum(block.aux for block in run.model.blocks)


def on_blocks(run):
    return run.model.blocks[0].weight.square().sum()


def on_stem(run):
    return run.model.stem.weight.square().sum()


def on_references(run):
    return sum(weight.square().sum() for weight in run.optimizer.param_groups[0]["params"])


def on_features(run):
    return run.features.square().mean()


def capture_block(run):
    run.model.blocks[1].register_forward_hook(lambda module, args, output: setattr(run, "features", output))


def capture_stem(run):
    run.model.stem.register_forward_hook(lambda module, args, output: setattr(run, "features", output))


def later(term, run, output, labels):
    return functional.cross_entropy(output, labels) + (term(run) if run.step >= 2 else 0)


def fading_in(run, output, labels):
    return functional.cross_entropy(output, labels) + max(run.step - 1, 0) * halves(run, output, labels)


def with_later(term, **changes):
    return Loop(loss=functools.partial(later, term), **changes)


class AuxiliaryLater(Block):
    wanted = False

    def forward(self, hidden):
        output = super().forward(hidden)
        if self.wanted:
            self.aux = output.square().mean()
        return output


def want_auxiliary(run):
    for block in run.model.blocks:
        block.wanted = run.step >= 1


class Rewiring(Net):
    rewired = False

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x / 2 if self.rewired else x)
        return self.head(x)


def rewire(run):
    run.model.rewired = run.step >= 1


LATER = {
    "auxiliary": (with_later(auxiliary, make=functools.partial(Net, Auxiliary)), "hidden state"),
    "set later": (
        with_later(auxiliary, make=functools.partial(Net, AuxiliaryLater), between=want_auxiliary),
        "inside a block",
    ),
    "block's weight": (with_later(on_blocks), "weight_decay"),
    "stem's weight": (with_later(on_stem), "weight_decay"),
    "references": (with_later(on_references), "weight_decay"),
    "block's features": (with_later(on_features, before=capture_block), "inside a block"),
    "stem's features": (with_later(on_features, before=capture_stem), "from the stem"),
    "coupling": (Loop(loss=fading_in, options={"micro_batch_size": 4}), "cannot be split"),
    "between blocks": (Loop(Rewiring, between=rewire), "between blocks"),
}


def refused_at_the_third_step(world, name):
    loop, message = LATER[name]
    with loop.open(world, run := loop.start()) as trainer:
        for run.step in range(2):
            trainer.step(batch_of(run.step))
            loop.between(run)
        run.step = 2
        with pytest.raises(HeadraceError, match=message):
            trainer.step(batch_of(2))
        assert trainer.steps == 2
    return result_of(run)


@pytest.mark.parametrize("name", LATER)
def test_a_later_term_is_refused_before_its_update(device, name):
    assert_same(refused_at_the_third_step(World(device), name), LATER[name][0].plainly(device, steps=2))


@pytest.mark.parametrize("name", ["auxiliary", "block's weight", "coupling"])
def test_and_so_on_two_ranks_which_keep_their_weights(on_ranks, device, name):
    for ours in on_ranks(2, device, refused_at_the_third_step, name):
        assert_same(ours, LATER[name][0].plainly(device, steps=2))


def test_a_later_term_on_the_head_trains(device):
    assert_as_plain(
        device, with_later(lambda run: run.model.head.weight.square().sum(), options={"micro_batch_size": 3})
    )


@pytest.mark.parametrize("counted", [False, True])
def test_a_metric_is_not_weighed_by_the_losss_class_weights(device, counted):
    torch.manual_seed(0)
    model, batches = Net(), [batch_of(step) for step in range(3)]
    inputs, labels = map(torch.cat, zip(*batches, strict=True))
    output, weight, other = model(inputs), torch.tensor([1.0, 10, 0]), torch.tensor([3.0, 1, 2])
    options = {"count": lambda labels: weight[labels].sum()} if counted else {}
    loss = nn.CrossEntropyLoss(weight.to(device))
    with Trainer(model, adamw(model), batches[0], loss=loss, swap="prefetch", device=device.type, **options) as trainer:
        accuracy = trainer.evaluate(batches, lambda output, labels: (output.argmax(1) == labels).float().mean())
        assert accuracy == pytest.approx((output.argmax(1) == labels).float().mean().item())
        weighed = trainer.evaluate(batches, nn.CrossEntropyLoss(other.to(device)))
        assert weighed == pytest.approx(functional.cross_entropy(output, labels, other).item(), rel=1e-5)
        assert trainer.evaluate(batches) == pytest.approx(functional.cross_entropy(output, labels, weight).item(), 1e-5)


def test_a_later_hook_on_the_head_may_look_but_not_change(device):
    case, seen = CASES["language"], []
    with open_trainer(World(device), case, model := case.model(), adamw(model)) as trainer:
        with model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.shape)):
            trainer.step(case.batches()[0])
        assert seen
        for hook in (lambda module, args, output: output / 2, lambda module, args, output: seen.append(output.mul_(2))):
            with model.lm_head.register_forward_hook(hook), pytest.raises(HeadraceError, match="changes values"):
                trainer.step(case.batches()[0])
        with nn.modules.module.register_module_forward_hook(lambda *_: None):
            trainer.step(case.batches()[0])
        assert trainer.steps == 2


def with_noisy_embedding():
    model, source = tiny_model(), torch.Generator().manual_seed(0)

    def add_noise(module, args, output):
        return output + torch.randn(output.shape[-1], generator=source).to(output) / 50 if module.training else output

    model.get_input_embeddings().register_forward_hook(add_noise)
    return model


@pytest.mark.parametrize("swap", ["prefetch", "auto"])
def test_neither_profiling_nor_the_chunks_of_the_loss_advance_an_embeddings_generator(device, swap):
    case = replace(CASES["language"], make=with_noisy_embedding, options={"swap": swap})
    assert_alike(case, train(World(device), case), train_plainly(case, device))
