"""Every schedule, with and without replicas, gives the result of plain PyTorch."""

import dataclasses
import math
from contextlib import closing
from unittest import mock

import pytest
import torch
import transformers

from framework.distributed.world import World
from framework.engine import shards
from framework.engine.builder import build_engine
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.run import run
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.objectives.supervised import Supervised
from framework.plan.program import Kind
from tests.engine.test_engine import train_and_export
from tests.engine.test_placements import SIX, train_mixed
from tests.support.jobs import (
    Job,
    assert_matches,
    finish,
    masters,
    merged,
    ragged_rows,
    same_bits,
    train,
    train_plainly,
)
from tests.support.launching import write_rows
from tests.support.sweeps import sweep


def check(on_ranks, ranks, device, job, **tolerances):
    assert_matches(job, merged(on_ranks(ranks, device, train, job)), train_plainly(job), **tolerances)


@pytest.mark.parametrize(
    ("schedule", "ranks", "tied", "micro_batch_size", "policy"),
    sweep(["1f1b", "gpipe"], [2, 4, 1], [(False, 1, "auto"), (True, 2, "prefetch"), (True, 6, "resident")]),
)
def test_one_stage_on_each_rank(on_ranks, device, schedule, ranks, tied, micro_batch_size, policy):
    check(on_ranks, ranks, device, Job(schedule=schedule, tied=tied, micro_batch_size=micro_batch_size, policy=policy))


@pytest.mark.parametrize(
    ("ranks", "replicas", "policy"),
    sweep([(2, 2), (3, 3), (4, 2)], ["auto", "prefetch", "direct", "on_demand", "resident"]),
)
def test_replicas(on_ranks, device, ranks, replicas, policy):
    """Three micro-batches do not divide between two, and the last step leaves all replicas but one with no rows."""
    check(on_ranks, ranks, device, Job(replicas=replicas, policy=policy, tied=policy != "direct", rows=13))


@pytest.mark.parametrize("schedule", ["looped", "gpipe", "1f1b"])
def test_two_by_two_in_bf16(on_ranks, device, schedule):
    job = Job(replicas=2, schedule=schedule, tied=True, dtype=torch.bfloat16, micro_batch_size=1)
    check(on_ranks, 4, device, job, figures=5e-3, update=0.1)


def train_noting_losses(world, job):
    with job.engine(world) as engine:
        return finish(engine, job), [a.micro_batch for a in engine.plan.training.actions if a.kind is Kind.LOSS]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("policy", ["prefetch", "resident"])
def test_a_head_that_is_spread_over_ranks(on_ranks, device, policy, tied):
    job = Job(owners=[0, 1, 2, 0, 1], head_owners=[2, 0], micro_batch_size=1, rows=13, tied=tied, policy=policy)
    outcomes, taken = zip(*on_ranks(3, device, train_noting_losses, job), strict=True)
    assert taken == ([2, 5], [0, 3], [1, 4])
    assert_matches(job, merged(outcomes), train_plainly(job))


@pytest.mark.parametrize(
    ("schedule", "changes"),
    sweep(["looped", "1f1b"], [{}, {"early": True, "clip_norm": None}, {"frozen": "mlp"}]),
    ids=str,
)
def test_all_kinds_of_placement_on_two_by_two(on_ranks, device, schedule, changes):
    job = dataclasses.replace(SIX, replicas=2, schedule=schedule, rows=13, **changes)
    outcomes = [outcome for outcome, _ in on_ranks(4, device, train_mixed, job)]
    assert_matches(job, merged(outcomes), train_plainly(job))


def test_an_expert_with_tokens_on_one_replica_only(on_ranks, device):
    check(on_ranks, 2, device, Job("mixtral", {"num_local_experts": 16}, replicas=2))


def test_dropout_does_not_follow_the_layout(on_ranks, device):
    job = Job("gpt2", {"resid_pdrop": 0.2, "embd_pdrop": 0.2})
    piped = merged(on_ranks(4, device, train, dataclasses.replace(job, replicas=2, schedule="1f1b")))
    assert_matches(job, piped, train(World(device), job))
    assert not same_bits(piped, train(World(device), dataclasses.replace(job, seed=1)))


def export_on_first_rank(world, job, folder):
    return train_and_export(world, job, folder if world.rank == 0 else folder / "no such place")[0]


@pytest.mark.parametrize("policy", ["prefetch", "resident"])
def test_shards_are_exported_whole_by_the_first_rank_alone(on_ranks, device, policy, tmp_path):
    job = Job(replicas=2, schedule="gpipe", tied=True, policy=policy)
    outcome = merged(on_ranks(4, device, export_on_first_rank, job, tmp_path / "model"))
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert all(torch.equal(weight, outcome.weights[name]) for name, weight in model.named_parameters())


@pytest.mark.slow
def test_two_by_two_compiled(on_ranks, device):
    check(on_ranks, 4, device, Job(replicas=2, tied=True, rows=12, policy="auto", compiled=True, length_multiple=24))


def step_with_no_finite_loss(world, job):
    with job.engine(world) as engine:
        before = masters(engine)
        engine.chain.blocks[1].mlp.register_forward_hook(lambda module, args, output: output * math.inf)
        skipped = engine.step(job.steps()[0], job.lr).skipped
        return skipped and all(torch.equal(weight, before[name]) for name, weight in masters(engine).items())


def test_early_updates_skip_a_non_finite_loss_in_every_shard(on_ranks, device):
    """No token of the batch is in the embedding's second shard, so its own gradient is finite."""
    job = Job(changes={"vocab_size": 1000}, replicas=2, early=True, clip_norm=None)
    assert on_ranks(2, device, step_with_no_finite_loss, job) == [True, True]


def warnings_of_a_step(world, counting):
    job = Job(replicas=2, micro_batch_size=3)
    model = skeleton(job.model().config, torch.float32)
    mlp = model.model.layers[0].mlp
    mlp.register_buffer("calls", torch.zeros(()))
    mlp.register_forward_hook(lambda mlp, *_: (mlp.calls.add_(counting), None)[1])
    values = job.model().state_dict()
    chain = TokenChain(model, world.device, False)

    def weights(names):
        return [(name, values[name]) for name in names if name in values]

    with (
        mock.patch.object(shards, "warn_once") as warn,
        closing(build_engine(chain, Supervised(chain.compiled), weights, world.on_mesh(2), job.settings())) as engine,
    ):
        engine.step(job.steps()[0], job.lr)
    return [call.args[0].partition(". With")[0] for call in warn.call_args_list]


def test_a_buffer_that_replicas_change_apart_is_reported(on_ranks, device):
    assert on_ranks(2, device, warnings_of_a_step, 0) == [[], []]
    assert on_ranks(2, device, warnings_of_a_step, 1) == [
        ["Training changes buffers such as model.layers.0.mlp.calls"],
        [],
    ]


def refusal(world, folder, words, second_ranks):
    config = compose([*words, f"output_dir={folder / 'run'}", *(second_ranks if world.rank else [])])
    with pytest.raises(HeadraceError) as error:
        run(config, world)
    return str(error.value)


@pytest.mark.parametrize("key", ["data.train", "optimizer.lr"])
def test_ranks_with_different_jobs_are_refused(on_ranks, tmp_path, key):
    for seed in (0, 1):
        write_rows(tmp_path / f"{seed}.jsonl", ragged_rows(4, 8, 8, seed))
    words = ["model=tiny", f"data.train={tmp_path / '0.jsonl'}"]
    other = f"{key}={tmp_path / '1.jsonl' if key == 'data.train' else 0.1}"
    for message in on_ranks(2, torch.device("cpu"), refusal, tmp_path, words, [other]):
        assert message.startswith(f"{key} differs between rank 0 and rank 1.")
