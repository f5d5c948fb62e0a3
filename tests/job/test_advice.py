import pytest

from framework.job.compose import CONFIGS, choices_of, known_keys
from framework.job.wording.advice import advice_on

KNOWN = [*known_keys(), *choices_of([CONFIGS])]


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("learning_rate", "optimizer.lr"),
        ("train.learning_rate", "optimizer.lr"),
        ("learning-rate", "optimizer.lr"),
        ("lerning_rate", "optimizer.lr"),
        ("train.lr", "optimizer.lr"),
        ("wandb.project", "report.project"),
        ("wandb.name", "report.name"),
        ("lora.r", "lora.rank"),
        ("lora.target_modules", "lora.targets"),
        ("model.name", "model.path"),
        ("trainer.max_steps", "train.steps"),
        ("data.max_length", "data.seq_len"),
        ("gradient_accumulation_steps", "train.batch_size"),
        ("batch_size", "train.batch_size"),
        ("epoch", "train.epochs"),
        ("train_steps", "train.steps"),
        ("training.epochs", "train.epochs"),
        ("train.warmup_steps", "lr_schedule.warmup_steps"),
        ("eval.steps", "train.eval_every"),
        ("outputdir", "output_dir"),
        ("lr_scheduler", "lr_schedule"),
    ],
)
def test_the_key_that_was_meant_is_suggested(key, meant):
    assert advice_on(key, KNOWN).startswith(f"Did you mean {meant}?")


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("gradient_accumulation_steps", "per-device batch x accumulation steps x GPUs"),
        ("train.gradient_checkpointing", "plans what to recompute"),
        ("fsdp_config", "streams layers"),
        ("logging.steps", "Every step is written"),
        ("neftune_noise_alpha", "no NEFTune"),
        ("train", "a section, with the keys train.steps, train.epochs"),
    ],
)
def test_a_key_with_no_plain_counterpart_is_explained(key, words):
    assert words in advice_on(key, KNOWN)


@pytest.mark.parametrize(
    "key", ["colour", "train.verbose", "experiment.name", "sampling.temperature", "data.top_k", ""]
)
def test_no_far_key_is_suggested(key):
    assert advice_on(key, KNOWN) == "`headrace keys` lists the keys."
