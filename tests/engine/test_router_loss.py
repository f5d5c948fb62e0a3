"""A mixture of experts gets the router loss that transformers gives the whole step, however the step is split."""

import dataclasses

import pytest
import torch

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from tests.support.jobs import Job, assert_matches, merged, tiny_config, tiny_model, train, train_plainly

CPU = torch.device("cpu")
ROUTED = Job("mixtral", {"num_local_experts": 5, "initializer_range": 0.1}, router_loss=0.5, rows=13)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {}),
        (1, {"policy": "auto"}),
        (1, {"packed": 48, "batch_size": 3}),
        (2, {"replicas": 2}),
        (2, {"schedule": "gpipe"}),
        (3, {}),
        (3, {"schedule": "gpipe", "owners": [0, 1, 1, 1, 2]}),
        (4, {"replicas": 2}),
    ],
    ids=str,
)
def test_it_matches_transformers(on_ranks, device, ranks, changes):
    """The last step has one row, so a replica has no tokens."""
    job = dataclasses.replace(ROUTED, **changes)
    assert_matches(job, merged(on_ranks(ranks, device, train, job)), train_plainly(job))


def test_it_changes_the_gradient():
    with_it, without = (train(World(CPU), dataclasses.replace(ROUTED, router_loss=size)) for size in (0.5, 0))
    assert with_it.losses[0] == without.losses[0]
    assert with_it.norms[0] != pytest.approx(without.norms[0], rel=1e-3)


def test_an_expert_with_no_tokens_holds_nothing_up(on_ranks, device):
    job = dataclasses.replace(ROUTED, changes={"num_local_experts": 64}, lengths=(4, 5), rows=7, replicas=2)
    assert_matches(job, merged(on_ranks(2, device, train, job)), train_plainly(job))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compiled(dtype, warnings_logged):
    # transformers' grouped experts compile only in bf16.
    changes = ROUTED.changes | ({"experts_implementation": "batched_mm"} if dtype == torch.float32 else {})
    job = dataclasses.replace(ROUTED, changes=changes, dtype=dtype, compiled=True, length_multiple=24, rows=12)
    ours, theirs = train(World(torch.device("cuda", 0)), job), train_plainly(job)
    if dtype == torch.float32:
        assert_matches(job, ours, theirs)
    else:  # rounding sends some tokens to other experts, so single weights cannot be compared
        assert ours.losses + ours.router_losses == pytest.approx(theirs.losses + theirs.router_losses, rel=5e-3)
    assert warnings_logged() == []


def test_1f1b_and_a_dense_model_refuse_it():
    with pytest.raises(HeadraceError, match="schedule=1f1b does not give"):
        dataclasses.replace(ROUTED, schedule="1f1b").engine(World(CPU))
    with pytest.raises(HeadraceError, match="has no router loss"):
        TokenChain(skeleton(tiny_config(), torch.float32), CPU, False, router_loss=0.1)


@pytest.mark.parametrize(
    ("asked", "word", "coefficient"), [(True, "null", 0.25), (False, "null", None), (False, "2", 2), (True, "0", None)]
)
def test_the_coefficient_follows_the_models_config_unless_it_is_given(tmp_path, asked, word, coefficient):
    tiny_model("mixtral", output_router_logits=asked, router_aux_loss_coef=0.25).save_pretrained(tmp_path)
    router = prepare(
        compose([f"model.path={tmp_path}", f"model.router_loss={word}"]), Target(False, 1, None)
    ).chain.router
    assert (router and router.coefficient) == coefficient
