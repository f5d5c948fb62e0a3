"""Compares a run over frozen weights with plain PyTorch and peft."""

import peft
import pytest
import torch
import transformers

from framework.model.transforms.lora import first_factor
from tests.support.jobs import train_plainly
from tests.support.launching import metrics

LOAD = transformers.AutoModelForCausalLM.from_pretrained


def with_pefts_lora(model, seed, **options):
    """peft's own LoRA of rank 4 and alpha 6, from the same first values as a run's."""
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=4, lora_alpha=6, **options), model)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.data = first_factor(name, weight.shape, seed)
    return model


def assert_run_matches(plain_job, run, tolerance, more_exports=()):
    """The run has the plain job's figures, and its `model/` and any other loaded exports give that job's logits."""
    plain = train_plainly(plain_job)
    *steps, evaluation = metrics(run)
    assert [step["loss"] for step in steps] == pytest.approx(plain.losses, rel=tolerance)
    assert [step["grad_norm"] for step in steps] == pytest.approx(plain.norms, rel=tolerance)
    assert evaluation["eval_loss"] == pytest.approx(plain.eval_loss, rel=tolerance)

    ids, reference = torch.arange(3, 20)[None], plain_job.model().eval()
    before = reference(ids).logits
    reference.load_state_dict(plain.weights, strict=False)
    wanted = reference(ids).logits
    merged, report = LOAD(run / "model", output_loading_info=True)
    assert not any(report.values())
    for model in (merged, *more_exports):
        assert (model(ids).logits - wanted).norm() < 1e-3 * (wanted - before).norm()
