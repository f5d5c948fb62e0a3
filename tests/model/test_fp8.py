"""FP8 training equals a plain model whose linear layers round their operands, in every layout."""

import copy
import dataclasses
import json
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework import Trainer
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.run import run
from framework.model.compiler import Compiled
from framework.model.kernels import fp8
from framework.model.transforms import fp8 as transform
from framework.ops.torch_private import graphs_compiled
from tests.support.faults import mixing, placing
from tests.support.jobs import Job, assert_matches, finish, merged, train, train_plainly

JOB = Job(changes={"num_hidden_layers": 6}, dtype=torch.bfloat16, fp8=True)


def rounded(tensor, dtype):
    """To the format's digits, at the largest power of two under which nothing overflows."""
    tensor = tensor.double()
    exponent = math.floor(math.log2(torch.finfo(dtype).max / tensor.abs().max().item()))
    return (tensor * 2**exponent).to(dtype).double() / 2**exponent


def relative_error(ours, theirs):
    return ((ours.double() - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("shape", [(2, 16), (3, 7), (1,)], ids=str)
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])
def test_all_three_products_are_those_of_the_rounded_operands(device, shape, size):
    torch.manual_seed(0)
    hidden, weight, bias, gradient = (
        torch.randn(*each, device=device).mul(size).bfloat16().requires_grad_()
        for each in ((*shape, 32), (48, 32), (48,), (*shape, 48))
    )
    (cast,) = fp8.cast_weights([weight.detach()])
    output = fp8.linear(hidden, weight, cast, bias)
    output.backward(gradient)
    x, w = (rounded(each.detach().cpu(), torch.float8_e4m3fn) for each in (hidden, weight))
    g = rounded(gradient.detach().cpu(), torch.float8_e5m2)
    wanted = x @ w.T + bias.cpu(), g @ w, g.view(-1, 48).T @ x.view(-1, 32)
    for ours, theirs in zip((output, hidden.grad, weight.grad), wanted, strict=True):
        assert relative_error(ours.cpu(), theirs) < 2**-8  # the rounding of a bf16 result
    assert relative_error(hidden.grad, gradient.double() @ weight.double()) > 0.02


def test_a_transposed_input_is_cast_into_rows(device, monkeypatch):
    layouts, product = [], fp8.scaled_mm

    def noting(left, right, *args, **kwargs):
        layouts.append((left.is_contiguous(), right.t().is_contiguous()))
        return product(left, right, *args, **kwargs)

    monkeypatch.setattr(fp8, "scaled_mm", noting)
    hidden, weight = (torch.randn(32, 48, device=device).bfloat16().requires_grad_() for _ in range(2))
    fp8.linear(hidden.t(), weight.t(), fp8.cast_weights([weight.t().detach()])[0], None).t().sum().backward()
    assert layouts == [(True, True)] * 3


@pytest.mark.slow
def test_new_lengths_share_a_compiled_graph(device):
    torch.compiler.reset()
    weight = torch.randn(32, 32, device=device).bfloat16().requires_grad_()
    linear, (cast,), counts = Compiled("it", fp8.linear, None, True), fp8.cast_weights([weight.detach()]), []
    for length in (256, 64, 128, 192):
        linear(
            torch.randn(2, length, 32, device=device).bfloat16().requires_grad_(), weight, cast, None
        ).sum().backward()
        counts.append(graphs_compiled())
    assert counts[1] == counts[3]


@pytest.mark.parametrize(("value", "finite"), [(0.0, True), (math.inf, False), (math.nan, False)])
def test_zeros_stay_zeros_and_what_is_not_finite_is_not_hidden(device, value, finite):
    hidden, weight = torch.zeros(16, 16, device=device).bfloat16(), torch.ones(16, 16, device=device).bfloat16()
    hidden[3, 3] = value
    output = fp8.linear(hidden, weight, fp8.cast_weights([weight])[0], None)
    assert not output.any() if finite else not output[3].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("exponent", [-90, -7, 0, 40, 110])
def test_a_peak_at_the_end_of_the_format_does_not_overflow(device, dtype, exponent):
    for beyond in (-(2**-8), 0, 2**-23, 2**-20, 2**-7):
        peak = torch.tensor([[torch.finfo(dtype).max * 2.0**exponent * (1 + beyond)]], device=device)
        values, scale = fp8._to_fp8(peak, dtype)
        assert relative_error(values.float() * scale, peak.double()) < 2**-6


def test_training_stays_near_plain_bf16_and_is_not_it(device):
    ours, plain = train(World(device), JOB), train_plainly(JOB)
    assert_matches(JOB, ours, plain, figures=0.03, update=0.5)
    in_bf16 = train(World(device), dataclasses.replace(JOB, fp8=False))
    assert ours.norms != pytest.approx(in_bf16.norms, rel=1e-4)


@pytest.mark.parametrize(
    "layout", [{}, {"schedule": "1f1b"}, {"replicas": 2}], ids=["pipeline", "one_stage", "replicas"]
)
def test_several_ranks_give_the_result_of_one(on_ranks, device, layout):
    several = merged(on_ranks(2, device, train, dataclasses.replace(JOB, **layout)))
    assert_matches(JOB, several, train(World(device), JOB), figures=1e-3, update=0.02)


@pytest.mark.parametrize("waves", [(), (1, 5)], ids=str)
def test_every_placement_gives_the_same_result(device, waves):
    with mixing(*waves):
        mixed = train(World(device), JOB)
    assert_matches(JOB, mixed, train(World(device), JOB), figures=1e-3, update=0.02)


def test_a_kept_block_recomputes_its_tiles_in_fp8(device):
    job = dataclasses.replace(JOB, tiles=2)
    with mixing():
        mixed = train(World(device), job)
    assert_matches(job, mixed, train(World(device), job), figures=1e-3, update=0.02)


def test_weights_are_cast_once_a_turn_and_never_for_evaluation(device, monkeypatch):
    casts, cast_weights = [], fp8.cast_weights
    monkeypatch.setattr(fp8, "cast_weights", lambda weights: casts.append(len(weights)) or cast_weights(weights))
    with JOB.engine(World(device)) as engine:
        casts.clear()
        engine.step(JOB.steps()[0], JOB.lr)
        assert len(JOB.steps()[0]) == 3 and casts == [7] * 12
        engine.evaluate(JOB.steps())
        assert len(casts) == 12


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [None, "mlp"])
def test_compiled_at_every_level_of_saving(device, frozen, warnings_logged):
    job = dataclasses.replace(JOB, changes={"num_hidden_layers": 4, "intermediate_size": 128}, frozen=frozen)
    job = dataclasses.replace(job, rows=12, length_multiple=24)
    eager = train(World(device), job)
    torch.compiler.reset()
    levels = placing(held=lambda request: request.bundles, kept=[2, 3, 4], kept_narrow=[2], kept_matmuls=[3])
    with levels, dataclasses.replace(job, compiled=True).engine(World(device)) as engine:
        # A fused kernel rounds less before a cast, so some values take the next FP8 number.
        assert_matches(job, finish(engine, job), eager, figures=0.03, update=0.5)
    assert not [warning for warning in warnings_logged() if "gave up" in warning]


def test_a_lora_run_resumes_in_bf16_only_when_asked_and_exports_bf16(device, tmp_path, caplog):
    caplog.set_level("INFO", "framework")
    rows = "".join(json.dumps({"input_ids": list(range(at, at + 12))}) + "\n" for at in range(8))
    (tmp_path / "rows.jsonl").write_text(rows)
    words = f"model=tiny data.train={tmp_path}/rows.jsonl output_dir={tmp_path}/run lora.rank=16 train.batch_size=4"
    words = [*words.split(), "swap=prefetch", "train.compile=false", "lr_schedule=constant"]
    run(compose([*words, "train.precision=fp8", "train.steps=2"]), World(device))
    assert "FP8 matmuls cover" in caplog.text
    assert json.loads((tmp_path / "run/model/config.json").read_text())["dtype"] == "bfloat16"
    with pytest.raises(HeadraceError, match=r'train.precision was "fp8", and is "bf16".*checkpoint.retune'):
        run(compose([*words, "train.precision=bf16", "train.steps=3"]), World(device))
    with pytest.raises(HeadraceError, match="holds another run"):
        run(compose([*words, "train.precision=fp32", "train.steps=3", "checkpoint.retune=true"]), World(device))
    run(compose([*words, "train.precision=bf16", "train.steps=3", "checkpoint.retune=true"]), World(device))
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 3


def test_the_trainer_takes_fp8_and_gives_plain_layers_back(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3)))
    batch, losses = (torch.randn(8, 32), torch.randn(8, 32)), {}
    for precision in ("bf16", "fp8"):
        own = copy.deepcopy(model)
        options = {"loss": nn.functional.mse_loss, "precision": precision, "device": device.type, "swap": "prefetch"}
        with Trainer(own, torch.optim.AdamW(own.parameters(), 1e-2), batch, micro_batch_size=4, **options) as trainer:
            losses[precision] = [float(trainer.step(batch).loss) for _ in range(3)]
        assert {type(module) for module in own.modules()} == {nn.Sequential, nn.Linear, nn.Tanh}
    assert losses["fp8"] == pytest.approx(losses["bf16"], rel=0.02) and losses["fp8"] != losses["bf16"]


class Checkpointed(nn.Sequential):
    def forward(self, hidden):
        return hidden + checkpoint(super().forward, hidden, use_reentrant=False)


def test_a_kept_block_may_have_a_checkpoint_of_its_own(device):
    torch.manual_seed(0)
    model = nn.Sequential(*(Checkpointed(nn.Linear(32, 32), nn.Tanh()) for _ in range(3)))
    batch, norms = (torch.randn(8, 32), torch.randn(8, 32)), []
    options = {"loss": nn.functional.mse_loss, "precision": "fp8", "device": device.type, "swap": "prefetch"}
    for kept in ([], [1, 2]):
        own = copy.deepcopy(model)
        with (
            placing(kept=kept, held=lambda request: request.bundles),
            Trainer(own, torch.optim.AdamW(own.parameters()), batch, **options) as trainer,
        ):
            norms.append(trainer.step(batch).grad_norm)
    assert norms[0] == pytest.approx(norms[1])


def test_adapters_routers_and_odd_sizes_stay_in_bf16():
    shapes = {"up": (64, 256), "lora_A": (64, 16), "router": (256, 16), "odd": (64, 40)}
    block = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()}).bfloat16()
    transform.use_fp8([block], on_gpu=True, compiled=False)
    assert [name for name, module in block.items() if isinstance(module, transform.Fp8Linear)] == ["up"]


def test_a_model_with_nothing_to_cast_is_refused():
    with pytest.raises(HeadraceError, match="this model has none"):
        dataclasses.replace(JOB, architecture="gpt2").engine(World(torch.device("cpu")))


def test_a_gpu_without_fp8_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GeForce RTX 3090")
    with pytest.raises(HeadraceError, match=r"8\.9 or later.*RTX 3090 has 8\.6"):
        transform.require_fp8(torch.device("cuda", 0))
