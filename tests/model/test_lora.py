"""LoRA and freezing, from the config to the export."""

import json

import peft
import pytest
import torch

from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from tests.support.jobs import Job, train_plainly
from tests.support.launching import metrics, run_on, saved
from tests.support.lora import LOAD, assert_run_matches, with_pefts_lora

CPU = torch.device("cpu")


class Adapted(Job):
    """peft's own LoRA, from the same first values."""

    def model(self):
        transposed = self.architecture == "gpt2"
        return with_pefts_lora(super().model(), self.seed, target_modules="all-linear", fan_in_fan_out=transposed)


@pytest.mark.parametrize(
    ("architecture", "ranks", "more"),
    [
        ("llama", 1, []),
        ("gpt2", 2, ["swap=prefetch"]),
        pytest.param("qwen3", 4, ["swap=prefetch", "parallel.data=2"], marks=pytest.mark.slow),
    ],
)
def test_lora_matches_peft_and_both_exports_give_its_logits(on_ranks, device, tmp_path, architecture, ranks, more):
    job, adapted = (kind(architecture, tied=True, lr=1e-2) for kind in (Job, Adapted))
    replicas = 2 if ranks == 4 else 1
    on_ranks(ranks, device, run_on, saved(tmp_path, job, "lora.rank=4", "lora.alpha=6", *more), replicas)
    with_adapter = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert_run_matches(adapted, tmp_path / "run", 1e-5, [with_adapter])


@pytest.mark.gpu
def test_compiled_in_bf16(tmp_path, warnings_logged):
    words = saved(tmp_path, Job(lr=1e-2, rows=12), "lora.rank=4", "lora.alpha=6", "train.precision=bf16")
    run_on(World(torch.device("cuda", 0)), [*words, "train.compile=true"])
    plain = train_plainly(Adapted(lr=1e-2, rows=12, dtype=torch.bfloat16))
    assert [step["grad_norm"] for step in metrics(tmp_path / "run")[:-1]] == pytest.approx(plain.norms, rel=1e-2)
    assert warnings_logged() == []


def test_the_frozen_base_takes_two_bytes_a_parameter(tmp_path):
    config = compose(saved(tmp_path, Job(), "lora.rank=4", "train.precision=bf16", "swap=prefetch"))
    job = prepare(config, Target(False, 1, None))
    engine = build_engine(job.chain, job.objective, job.origin.weights(), World(CPU), job.settings)
    sizes = {True: [], False: []}
    for state in engine.states.values():
        held = sum(tensor.nbytes for tensor in vars(state).values() if torch.is_tensor(tensor))
        sizes[state.layout.trainable] += [held / state.layout.count]
        assert all(("lora_" in name) == state.layout.trainable for name in state.layout.names)
    engine.close()
    assert sizes == {False: [2] * 5, True: [14] * 3}


def test_chosen_targets_and_an_adapter_alone(tmp_path):
    run_on(World(CPU), saved(tmp_path, Job(), "lora.rank=2", "lora.targets=[q_proj,mlp]", "lora.merge=false"))
    config = json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())
    assert sorted(config["target_modules"]) == ["down_proj", "gate_proj", "q_proj", "up_proj"]
    assert (config["r"], config["lora_alpha"]) == (2, 4)
    assert not (tmp_path / "run/model").exists()


def test_frozen_parameters_stay_as_they_were_and_the_others_move(tmp_path):
    run_on(
        World(CPU),
        saved(tmp_path, Job(tied=True, changes={"num_hidden_layers": 11}), "train.freeze=[lm_head,layers.1,*norm]"),
    )
    before, after = (dict(LOAD(tmp_path / folder).named_parameters()) for folder in ("base", "run/model"))
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if "embed_tokens" in name or ".layers.1." in name or "norm." in name}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lora.alpha=8", r"without lora\.rank"),
        ("lora.rank=0", "must be above 0"),
        ("lora.rank=4 lora.dropout=1", "below 1"),
        ("lora.rank=4 lora.targets=[qproj]", "nearest names are q_proj"),
        ("lora.rank=4 lora.targets=[lm_head]", "names no linear layer of a block"),
        ("lora.rank=4 lora.merge=false", "would lose the random weights"),
        ("train.freeze=[embedding]", "names no parameter"),
        ("train.freeze=[*]", "leaves no parameter to train"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(HeadraceError, match=message):
        prepare(compose(["model=tiny", *words.split()]), Target(False, 1, None))


@pytest.fixture
def older_peft(monkeypatch):
    """Before 0.22, each MLP's projection in such a family became a target among the fused experts."""

    def convert(config, model):
        fused = {name for name in config.target_modules if ".mlp." in name}
        config.target_modules = set(config.target_modules) - fused
        config.target_parameters = {"gate_up_proj", "down_proj"} if fused else set()
        config.rank_pattern = {"gate_up_proj": 2 * config.r} if fused else {}
        config.alpha_pattern = {"unused_proj": 2 * config.lora_alpha} if fused else {}

    monkeypatch.setattr("peft.utils.transformers_weight_conversion._convert_peft_config_moe", convert)


@pytest.mark.filterwarnings("error:The following .*_pattern keys")
def test_what_an_older_peft_takes_for_fused_experts_is_left_out(older_peft, tmp_path, warnings_logged):
    class Attention(Job):
        def model(self):
            return with_pefts_lora(super().model(), self.seed, target_modules=[f"{name}_proj" for name in "qkvo"])

    run_on(World(CPU), saved(tmp_path, Job("glm4_moe", lr=1e-2), "lora.rank=4", "lora.alpha=6"))
    (warning,) = warnings_logged()
    assert "model.layers.0.mlp.down_proj and its like" in warning and "peft 0.22" in warning
    with_adapter = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert_run_matches(Attention("glm4_moe", lr=1e-2), tmp_path / "run", 1e-5, [with_adapter])


def test_and_is_refused_if_it_is_asked_for(older_peft, tmp_path):
    with pytest.raises(HeadraceError, match=r"up_proj and its like for fused experts\. Install peft 0\.22"):
        run_on(World(CPU), saved(tmp_path, Job("glm4_moe"), "lora.rank=4", "lora.targets=[q_proj,up_proj]"))
