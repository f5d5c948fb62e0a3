"""What the chain spends on images: how often the tower runs, what it keeps, and the estimate of both."""

import re
from collections import Counter

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from framework.cli.plan import preview_for
from framework.job.compose import compose
from framework.model.batch import Limits
from framework.model.images.chain import ImageChain
from framework.model.images.vision import Vision
from framework.ops.device import seed_all
from framework.profiling.estimates import Hardware
from tests.engine.test_garbage import shapes_in_cycles
from tests.support.processors import toy_processor, write_image_rows
from tests.support.vision import micro_batch, save_vision_model, vision_model

CPU = torch.device("cpu")


def opened(folder, family, trained):
    """A chain whose weights are all in place, and a micro-batch with none, one and two images."""
    model, path, processor = vision_model(family).train(), write_image_rows(folder), toy_processor(family)
    vision = Vision.of(model, micro_batch(processor, path, [1]))
    for name in vision.parameters - vision.trained(trained):
        model.get_parameter(name).requires_grad_(False)
    return ImageChain(model, CPU, False, 0.0, vision), micro_batch(processor, path, [0, 1, 2])


def through_the_stem(chain, batch):
    feed = chain.feed(batch)
    chain.sides(feed)
    seed_all(CPU, 0)
    hidden = chain.forward(0, feed, None)
    chain.logits(hidden[0])
    seed_all(CPU, 0)
    return hidden, chain.backward(0, feed, None, hidden)[1]


@pytest.mark.parametrize(("trained", "runs"), [(None, 1), ("projector", 1), ("all", 3)])
def test_a_frozen_tower_runs_once_and_a_trained_one_a_block_at_a_time(tmp_path, trained, runs):
    chain, batch = opened(tmp_path, "gemma3", trained)
    calls = Counter()
    for name in chain.vision.blocks:
        chain.model.get_submodule(f"{name}.layer_norm1").register_forward_hook(lambda *_, at=name: calls.update([at]))
    _, gradients = through_the_stem(chain, batch)
    assert calls == dict.fromkeys(chain.vision.blocks, runs)
    assert gradients.keys() & chain.vision.parameters == chain.vision.trained(trained)


@pytest.mark.parametrize("trained", ["projector", "all"])
def test_dropout_is_the_same_in_both_passes(tmp_path, trained):
    chain, batch = opened(tmp_path, "llava", trained)
    model = chain.model
    for name in chain.vision.blocks:
        model.get_submodule(name).self_attn.dropout = 0.3
    model.model.multi_modal_projector.act = torch.nn.Dropout(0.3)
    hidden, gradients = through_the_stem(chain, batch)

    seed_all(CPU, 0)
    plain = model(input_ids=batch.input_ids, **batch.image_inputs, output_hidden_states=True).hidden_states[0]
    plain.backward(hidden)
    torch.testing.assert_close(hidden, plain)
    wanted = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(gradients, wanted)


@pytest.mark.parametrize("trained", [None, "all"])
def test_the_stem_leaves_no_tensor_for_the_collector(tmp_path, trained):
    chain, batch = opened(tmp_path, "qwen2_5_vl", trained)
    through_the_stem(chain, batch)
    with shapes_in_cycles() as shapes:
        through_the_stem(chain, batch)
    assert shapes == []


def test_the_estimate_is_the_arithmetic_of_the_towers_blocks_for_every_row(tmp_path):
    chain, _ = opened(tmp_path, "qwen2_5_vl", None)
    row = micro_batch(toy_processor("qwen2_5_vl"), tmp_path / "rows.jsonl", [2])
    limits = Limits(1, 3, 100, with_images=row)
    largest = chain.largest_batch(limits)
    assert largest.input_ids.shape == (3, 100) and len(largest.image_inputs["image_grid_thw"]) == 6
    estimate = chain.stem_cost(limits)
    chain.model.set_attn_implementation("eager")  # whose matmuls torch counts
    with FlopCounterMode(display=False) as counter:
        chain.forward(0, chain.feed(largest), None)
    in_blocks = [
        sum(ops.values()) for name, ops in counter.flop_counts.items() if re.search(r"visual\.blocks\.\d$", name)
    ]
    assert len(in_blocks) == 3 and estimate.backward_flops == 0
    assert estimate.forward_flops == pytest.approx(sum(in_blocks), rel=0.15)  # only one block has no window


def test_a_plan_counts_the_tower_and_its_training(tmp_path):
    words = f"model.path={save_vision_model('llava', tmp_path / 'base')} data.train={write_image_rows(tmp_path)}"

    def seconds(*more):
        config = compose([*words.split(), "swap=prefetch", "swap.gpu_memory=24GiB", *more])
        return float(re.search(r"and takes (\S+) s for a", "\n".join(preview_for(config, Hardware())))[1])

    assert seconds("model.train_vision=all") == pytest.approx(5 * seconds(), rel=0.1) != 0
