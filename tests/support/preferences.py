"""Rows for each objective, and its loss in plain PyTorch, one sequence at a time."""

import copy
import json

import numpy as np
import torch
from torch.nn.functional import cross_entropy, kl_div, logsigmoid

from tests.support.jobs import VOCABULARY, tiny_model
from tests.support.lora import with_pefts_lora

BATCH, STEPS, LR, CLIP = 4, 3, 1e-2, 0.5
COUNT = BATCH * STEPS


def examples():
    """Each has a prompt, a chosen and a rejected reply, and a verdict on the first."""
    random = np.random.default_rng(0)

    def tokens(least, most):
        return random.integers(3, VOCABULARY, random.integers(least, most)).tolist()

    return [(tokens(2, 9), tokens(1, 9), tokens(1, 9), bool(at % 3)) for at in range(COUNT)]


def write_examples(path, name):
    def row(prompt, chosen, rejected, verdict):
        if name not in ("kto", "distill"):
            return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        plain = {"input_ids": prompt + chosen, "labels": [-100] * len(prompt) + chosen}
        return plain | ({"label": verdict} if name == "kto" else {})

    path.write_text("".join(json.dumps(row(*example)) + "\n" for example in examples()))


def other_model(**changes):
    """Of another depth and width than the one that is trained, and far from uniform."""
    return tiny_model(**{"hidden_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2} | changes).eval()


def logits(model, prompt, reply):
    return model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]


def log_prob(model, prompt, reply):
    return -cross_entropy(logits(model, prompt, reply), torch.tensor(reply), reduction="sum")


def pair_loss(name, model, reference, batch, beta, loss="sigmoid", label_smoothing=0, sft_weight=0, gamma=0.5):
    losses, margins, chosen_sum = [], [], 0
    for prompt, chosen, rejected, _ in batch:
        good, bad = log_prob(model, prompt, chosen), log_prob(model, prompt, rejected)
        chosen_sum += good
        if name == "orpo":
            odds = [(each / len(reply)).exp() for each, reply in ((good, chosen), (bad, rejected))]
            odds = [chance / (1 - chance) for chance in odds]
            losses.append(-good / len(chosen) - beta * logsigmoid((odds[0] / odds[1]).log()))
            margins.append(beta * (good / len(chosen) - bad / len(rejected)))
            continue
        if name == "simpo":
            margins.append(beta * (good / len(chosen) - bad / len(rejected)))
        else:
            good, bad = good - log_prob(reference, prompt, chosen), bad - log_prob(reference, prompt, rejected)
            margins.append(beta * (good - bad))
        margin = margins[-1] - gamma * (name == "simpo")
        if loss == "ipo":
            losses.append((good / len(chosen) - bad / len(rejected) - 1 / (2 * beta)) ** 2)
        elif loss == "hinge":
            losses.append((1 - margin).relu())
        else:
            losses.append(-(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin))
    sft = -chosen_sum / sum(len(chosen) for _, chosen, *_ in batch)
    return torch.stack(losses).mean() + sft_weight * sft, {"margin": torch.stack(margins).mean().item()}


def kto_loss(model, reference, batch, beta, desirable_weight=1, undesirable_weight=1):
    def log_ratio(prompt, reply):
        return log_prob(model, prompt, reply) - log_prob(reference, prompt, reply)

    with torch.no_grad():
        kl = torch.stack([log_ratio(row[0], batch[at - 1][1]) for at, row in enumerate(batch)]).mean().clamp(min=0)
    losses = []
    for prompt, reply, _, verdict in batch:
        gain = beta * (log_ratio(prompt, reply) - kl)
        losses.append(desirable_weight * (1 - gain.sigmoid()) if verdict else undesirable_weight * gain.sigmoid())
    return torch.stack(losses).mean(), {"kl": kl.item()}


def distillation_loss(model, teacher, batch, temperature=1, sft_weight=0):
    ours, theirs = (torch.cat([logits(each, *row[:2]) for row in batch]) for each in (model, teacher))
    softened = [(each[:, :VOCABULARY] / temperature).log_softmax(1) for each in (ours, theirs)]
    targets = torch.tensor([token for row in batch for token in row[1]])
    divergence = kl_div(*softened, reduction="batchmean", log_target=True)
    return temperature**2 * divergence + sft_weight * cross_entropy(ours, targets), {}


def train_plainly(name, keys, lora=False, other=None):
    """Returns each step's loss, gradient norm and figures, and then those of an evaluation on all the rows."""
    model = tiny_model()
    other = (other or copy.deepcopy(model)).requires_grad_(False)
    if lora:
        model = with_pefts_lora(model, seed=0, target_modules="all-linear")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LR, eps=1e-4, weight_decay=0)

    def loss_of(batch):
        if name == "distill":
            return distillation_loss(model, other, batch, **keys)
        return kto_loss(model, other, batch, **keys) if name == "kto" else pair_loss(name, model, other, batch, **keys)

    lines, batches = [], [examples()[at : at + BATCH] for at in range(0, COUNT, BATCH)]
    for batch in batches:
        loss, figures = loss_of(batch)
        loss.backward()
        lines.append({"loss": loss.item(), "grad_norm": torch.nn.utils.clip_grad_norm_(weights, CLIP).item()} | figures)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        results = [loss_of(batch) for batch in batches]
    sizes = [sum(len(row[1]) for row in batch) if name == "distill" else 1 for batch in batches]
    evaluation = {"eval_loss": np.average([loss.item() for loss, _ in results], weights=sizes)}
    return [*lines, evaluation | {f"eval_{key}": np.mean([each[key] for _, each in results]) for key in results[0][1]}]


def job_words(folder, name, keys, *more):
    """Saves the model and the rows, and returns the overrides of the same training."""
    tiny_model().save_pretrained(folder / "base")
    write_examples(folder / "rows.jsonl", name)
    words = (
        f"model.path={folder}/base data.train={folder}/rows.jsonl data.eval={folder}/rows.jsonl data.shuffle=false "
        f"output_dir={folder}/run train.precision=fp32 train.compile=false train.batch_size={BATCH} swap=prefetch "
        f"train.micro_batch_size=1 train.clip_norm={CLIP} optimizer.lr={LR} optimizer.eps=1e-4 optimizer.weight_decay=0"
    )
    own = [f"objective.{key}={value}" for key, value in keys.items()]
    return [*words.split(), "train.eval_first=false", *([f"objective={name}"] if name else []), *own, *more]
