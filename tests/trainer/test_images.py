"""The Trainer on inputs whose first dimension is not rows."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from framework import DPO, HeadraceError, Trainer
from framework.ops.device import without_tf32
from tests.support.processors import own_inputs, toy_processor, write_image_rows
from tests.support.vision import vision_model
from tests.trainer.loops import CPU, Net, adamw, assert_same

slow = pytest.mark.slow


def batches_for(family, folder, side="right"):
    """The second has no image, and the third has as many as rows, and more pixels in a row than the example."""
    path, processor = write_image_rows(folder, (0, 1, 1, 0, 3, 0)), toy_processor(family)
    batches = [dict(own_inputs(processor, path, numbers)) for numbers in ([1, 0, 2], [0, 3], [5, 4, 3])]
    for batch in batches:
        real = batch["attention_mask"].bool()
        batch["labels"] = batch["input_ids"].masked_fill(
            ~real | (real.cumsum(1) <= real.sum(1, keepdim=True) - 10), -100
        )
        if side == "left":
            for key in batch.keys() & {"input_ids", "labels", "attention_mask", "mm_token_type_ids"}:
                batch[key] = torch.stack([row.roll(int(n)) for row, n in zip(batch[key], (~real).sum(1), strict=True)])
    return batches


def model_of(family, lora):
    model = vision_model(family).train()
    if not lora:
        return model
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False))


def plainly(model, batches, loss_of, device="cpu"):
    optimizer, losses = adamw(model.to(device)), []
    for batch in batches:
        with without_tf32():
            loss = loss_of(model, {key: value.to(device) for key, value in batch.items()})
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model.state_dict()


def streamed(world, family, lora, batches):
    model = model_of(family, lora)
    options = {"device": world.device.type, "share_gpu": True, "micro_batch_size": 2, "compile": False}
    with Trainer(model, adamw(model), batches[0], **options) as trainer:
        losses = [trainer.step(batch).loss for batch in batches]
        logits = trainer.predict(batches[0])
    return losses, model.state_dict(), logits


@pytest.mark.parametrize(
    ("family", "lora", "ranks", "side"),
    [
        ("qwen2_5_vl", False, 1, "right"),
        pytest.param("qwen2_5_vl", True, 2, "left", marks=slow),
        *(pytest.param(family, False, 2, "right", marks=slow) for family in ("qwen3_5", "gemma3", "gemma4", "llava")),
    ],
)
def test_a_vision_language_model_trains_in_micro_batches(on_ranks, tmp_path, family, lora, ranks, side):
    batches = batches_for(family, tmp_path, side)
    losses, state, logits = on_ranks(ranks, CPU.device, streamed, family, lora, batches)[0]
    model = model_of(family, lora)
    assert_same((losses, state), plainly(model, batches, lambda model, batch: model(**batch).loss))
    real = batches[0]["attention_mask"].bool()
    torch.testing.assert_close(logits[real], model.eval()(**batches[0]).logits[real], rtol=0, atol=2e-4)


def test_images_that_do_not_match_their_tokens_are_refused_and_so_are_those_of_an_objective(tmp_path):
    model, (batch, *_) = vision_model("qwen2_5_vl"), batches_for("qwen2_5_vl", tmp_path)
    with pytest.raises(HeadraceError, match="has images, which the objective DPO does not take"):
        Trainer(model, adamw(model), batch, objective=DPO(), device="cpu")
    with Trainer(model, adamw(model), batch, device="cpu") as trainer:
        with pytest.raises(HeadraceError, match="has 1 images, but its input_ids have 2 runs"):
            trainer.step(batch | {"image_grid_thw": batch["image_grid_thw"][:1]})
        with pytest.raises(HeadraceError, match="pixel_values has 7 entries"):
            trainer.step(batch | {"pixel_values": batch["pixel_values"][:7]})
        assert not trainer.step(batch).skipped


def test_an_export_takes_the_processor(tmp_path):
    model, (batch, *_) = vision_model("llava"), batches_for("llava", tmp_path)
    with Trainer(model, adamw(model), batch, device="cpu") as trainer:
        trainer.step(batch)
        trainer.export(tmp_path / "export", tokenizer=toy_processor("llava"))
    inputs = own_inputs(
        transformers.AutoProcessor.from_pretrained(tmp_path / "export"), tmp_path / "rows.jsonl", [1, 0, 2]
    )
    exported = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "export")
    assert_same(exported(**inputs).logits, model(**batch).logits)


class Bags(Net):
    """Each row is the sum of some items."""

    def forward(self, items, counts):
        return super().forward(torch.stack([bag.sum(0) for bag in items.split(counts.tolist())]))


def bags(*counts):
    source = torch.Generator().manual_seed(sum(counts))
    items, labels = torch.randn(sum(counts), 4, generator=source), torch.randint(3, (len(counts),), generator=source)
    return {"items": items, "counts": torch.tensor(counts), "labels": labels}


def with_bags(world, batches):
    torch.manual_seed(0)
    model = Bags()
    with Trainer(model, adamw(model), batches[0], loss=functional.cross_entropy, device="cpu") as trainer:
        losses = [trainer.step(batch).loss for batch in batches]
        return losses, trainer.state_dict(), trainer.evaluate([bags(1, 0, 3, 0, 1, 1)])


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_any_module_takes_a_batch_that_is_not_by_rows_whole(on_ranks, ranks):
    batches = [bags(2, 3, 1), bags(0, 2, 0, 2), bags(9, 4)]  # the second has as many items as rows

    def loss_of(model, batch):
        return functional.cross_entropy(model(batch["items"], batch["counts"]), batch["labels"])

    ours = on_ranks(ranks, CPU.device, with_bags, batches)[0]
    torch.manual_seed(0)
    model = Bags()
    assert_same(ours, (*plainly(model, batches, loss_of), loss_of(model, bags(1, 0, 3, 0, 1, 1)).item()))


def test_such_a_batch_is_refused_if_a_split_was_asked_for_or_the_example_was_by_rows():
    model, options = Bags(), {"loss": nn.CrossEntropyLoss(), "device": "cpu"}
    with pytest.raises(HeadraceError, match="cannot be split, since not all of its tensors begin with its rows"):
        Trainer(model, adamw(model), bags(2, 3), micro_batch_size=1, **options)
    with Trainer(model, adamw(model), bags(1, 1), **options) as trainer:
        assert not trainer.step(bags(0, 2)).skipped
        with pytest.raises(HeadraceError, match="must all begin with its rows"):
            trainer.step(bags(2, 3))
