"""`optimizer=muon` gives the result of `torch.optim.Muon` with `torch.optim.AdamW`, in every placement and layout."""

import threading
from dataclasses import replace

import pytest
import torch

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.plan.program import OPTIMIZER, Kind
from framework.plan.simulator import simulate
from tests.engine.test_placements import train_mixed
from tests.engine.test_waits import JOB, train_with_delays
from tests.support.jobs import Job, assert_matches, finish, masters, merged, same_bits, train, train_plainly
from tests.support.launching import assert_same_tensors, figures, metrics, run_on, saved, stored
from tests.support.lora import with_pefts_lora

MUON = Job(state={"name": "muon"}, rows=13)
# Newton-Schulz runs in bf16, where the last bit of a gradient can change how all that follows is rounded.
NEAR = {"figures": 2e-3, "update": 0.15}


class Adapted(Job):
    def model(self):
        return with_pefts_lora(super().model(), self.seed, target_modules="all-linear")


def test_placements_match_torch_and_differ_in_no_bit(device):
    outcomes = [train(World(device), replace(MUON, policy=policy)) for policy in ("prefetch", "resident", "on_demand")]
    assert_matches(MUON, merged(outcomes), train_plainly(MUON, device), **NEAR)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_a_cpu_without_bf16_is_warned_of(monkeypatch, warnings_logged, has_bf16):
    monkeypatch.setattr("framework.engine.builder.cpu_has_bf16_matmul", lambda: has_bf16)
    with MUON.engine(World(torch.device("cpu"))):
        assert ["Muon multiplies in bf16" in warning for warning in warnings_logged()] == [True] * (not has_bf16)


def test_flushing_after_each_step_changes_no_bit(device):
    job = replace(MUON, dtype=torch.bfloat16)
    with job.engine(World(device)) as engine:
        for batches in job.steps():
            engine.step(batches, job.lr)
            engine.flush()
        flushed = masters(engine)
    overlapped = train(World(device), job)
    assert same_bits(overlapped, replace(overlapped, weights=flushed))


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {"schedule": "1f1b", "policy": "auto"}),
        (2, {"replicas": 2, "policy": "resident"}),
        # One rank has no matrix.
        pytest.param(4, {"replicas": 4, "frozen": "self_attn", "tied": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_pipelines_and_replicas(on_ranks, device, ranks, changes):
    job = replace(MUON, **changes)
    assert_matches(job, merged(on_ranks(ranks, device, train, job)), train_plainly(job, device), **NEAR)


@pytest.mark.slow
def test_all_kinds_of_placement_on_two_by_two(on_ranks, device):
    job = replace(MUON, changes={"num_hidden_layers": 6}, replicas=2)
    outcomes = [outcome for outcome, _ in on_ranks(4, device, train_mixed, job)]
    assert_matches(job, merged(outcomes), train_plainly(job, device), **NEAR)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_delays_and_nan_in_free_slots_change_nothing(on_ranks, device, replicas):
    job = replace(JOB, changes={"num_hidden_layers": 6}, tied=False, policy="auto", replicas=replicas, state=MUON.state)
    outcomes = on_ranks(replicas, device, train_with_delays, job)
    merged([outcome for by_lane in outcomes for outcome in by_lane.values()])


def test_fused_experts_and_their_biases_are_left_to_adamw(device):
    job = replace(MUON, architecture="gpt_oss", changes={"num_hidden_layers": 2})
    with job.engine(World(device)) as engine:
        names = [name for bundle in engine.chain.bundles if bundle.muon for name in bundle.layout.names]
        assert {name.split(".")[-2] for name in names} == {"q_proj", "k_proj", "v_proj", "o_proj", "router"}
        assert_matches(job, finish(engine, job), train_plainly(job, device), **NEAR)


def test_the_plan_counts_its_state_and_its_time_and_gives_the_cpu_no_matrix(device):
    with replace(MUON, dtype=torch.bfloat16, policy="auto").engine(World(device)) as engine:
        planner, rates = engine.planned.planner, engine.planned.rooms[0].rates
    with replace(MUON, dtype=torch.bfloat16).engine(World(device)) as engine:
        muons = {index for index, bundle in enumerate(engine.chain.bundles) if bundle.muon}
        for index, state in engine.states.items():
            held = sum(tensor.nbytes for tensor in vars(state).values() if torch.is_tensor(tensor))
            assert held == planner.profile.bundles[index].state_bytes
            assert held == state.layout.count * (10 if index in muons else 14)
        program = engine.plan.training
    assert program.placement.relayed == muons and len(muons) == 3
    assert not any(action.index in muons for action in program.actions if action.lane == OPTIMIZER)
    assert {action.index for action in program.actions if action.kind is Kind.RELAY} == muons

    flops = sum(bundle.update_flops for bundle in planner.profile.bundles)
    slow = replace(rates, newton_schulz=flops / 1000)
    assert simulate([program], planner.profile, [slow])[0].seconds == pytest.approx(1000, rel=0.05)


@pytest.mark.gpu
def test_the_lanes_new_threads_take_no_more_gpu_memory_in_later_steps_and_closing_ends_the_worker():
    job = replace(MUON, dtype=torch.bfloat16)
    with job.engine(World(torch.device("cuda", 0))) as engine:
        allocated = []
        for _ in range(8):
            engine.step(job.steps()[0], job.lr)
            allocated.append(torch.cuda.memory_allocated())
    assert max(allocated) - allocated[0] < 1 << 20  # a workspace of cuBLAS has several MiB
    assert not [thread for thread in threading.enumerate() if "newton-schulz" in thread.name]


def test_lora_factors_match_torch(device, tmp_path):
    words = saved(tmp_path, MUON, "optimizer=muon", "lora.rank=4", "lora.alpha=6", "optimizer.muon_lr=0.01")
    run_on(World(device), [*words, "swap=resident", "train.compile=false"])
    plain = train_plainly(Adapted(rows=MUON.rows, state={"name": "muon", "muon_lr": 0.01}))
    *steps, evaluation = metrics(tmp_path / "run")
    assert [step["grad_norm"] for step in steps] == pytest.approx(plain.norms, rel=1e-2)
    assert evaluation["eval_loss"] == pytest.approx(plain.eval_loss, rel=1e-3)


def test_a_run_resumes_bit_for_bit_and_in_another_layout(on_ranks, device, tmp_path):
    words = saved(tmp_path, MUON, "optimizer=muon", "train.precision=bf16", "swap=prefetch", "train.compile=false")
    whole, run, wide = (tmp_path / name for name in ("whole", "run", "wide"))
    run_on(World(device), [*words, f"output_dir={whole}"])
    run_on(World(device), [*words, "train.time_limit=0s"])
    keys = stored(run / "checkpoints/step-00000001").keys()
    fields = {key.rpartition("/")[2] for key in keys if "q_proj" in key}
    assert fields == {"weights", "remainder", "mean"} and "model.norm.weight/square" in keys
    with pytest.raises(HeadraceError, match=r'optimizer\.name was "muon", and is "adamw"'):
        run_on(World(device), [word for word in words if word != "optimizer=muon"])
    run_on(World(device), words)
    assert figures(run) == figures(whole)
    assert_same_tensors(run / "model", whole / "model")

    on_ranks(2, device, run_on, [*words, f"output_dir={wide}", "parallel.data=2", "train.time_limit=0s"], 2)
    run_on(World(device), [*words, f"output_dir={wide}"])
    assert figures(wide) == pytest.approx(figures(whole), rel=1e-2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer=muon optimizer.moments=8bit", "8bit works only with optimizer=adamw"),
        ("optimizer=muon optimizer.weights=stochastic", "stochastic works only with optimizer=adamw"),
        ("optimizer=muon train.update=early train.clip_norm=null", "optimizer=muon would be too slow"),
        ("optimizer=muon optimizer.ns_steps=0", "from 1 to 99"),
        ("optimizer=muon optimizer.lr=0 optimizer.muon_lr=0.02", "must then be above 0"),
        ("optimizer.momentum=0.9", "no effect without optimizer=muon"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(HeadraceError, match=message):
        compose(["model=tiny", "data.train=a.txt", *words.split()])


def test_a_job_that_trains_no_matrix_of_a_block_is_refused():
    with pytest.raises(HeadraceError, match="none is trained"):
        replace(MUON, frozen="proj").engine(World(torch.device("cpu")))
