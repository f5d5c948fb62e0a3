"""DPO and KTO take the steps that TRL's own trainers take, from the same file of text."""

import json

import pytest
import torch
import transformers

from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from tests.support.jobs import tiny_model
from tests.support.launching import metrics, run_here

pytestmark = pytest.mark.slow

THINGS = "wheel weir sluice pond mill race gate dam stone flume leat pit".split()  # noqa: SIM905
PAIRS = [{"prompt": f"What is a {it}?", "chosen": f" A {it} is wet.", "rejected": f" No {it}!"} for it in THINGS]
VERDICTS = [{"prompt": row["prompt"], "completion": row["chosen"], "label": at % 3 > 0} for at, row in enumerate(PAIRS)]
CASES = {
    "sigmoid": ("dpo", "", {}),
    "ipo": ("dpo", "objective.loss=ipo", {"loss_type": ["ipo"]}),
    "hinge": ("dpo", "objective.loss=hinge", {"loss_type": ["hinge"]}),
    "with_sft": ("dpo", "objective.sft_weight=0.5", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    "kto": ("kto", "objective.undesirable_weight=1.5", {"undesirable_weight": 1.5}),
}


@pytest.mark.parametrize("case", CASES)
def test_three_steps_have_trls_losses_and_norms(tmp_path, case):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    (name, ours, theirs), tokenizer = CASES[case], byte_tokenizer()
    data = datasets.Dataset.from_list(VERDICTS if name == "kto" else PAIRS)
    rows = data.shuffle(seed=42) if name == "kto" else data  # as its trainer does once, with its default seed
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    words = (
        f"model.path={tmp_path}/base data.train={tmp_path}/rows.jsonl data.shuffle=false output_dir={tmp_path}/run "
        f"objective={name} objective.beta=0.3 train.batch_size=4 train.micro_batch_size=3 swap=prefetch {ours} "
        "optimizer.lr=1e-2 optimizer.eps=1e-4 optimizer.weight_decay=0"
    )
    lines = metrics(run_here(words.split()))

    config, trainer = (getattr(trl, f"{name.upper()}{part}") for part in ("Config", "Trainer"))
    settings = config(
        output_dir=tmp_path / "trl",
        beta=0.3,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        learning_rate=1e-2,
        adam_epsilon=1e-4,
        lr_scheduler_type="constant",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        **theirs,
    )
    model, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32) for _ in range(2)
    )
    trained = trainer(model, reference, settings, train_dataset=data, processing_class=tokenizer)
    trained.train()
    wanted = [line for line in trained.state.log_history if "grad_norm" in line]
    assert name != "kto" or max(line["kl"] for line in wanted) > 0.1
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in lines] == pytest.approx([line[key] for line in wanted], rel=2e-4)
