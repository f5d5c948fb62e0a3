"""Memory stays where the plan put it."""

import contextlib
import ctypes
import dataclasses
import functools
import gc
import threading

import pytest
import torch

from framework.distributed.machine import used_host_memory
from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.model.batch import Limits, MicroBatch
from framework.model.config import ModelConfig
from framework.model.hf.conversion import StoredWeights
from framework.model.hf.initialize import random_weights
from framework.model.hf.source import open_model, skeleton, weight_files
from framework.model.tokens import TokenChain
from framework.objectives.supervised import Supervised
from framework.plan.policies import SwapConfig
from framework.plan.schedules import ScheduleConfig
from framework.profiling.estimates import Hardware, estimated_profile, estimated_temporaries
from framework.profiling.settings import Settings
from framework.sizes import parse_size
from tests.support.jobs import Job, tiny_config, tiny_model

GPU = torch.device("cuda", 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("policy", "compiled"), [("prefetch", True), ("prefetch", False), ("auto", False)])
def test_reserved_memory_does_not_grow_with_ragged_batches(policy, compiled):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 64, "vocab_size": 32000}
    job = Job("qwen3", shape, dtype=torch.bfloat16, rows=1400, lengths=(4, 1024), batch_size=7, micro_batch_size=4)
    job = dataclasses.replace(job, policy=policy, compiled=compiled, length_multiple=64, gpu_memory="6GiB")
    torch.compiler.reset()
    with job.engine(World(GPU)) as engine:
        reserved = []
        for batches in job.steps():
            assert not engine.step(batches, job.lr).skipped
            reserved.append(torch.cuda.memory_reserved())
    print(f"reserved at steps 5 and 200: {reserved[4]}, {reserved[199]}")
    assert reserved[199] == pytest.approx(reserved[4], rel=0.01)
    assert max(reserved) <= parse_size("", job.gpu_memory)


WORDS = 151936
SHORT_LAST_CHUNK = Limits(1, 2, 2048)  # a row has one target less than tokens


def with_a_large_head(width, device, compiled):
    config = tiny_config("qwen3", hidden_size=width, vocab_size=WORDS, num_hidden_layers=1, tie_word_embeddings=True)
    return TokenChain(skeleton(config, torch.bfloat16), device, compiled)


@pytest.mark.parametrize("width", [2048, 5120])
def test_the_heads_gradient_has_room_beside_the_logits_and_their_gradient(width):
    chain = with_a_large_head(width, torch.device("cpu"), compiled=True)
    profile = estimated_profile(chain, SHORT_LAST_CHUNK, Hardware())
    elements = (2 * chain.logits_chunk(4096, chain.compiled) + width) * WORDS
    assert estimated_temporaries(chain, SHORT_LAST_CHUNK, profile) >= 2 * elements


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "compiled"), [(2048, True), (5120, False)])
def test_a_head_whose_gradient_fits_no_gap_stays_within_the_plan(width, compiled):
    chain, tokens = with_a_large_head(width, GPU, compiled), torch.arange(4096).view(2, -1)
    weights = functools.partial(random_weights, chain.model, 0, GPU)
    settings = Settings(SHORT_LAST_CHUNK, swap=SwapConfig("prefetch", "20GiB"))
    with contextlib.closing(build_engine(chain, Supervised(chain.compiled), weights, World(GPU), settings)) as engine:
        assert not engine.step([MicroBatch(tokens, tokens)], 1e-3).skipped
        assert torch.cuda.memory_reserved() <= engine.planned.device_bytes(0)


@contextlib.contextmanager
def peak_over_the_start():
    """How far host memory rose."""
    gc.collect()
    samples, done, result = [used_host_memory()], threading.Event(), []

    def watch():
        while not done.wait(0.001):
            samples.append(used_host_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield result
    finally:
        done.set()
        watcher.join()
    result.append(max(*samples, used_host_memory()) - samples[0])


def load_and_export(world, folder):
    with Job().engine(world):  # so that the code is loaded already
        pass
    model = open_model(ModelConfig(str(folder / "base")), torch.bfloat16)
    stored, read = StoredWeights(model, weight_files(str(folder / "base"))), []
    tensor, stored._tensor = stored._tensor, lambda key: read.append(key) or tensor(key)
    # Given owners, no layer is timed. On the CPU that would add what stands for the GPU's temporaries.
    split = ScheduleConfig(owners=[layer % 2 for layer in range(10)])
    settings = Settings(Limits(1, 1, 8), swap=SwapConfig("prefetch"), schedule=split)
    with peak_over_the_start() as loading:
        engine = build_engine(TokenChain(model, world.device, False), Supervised(False), stored, world, settings)
    with contextlib.closing(engine):
        with peak_over_the_start() as saving:
            engine.export(folder / "export")
        owned = [name for state in engine.states.values() for name in state.layout.names]
        # Loading touches only these pages of an unpinned store.
        written = sum(state.weights.nbytes + state.remainder.nbytes for state in engine.states.values())
        return sorted(read), sorted(owned), loading[0] - written, saving[0]


def test_a_rank_reads_only_its_layers_and_peaks_within_one_of_them(on_ranks, tmp_path):
    model = tiny_model(hidden_size=512, intermediate_size=20480, num_hidden_layers=8)
    model.save_pretrained(tmp_path / "base")
    layer = sum(weight.nbytes for weight in model.model.layers[0].parameters())
    results = on_ranks(2, torch.device("cpu"), load_and_export, tmp_path)
    for read, owned, loading, saving in results:
        assert read == owned
        assert loading <= layer
        assert saving <= layer
    assert sorted(name for read, *_ in results for name in read) == sorted(model.state_dict())


def host_growth(world, replicas, schedule):
    """Resident memory in mid-training, beyond that with the same layout and next to no parameters."""

    def resident(**shape):
        model = skeleton(tiny_config(num_hidden_layers=8, tie_word_embeddings=True, **shape), torch.float32)
        settings = Settings(Limits(8, 1, 8), swap=SwapConfig("prefetch"), schedule=split)
        weights, tokens = functools.partial(random_weights, model, 0, world.device), torch.ones(1, 8, dtype=torch.int64)
        with contextlib.closing(
            build_engine(TokenChain(model, world.device, False), Supervised(False), weights, mesh, settings)
        ) as engine:
            for _ in range(2):
                engine.step([MicroBatch(tokens, tokens)] * 4, 1e-3)
            # On the CPU, what stands for the GPU's memory is in the same process.
            engine._executor.memory._slots.clear()
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            return used_host_memory()

    mesh = world.on_mesh(replicas)
    owners, looped = [layer % mesh.depth for layer in range(10)], schedule == "looped"
    split = ScheduleConfig(schedule, owners if looped else sorted(owners), list(range(mesh.depth)) if looped else None)
    large = resident(hidden_size=1024, intermediate_size=4096, vocab_size=48000)
    return large - resident()  # in this order, so that both count the kernels that the large model loads


@pytest.mark.slow
def test_four_ranks_take_the_host_memory_of_one(on_ranks, device):
    """A third of the parameters are in a table that the first and last layers share."""
    (alone,) = on_ranks(1, device, host_growth, 1, "looped")
    assert alone > 16 * 150e6 * 0.95
    for layout in [(1, "looped"), (1, "gpipe"), (1, "1f1b"), (2, "looped"), (2, "1f1b"), (4, "looped")]:
        together = sum(on_ranks(4, device, host_growth, *layout))
        print(f"{layout}: {together / 2**20:.0f} MiB, against {alone / 2**20:.0f} on one rank")
        assert together == pytest.approx(alone, rel=0.1)
