"""Objectives over pairs whose prompts have images, against plain transformers on one sequence at a time."""

import copy
import json

import pytest
import torch
from torch.nn.functional import logsigmoid

from framework.errors import HeadraceError
from framework.job.base_model import open_base
from framework.job.compose import compose
from framework.job.prepare import corpus_for
from framework.optim.adamw import AdamWConfig
from tests.model.images.test_training import CPU, LORA, TOLERANCE, Case, mean_loss
from tests.support.jobs import plain_optimizers
from tests.support.launching import metrics, run_here, run_on
from tests.support.processors import own_inputs, toy_processor, write_image_rows


def write_pairs(folder):
    """Returns the file of four pairs, and one with each pair's two whole chats."""
    rows = [json.loads(line) for line in write_image_rows(folder, (2, 0, 1, 1)).read_text().splitlines()]
    rejected = {"role": "assistant", "content": [{"type": "text", "text": "No idea."}]}
    pairs, chats = [], []
    for row in rows:
        request, chosen = row["messages"]
        pairs.append({"prompt": [request], "chosen": [chosen], "rejected": [rejected], "images": row["images"]})
        chats += [row, row | {"messages": [request, rejected]}]
    for name, lines in (("pairs.jsonl", pairs), ("chats.jsonl", chats)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "pairs.jsonl", folder / "chats.jsonl"


def pair_loss(name, model, reference, pair):
    means = torch.stack([-mean_loss(model, [row]) for row in pair])
    if name == "orpo":
        odds = means - torch.log1p(-means.exp())
        return -means[0] - 0.5 * logsigmoid(odds[0] - odds[1])
    if name == "simpo":
        return -logsigmoid(0.5 * (means[0] - means[1]) - 0.5)
    counts = torch.stack([(row["labels"] != -100).sum() for row in pair])
    gains = counts * (means + torch.stack([mean_loss(reference, [row]) for row in pair]))
    return -logsigmoid(0.5 * (gains[0] - gains[1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case", "ranks"),
    [
        ("dpo", Case("qwen2_5_vl", "model.train_vision=projector"), 1),
        ("dpo", Case("gemma3", f"{LORA} lora.vision=true"), 2),
        ("dpo", Case("mllama", LORA), 1),
        ("orpo", Case("idefics3", "data.pack=true data.seq_len=900"), 1),
        ("simpo", Case("llava", "model.train_vision=all"), 2),
    ],
)
def test_pairs_with_images_train_as_in_plain_transformers(on_ranks, tmp_path, name, case, ranks):
    pairs, chats = write_pairs(tmp_path / "pairs")
    keys = [f"objective={name}", "objective.beta=0.5", *["objective.gamma=0.5"] * (name == "simpo")]
    words = case.words(tmp_path, *keys, f"data.train={pairs}", "data.eval=null", "train.batch_size=4", "train.steps=3")
    on_ranks(ranks, CPU, run_on, words)

    rows = [dict(own_inputs(toy_processor(case.family), chats, [number])) for number in range(8)]
    for inputs, row in zip(rows, corpus_for(open_base(compose(words), torch.float32)).train, strict=True):
        inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
        inputs["labels"][0, : len(row.labels)] = torch.tensor(row.labels)
    model, figures = case.plain_model(tmp_path), []
    reference = copy.deepcopy(model).requires_grad_(False)
    (optimizer,) = plain_optimizers(model, AdamWConfig(lr=1e-3, betas=[0.9, 0.95], eps=1e-4, weight_decay=0.1))
    for _ in range(3):
        loss = torch.stack([pair_loss(name, model, reference, rows[at : at + 2]) for at in range(0, 8, 2)]).mean()
        loss.backward()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        optimizer.zero_grad()
    found = [line[key] for line in metrics(tmp_path / "run") for key in ("loss", "grad_norm")]
    assert found == pytest.approx(figures, rel=TOLERANCE)


@pytest.mark.parametrize("keys", ["objective=dpo objective.reference=other", "objective=reward"])
def test_another_reference_and_a_score_head_are_refused(tmp_path, keys):
    pairs, _ = write_pairs(tmp_path / "pairs")
    with pytest.raises(HeadraceError, match=r"has images, which objective(\.reference|=reward) does not take"):
        run_here(Case("gemma3", keys).words(tmp_path, f"data.train={pairs}", "data.eval=null"))
