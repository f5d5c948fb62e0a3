"""Added tokens, whole modules, DoRA and rsLoRA train as in plain peft, and both exports give its logits."""

from dataclasses import dataclass, replace

import peft
import pytest
import torch
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from tests.support import preferences
from tests.support.adapters import Variant
from tests.support.jobs import train_plainly
from tests.support.launching import assert_same_tensors, metrics, run_here, run_on, stored
from tests.support.lora import LOAD, assert_run_matches
from tests.support.quantized import save_quantized

IDS = torch.arange(111, 131)[None]
NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]
DORA = {"keys": ("lora.dora=true",), "options": {"use_dora": True}}
ALL_AT_ONCE = Variant(
    tied=True,
    tokens="grown",
    keys=("lora.dora=true", "lora.rslora=true", "lora.train=[*norm]", "lora.targets=all-linear"),
    options={"use_dora": True, "use_rslora": True, "modules_to_save": NORMS},
)
CASES = {
    "all at once": ALL_AT_ONCE,
    "spare rows": Variant(tokens="spare", changes={"pad_token_id": 7}),
    "tied head": Variant(
        tied=True,
        keys=("lora.train=[lm_head]",),
        options={"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tokens without lora": Variant(tokens="grown", options=None),
    "grown": Variant(tokens="grown"),
    "scaled embedding": Variant("gemma2", tied=True, tokens="grown"),
    "transposed dora": Variant("gpt2", tied=True, tokens="spare", **DORA),
    "dora": Variant(**DORA, changes={"attention_bias": True}),
    "rslora": Variant(keys=("lora.rslora=true",), options={"use_rslora": True}),
    "grown head in full": Variant(
        tokens="grown", keys=("lora.train=[lm_head]",), options={"modules_to_save": ["lm_head"]}
    ),
    "a target in full": Variant(keys=("lora.train=[down_proj]",), options={"modules_to_save": ["down_proj"]}),
}
QUICK = [("all at once", 2), ("spare rows", 1)]
GRID = [(name, ranks) for name in CASES for ranks in (1, 2)] + [("all at once", 4), ("grown", 4)]


def load_adapter(folder):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


def assert_exports_agree(run, before):
    """`before` are the logits that training has moved away from."""
    wanted, found = (model(IDS).logits for model in (LOAD(run / "model"), load_adapter(run / "adapter")))
    assert (found - wanted).norm() < 1e-3 * (wanted - before).norm()


@pytest.mark.parametrize(
    ("name", "ranks"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in GRID]
)
def test_it_matches_peft_and_every_export_gives_its_logits(on_ranks, device, tmp_path, name, ranks):
    job, replicas = CASES[name], 2 if ranks == 4 else 1
    on_ranks(ranks, device, run_on, job.words(tmp_path, f"parallel.data={replicas}"), replicas)
    run = tmp_path / "run"
    assert_run_matches(job, run, 1e-5, [] if job.options is None else [load_adapter(run / "adapter")])
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")
    if job.options is not None:
        assert_same_tensors(tmp_path / "offline-adapter", run / "adapter")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["all at once", "grown"])
def test_with_a_gpus_defaults(tmp_path, warnings_logged, name):
    words = CASES[name].words(tmp_path, "train.precision=bf16", "train.compile=true", "swap=auto")
    run_on(World(torch.device("cuda", 0)), words)
    norms = [step["grad_norm"] for step in metrics(tmp_path / "run")[:-1]]
    assert norms == pytest.approx(train_plainly(CASES[name]).norms, rel=2e-2) and warnings_logged() == []


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp8", 0.2)])
def test_lower_precisions_stay_close(tmp_path, precision, tolerance):
    run = run_here(ALL_AT_ONCE.words(tmp_path, f"train.precision={precision}"))
    norms = [step["grad_norm"] for step in metrics(run)[:-1]]
    assert norms == pytest.approx(train_plainly(ALL_AT_ONCE).norms, rel=tolerance)
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")


def test_a_run_resumes_bit_for_bit_and_only_with_the_same_keys(tmp_path):
    words = ALL_AT_ONCE.words(tmp_path, "lora.dropout=0.1")
    unbroken = run_here([*words, f"output_dir={tmp_path}/unbroken"])
    run = run_here([*words, "train.steps=1"])
    with pytest.raises(HeadraceError, match=r"lora\.dora was true, and is false"):
        run_here([*words, "lora.dora=false"])
    run_here(["train.steps=null"], run / "config.yaml")
    for export in ("model", "adapter"):
        assert_same_tensors(run / export, unbroken / export)


@pytest.mark.slow
def test_dora_takes_dropout_as_pefts_does(tmp_path):
    job = prepare(compose(Variant(**DORA).words(tmp_path, "lora.dropout=0.5")), Target(False, 1, None))
    theirs = Variant(options={"use_dora": True, "lora_dropout": 0.5}).model().train()
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    job.chain.bind(dict(theirs.named_parameters()))
    logits = [torch.manual_seed(0) and model(IDS).logits for model in (job.chain.model, theirs)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_what_is_frozen_is_in_the_adapter_as_it_began(tmp_path):
    run = run_here(ALL_AT_ONCE.words(tmp_path, "train.freeze=[layers.0,embed_tokens]"))
    assert_exports_agree(run, ALL_AT_ONCE.model()(IDS).logits)
    export_checkpoint(run, tmp_path / "offline")
    assert_same_tensors(tmp_path / "offline-adapter", run / "adapter")


@dataclass(frozen=True)
class OverDecoded(Variant):
    folder: str = ""

    def base(self):
        return LOAD(self.folder)


@pytest.mark.slow
def test_dora_over_packed_weights_starts_from_their_decoded_values(tmp_path):
    job = Variant(tokens="grown", changes={"intermediate_size": 64}, **DORA)
    words, model = job.words(tmp_path), job.base()
    model.load_state_dict(save_quantized(model, "nf4", tmp_path / "base"))
    model.save_pretrained(tmp_path / "decoded")
    run = run_here(words)
    assert_run_matches(OverDecoded(**vars(job), folder=str(tmp_path / "decoded")), run, 1e-5)
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")


@pytest.mark.slow
def test_rslora_scales_the_experts_as_peft_does(tmp_path):
    job = Variant("qwen3_moe", keys=("lora.experts=true", "lora.rslora=true", "lora.targets=[q_proj]"))
    assert_exports_agree(run_here(job.words(tmp_path)), job.base()(IDS).logits)


@pytest.mark.parametrize("key", ["lora.train=[lm_head]", pytest.param("lora.dora=true", marks=pytest.mark.slow)])
def test_dpos_reference_is_the_model_as_it_began(tmp_path, key):
    words = preferences.job_words(tmp_path, "dpo", {}, "lora.rank=4", key)
    implied = run_here(words)
    named = run_here([*words, f"objective.reference={tmp_path}/base", f"output_dir={tmp_path}/named"])
    losses = [[line.get("loss") or line["eval_loss"] for line in metrics(run)] for run in (implied, named)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.slow
def test_whole_modules_leave_out_a_vision_tower(tmp_path):
    words, sizes = Variant().words(tmp_path), {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text = sizes | {"vocab_size": 131, "head_dim": 4, "num_attention_heads": 4}
    vision = sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    base = transformers.Gemma3ForConditionalGeneration(config)
    base.save_pretrained(tmp_path / "base")
    run = run_here([*words, "lora.train=[*norm]"])
    assert_exports_agree(run, base(IDS).logits)
    assert all("language_model" in key for key in stored(run / "adapter"))
    with pytest.raises(HeadraceError, match="names no module that runs on this data"):
        prepare(compose([*words, "lora.train=[vision_tower]"]), Target(False, 1, None))


@pytest.mark.slow
def test_random_weights_take_every_variant(tmp_path):
    run = run_here(replace(ALL_AT_ONCE, rows=6).words(tmp_path, "model.init=random"))
    assert len(stored(run / "model")["model.embed_tokens.weight"]) == 131
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lora.dora=true", r"without lora\.rank"),
        ("lora.train=[lm_head]", r"without lora\.rank"),
        ("lora.rank=4 lora.dora=true lora.experts=true", "no DoRA for fused experts"),
        ("lora.rank=4 lora.train=[lmhead]", "nearest names are lm_head"),
        ("lora.rank=4 lora.train=[layers]", "every layer that would get an adapter"),
        ("lora.rank=4 lora.targets=[all-linear,lm_head]", "give it alone"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(HeadraceError, match=message):
        prepare(compose(["model=tiny", *words.split()]), Target(False, 1, None))
