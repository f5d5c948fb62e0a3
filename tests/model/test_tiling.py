import pytest
import torch
from torch import nn

from framework.distributed.world import World
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.transforms.tiling import has_tiles, tile_mlps
from framework.ops.device import retained_by
from framework.ops.torch_private import graphs_compiled
from tests.support.jobs import Job, assert_matches, tiny_model, train, train_plainly


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_tiles_train_as_the_whole_does(device, architecture):
    job = Job(architecture, tiles=3)
    assert_matches(job, train(World(device), job), train_plainly(job))


@pytest.mark.gpu
def test_tiled_blocks_compile_and_share_their_graphs(warnings_logged):
    job, before = (
        Job(tiles=3, compiled=True, lengths=(24, 24), rows=12, changes={"num_hidden_layers": 8}),
        graphs_compiled(),
    )
    assert_matches(job, train(World(torch.device("cuda", 0)), job), train_plainly(job))
    assert graphs_compiled() - before < 8
    assert not warnings_logged()


def test_a_tiled_mlp_keeps_only_its_input():
    block, hidden = tiny_model().model.layers[0], torch.randn(1, 64, 32, requires_grad=True)

    def kept():
        return retained_by(lambda: block.mlp(hidden), hidden.device, block.parameters())

    assert kept() > 5 * hidden.nbytes
    assert tile_mlps([block], (32,), 4) == 1
    assert kept() <= hidden.nbytes


def test_an_mlp_that_mixes_tokens_is_left_whole():
    class Shifting(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden + hidden.roll(1, 1))

    block = nn.ModuleDict({"mlp": Shifting(32, 32)})
    assert tile_mlps([block], (32,), 4) == 0
    assert not has_tiles(block)


@pytest.mark.parametrize(("budget", "tiled"), [(48, False), (16, True)])
def test_only_a_row_that_would_not_fit_is_tiled(warnings_logged, budget, tiled):
    words = "model=qwen3_4b model.init=random model.shape.num_hidden_layers=2 data.seq_len=65536 train.batch_size=1"
    job = prepare(compose(words.split()), Target(True, 1, budget << 30))
    assert [has_tiles(block) for block in job.chain.blocks] == [tiled] * 2
    assert any("8 tiles" in warning for warning in warnings_logged()) == tiled
