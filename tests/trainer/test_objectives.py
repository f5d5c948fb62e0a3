"""The Trainer takes the command line's objectives, and runs forward passes without gradients while it is open."""

import copy
import math

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from framework import DPO, KTO, Distill, HeadraceError, SimPO, Trainer
from framework.model.transforms.lora import first_factor
from tests.support.jobs import tiny_model
from tests.support.preferences import BATCH, CLIP, COUNT, LR, examples, log_prob, other_model, train_plainly

LENGTH = 32


def batch_of(rows, name):
    sides = [(row[0], reply) for row in rows for reply in (row[1:3] if name in ("dpo", "simpo") else row[1:2])]

    def padded(lists, value):
        stacked = pad_sequence([torch.tensor(each) for each in lists], True, value)
        return nn.functional.pad(stacked, (0, LENGTH - stacked.shape[1]), value=value)

    ids = padded([prompt + reply for prompt, reply in sides], 0)
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    batch["labels"] = padded([[-100] * len(prompt) + reply for prompt, reply in sides], -100)
    return batch | ({"desirable": torch.tensor([row[3] for row in rows])} if name == "kto" else {})


def batches_of(name):
    return [batch_of(examples()[at : at + BATCH], name) for at in range(0, COUNT, BATCH)]


def with_adapters(model):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear"))
    for name, weight in model.base_model.model.named_parameters():
        if "lora_A" in name:
            weight.data = first_factor(name, weight.shape, 0)
    return model


def opened(model, example, device, **options):
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], LR, eps=1e-4, weight_decay=0
    )
    options = {"clip_norm": CLIP, "swap": "prefetch", "compile": False, "micro_batch_size": 3} | options
    return Trainer(model, optimizer, example, device=device.type, share_gpu=True, **options)


def train(world, name, lora):
    objective = {"dpo": DPO(0.3), "kto": KTO(0.3), "simpo": SimPO(0.3), "distill": Distill(other_model())}[name]
    model, batches = with_adapters(tiny_model()) if lora else tiny_model(), batches_of(name)
    with opened(model, batches[0], world.device, objective=objective) as trainer:
        if name in ("dpo", "kto") and not lora:
            batches = [trainer.with_reference(batch) for batch in batches]
        lines = [vars(trainer.step(batch)) | trainer.figures for batch in batches]
        evaluation = {"eval_loss": trainer.evaluate(batches)}
        return [*lines, evaluation | {f"eval_{key}": value for key, value in trainer.figures.items()}]


@pytest.mark.parametrize(
    ("name", "lora", "ranks"),
    [
        ("dpo", False, 1),
        ("dpo", True, 1),
        ("kto", False, 2),
        ("kto", True, 1),
        ("simpo", False, 1),
        ("distill", False, 1),
    ],
)
def test_each_objective_equals_plain_pytorch(on_ranks, device, name, lora, ranks):
    wanted = train_plainly(
        name, {} if name == "distill" else {"beta": 0.3}, lora, other_model() if name == "distill" else None
    )
    for lines in on_ranks(ranks, device, train, name, lora):
        for ours, theirs in zip(lines, wanted, strict=True):
            assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=2e-4, abs=2e-5)


def test_a_reference_is_asked_for_and_never_taken_from_trained_weights(device):
    first, second, _ = batches_of("dpo")
    with opened(tiny_model(), first, device, objective=DPO()) as trainer:
        with pytest.raises(HeadraceError, match="with_reference"):
            trainer.step(first)
        with pytest.raises(HeadraceError, match="alternate chosen and rejected"):
            trainer.step({key: value[:3] for key, value in first.items()})
        trainer.step(trainer.with_reference(first))
        with pytest.raises(HeadraceError, match="no longer the reference"):
            trainer.with_reference(second)


def test_adapters_that_do_not_start_at_zero_are_part_of_the_reference(device):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights="pissa")
    first, *_ = batches_of("dpo")
    with opened(peft.get_peft_model(tiny_model(), config), first, device, objective=DPO()) as trainer:
        with pytest.raises(HeadraceError, match="with_reference"):
            trainer.step(first)
        assert trainer.step(trainer.with_reference(first)).loss == pytest.approx(math.log(2))


def test_a_language_model_predicts_with_its_current_weights(device):
    model, (first, second, _) = tiny_model(), batches_of("sft")
    with opened(model, first, device) as trainer:
        trainer.step(first)
        logits, log_probs = trainer.predict({"input_ids": second["input_ids"][:, :9]}), trainer.log_probs(second)
    torch.testing.assert_close(logits, model.cpu()(second["input_ids"][:, :9]).logits, rtol=1e-4, atol=1e-5)
    wanted = [log_prob(model, *row[:2]).item() for row in examples()[BATCH : 2 * BATCH]]
    assert log_probs.tolist() == pytest.approx(wanted, rel=1e-5)


def test_any_module_predicts_and_training_goes_on_as_without(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2)) for _ in range(3)))
    batch, losses = (torch.randn(5, 8), torch.randn(5, 8)), []
    for predicts in (False, True):
        own = copy.deepcopy(model)
        with opened(own, batch, device, loss=nn.functional.mse_loss) as trainer:
            trainer.step(batch)
            if predicts:
                output = trainer.predict(batch)
                with trainer.weights():
                    torch.testing.assert_close(output, copy.deepcopy(own).eval()(batch[0]), rtol=1e-4, atol=1e-5)
            losses.append(trainer.step(batch).loss)
    assert losses[0] == losses[1]
