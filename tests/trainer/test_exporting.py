"""`Trainer.export`: adapters, merged models, cards, and replacing an earlier export."""

import ctypes
import errno
import os
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml

from framework import HeadraceError, Trainer
from framework.checkpoint import replacing
from framework.checkpoint.offline import export_checkpoint
from framework.distributed.world import World
from tests.support.jobs import tiny_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CPU = World(torch.device("cpu"))
IDS = torch.arange(3, 35).view(4, 8)
BATCH = {"input_ids": IDS, "labels": IDS}
TIED = {"tie_word_embeddings": True}
LORA = {
    "plain": ({}, {}),
    "dora and rslora": ({}, {"use_dora": True, "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
    "saved head of a tied model": (TIED, {"modules_to_save": ["lm_head", "input_layernorm"]}),
}
SLOW_LORA = {
    "tied tokens": (TIED, {"trainable_token_indices": [4, 5]}),
    "tokens": ({}, {"trainable_token_indices": [4, 5]}),
    "saved and still tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "embeddings": ({}, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "tied head": (TIED, {"target_modules": ["lm_head", "q_proj"]}),
    "all biases": ({"attention_bias": True}, {"bias": "all"}),
    "adapted biases": ({"attention_bias": True}, {"bias": "lora_only"}),
    "own bias": ({"attention_bias": True}, {"lora_bias": True}),
    "pissa": ({}, {"init_lora_weights": "pissa"}),
    "olora": ({}, {"init_lora_weights": "olora"}),
    "some layers": ({}, {"layers_to_transform": [1], "target_modules": ["up_proj", "v_proj"], "task_type": None}),
    "all linear": ({}, {"target_modules": "all-linear"}),
    "conv1d": ({"architecture": "gpt2"}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "orthogonal": ({}, {"init_lora_weights": "orthogonal"}),
    "dora on embeddings": ({}, {"target_modules": ["embed_tokens", "v_proj"], "use_dora": True}),
}


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def with_lora(base, name="default", **options):
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)
    torch.manual_seed(0)
    return peft.get_peft_model(base, config, name).train()


def opened(model, world=CPU, **options):
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.02)
    options = {"swap": "prefetch", "compile": False} | options
    return Trainer(model, optimizer, BATCH, device=world.device.type, share_gpu=True, **options)


def train_and_export(world, folder, lora, options=None):
    with opened(with_lora(load(folder / "base"), **lora), world, **options or {}) as trainer:
        trainer.step(BATCH)
        trainer.export(folder / "adapter")
        trainer.export(folder / "model", merge=True)
        trainer.step(BATCH)  # a merge has left the model as it was
        trainer.export(folder / "adapter", overwrite=True)
        trainer.export(folder / "model", merge=True, overwrite=True)
        return trainer.predict(BATCH).float()


def assert_exports_give(logits, folder, tolerance=1e-5):
    base = load(folder / "base")
    assert (base(IDS).logits - logits).abs().max() > 0.05
    for model in (peft.PeftModel.from_pretrained(base, folder / "adapter"), load(folder / "model")):
        torch.testing.assert_close(model.eval()(input_ids=IDS).logits, logits, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", [*LORA, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_LORA)])
def test_an_adapter_and_its_merged_model_give_the_trainers_logits(name, tmp_path):
    shape, lora = (LORA | SLOW_LORA)[name]
    tiny_model(**shape).save_pretrained(tmp_path / "base")
    assert_exports_give(train_and_export(CPU, tmp_path, lora), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["adapter", "base", "model"]
    assert load(tmp_path / "model").config.tie_word_embeddings == (
        name in ("tied tokens", "saved and still tied", "conv1d")
    )


def test_on_two_ranks_under_another_name(on_ranks, device, tmp_path):
    tiny_model(**TIED).save_pretrained(tmp_path / "base")
    logits, _ = on_ranks(2, device, train_and_export, tmp_path, {"name": "mine", "modules_to_save": ["norm"]})
    assert_exports_give(logits, tmp_path)


@pytest.mark.gpu
def test_compiled_in_bf16_under_auto(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    options = {"swap": "auto", "compile": None, "precision": "bf16"}
    assert_exports_give(train_and_export(World(torch.device("cuda", 0)), tmp_path, {}, options), tmp_path, 2e-2)


def test_an_adapter_that_transformers_added(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    model = load(tmp_path / "base").train()
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    with opened(model) as trainer:
        trainer.step(BATCH)
        trainer.export(tmp_path / "adapter")
        trainer.export(tmp_path / "model", merge=True)
        assert_exports_give(trainer.predict(BATCH), tmp_path)


def with_trained_norm():
    model = with_lora(tiny_model())
    model.get_base_model().model.norm.requires_grad_()
    return model


@pytest.mark.parametrize(
    ("make", "merge", "message"),
    [
        (with_trained_norm, False, r"model\.norm\.weight, which the adapter does not hold"),
        (lambda: with_lora(tiny_model(), init_lora_weights="pissa_niter_2"), False, "pissa_niter_2"),
        (lambda: with_lora(tiny_model(), layer_replication=[[0, 2], [1, 3]]), True, "layer_replication"),
        (lambda: peft.get_peft_model(tiny_model(), peft.IA3Config()), False, "not IA3"),
        (tiny_model, True, "has no adapter"),
    ],
)
def test_what_an_export_would_not_reproduce_is_refused_by_name(make, merge, message, tmp_path):
    with opened(make()) as trainer:
        with pytest.raises(HeadraceError, match=message):
            trainer.export(tmp_path / "out", merge=merge)
        assert not trainer.step(BATCH).skipped and not os.listdir(tmp_path)


def test_adapters_on_bare_parameters_are_refused_by_name():
    model = with_lora(tiny_model("qwen3_moe"), target_parameters=["experts.gate_up_proj"])
    with pytest.raises(HeadraceError, match="target_parameters"):
        opened(model)


def test_a_card_tells_what_the_trainer_knows_also_through_a_checkpoint(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    with opened(load(tmp_path / "base"), clip_norm=0.5) as trainer:
        trainer.step(BATCH)
        trainer.export(tmp_path / "model")
        trainer.save(tmp_path / "run")
    card = (tmp_path / "model" / "README.md").read_text()
    assert card == (export_checkpoint(tmp_path / "run", None) / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert all(line in card for line in ("local folder: base", "name: AdamW", "lr: 0.02", "clip_norm: 0.5", "step: 1"))
    assert str(tmp_path) not in card


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_an_unchanged_export_is_replaced_and_only_on_request(tmp_path):
    tiny_model().save_pretrained(tmp_path / "downloaded")
    (tmp_path / "file").write_text("mine")
    with opened(tiny_model()) as trainer:
        for name in ("plain", "added", "edited"):
            trainer.export(tmp_path / name)
        (tmp_path / "link").symlink_to(tmp_path / "plain")
        (tmp_path / "added" / "notes.txt").write_text("mine")
        (tmp_path / "edited" / "README.md").write_text("mine")
        trainer.step(BATCH)
        before = contents_of(tmp_path)
        with pytest.raises(HeadraceError, match=r"exists already.*overwrite=True"):
            trainer.export(tmp_path / "plain")
        causes = {"downloaded": "not an export", "added": "notes.txt", "edited": "README.md has changed"}
        for name, cause in (causes | {"file": "a file", "link": "a link"}).items():
            with pytest.raises(HeadraceError, match=cause):
                trainer.export(tmp_path / name, overwrite=True)
        assert contents_of(tmp_path) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_the_earlier_export_stays_until_the_new_one_is_whole(can_exchange, tmp_path, monkeypatch, warnings_logged):
    def unsupported(*_):
        ctypes.set_errno(errno.EINVAL)
        return -1

    if not can_exchange:
        libc = SimpleNamespace(renameat2=unsupported)
        monkeypatch.setattr(
            replacing, "ctypes", SimpleNamespace(CDLL=lambda *_, **__: libc, get_errno=ctypes.get_errno)
        )
    with opened(model := tiny_model()) as trainer:
        trainer.export(tmp_path / "out", overwrite=True)
        trainer.step(BATCH)
        trainer.export(tmp_path / "out", overwrite=True)
        torch.testing.assert_close(load(tmp_path / "out").state_dict(), trainer.state_dict())
        assert os.listdir(tmp_path) == ["out"]
        before = contents_of(tmp_path / "out")
        with trainer.weights():
            model.lm_head.weight.data.fill_(torch.nan)
        with pytest.raises(HeadraceError, match="not finite"):
            trainer.export(tmp_path / "out", overwrite=True)
    assert contents_of(tmp_path / "out") == before
    assert any("two steps" in warning for warning in warnings_logged()) != can_exchange


def test_a_file_that_appears_during_the_export_keeps_the_earlier_one(tmp_path):
    class Meddler(transformers.ByT5Tokenizer):
        def save_pretrained(self, folder):
            (tmp_path / "out" / "notes.txt").write_text("mine")
            return super().save_pretrained(folder)

    with opened(tiny_model()) as trainer:
        trainer.export(tmp_path / "out", tokenizer=transformers.ByT5Tokenizer())
        with pytest.raises(HeadraceError, match=r"The weights are in .*out_2"):
            trainer.export(tmp_path / "out", overwrite=True, tokenizer=Meddler())
    assert {"notes.txt", "tokenizer_config.json"} <= set(os.listdir(tmp_path / "out"))
