"""Language models whose blocks hand on more than a hidden state give the result of plain PyTorch."""

import dataclasses

import pytest
import torch
import transformers

from framework.distributed.world import World
from framework.engine.forward.generation import Generator
from framework.errors import HeadraceError
from framework.model.batch import Limits
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.model.tracing.observer import Observer
from framework.profiling.estimates import input_sizes
from tests.engine.test_placements import train_mixed
from tests.engine.test_zero_bubble import split_outcome
from tests.support.faults import placing
from tests.support.jobs import VOCABULARY, Job, assert_matches, finish, merged, tiny_config, train, train_plainly

CPU = torch.device("cpu")
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_COMMON |= {"num_key_value_heads": 2, "num_hidden_layers": 6, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GEMMA = {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
_GEMMA |= {"num_kv_shared_layers": 4, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
_INDEXED = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_INDEXED |= {"index_topk": 64, "index_head_dim": 16, "index_n_heads": 2, "indexer_types": ["full", "shared"] * 3}
_SHAPES = {
    "gemma4_text": _GEMMA | {"global_head_dim": 16},
    "gemma3n_text": _GEMMA | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 6},
    "glm_moe_dsa": _INDEXED | {"mlp_layer_types": ["dense"] * 6},
    "dory": {"head_dim": 16, "n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1}
    | {"num_hidden_layers": 4},
}


@dataclasses.dataclass(frozen=True)
class WiredJob(Job):
    architecture: str = "gemma4_text"
    rows: int = 9

    def __post_init__(self):
        if self.architecture not in transformers.CONFIG_MAPPING:
            pytest.skip(f"transformers {transformers.__version__} has no {self.architecture}")

    def model(self):
        sizes = _COMMON | _SHAPES[self.architecture] | self.changes
        config = transformers.AutoConfig.for_model(self.architecture, tie_word_embeddings=self.tied, **sizes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            if name.endswith("q_norm.weight"):  # unscaled scores make training chaotic, in plain PyTorch too
                weight.data /= 4
        return self.freeze(model)


GEMMA = WiredJob()
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("architecture", "ranks", "waves"),
    [
        ("gemma4_text", 2, ()),
        pytest.param("gemma3n_text", 1, (1, 5), marks=slow),
        pytest.param("gemma4_text", 1, (2, 0), marks=slow),
        pytest.param("gemma3n_text", 2, (), marks=slow),
        pytest.param("glm_moe_dsa", 2, (), marks=slow),
    ],
    ids=str,
)
def test_under_every_kind_of_placement(on_ranks, device, architecture, ranks, waves):
    job = WiredJob(architecture)
    outcomes, _ = zip(*on_ranks(ranks, device, train_mixed, job, waves), strict=True)
    assert_matches(job, merged(outcomes), train_plainly(job))


@slow
def test_split_backward_passes(on_ranks, device):
    job = WiredJob(schedule="zero_bubble", owners=[0, 0, 1, 0, 1, 0, 1, 0], rows=13)
    assert_matches(job, split_outcome(on_ranks, 2, device, job), train_plainly(job))


@slow
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_blocks_that_are_called_again(on_ranks, device, ranks):
    job = WiredJob("dory")
    assert_matches(job, merged(on_ranks(ranks, device, train, job)), train_plainly(job))


@slow
@pytest.mark.parametrize("architecture", ["gemma4_text", "gemma3n_text"])
def test_packed_rows(device, architecture):
    job = WiredJob(architecture, packed=48, rows=20, tied=True)
    assert_matches(job, train(World(device), job), train_plainly(job))


@slow
@pytest.mark.parametrize("architecture", ["gemma4_text", "gemma3n_text", "glm_moe_dsa"])
def test_compiled(device, architecture, warnings_logged):
    job = WiredJob(architecture, compiled=True, rows=12, length_multiple=24)
    torch.compiler.reset()
    assert_matches(job, train_mixed(World(device), job)[0], train_plainly(job))
    assert warnings_logged() == []


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
def test_a_router_loss(monkeypatch, compiled):
    """Only models with images have both, so a plain chain is taken for a wired one."""
    monkeypatch.setattr(Observer, "_is_plain", lambda *_: False)
    job = Job("mixtral", {"num_hidden_layers": 2}, rows=6, router_loss=0.1, compiled=compiled, length_multiple=24)
    with placing(kept=[2], held=lambda request: request.profile.bundles_of([2])), job.engine(World(CPU)) as engine:
        assert engine.chain.wired
        assert_matches(job, finish(engine, job), train_plainly(job))


@pytest.mark.gpu
def test_with_the_defaults_of_a_gpu(warnings_logged):
    job = WiredJob(dtype=torch.bfloat16, compiled=True, rows=12, packed=64, length_multiple=64, policy="direct")
    ours = train(World(torch.device("cuda:0")), job)
    assert ours.losses == pytest.approx(train_plainly(job).losses, rel=5e-3)
    assert ours.norms == pytest.approx(train_plainly(job).norms, rel=5e-2)
    assert not [warning for warning in warnings_logged() if "torch.compile" in warning]


def chain_of(config):
    return TokenChain(skeleton(config, torch.float32), CPU, compiled=False)


def test_a_boundary_holds_only_what_later_layers_read():
    chain = chain_of(GEMMA.model().config)
    hidden, embedding, keys_and_values = 32, 8, 2 * 2 * 16
    # Blocks 0 and 1 make keys and values, which the even and the odd blocks read.
    features = [hidden + left * embedding + kinds * keys_and_values for left, kinds in enumerate([0, 1, 2, 2, 2, 1, 0])]
    assert list(input_sizes(chain, Limits(1, 2, 16)).values()) == [2 * 16 * 4 * count for count in reversed(features)]
    assert "model.embed_tokens_per_layer.weight" in chain.structure.gathered


def test_a_model_that_shares_nothing_stays_a_plain_chain():
    unshared = WiredJob(changes={"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0})
    assert not chain_of(unshared.model().config).wired
    assert not chain_of(tiny_config()).wired


def test_layer_dropout_is_refused():
    sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "num_attention_heads": 1, "vocab_size": 16}
    torch.manual_seed(0)
    with pytest.raises(HeadraceError, match="skips blocks at random"):
        chain_of(transformers.OPTConfig(**sizes, num_hidden_layers=24, layerdrop=0.5))


def test_a_clamp_that_changes_a_trained_weight_is_refused():
    job = WiredJob("gemma3n_text", {"altup_coef_clip": 1e-3}, rows=2)
    with pytest.raises(HeadraceError, match=r"changes model.layers.0.altup.prediction_coefs.weight as it runs"):
        train(World(CPU), job)


def test_generation_recomputes_and_says_so(warnings_logged):
    plain, prompts = GEMMA.model().eval(), [[5, 9, 4], [7, 8, 6, 11, 3, 10, 12]]
    with GEMMA.engine(World(CPU)) as engine:
        generator = Generator(engine.chain, 2 * 24, 24)
        continuations = [generator.start(prompt, 0) for prompt in prompts]
        found = []
        list(generator.generate(engine, continuations, 1, (), lambda logits: found.append(logits) or 0))
    with torch.no_grad():
        torch.testing.assert_close(found, [plain(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
    assert generator.longest == 24
    assert "without a key-value cache" in warnings_logged()[0]
