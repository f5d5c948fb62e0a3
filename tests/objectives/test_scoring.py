"""Reward models and classifiers train as they do in plain PyTorch."""

import itertools

import pytest
import torch
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.distributed.world import World
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.tensors import named_tensors
from tests.support.launching import assert_same_tensors, figures, metrics, run_here, run_on, stored
from tests.support.quantized import save_quantized
from tests.support.scoring import ScoringJob
from tests.support.sweeps import slow

OBJECTIVES = ("reward", "classify")
LAYOUTS = {"one rank": (1, 1), "a pipeline": (2, 1), "replicas": (2, 2)}
QUICK = {("reward", False, "one rank"), ("classify", True, "one rank")}


@pytest.mark.parametrize(
    ("objective", "lora", "layout"),
    [case if case in QUICK else slow(*case) for case in itertools.product(OBJECTIVES, (False, True), LAYOUTS)],
)
def test_it_equals_plain_pytorch(on_ranks, device, tmp_path, objective, lora, layout):
    job, (ranks, replicas) = ScoringJob(objective, lora), LAYOUTS[layout]
    words = [*job.saved(tmp_path), f"parallel.data={replicas}"]
    if ranks == 1:
        run_on(World(device), words)
    else:
        on_ranks(ranks, device, run_on, words, replicas)
    job.assert_matches(tmp_path)
    assert not any("lm_head" in key for key in stored(tmp_path / "run/model"))
    assert not list((tmp_path / "run").rglob("generation_config.json"))


@pytest.mark.parametrize("objective", ["reward", slow("classify")])
def test_packed_rows_equal_plain_pytorch(device, tmp_path, objective):
    job = ScoringJob(objective)
    words = [*job.saved(tmp_path), "data.pack=true", "data.seq_len=36", "train.batch_size=2"]
    run_on(World(device), words)
    job.assert_matches(tmp_path, steps=job.steps(packed_by=words))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "qwen3", "qwen3_moe", "qwen3_5_text", "gpt_oss"])
def test_other_families_equal_plain_pytorch(device, tmp_path, architecture, lora):
    job = ScoringJob("reward", lora, architecture, {"tie_word_embeddings": "moe" not in architecture})
    run_on(World(device), job.saved(tmp_path))
    job.assert_matches(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "nf4", "int4"])
def test_lora_over_a_quantized_base_equals_plain_pytorch(device, tmp_path, format):
    job = ScoringJob("reward", lora=True, changes={"intermediate_size": 64})
    words, model = job.saved(tmp_path), job.base()
    model.load_state_dict(save_quantized(model, format, tmp_path / "base"))
    model.save_pretrained(tmp_path / "decoded")
    run = run_on(World(device), words)
    job.assert_matches(tmp_path, base="decoded")
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")


@pytest.mark.parametrize(
    ("objective", "more"),
    [
        ("classify", "lora.rank=2"),
        slow("reward", "train.precision=bf16"),
        slow("reward", "lora.rank=2 model.quantize=nf4 data.pack=true data.seq_len=20"),
        slow("classify", "model.init=random lora.rank=2"),
        slow("classify", "train.freeze=[embed_tokens] model.tokenizer=bytes"),
    ],
)
def test_a_resumed_run_and_an_offline_export_change_no_bit(device, tmp_path, objective, more):
    words = [*ScoringJob(objective, changes={"vocab_size": 257}).saved(tmp_path), *more.split()]
    whole = run_on(World(device), [*words, f"output_dir={tmp_path}/whole"])
    run_on(World(device), [*words, "train.time_limit=0s"])
    assert not (tmp_path / "run/model").exists()
    run = run_on(World(device), words)
    assert figures(run) == figures(whole)

    offline = export_checkpoint(run, tmp_path / "offline")
    pairs = [(run / "model", whole / "model"), (offline, whole / "model")]
    pairs += [(tmp_path / "offline-adapter", whole / "adapter")] if "lora" in more else []
    for folder, other in pairs:
        assert_same_tensors(folder, other)
        for name in ("config.json", "classifier_config.json", "tokenizer.json"):
            assert [file.read_text() for file in folder.glob(name)] == [file.read_text() for file in other.glob(name)]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_score_reads_nothing_from_the_device(tmp_path, objective):
    """The meta device has no values, so any read would raise."""
    job = prepare(compose(ScoringJob(objective, architecture="gpt2").saved(tmp_path)), Target(False, 1, None))
    chain, meta = job.chain, torch.device("meta")
    chain = type(chain)(chain.model, meta, compiled=False)
    chain.bind({name: tensor.to(meta) for name, tensor in named_tensors(chain.model).items()})
    feed = chain.feed(next(job.batching.steps(job.rows, 4)).batches[0])
    hidden, gradients = torch.empty(chain.shape(feed, chain.head), device=meta), {}
    scale = torch.empty((), device=meta)
    trained = job.objective.score_and_differentiate(chain, feed, hidden, scale, hidden.clone(), gradients.update)
    assert "score.weight" in gradients
    assert tuple(trained.figures) == tuple(job.objective.score(chain, feed, hidden).figures) == job.objective.figures


@pytest.mark.parametrize("on", [slow("cpu"), pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_compiled_bf16_stays_close_to_plain_pytorch(tmp_path, on, monkeypatch):
    monkeypatch.setattr("tests.support.scoring._LR", 3e-3)  # at the usual rate, each step multiplies bf16's rounding
    job = ScoringJob("reward")
    words = [*job.saved(tmp_path), "train.precision=bf16", "train.compile=true", "swap=auto"]
    steps = metrics(run_on(World(torch.device(on)), words))[:-1]
    lines, _ = job.train_plainly(tmp_path / "base")
    for key, tolerance in (("loss", 0.02), ("grad_norm", 0.07)):
        assert [step[key] for step in steps] == pytest.approx([line[key] for line in lines], rel=tolerance)


@pytest.mark.slow
def test_the_reward_loss_is_trls(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    job = ScoringJob("reward", changes={"vocab_size": 257})
    run = run_here([*job.saved(tmp_path), "model.tokenizer=bytes"])
    sequences = job.sequences()
    pairs = datasets.Dataset.from_dict({"chosen_ids": sequences[0::2], "rejected_ids": sequences[1::2]})
    options = {"per_device_eval_batch_size": len(pairs), "use_cpu": True, "bf16": False, "report_to": "none"}
    trainer = trl.RewardTrainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(run / "model"),
        trl.RewardConfig(tmp_path / "trl", center_rewards_coefficient=job.center, **options),
        train_dataset=pairs,
        eval_dataset=pairs,
        processing_class=transformers.AutoTokenizer.from_pretrained(run / "model"),
    )
    assert metrics(run)[-1]["eval_loss"] == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-5)
