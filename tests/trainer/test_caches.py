"""A transformers model builds a cache by default, which training has no use for."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from framework import HeadraceError, Trainer
from tests.support.jobs import tiny_model

IDS = torch.arange(3, 35).view(4, 8)


class Wrapper(nn.Module):
    def __init__(self, inner, **inputs):
        super().__init__()
        self.inner, self.config, self.inputs = inner, inner.config, inputs

    def forward(self, ids):
        return self.inner(ids, **self.inputs).logits


def loss(logits, labels):
    return functional.cross_entropy(logits.transpose(1, 2), labels)


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM"))


def opened(model, batch, **options):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    return Trainer(model, optimizer, batch, swap="prefetch", device="cpu", micro_batch_size=2, **options)


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["plain", "peft"])
def test_a_model_within_the_users_own_module_trains_and_keeps_its_setting(adapt):
    model = Wrapper(adapt(tiny_model())).train()
    wanted = loss(model(IDS), IDS).item()
    with opened(model, (IDS, IDS), loss=loss) as trainer:
        assert trainer.step((IDS, IDS)).loss == pytest.approx(wanted, rel=1e-5)
        assert model.config.use_cache


@pytest.mark.parametrize("more", [{}, {"position_ids": torch.arange(8).repeat(4, 1)}], ids=["in chunks", "own loss"])
def test_a_batch_that_asks_for_a_cache_trains(more):
    model, batch = tiny_model().train(), {"input_ids": IDS, "labels": IDS, "use_cache": True} | more
    wanted = model(**batch).loss.item()
    with opened(model, batch) as trainer:
        assert trainer.step(batch).loss == pytest.approx(wanted, rel=1e-5)


def test_a_forward_that_insists_on_a_cache_is_told_the_remedy():
    with pytest.raises(HeadraceError, match="call the model with use_cache=False"):
        opened(Wrapper(tiny_model(), use_cache=True), (IDS, IDS), loss=loss)
