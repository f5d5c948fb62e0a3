"""A `Trainer` trains LoRA over bitsandbytes' 4-bit layers (QLoRA) as a plain loop does."""

import sys
import tempfile
from dataclasses import dataclass, replace

import pytest
import safetensors.torch
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from framework import HeadraceError, Trainer
from framework.distributed.world import World
from tests.support.jobs import tiny_model
from tests.trainer.loops import CPU, Net, batch_of
from tests.trainer.models import Case, open_trainer, smoothed, text, train, train_plainly, with_next

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)  # or on some CPUs, bitsandbytes asks the Hub for a kernel as it loads
    import bitsandbytes as bnb
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

import peft


@dataclass(frozen=True)
class Qlora:
    """Makes a model as a user does."""

    kind: str = "nf4"
    double: bool = False
    prepared: bool = False
    dtype: torch.dtype = torch.float32
    storage: torch.dtype = torch.uint8
    dora: bool = False
    spread: float = 0.1  # of the base's weights

    def __call__(self):
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=self.kind,
            bnb_4bit_use_double_quant=self.double,
            bnb_4bit_compute_dtype=self.dtype,
            bnb_4bit_quant_storage=self.storage,
        )
        sizes = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 4, "head_dim": 16}
        base = tiny_model(**sizes, attention_bias=True, initializer_range=self.spread)
        for name, weight in base.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(weight, std=0.1)
        with tempfile.TemporaryDirectory() as folder:
            base.config.to_json_file(f"{folder}/config.json")  # save_pretrained writes only on the first rank
            safetensors.torch.save_file(base.state_dict(), f"{folder}/model.safetensors")
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, quantization_config=quantization, dtype=self.dtype, device_map="cpu"
            )
        if self.prepared:
            model = peft.prepare_model_for_kbit_training(model)
        targets = ["q_proj", "v_proj", "down_proj"]
        lora = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", use_dora=self.dora)
        return peft.get_peft_model(model, lora)


def adamw(model):
    return [torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3)]


def case_of(*args, **kwargs):
    return Case(Qlora(*args, **kwargs), text, {"micro_batch_size": 3}, adamw)


def plainly(case, device="cpu"):
    def make():
        model = case.make()
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False  # or bitsandbytes evaluates in bf16 on such a CPU
        return model

    return train_plainly(replace(case, make=make), device)


CASES = {
    "nf4": case_of("nf4"),
    "nf4, double, prepared": case_of("nf4", double=True, prepared=True),
    "fp4, double, stored as floats": case_of("fp4", double=True, storage=torch.float32),
    "fp4, prepared, own loss": Case(
        Qlora("fp4", prepared=True), with_next, {"loss": smoothed, "micro_batch_size": 3}, adamw
    ),
}
DOUBLE = CASES["nf4, double, prepared"]


def assert_same_state(ours, theirs):
    """Compares bytes, since 4-bit codes that are stored as floats may be NaN."""
    assert list(ours) == list(theirs)
    for name, value in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (value.dtype, value.shape), name
        assert torch.equal(ours[name].view(torch.uint8), value.view(torch.uint8)), name


def assert_as_plain(ours, theirs):
    def split(state):
        adapter = {name: value for name, value in state.items() if "lora_" in name}
        return adapter, {name: value for name, value in state.items() if name not in adapter}

    (our_adapter, our_base), (adapter, base) = split(ours[1]), split(theirs[1])
    assert ours[0] == pytest.approx(theirs[0], rel=2e-4)
    torch.testing.assert_close(our_adapter, adapter, rtol=2e-4, atol=2e-6)
    assert_same_state(our_base, base)


@pytest.mark.parametrize("name", CASES)
def test_on_one_rank(device, name):
    case = CASES[name]
    assert_as_plain(train(World(device), case), plainly(case, device))


@pytest.mark.parametrize("options", [{}, {"replicas": 2}], ids=str)
def test_on_two_ranks(on_ranks, device, options):
    plain = plainly(DOUBLE, device)
    for ours in on_ranks(2, device, train, DOUBLE, options):
        assert_as_plain(ours, plain)


def test_in_bf16(device):
    case = case_of(double=True, dtype=torch.bfloat16)
    assert train(World(device), case)[0] == pytest.approx(plainly(case, device)[0], rel=2e-2)


@pytest.mark.gpu
def test_compiled_under_auto(warnings_logged):
    device, options = torch.device("cuda", 0), {"swap": "auto", "compile": True, "gpu_memory": "2GiB"}
    assert_as_plain(train(World(device), DOUBLE, options), plainly(DOUBLE, device))
    assert not any("torch.compile gave up" in warning for warning in warnings_logged())


def opened(world, case):
    model = case.model()
    return model, open_trainer(world, case, model, adamw(model))


def test_a_checkpoint_has_the_scales_and_is_refused_by_another_encoding(device, tmp_path):
    world, (first, second, _) = World(device), DOUBLE.batches()
    model, trainer = opened(world, DOUBLE)
    with trainer:
        trainer.step(first)
        trainer.save(tmp_path)
        loss = trainer.step(second).loss
    other, trainer = opened(world, case_of(double=True, spread=0.3))
    with trainer:
        trainer.load(tmp_path)
        assert trainer.step(second).loss == loss
        assert_same_state(trainer.state_dict(), model.state_dict())
    assert_same_state(other.state_dict(), model.state_dict())
    _, trainer = opened(world, case_of("fp4", double=True))
    with trainer, pytest.raises(HeadraceError, match=r"another model.* was .* nf4 in blocks of 64 .* is .* fp4"):
        trainer.load(tmp_path)


def test_the_model_is_an_ordinary_one_inside_weights_and_after_close(device, tmp_path):
    model, batch = DOUBLE.model(), DOUBLE.batches()[0]
    layer = model.get_submodule("base_model.model.model.layers.1.mlp.up_proj")
    weight, state, attributes = layer.weight, layer.weight.quant_state, dict(vars(layer))
    row = torch.randn(2, 128)
    projected = layer(row)
    with open_trainer(World(device), DOUBLE, model, adamw(model)) as trainer:
        trainer.step(batch)
        assert torch.equal(layer(row), projected)
        with trainer.weights(), torch.no_grad():
            state.offset *= 2
            edited = model.eval()(**batch).loss.item()
            model.train().save_pretrained(tmp_path)
        assert trainer.evaluate([batch]) == pytest.approx(edited, rel=2e-4)
        with pytest.raises(HeadraceError, match=r"4-bit model is not exported.*save_pretrained"):
            trainer.export(tmp_path / "merged", merge=True)
        trainer.export(tmp_path / "adapter")
        ours, theirs = (load_file(at / "adapter_model.safetensors") for at in (tmp_path / "adapter", tmp_path))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert layer.weight is weight and type(weight) is bnb.nn.Params4bit
    assert weight.quant_state is state is layer.quant_state and vars(layer) == attributes
    (loss := model(**batch).loss).backward()
    assert loss.item() == pytest.approx(edited, rel=2e-4) and (tmp_path / "adapter_model.safetensors").exists()


def test_the_scales_travel_with_their_layer_and_not_in_quant_state(device):
    """On a GPU, a kernel that was given `quant_state` would read host memory."""
    model, trainer = opened(World(device), DOUBLE)
    with trainer:
        loss = trainer.evaluate(DOUBLE.batches()[:1])
        for module in model.modules():
            if isinstance(module, bnb.nn.Linear4bit):
                module.quant_state.absmax.zero_()
        assert trainer.evaluate(DOUBLE.batches()[:1]) == loss


class Doubled(bnb.nn.Linear4bit):
    def forward(self, hidden):
        return 2 * super().forward(hidden)


def repacked():
    layer = bnb.nn.Linear4bit(64, 32).to("cpu")
    # What `forward` does in evaluation mode, but only on a CPU with AVX-512 for bf16.
    layer.weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(layer.weight.data, layer.quant_state)
    return layer


def parametrized():
    replace_parameter_4bit(layer := nn.Linear(8, 8), "weight")
    return layer


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda: bnb.nn.Linear8bitLt(8, 8, has_fp16_weights=False).to("cpu"), "blocks.0 is an 8-bit layer"),
        (lambda: bnb.nn.Linear4bit(8, 8), "blocks.0 .* not been quantized"),
        (repacked, "blocks.0 has run in evaluation mode"),
        (lambda: Doubled(8, 8).to("cpu"), "blocks.0 .* `forward` of its own"),
        (lambda: bnb.nn.Embedding4bit(8, 64).to("cpu"), "blocks.0 is a 4-bit Embedding4bit"),
        (parametrized, "blocks.0.* is a 4-bit Bnb4bitParametrization"),
    ],
    ids=["8-bit", "unquantized", "repacked", "subclass", "embedding", "parametrized"],
)
def test_other_quantized_layers_are_refused(block, reason):
    model = Net(block)
    with pytest.raises(HeadraceError, match=reason):
        Trainer(model, adamw(model), batch_of(0), loss=nn.functional.cross_entropy)


def test_dora_is_refused():
    with pytest.raises(HeadraceError, match="q_proj uses DoRA"):
        opened(CPU, case_of(dora=True))
