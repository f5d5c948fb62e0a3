"""A small job, trained both by Headrace and by plain PyTorch."""

import contextlib
import copy
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from framework.data.batching.packing import Packed
from framework.data.batching.steps import Batching
from framework.data.rows import Row
from framework.engine.builder import build_engine
from framework.model.hf.source import skeleton
from framework.model.transforms.fp8 import use_fp8
from framework.model.transforms.isolation import isolate_documents
from framework.model.transforms.kernels import chain_with_kernels
from framework.model.transforms.tiling import tile_mlps
from framework.objectives.supervised import Supervised
from framework.optim.adamw import AdamWConfig
from framework.plan.policies import SwapConfig
from framework.plan.schedules import ScheduleConfig
from framework.profiling.settings import Settings

VOCABULARY = 131
_PLAIN_RUNS = {}
_ATTENTION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = _ATTENTION | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
_STATE_SPACE = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 8}
_SHAPES = {
    "bamba": _ATTENTION | _STATE_SPACE | {"attn_layer_indices": [1]},
    "gpt_oss": _ATTENTION | {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "glm4_moe": _ATTENTION | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_moe": _ATTENTION | _EXPERTS,
    "llama": _ATTENTION,
    "qwen3": _ATTENTION,
    "gemma2": _ATTENTION | {"sliding_window": 6, "final_logit_softcapping": 0.5},
    "mixtral": _ATTENTION | {"num_local_experts": 3},
    "mistral": _ATTENTION | {"sliding_window": 6},
    "phimoe": _ATTENTION | {"sliding_window": 12, "num_local_experts": 2, "router_jitter_noise": 0.0},
    "mamba": {"hidden_size": 32, "state_size": 4},
    "roberta": {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "is_decoder": True},
    "gpt2": {"n_embd": 32, "n_head": 4, "n_positions": 64, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}


def tiny_config(architecture="llama", **changes):
    common = {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(architecture, **_SHAPES[architecture] | common | changes)


def tiny_model(architecture="llama", **changes):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(tiny_config(architecture, **changes), dtype=torch.float32)


def ragged_rows(count, shortest=4, longest=24, seed=0):
    """Each has a prompt that is not learned."""
    random, rows = np.random.default_rng(seed), []
    for length in random.integers(shortest, longest + 1, count):
        ids = random.integers(3, VOCABULARY, length)
        rows.append(Row(ids, np.where(np.arange(length) < random.integers(1, length - 1), -100, ids)))
    return rows


@dataclass(frozen=True)
class Job:
    architecture: str = "llama"
    changes: dict = field(default_factory=dict)
    tied: bool = False
    dtype: torch.dtype = torch.float32
    rows: int = 17  # so the last step is short
    lengths: tuple = (4, 24)
    batch_size: int = 6
    micro_batch_size: int = 2
    length_multiple: int = 1
    lr: float = 1e-3
    clip_norm: float | None = 0.25
    policy: str = "prefetch"
    gpu_memory: str | None = None
    schedule: str = "looped"
    replicas: int = 1
    owners: list | None = None
    head_owners: list | None = None
    frozen: str | None = None
    compiled: bool = False
    seed: int = 0
    early: bool = False
    packed: int | None = None  # the length of a packed row
    router_loss: float = 0.0
    tiles: int = 1  # of each MLP
    fp8: bool = False
    state: dict = field(default_factory=dict)  # more of the optimizer's keys, such as those for smaller state

    def model(self):
        return self.freeze(tiny_model(self.architecture, tie_word_embeddings=self.tied, **self.changes))

    def freeze(self, model):
        for name, weight in model.named_parameters():
            weight.requires_grad_(self.frozen is None or self.frozen not in name)
        return model

    def data(self):
        return ragged_rows(self.rows, *self.lengths)

    def dealt(self):
        rows = self.data()
        lengths = np.array([len(row.input_ids) for row in rows])
        return Packed(rows, lengths, np.arange(len(rows)), self.packed) if self.packed else rows

    @property
    def batching(self):
        packing = (self.dealt().most_documents, self.lengths[1]) if self.packed else ()
        length = self.packed or self.lengths[1]
        return Batching(self.batch_size, self.micro_batch_size, length, self.length_multiple, *packing)

    def steps(self):
        return [step.batches for step in self.batching.steps(self.dealt(), len(self.dealt()))]

    def documents_by_step(self):
        rows = [row if self.packed else [row] for row in self.dealt()]
        starts = range(0, len(rows), self.batch_size)
        return [[document for row in rows[at : at + self.batch_size] for document in row] for at in starts]

    @property
    def optimizer(self):
        return AdamWConfig(lr=self.lr, betas=[0.9, 0.95], eps=1e-4, weight_decay=0.1, **self.state)

    def settings(self):
        swap, schedule = (
            SwapConfig(self.policy, self.gpu_memory),
            ScheduleConfig(self.schedule, self.owners, self.head_owners),
        )
        rest = self.clip_norm, self.seed, self.early
        return Settings(self.batching.limits, self.optimizer, swap, schedule, *rest)

    def engine(self, world):
        plain, world = self.model(), world.on_mesh(self.replicas) if self.replicas > 1 else world
        values, model = plain.state_dict(), self.freeze(skeleton(copy.deepcopy(plain.config), self.dtype))
        chain = chain_with_kernels(model, world.device, self.compiled, self.router_loss)
        assert not self.packed or isolate_documents(chain)
        assert self.tiles == 1 or tile_mlps(chain.blocks, chain.structure.inputs[1].features, self.tiles)
        if self.fp8:
            chain.casts = use_fp8(chain.blocks, world.device.type == "cuda", self.compiled)
        engine = build_engine(
            chain,
            Supervised(chain.compiled),
            lambda names: [(name, values[name]) for name in names],
            world,
            self.settings(),
        )
        return contextlib.closing(engine)


@dataclass
class Outcome:
    losses: list
    norms: list
    eval_loss: float
    weights: dict
    router_losses: list = field(default_factory=list)


def gather_any(world, value):
    """Tests may pickle, since they start their own peers."""
    values = [value] * world.size
    if world.size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def masters(engine):
    """All the model's. Every rank calls this."""
    engine.flush()
    shards = gather_any(engine.world, {bundle: state.masters().cpu() for bundle, state in engine.states.items()})
    wholes = [
        torch.cat([own[bundle] for own in shards if bundle in own]) for bundle in range(len(engine.chain.bundles))
    ]
    layouts = [bundle.layout for bundle in engine.chain.bundles]
    return {
        name: view for layout, whole in zip(layouts, wholes, strict=True) for name, view in layout.views(whole).items()
    }


def finish(engine, job):
    results = [engine.step(batches, job.lr) for batches in job.steps()]
    eval_loss = engine.evaluate(job.steps())
    losses, routers = [r.loss for r in results], [r.router_loss for r in results if job.router_loss]
    return Outcome(losses, [r.grad_norm for r in results], eval_loss, masters(engine), routers)


def train(world, job):
    with job.engine(world) as engine:
        return finish(engine, job)


def train_plainly(job, device="cpu"):
    """Jobs that differ only in their layout share one run."""
    layout = ("policy", "gpu_memory", "schedule", "replicas", "owners", "head_owners", "micro_batch_size", "early")
    key = repr(replace(job, **dict.fromkeys(layout))), str(device)
    if key not in _PLAIN_RUNS:
        _PLAIN_RUNS[key] = _train_plainly(job, device)
    return copy.deepcopy(_PLAIN_RUNS[key])


def plain_muon(matrices, config):
    options = {key: getattr(config, key) for key in ("momentum", "nesterov", "ns_steps", "adjust_lr_fn")}
    return torch.optim.Muon(matrices, config.muon_lr or config.lr, config.weight_decay, **options)


def plain_optimizers(model, config):
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    in_blocks = [name for name in trained if config.is_muon and ".layers." in name]
    matrices = [trained.pop(name) for name in in_blocks if trained[name].ndim == 2 and not name.endswith("bias")]
    groups = [
        {"params": [w for w in trained.values() if w.ndim > 1]},
        {"params": [w for w in trained.values() if w.ndim < 2], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, config.lr, tuple(config.betas), config.eps, config.weight_decay)
    return [adamw, plain_muon(matrices, config)] if matrices else [adamw]


def _train_plainly(job, device):
    """One row at a time, with no padding. A bf16 job runs under autocast."""
    model, rows = job.model().to(device).train(), job.data()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizers = plain_optimizers(model, job.optimizer)

    def mean_loss(batch):
        total = 0
        for ids, labels in ((torch.tensor(part, device=device) for part in row) for row in batch):
            with torch.autocast(torch.device(device).type, enabled=job.dtype == torch.bfloat16, dtype=torch.bfloat16):
                logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits.float(), labels[1:], reduction="sum")
        return total / sum(int((row.labels[1:] != -100).sum()) for row in batch)

    def router_loss(batch):
        ids = pad_sequence([torch.tensor(row.input_ids, device=device) for row in batch], batch_first=True)
        return model(input_ids=ids, attention_mask=ids > 0, output_router_logits=True, use_cache=False).aux_loss

    losses, norms, routers = [], [], []
    for batch in job.documents_by_step():
        loss = mean_loss(batch)
        loss.backward()
        if job.router_loss:
            (job.router_loss * (balance := router_loss(batch))).backward()
            routers.append(balance.item())
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights, job.clip_norm or float("inf")).item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        weights = {name: weight.detach().cpu() for name, weight in model.named_parameters()}
        return Outcome(losses, norms, mean_loss(rows).item(), weights, routers)


def merged(outcomes):
    """The ranks must agree exactly in what they report."""
    assert all(same_bits(outcomes[0], outcome) for outcome in outcomes)
    return outcomes[0]


def assert_matches(job, ours, theirs, figures=1e-5, update=1e-3):
    """`update` bounds each weight's error, as a share of how far training moved it."""
    assert ours.losses == pytest.approx(theirs.losses, rel=figures)
    assert ours.norms == pytest.approx(theirs.norms, rel=figures)
    assert ours.router_losses == pytest.approx(theirs.router_losses, rel=figures)
    assert ours.eval_loss == pytest.approx(theirs.eval_loss, rel=figures)
    start = dict(job.model().named_parameters())
    assert ours.weights.keys() == start.keys()
    for name, weight in theirs.weights.items():
        assert (ours.weights[name] - weight).norm() <= update * (weight - start[name]).norm(), name


def same_bits(a, b):
    figures = (a.losses, a.norms, a.eval_loss) == (b.losses, b.norms, b.eval_loss)
    return figures and all(torch.equal(weight, b.weights[name]) for name, weight in a.weights.items())
