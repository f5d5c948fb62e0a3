"""Training over packed weights, from the config to the export."""

import json
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.encodings.quantize import NAMES, encode, encoding_for
from tests.support.faults import Delays, placing
from tests.support.jobs import Job, train_plainly
from tests.support.launching import assert_same_tensors, figures, metrics, run_here, run_on, saved, stored
from tests.support.lora import LOAD, assert_run_matches, with_pefts_lora
from tests.support.quantized import FORMATS, bitsandbytes, save_quantized
from tests.support.sweeps import sweep

CPU = torch.device("cpu")
LORA = ("lora.rank=4", "lora.alpha=6")
WIDE = {"intermediate_size": 64}  # which MXFP4's blocks divide


@dataclass(frozen=True)
class FromFolder(Job):
    """Plain PyTorch's side: the decoded model in a folder, and peft's own LoRA from the same first values."""

    folder: str = ""
    adapted: bool = True

    def model(self):
        model = LOAD(self.folder, dtype=torch.float32)
        if not self.adapted:
            return model
        linear = [name for name, part in model.named_modules() if type(part) is torch.nn.Linear and ".layers." in name]
        return with_pefts_lora(model, self.seed, target_modules=linear)


def save_decoded(model, values, folder):
    model.load_state_dict(values)
    model.save_pretrained(folder / "decoded")
    return FromFolder(lr=1e-2, folder=str(folder / "decoded"))


def published(folder, format, architecture="llama"):
    """Gives the words that train over a quantized checkpoint, and the plain job over what its library decodes."""
    job = Job("gpt_oss" if format == "mxfp4" else architecture, WIDE, lr=1e-2)
    words, model = saved(folder, job), job.model()
    return words, save_decoded(model, save_quantized(model, format, folder / "base"), folder)


def assert_trained_as(plain_job, run):
    assert len(metrics(run)[:-1]) == 3
    assert_run_matches(plain_job, run, 2e-5)
    assert "quantization_config" not in json.loads((run / "model/config.json").read_text())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", FORMATS)
def test_lora_over_a_published_checkpoint_equals_plain_pytorch(on_ranks, device, tmp_path, format, ranks):
    words, plain = published(tmp_path, format)
    before = {file: file.read_bytes() for file in (tmp_path / "base").iterdir()}
    on_ranks(ranks, device, run_on, [*words, *LORA, "swap=prefetch"])
    assert_trained_as(plain, tmp_path / "run")
    assert before == {file: file.read_bytes() for file in (tmp_path / "base").iterdir()}


@pytest.mark.parametrize(
    "format", ["nf4-double", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fp8", "int4"))]
)
def test_experts_stay_packed_and_replicas_share_them(on_ranks, device, tmp_path, format):
    words, plain = published(tmp_path, format, "qwen3_moe")
    job = prepare(compose([*words, *LORA]), Target(False, 1, None))
    assert sum("experts" in name for bundle in job.chain.bundles for name in bundle.encodings) == 3 * 2
    on_ranks(2, device, run_on, [*words, *LORA, "swap=prefetch", "parallel.data=2"], 2)
    assert_trained_as(plain, tmp_path / "run")
    assert_same_tensors(export_checkpoint(tmp_path / "run", None), tmp_path / "run/model")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_a_plain_checkpoint_is_packed_as_it_loads(on_ranks, device, tmp_path, name, ranks):
    job = Job("llama", WIDE, lr=1e-2)
    words, model = saved(tmp_path, job, *LORA, f"model.quantize={name}"), job.model()
    values = model.state_dict()
    for key in (key for key in values if key.endswith("_proj.weight")):
        encoding = encoding_for(name, values[key].shape, transposed=False)
        values[key] = encoding.decoded(encode(encoding, values[key], CPU), torch.float32)
    on_ranks(ranks, device, run_on, words)
    assert_trained_as(save_decoded(model, values, tmp_path), tmp_path / "run")
    assert_same_tensors(export_checkpoint(tmp_path / "run", None), tmp_path / "run/model")


@pytest.mark.parametrize("source", ["checkpoint", "key"])
def test_peft_loads_the_adapter_over_the_same_quantized_base(tmp_path, source):
    bitsandbytes()
    if source == "checkpoint":
        words, options = published(tmp_path, "nf4")[0], {}
    else:
        words = saved(tmp_path, Job(lr=1e-2), "model.quantize=nf4")
        options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    run_here([*words, *LORA])
    ids, base = torch.arange(3, 20)[None], LOAD(tmp_path / "base", device_map="cpu", **options).train()
    assert type(base.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    before, wanted = base(ids).logits, LOAD(tmp_path / "run/model")(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "run/adapter").train()
    assert (adapted(ids).logits - wanted).norm() < 1e-3 * (wanted - before).norm()


def layers(*chosen):
    return lambda request: request.profile.bundles_of(chosen)


@pytest.mark.parametrize(
    ("lane", "placement"),
    sweep(
        ["compute", "upload"],
        [
            {"lookahead": 0},
            {"lookahead": 2, "resident": layers(2), "offloaded": [1]},
            {"lookahead": 1, "resident": layers(3), "held": layers(2), "kept": [2, 3], "wave": 1, "wave_start": 2},
        ],
    ),
)
def test_no_pass_sees_a_slot_that_is_stale_or_still_packed(device, tmp_path, placement, lane):
    words, plain = published(tmp_path, "nf4")
    with placing(**placement), Delays(lane, 0.001).installed() as poison:
        run_on(World(device), [*words, *LORA])
    assert not poison.complaints
    assert_trained_as(plain, tmp_path / "run")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nf4-double", "mxfp4", "fp8", "int4"])
def test_compiled_in_bf16(tmp_path, format, warnings_logged):
    words, plain = published(tmp_path, format)
    run_on(World(torch.device("cuda", 0)), [*words, *LORA, "train.precision=bf16", "train.compile=true"])
    losses = [step["loss"] for step in metrics(tmp_path / "run")[:-1]]
    assert losses == pytest.approx(train_plainly(plain).losses, rel=1e-2)
    assert warnings_logged() == []


def test_the_store_has_the_published_bytes_and_no_more(tmp_path):
    config = compose([*published(tmp_path, "nf4")[0], *LORA, "swap=prefetch"])
    job = prepare(config, Target(False, 1, None))
    engine = build_engine(job.chain, job.objective, job.origin.weights(), World(CPU), job.settings)
    packed = {index: bundle for index, bundle in enumerate(job.chain.bundles) if bundle.encodings}
    assert [len(bundle.encodings) for bundle in packed.values()] == [7] * 3
    files = stored(tmp_path / "base")
    for index, bundle in packed.items():
        assert engine.states[index].weights.nbytes < 0.7 * bundle.layout.count
        for name, part in bundle.stored.views(engine.states[index].weights).items():
            codes = files[name.replace(".base_layer", "")].flatten()
            assert torch.equal(part[: len(codes)], codes)
            assert job.chain.parameters[name].untyped_storage().nbytes() <= 4
    engine.close()


def test_full_fine_tuning_decodes_the_checkpoint_and_says_so(tmp_path, warnings_logged):
    words, plain = published(tmp_path, "fp8")
    run_here(words)
    assert_trained_as(FromFolder(lr=1e-2, folder=plain.folder, adapted=False), tmp_path / "run")
    [warning] = warnings_logged()
    assert "is in fp8, which cannot be trained, so 21 matrices are decoded as they load" in warning


def test_frozen_blocks_stay_packed_beside_trained_ones(tmp_path):
    words = saved(tmp_path, Job(), "train.freeze=[layers.1]", "model.quantize=nf4")
    job = prepare(compose(words), Target(False, 1, None))
    assert [bundle.layers for bundle in job.chain.bundles if bundle.encodings] == [(2,)]
    run_here(words)
    assert_same_tensors(export_checkpoint(tmp_path / "run", None), tmp_path / "run/model")


def test_another_format_rounds_again_and_says_so(tmp_path, warnings_logged):
    words = [*published(tmp_path, "fp8")[0], *LORA]
    for name in ("fp8", "nf4"):
        job = prepare(compose([*words, f"model.quantize={name}"]), Target(False, 1, None))
        assert {encoding.name for encoding in job.origin.encodings.values()} == {name}
        assert ["rounds it a second time" in warning for warning in warnings_logged()] == [True] * (name == "nf4")


def test_random_weights_for_a_quantized_config_stay_plain_and_say_so(tmp_path, warnings_logged):
    words = [*published(tmp_path, "fp8")[0], *LORA, "model.init=random"]
    assert prepare(compose([*words, "model.quantize=fp8"]), Target(False, 1, None)).origin.encodings
    assert warnings_logged() == []
    assert not prepare(compose(words), Target(False, 1, None)).origin.encodings
    assert ["only packed by model.quantize" in warning for warning in warnings_logged()] == [True]


def test_a_shape_that_the_format_cannot_take_stays_plain_and_says_so(tmp_path, warnings_logged):
    job = prepare(compose(saved(tmp_path, Job(), *LORA, "model.quantize=mxfp4")), Target(False, 1, None))
    assert len(job.origin.encodings) == 3 * 6
    [warning] = warnings_logged()
    assert "leaves out 3 matrices" in warning and "[32, 48]" in warning


@pytest.mark.parametrize("architecture", [pytest.param("gpt2", marks=pytest.mark.slow), "gpt_oss"])
def test_random_packed_weights_resume_on_another_layout_and_export(on_ranks, tmp_path, architecture):
    words = saved(tmp_path, Job(architecture), *LORA, "model.init=random", "model.quantize=nf4", "swap=prefetch")
    run_here([*words, f"output_dir={tmp_path}/unbroken", "train.steps=3"])
    run_here([*words, "train.steps=2"])
    on_ranks(2, CPU, run_on, [*words, "train.steps=3", "parallel.data=2"], 2)
    assert figures(tmp_path / "run")[-5:] == pytest.approx(figures(tmp_path / "unbroken")[-5:], rel=1e-5)
    assert_same_tensors(export_checkpoint(tmp_path / "run", None), tmp_path / "run/model")


@pytest.mark.parametrize(("first", "then"), [("nf4", "fp8"), ("nf4", "null"), ("null", "nf4")])
def test_resuming_with_another_encoding_is_refused(tmp_path, first, then):
    words = saved(tmp_path, Job(), *LORA)
    run_here([*words, f"model.quantize={first}", "train.steps=1"])
    with pytest.raises(HeadraceError, match=rf'model.quantize was "?{first}"?, and is "?{then}'):
        run_here([*words, f"model.quantize={then}", "train.steps=2"])


def test_resuming_over_another_release_of_the_model_is_refused(tmp_path):
    run_here([*published(tmp_path, "nf4")[0], *LORA, "train.steps=1"])
    with pytest.raises(HeadraceError, match="starts from other weights"):
        run_here([*published(tmp_path, "fp4")[0], *LORA, "train.steps=2"])


@pytest.mark.parametrize(
    ("words", "message"),
    [("model.quantize=nf4", r"there are none\. Give lora\.rank"), ("model.quantize=int3", "nf4, mxfp4, fp8")],
)
def test_refusals(tmp_path, words, message):
    with pytest.raises(HeadraceError, match=message):
        run_here(saved(tmp_path, Job(), words))
