"""LoRA on fused experts trains as peft's does, and is saved as peft would."""

import peft
import pytest
import torch
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.identity import require_same_run
from framework.model.transforms.lora import first_factor
from tests.model.test_lora import saved
from tests.support.jobs import Job, train_plainly
from tests.support.launching import assert_same_tensors, metrics, run_here, run_on, stored

LOAD = transformers.AutoModelForCausalLM.from_pretrained
KEYS = ("lora.rank=4", "lora.alpha=6", "lora.experts=true", "lora.targets=[q_proj]")


class WithAdaptedExperts(Job):
    """peft's own LoRA on the experts' parameters, from the same first values."""

    def model(self):
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj"], target_parameters=experts)
        model = peft.inject_adapter_in_model(config, super().model())
        for path, layer in model.named_modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                name = f"{path}.lora_A.default.weight"
                if hasattr(layer, "parameter_name"):
                    name = f"{path.removesuffix('.base_layer')}.{layer.parameter_name}_lora_A"
                factor = layer.lora_A["default"].weight
                factor.data = first_factor(name, factor.shape, self.seed)
        return model


@pytest.mark.parametrize(("architecture", "ranks"), [("qwen3_moe", 2), ("gpt_oss", 1), ("mixtral", 1)])
def test_it_matches_peft_and_both_exports_give_its_logits(on_ranks, device, tmp_path, architecture, ranks):
    job, adapted = (kind(architecture, lr=1e-2) for kind in (Job, WithAdaptedExperts))
    on_ranks(ranks, device, run_on, saved(tmp_path, job, *KEYS, "swap=prefetch", "train.compile=false"))
    plain = train_plainly(adapted)
    *steps, evaluation = metrics(tmp_path / "run")
    assert [step["grad_norm"] for step in steps] == pytest.approx(plain.norms, rel=1e-5)
    assert evaluation["eval_loss"] == pytest.approx(plain.eval_loss, rel=1e-5)

    ids, reference = torch.arange(3, 20)[None], adapted.model().eval()
    reference.load_state_dict({name: value for name, value in plain.weights.items() if "q_proj" in name}, strict=False)
    without_experts = reference(ids).logits
    reference.load_state_dict(plain.weights, strict=False)
    wanted = reference(ids).logits
    merged, report = LOAD(tmp_path / "run/model", output_loading_info=True)
    assert not any(report.values())
    for model in (merged, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")):
        assert (model(ids).logits - wanted).norm() < 1e-3 * (wanted - without_experts).norm()


@pytest.mark.gpu
def test_compiled_in_bf16(tmp_path, warnings_logged):
    job = WithAdaptedExperts("qwen3_moe", lr=1e-2, rows=12, dtype=torch.bfloat16)
    words = saved(tmp_path, Job("qwen3_moe", lr=1e-2, rows=12), *KEYS, "train.precision=bf16", "train.compile=true")
    run_on(World(torch.device("cuda", 0)), words)
    norms = [step["grad_norm"] for step in metrics(tmp_path / "run")[:-1]]
    assert norms == pytest.approx(train_plainly(job).norms, rel=2e-2) and warnings_logged() == []


def test_a_checkpoint_resumes_and_exports_the_same_adapter(tmp_path):
    words = saved(tmp_path, Job("qwen3_moe", lr=1e-2), *KEYS, "checkpoint.every=1")
    unbroken = run_here([*words, f"output_dir={tmp_path}/unbroken"])
    run_here([*words, "train.steps=1"])
    export_checkpoint(run_here(words), tmp_path / "again", False)
    for ours, theirs in (("again", "model"), ("again-adapter", "adapter")):
        assert_same_tensors(tmp_path / ours, unbroken / theirs)


@pytest.mark.parametrize(
    ("architecture", "more", "cause"),
    [
        ("llama", [], "has no fused experts"),
        ("qwen3_moe", ["lora.dropout=0.1"], r"needs lora\.dropout=0"),
        ("qwen3_moe", ["model.kernels=false"], r"needs model\.kernels"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, architecture, more, cause):
    with pytest.raises(HeadraceError, match=cause):
        run_here(saved(tmp_path, Job(architecture), *KEYS, *more))


def test_a_run_from_before_the_key_is_refused_it_by_name():
    with pytest.raises(HeadraceError, match=r"lora\.experts was false, and is true"):
        require_same_run("run", {"lora.rank": 4}, {"lora.rank": 4, "lora.experts": True}, retune=False)


@pytest.mark.parametrize("frozen", ["down_proj", "lora_A"])
def test_an_adapter_with_frozen_factors_loads_as_the_merged_model(tmp_path, frozen):
    run = run_here(saved(tmp_path, Job("qwen3_moe", lr=1e-2), *KEYS, f"train.freeze=[{frozen}]"))
    ids, before = torch.arange(3, 20)[None], stored(tmp_path / "base")
    wanted, untrained = (LOAD(folder)(ids).logits for folder in (run / "model", tmp_path / "base"))
    found = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter")(ids).logits
    assert (found - wanted).norm() < 1e-3 * (wanted - untrained).norm()
    moved = [name for name, weight in stored(run / "model").items() if not torch.equal(weight, before[name])]
    assert any("down_proj" in name for name in moved) == (frozen != "down_proj")
