"""`headrace plan`."""

import re

import pytest
import torch

from framework.cli.plan import preview_for, preview_here
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.profiling.estimates import Hardware, estimated_profile
from framework.profiling.flops import Flops
from framework.profiling.layer_profiler import LayerProfiler
from tests.support.jobs import tiny_model
from tests.support.launching import run_launch

QWEN = ["model=qwen3_4b", "model.init=random"]


def test_a_described_machine_is_planned_with_no_weights_data_or_network(tmp_path):
    words = ["plan", "model=qwen3_8b", "model.init=random", "swap=prefetch", "swap.gpu_memory=24GiB", "--gpus=8"]
    text = run_launch([*words, "--peer-link=10"], tmp_path, HF_HUB_OFFLINE="1").stdout
    assert text.startswith("Estimated, not measured") and "10 GB/s between GPUs" in text
    sizes = re.findall(r"Rank \d: (\S+) GiB of 24.0 GiB on the GPU", text)
    assert len(sizes) == 8 and max(map(float, sizes)) <= 24
    assert "tokens/s" in text and "To go faster" in text
    assert list(tmp_path.iterdir()) == []

    rows = re.findall(r"^ +\d +(\d) +(\w+) +([\d,]+|does not fit)", text, re.MULTILINE)
    assert len(rows) == 13 and ("4", "gpipe", "does not fit") in rows
    data, schedule, _ = max((row for row in rows if row[2][0].isdigit()), key=lambda row: int(row[2].replace(",", "")))
    assert text.endswith(f"Recommended: parallel.data={data} schedule={schedule}\n")


def test_a_described_disk_takes_the_overflow_and_a_slow_one_is_the_bottleneck(tmp_path):
    words = [*QWEN, "lora.rank=8", "swap=prefetch", "swap.gpu_memory=24GiB", "train.batch_size=4"]
    words += [f"swap.disk={tmp_path}/spill"]
    with pytest.raises(HeadraceError, match=r"Give that machine's swap\.host_memory too"):
        preview_for(compose(words), Hardware())
    config = compose([*words, "swap.host_memory=6GiB"])
    slow, fast = ("\n".join(preview_for(config, Hardware(disk_rate=rate))) for rate in (2, 50))
    assert float(re.search(r"([\d.]+) GiB offloaded to host", slow)[1]) <= 6 - 3
    assert re.search(r"disk +[\d.]+ GiB of frozen weights; it reads 2 GB/s", slow)
    assert "bottleneck   the disk" in slow and "bottleneck   compute" in fast
    rows = re.search(r"about (\d+) would hide the disk", slow)[1]
    advised = compose([*words, "swap.host_memory=6GiB", f"train.batch_size={rows}"])
    assert "bottleneck   compute" in "\n".join(preview_for(advised, Hardware(disk_rate=2)))
    assert list(tmp_path.iterdir()) == []


def beside_a_disk(folder, rows, host="12GiB", policy="prefetch", rate=0.3):
    """The plan's text, and its tokens a second."""
    words = [*QWEN, "lora.rank=8", f"swap={policy}", "swap.gpu_memory=5GiB", f"swap.host_memory={host}"]
    words += [f"swap.disk={folder}", f"train.batch_size={rows}", "train.micro_batch_size=1"]
    text = "\n".join(preview_for(compose(words), Hardware(disk_rate=rate)))
    return text, int(re.search(r"([\d,]+) tokens/s", text)[1].replace(",", ""))


@pytest.mark.slow
def test_a_larger_batch_is_advised_only_while_its_inputs_fit(tmp_path):
    (text, speed), (_, larger) = (beside_a_disk(tmp_path, rows, "7GiB") for rows in (2, 4))
    assert "the disk. To go faster: a larger train.batch_size" in text and larger > 1.5 * speed
    assert "would hide" not in text  # the inputs of so large a batch would not fit
    (text, speed), (in_rounds, larger) = (beside_a_disk(tmp_path, rows, "7GiB") for rows in (16, 24))
    assert "the disk. To go faster: more host memory" in text and larger < speed
    assert "or spare the disk: 2 rounds" in in_rounds


@pytest.mark.slow
def test_a_larger_batch_is_not_advised_where_its_inputs_push_weights_to_the_disk(tmp_path):
    (_, smaller), (text, speed), (_, larger) = (beside_a_disk(tmp_path, rows) for rows in (8, 12, 16))
    assert smaller > speed > larger
    assert "the disk. To go faster: a smaller train.batch_size" in text and "would hide" not in text


def test_auto_weighs_rounds_against_the_disk_s_rate(tmp_path):
    def plan(policy, rate):
        return beside_a_disk(tmp_path, 16, policy=policy, rate=rate)

    (slow, speed), (fixed, fixed_speed), (fast, _) = plan("auto", 0.3), plan("prefetch", 0.3), plan("auto", 50)
    assert "rounds of" in slow and "bottleneck   compute" in slow and speed > 2 * fixed_speed
    assert "rounds of" not in fixed + fast and "stream from the disk" in fast


@pytest.mark.slow
def test_a_disk_keeps_the_micro_batch_small_enough_for_short_rounds(tmp_path):
    def rows(*more):
        config = compose(["model.init=random", *more])
        return prepare(config, Target(True, 1, 24 << 30)).batching.micro_batch_size

    lora = "model=qwen3_32b", "lora.rank=8", "train.batch_size=8"
    assert (rows(*lora), rows(*lora, f"swap.disk={tmp_path}")) == (8, 4)
    assert rows("model=qwen3_8b", f"swap.disk={tmp_path}") == 8  # in full, nothing goes to the disk


@pytest.mark.slow
def test_few_micro_batches_on_many_ranks_name_the_pipeline_as_the_bottleneck():
    lines = preview_for(compose(["model=qwen3_8b", "model.init=random", "swap.gpu_memory=24GiB"]), Hardware(gpus=8))
    assert "bottleneck   pipeline bubbles. To go faster" in next(line for line in lines if "bottleneck" in line)


def test_a_slow_network_calls_for_fewer_messages():
    def recommended(peer_link):
        config = compose([*QWEN, "swap=prefetch", "swap.gpu_memory=40GiB", "train.batch_size=32"])
        return list(preview_for(config, Hardware(gpus=2, link="pcie5", cores=64, peer_link=peer_link)))[-1]

    assert recommended(400).endswith("schedule=looped")
    assert re.search("parallel.data=1 schedule=(gpipe|1f1b)", recommended(0.1))


@pytest.mark.slow
def test_a_layout_that_does_not_fit_is_refused_with_one_that_does():
    with pytest.raises(HeadraceError, match=r"use schedule=looped, .* Another layout fits: .* schedule=looped"):
        preview_for(compose([*QWEN, "swap=prefetch", "swap.gpu_memory=10GiB", "schedule=1f1b"]), Hardware(gpus=2))
    with pytest.raises(HeadraceError, match="does not divide --gpus 4"):
        preview_for(compose([*QWEN, "swap.gpu_memory=24GiB", "parallel.data=3"]), Hardware(gpus=4))


def test_layers_that_are_timed_here_are_simulated_on_more_ranks(device):
    config = compose(["model=tiny", "data.seq_len=16", "swap.gpu_memory=2GiB", "train.compile=false"])
    lines = list(preview_for(config, Hardware(gpus=2), World(device)))
    assert lines[0].startswith("Simulated from layers timed on this") and lines[-1].startswith("Recommended")
    assert lines[1:] != list(preview_for(config, Hardware(gpus=2)))[1:]


def lines_here(world, config):
    return list(preview_here(world, config))


def test_this_machine_is_planned_from_a_folder_with_no_weights(on_ranks, device, tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    config = compose([f"model.path={tmp_path}", "data.seq_len=16", "swap=on_demand", "train.compile=false"])
    first, second = on_ranks(2, device, lines_here, config)
    assert first == second
    assert first[0].startswith("Measured")
    assert sum(line.startswith("Rank") for line in first) == 2


def test_a_lora_plan_says_where_its_adapters_update():
    words = ["model=tiny", "data.seq_len=16", "lora.rank=2", "swap.gpu_memory=2GiB"]
    for policy, place in (("resident", "GPU"), ("prefetch", "CPU")):
        lines = list(preview_for(compose([*words, f"swap={policy}"]), Hardware()))
        assert f"  optimizer    adapters update on the {place} (blocks 0-1)" in lines


def test_few_cores_are_named_as_the_bottleneck():
    lines = preview_for(compose([*QWEN, "swap=prefetch", "swap.gpu_memory=24GiB"]), Hardware(tflops=600, cores=2))
    assert "bottleneck   optimizer updates. To go faster: more CPU cores" in list(lines)[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["swap.gpu_memory=2GiB"], r"needs at least \d\.\d GiB of GPU memory, .* but has 2\.0 GiB"),
        (
            ["swap.gpu_memory=24GiB", "swap.host_memory=16GiB"],
            r"needs at least \d\d\.\d GiB of host memory .* has 16\.0 GiB",
        ),
        ([], "Give the memory of each GPU"),
    ],
)
def test_a_job_that_cannot_fit_is_refused(words, message):
    with pytest.raises(HeadraceError, match=message):
        preview_for(compose([*QWEN, *words]), Hardware())


def test_the_micro_batch_follows_the_budget_unless_it_is_given():
    def size(gib, *words):
        return prepare(compose([*QWEN, *words]), Target(True, 1, int(gib * 2**30))).config.train.micro_batch_size

    assert (size(138), size(8), size(6), size(6, "train.micro_batch_size=4")) == (8, 4, 1, 4)
    assert size(12) == 4  # where 8 rows would fit too, but be slower


def test_model_flops_follow_the_usual_convention():
    chain = prepare(compose(QWEN), Target(False, 1, None)).chain
    parameters = chain.model.num_parameters()
    assert Flops.of(chain).step(2048, 2048**2) == 2048 * (6 * parameters + 6 * 36 * 2048 * 32 * 128)


def test_frozen_weights_spare_an_estimated_backward_pass_half_of_its_matmuls():
    def backward_over_forward(*words):
        job = prepare(compose([*QWEN, *words]), Target(False, 1, None))
        layers = estimated_profile(job.chain, job.batching.limits, Hardware()).layers
        return [layer.keeping.backward / layer.keeping.forward for layer in (layers[1], layers[-1])]

    assert min(backward_over_forward()) > 2
    assert backward_over_forward("lora.rank=16") == pytest.approx([1.2, 1.1], abs=0.05)


def test_remedies_that_are_in_use_are_not_offered():
    words = [*QWEN, "swap=prefetch", "swap.gpu_memory=24GiB", "train.clip_norm=null"]
    late, early = (
        list(preview_for(compose([*words, f"train.update={update}"]), Hardware(tflops=600, cores=1)))[-1]
        for update in ("late", "early")
    )
    assert late == f"{early}; train.update=early"


def test_a_model_that_the_host_cannot_hold_is_refused_before_it_is_measured(monkeypatch):
    monkeypatch.delattr(LayerProfiler, "run")
    with pytest.raises(HeadraceError, match=r"59\.9 GiB for the store"):
        preview_here(World(torch.device("cpu")), compose([*QWEN, "swap.host_memory=8GiB"]))


@pytest.mark.parametrize(
    ("batch", "replicas", "ranks", "size"), [(16, 4, 4, 4), (20, 4, 4, 3), (16, 2, 4, 2), (3, 4, 4, 1)]
)
def test_the_default_micro_batch_leaves_work_for_every_rank(batch, replicas, ranks, size):
    config = compose([*QWEN, f"train.batch_size={batch}", f"parallel.data={replicas}"])
    assert prepare(config, Target(False, ranks, None)).config.train.micro_batch_size == size
