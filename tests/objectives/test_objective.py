"""An objective that the package does not have, written against the interface alone."""

import contextlib
import copy

import pytest
import torch
from torch.nn import functional

from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.errors import HeadraceError
from framework.model.batch import Limits, MicroBatch
from framework.model.blocks import differentiate
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.objectives.objective import Objective, Score
from framework.profiling.settings import Settings
from tests.support.jobs import VOCABULARY, tiny_model

IDS = torch.randint(3, VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(0))


def margins(last_logits):
    """By how much the first row of each pair gives token 7 a higher logit than the second."""
    return last_logits[0::2, 7] - last_logits[1::2, 7]


class Pairs(Objective):
    group_size = 2
    figures = ("margin",)

    def terms(self, batch):
        return batch.size // 2

    def score(self, chain, feed, hidden):
        margin = margins(chain.logits(hidden[:, -1]))
        return Score(functional.softplus(-margin).sum().double(), {"margin": margin.detach().sum()})

    @torch.enable_grad()
    def score_and_differentiate(self, chain, feed, hidden, scale, gradient, accumulate):
        score = self.score(chain, feed, leaf := hidden.detach().requires_grad_())
        result, gradients = differentiate([score.loss], [scale.double()], leaf, chain.trained_by(chain.head))
        gradient.copy_(result)
        accumulate(gradients)
        return Score(score.loss.detach(), score.figures)


def engine_of(world):
    plain = tiny_model()
    values, model = plain.state_dict(), skeleton(copy.deepcopy(plain.config), torch.float32)
    chain, settings = TokenChain(model, world.device, compiled=False), Settings(Limits(3, 4, 6), clip_norm=None)
    engine = build_engine(chain, Pairs(), lambda names: [(name, values[name]) for name in names], world, settings)
    return contextlib.closing(engine)


def one_step(world):
    with engine_of(world) as engine:
        result = engine.step([MicroBatch(part, part) for part in IDS.split([4, 2, 2])], 0.0)
        return result.loss, result.grad_norm, result.targets, engine.figures["margin"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_its_loss_gradient_and_figures_are_those_of_the_whole_batch(on_ranks, device, ranks):
    plain = tiny_model()
    margin = margins(plain(IDS).logits[:, -1])
    (loss := functional.softplus(-margin).mean()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
    wanted = loss.item(), norm.item(), 4, margin.mean().item()
    assert on_ranks(ranks, device, one_step) == [pytest.approx(wanted, rel=1e-4)] * ranks


def test_a_micro_batch_that_parts_a_group_is_refused():
    with engine_of(World(torch.device("cpu"))) as engine, pytest.raises(HeadraceError, match="2 rows together"):
        engine.step([MicroBatch(part, part) for part in IDS.split([3, 3, 2])], 0.0)
