"""A small reward model or classifier, trained both by Headrace and by plain PyTorch."""

import json
from dataclasses import dataclass, field

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.config import ModelConfig
from framework.model.hf.initialize import random_weights
from framework.model.hf.source import open_model
from tests.support.jobs import VOCABULARY, tiny_model
from tests.support.launching import metrics
from tests.support.lora import with_pefts_lora

LOAD = transformers.AutoModelForSequenceClassification.from_pretrained
CLASSES = ("bad", "fair", "good")
EOS = 2
_BATCH, _LR, _CLIP = 4, 1e-2, 0.25


@dataclass(frozen=True)
class ScoringJob:
    """Three steps, of which the last is short. Every row ends with the EOS, which is the model's pad token too."""

    objective: str
    lora: bool = False
    architecture: str = "llama"
    changes: dict = field(default_factory=dict)
    center: float = 0.1

    @property
    def labels(self):
        return CLASSES if self.objective == "classify" else ("LABEL_0",)

    def rows(self):
        random = np.random.default_rng(0)

        def ids():
            return random.integers(3, VOCABULARY, random.integers(2, 10)).tolist()

        if self.objective == "classify":
            return [{"input_ids": [*ids(), *ids(), EOS], "label": CLASSES[(at + 1) % 3]} for at in range(11)]
        return [{"prompt_ids": ids(), "chosen_ids": [*ids(), EOS], "rejected_ids": [*ids(), EOS]} for _ in range(11)]

    def sequences(self, rows=None):
        rows = rows or self.rows()
        if self.objective == "classify":
            return [row["input_ids"] for row in rows]
        return [row["prompt_ids"] + row[side] for row in rows for side in ("chosen_ids", "rejected_ids")]

    def base(self):
        return tiny_model(self.architecture, **{"pad_token_id": EOS} | self.changes)

    def saved(self, folder):
        """Saves the language model and the rows, and returns the overrides that train from there."""
        self.base().save_pretrained(folder / "base")
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows()))
        words = (
            f"objective={self.objective} model.path={folder}/base output_dir={folder}/run data.shuffle=false "
            f"data.train={folder}/rows.jsonl data.eval={folder}/rows.jsonl train.precision=fp32 train.compile=false "
            f"train.batch_size={_BATCH} train.micro_batch_size=2 train.clip_norm={_CLIP} train.seed=0 swap=prefetch "
            f"optimizer.lr={_LR} optimizer.betas=[0.9,0.95] optimizer.eps=1e-4 optimizer.weight_decay=0.1"
        ).split()
        words.append("train.eval_first=false")
        words += [f"objective.center={self.center}"] if self.objective == "reward" else []
        return words + (["lora.rank=4", "lora.alpha=6"] if self.lora else [])

    def steps(self, packed_by=None):
        """Each step's rows. `packed_by` gives the overrides of a job that packs them."""
        rows = self.rows()
        if packed_by is None:
            return [rows[at : at + _BATCH] for at in range(0, len(rows), _BATCH)]
        job = prepare(compose(packed_by), Target(False, 1, None))
        assert job.batching.documents > 2
        size, batch = job.objective.group_size, job.batching.batch_size
        packed = [[rows[member.number // size] for member in row[::size]] for row in job.rows]
        return [[row for each in packed[at : at + batch] for row in each] for at in range(0, len(packed), batch)]

    def plain_model(self, path):
        """transformers' classifier over the language model at `path`, from the same first values as a run's."""
        model = LOAD(path, num_labels=len(self.labels), dtype=torch.float32)
        skeleton = open_model(ModelConfig(str(path)), torch.float32, self.labels)
        [(_, model.score.weight.data)] = random_weights(skeleton, 0, torch.device("cpu"), ["score.weight"])
        model.config.get_text_config().pad_token_id = None  # so it reads the last token
        if self.lora:
            kinds = torch.nn.Linear | transformers.pytorch_utils.Conv1D
            linear = [name for name, part in model.named_modules() if isinstance(part, kinds) and name != "score"]
            with_pefts_lora(model, 0, target_modules=linear).score.requires_grad_()
        return model

    def judged(self, model, rows):
        """The mean loss and figures of these rows."""
        scores = one_by_one(model, self.sequences(rows))
        if self.objective == "classify":
            labels = torch.tensor([CLASSES.index(row["label"]) for row in rows])
            figures = {"loss": functional.cross_entropy(scores, labels), "accuracy": scores.argmax(1) == labels}
        else:
            chosen, rejected = scores[0::2], scores[1::2]
            loss = -functional.logsigmoid(chosen - rejected) + self.center * (chosen + rejected) ** 2
            figures = {"loss": loss, "accuracy": chosen > rejected, "margin": chosen - rejected}
            figures |= {"chosen_score": chosen, "rejected_score": rejected}
        return {name: values.float().mean() for name, values in figures.items()}

    def train_plainly(self, path, steps=None):
        """One sequence at a time, with no padding. Returns each step's figures, and the trained model."""
        model, lines = self.plain_model(path).train(), []
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1]},
            {"params": [weight for weight in weights if weight.ndim < 2], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, _LR, (0.9, 0.95), 1e-4, 0.1)
        for rows in steps or self.steps():
            figures = self.judged(model, rows)
            figures["loss"].backward()
            figures["grad_norm"] = torch.nn.utils.clip_grad_norm_(weights, _CLIP)
            lines.append({name: value.item() for name, value in figures.items()})
            optimizer.step()
            optimizer.zero_grad()
        return lines, model.eval()

    def assert_matches(self, folder, base="base", steps=None):
        """The run has plain PyTorch's figures, and its exports give that model's scores, alone and in a batch."""
        lines, plain = self.train_plainly(folder / base, steps)
        *found, evaluation = metrics(folder / "run")
        assert len(found) > 1
        for ours, theirs in zip(found, lines, strict=True):
            assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=2e-4, abs=1e-5)
        assert evaluation["eval_loss"] == pytest.approx(self.judged(plain, self.rows())["loss"].item(), rel=2e-4)

        exported, report = LOAD(folder / "run/model", output_loading_info=True)
        assert not any(report.values())
        wanted = one_by_one(plain, self.sequences())
        for model in [exported, *([with_adapter(folder / base, folder / "run/adapter")] if self.lora else [])]:
            assert model.config.id2label == dict(enumerate(self.labels))
            for scores in (one_by_one(model, self.sequences()), in_a_batch(model, self.sequences())):
                torch.testing.assert_close(scores, wanted, rtol=1e-3, atol=2e-4)


def with_adapter(base, adapter):
    """Loads an adapter as the manual says."""
    settings = json.loads((adapter / "classifier_config.json").read_text())
    settings["id2label"] = {int(index): name for index, name in settings["id2label"].items()}
    model = peft.PeftModel.from_pretrained(LOAD(base, **settings), adapter)
    assert isinstance(model, peft.PeftModelForSequenceClassification)
    return model


def one_by_one(model, sequences):
    return torch.cat([model(input_ids=torch.tensor([ids]), use_cache=False).logits for ids in sequences])


def in_a_batch(model, sequences):
    pad = model.config.get_text_config().pad_token_id
    ids = pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True, padding_value=pad)
    mask = pad_sequence([torch.ones(len(ids), dtype=torch.long) for ids in sequences], batch_first=True)
    return model(input_ids=ids, attention_mask=mask, use_cache=False).logits
