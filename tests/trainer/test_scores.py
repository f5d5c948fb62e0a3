"""Reward models and classifiers train in the Trainer as transformers' own modules do in plain PyTorch."""

import peft
import pytest
import torch
import transformers
from torch.nn import functional

from framework import Classify, HeadraceError, Reward, Trainer
from tests.support.jobs import VOCABULARY, tiny_config, tiny_model

CLIP, CENTER, PAD = 0.3, 0.05, 0
CPU = torch.device("cpu")


def scorer(name, lora=False, architecture="llama", **changes):
    torch.manual_seed(0)
    settings = {"num_labels": 1 if name == "reward" else 3, "pad_token_id": PAD} | changes
    model = transformers.AutoModelForSequenceClassification.from_config(tiny_config(architecture, **settings))
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return (peft.get_peft_model(model, adapters) if lora else model).train()


def batches_of(name, side="right"):
    """The last has more rows than the first, and longer ones."""
    random, batches = torch.Generator().manual_seed(1), []
    for rows, length in ((6, 12), (4, 9), (10, 20)):
        mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=random)
        mask = mask if side == "right" else mask.flip(1)
        ids = torch.randint(3, VOCABULARY, (rows, length), generator=random).where(mask, PAD)
        labels = {"labels": torch.randint(3, (rows,), generator=random)} if name == "classify" else {}
        batches.append({"input_ids": ids, "attention_mask": mask.long(), **labels})
    return batches


def adamw(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-2, eps=1e-4)


def opened(model, name, example, device=CPU, **options):
    options = {"clip_norm": CLIP, "swap": "prefetch", "compile": False, "micro_batch_size": 2} | options
    objective = Reward(CENTER) if name == "reward" else Classify()
    return Trainer(model, adamw(model), example, objective=objective, device=device.type, share_gpu=True, **options)


def judged(model, batch):
    """Gives the loss and the accuracy."""
    output = model(**batch)
    if "labels" in batch:
        return output.loss, (output.logits.argmax(1) == batch["labels"]).float().mean()
    chosen, rejected = output.logits.view(-1, 2).T
    losses = -functional.logsigmoid(chosen - rejected) + CENTER * (chosen + rejected).square()
    return losses.mean(), (chosen > rejected).float().mean()


def train_plainly(name, lora, side):
    model, batches, figures = scorer(name, lora), batches_of(name, side), []
    optimizer = adamw(model)
    for batch in batches:
        loss, accuracy = judged(model, batch)
        loss.backward()
        figures += [loss.item(), accuracy.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item()]
        optimizer.step()
        optimizer.zero_grad()
    figures += [each.item() for each in judged(model, batches[0])]
    return figures + model(**batches[1]).logits.flatten().tolist()


def train(world, name, lora, side, replicas=1, **options):
    batches, figures = batches_of(name, side), []
    with opened(scorer(name, lora), name, batches[0], world.device, replicas=replicas, **options) as trainer:
        for batch in batches:
            step = trainer.step(batch)
            figures += [step.loss, trainer.figures["accuracy"], step.grad_norm]
        figures += [trainer.evaluate(batches[:1]), trainer.figures["accuracy"]]
        return figures + trainer.predict(batches[1]).flatten().tolist()


@pytest.mark.parametrize(
    ("name", "lora", "side", "ranks", "replicas"),
    [
        ("reward", False, "right", 1, 1),
        ("reward", True, "left", 2, 1),
        ("classify", True, "right", 1, 1),
        ("classify", False, "left", 2, 2),
    ],
)
def test_it_equals_plain_pytorch(on_ranks, device, name, lora, side, ranks, replicas):
    wanted = train_plainly(name, lora, side)
    for figures in on_ranks(ranks, device, train, name, lora, side, replicas):
        assert figures == pytest.approx(wanted, rel=2e-4, abs=2e-5)


def test_a_model_with_a_hook_in_a_block_is_tried_and_trained(warnings_logged):
    ours, theirs, (batch, *_) = scorer("reward"), scorer("reward"), batches_of("reward")
    for model in (ours, theirs):
        model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 3)
    with opened(ours, "reward", batch) as trainer:
        assert trainer.step(batch).loss == pytest.approx(judged(theirs, batch)[0].item(), rel=1e-5)
    assert warnings_logged() == []


@pytest.mark.parametrize("lora", [False, True])
def test_the_export_gives_the_trained_scores(tmp_path, lora):
    batch, *_ = batches_of("reward")
    with opened(scorer("reward", lora), "reward", batch) as trainer:
        trainer.step(batch)
        scores = trainer.predict(batch)
        trainer.export(tmp_path / "model", merge=lora)
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(exported(**batch).logits, scores, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "name", "cause"),
    [
        (tiny_model, "reward", "AutoModelForSequenceClassification, which LlamaForCausalLM is not"),
        (lambda: scorer("reward", architecture="roberta"), "reward", "needs a decoder"),
        (lambda: scorer("classify"), "reward", "num_labels = 1, and not 3"),
        (lambda: scorer("reward"), "classify", "num_labels above 1"),
        (lambda: scorer("reward", pad_token_id=None), "reward", "pad_token_id"),
    ],
)
def test_a_model_that_does_not_suit_is_refused(make, name, cause):
    with pytest.raises(HeadraceError, match=cause):
        opened(make(), name, batches_of(name)[0])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("reward", lambda batch: {key: value[:3] for key, value in batch.items()}, "alternate chosen and rejected"),
        ("reward", lambda batch: batch | {"labels": torch.zeros(6).long()}, "has no labels"),
        ("reward", lambda batch: batch | {"attention_mask": torch.ones(6, 12).long()}, "transformers would score it"),
        ("reward", lambda batch: batch | {"attention_mask": torch.zeros(6, 12).long()}, "needs a token"),
        ("reward", lambda batch: batch | {"margin": torch.zeros(6)}, "must be a dict of"),
        ("classify", lambda batch: batch | {"labels": torch.full((6,), 3)}, "from 0 to 2"),
        ("classify", lambda batch: batch | {"labels": torch.zeros(6)}, "a class for each row"),
        ("classify", lambda batch: batch | {"labels": batch["input_ids"]}, "a class for each row"),
    ],
)
def test_a_batch_that_does_not_suit_is_refused_and_costs_nothing(name, change, cause):
    batch, *_ = batches_of(name)
    with opened(scorer(name), name, batch) as trainer:
        with pytest.raises(HeadraceError, match=cause):
            trainer.step(change(batch))
        with pytest.raises(HeadraceError, match="Only a causal language model"):
            trainer.log_probs(batch)
        assert trainer.step(batch).loss == pytest.approx(judged(scorer(name), batch)[0].item(), rel=1e-5)


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiled_in_bf16(where):
    batch, *_ = batches_of("classify")
    with opened(scorer("classify"), "classify", batch, torch.device(where), compile=True, precision="bf16") as trainer:
        step = trainer.step(batch)
    loss, _, norm, *_ = train_plainly("classify", False, "right")
    assert (step.loss, step.grad_norm) == pytest.approx((loss, norm), rel=2e-2)
