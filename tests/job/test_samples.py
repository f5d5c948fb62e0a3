"""`report.prompts`, answered from streamed weights."""

import json
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.job.talking import samples
from framework.job.talking.samples import Sampler
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from framework.ops.torch_private import graphs_compiled
from framework.profiling import budget
from tests.support.jobs import tiny_model
from tests.support.launching import stored
from tests.support.sweeps import slow

CPU = World(torch.device("cpu"))
PROMPTS = ["Hi", "What is the capital of France?", "é"]
NEW_TOKENS = 6
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token if m.role == 'assistant' else ';' }}"
    "{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


def save_base(folder, architecture="llama", template=TEMPLATE, **changes):
    """Its weights are large, so that each token depends on all before it, and no two logits are close."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    changes = {"vocab_size": 257, "eos_token_id": 256, "initializer_range": 0.3} | changes
    tiny_model(architecture, **changes).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    return folder / "base"


def job_words(folder, architecture="llama", text=False, **changes):
    chats = [
        [{"role": "user", "content": f"{n} + {n}?"}, {"role": "assistant", "content": f"{2 * n}"}] for n in range(8)
    ]
    rows = [{"text": f"{n} and {n} is {2 * n}"} for n in range(8)] if text else [{"messages": chat} for chat in chats]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = [f"model.path={save_base(folder, architecture, **changes)}", f"data.train={folder}/rows.jsonl"]
    training = "train.batch_size=4 train.micro_batch_size=1 train.steps=2 data.seq_len=40 swap=prefetch"
    report = [f"report.prompts={json.dumps(PROMPTS, ensure_ascii=False)}", f"report.max_new_tokens={NEW_TOKENS}"]
    return [*paths, *training.split(), "train.precision=fp32", "train.compile=false", *report]


def prepared(world, words):
    config = compose(words)
    return prepare(config, Target.of(world, config))


def train_and_answer(world, words, folder, replicas=1, answering=True):
    """Answers before and after each step. Returns the last answers, the exported weights and the count of graphs."""
    world = world.on_mesh(replicas) if replicas > 1 else world
    job = prepared(world, [*words, f"parallel.data={replicas}"])
    sampler, answers, graphs = Sampler(job), None, graphs_compiled()
    engine = build_engine(job.chain, job.objective, job.origin.weights(), world, job.settings)
    try:
        answers = sampler.answers(engine) if answering else None
        for step in job.batching.steps(job.rows, 8):
            engine.step(step.batches, 3e-3)
            answers = sampler.answers(engine) if answering else None
        engine.export(folder, job.contents)
    finally:
        engine.close()
    return answers, stored(folder), graphs_compiled() - graphs


def greedy(folder, texts, device="cpu", most=NEW_TOKENS):
    """What transformers adds to each text, and whether it stopped."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    results = []
    for text in texts:
        ids = torch.tensor([tokenizer.encode(text)], device=device)
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # as ours
            added = model.generate(ids, max_new_tokens=most, do_sample=False)[0, ids.shape[1] :].tolist()
        stopped = added[-1] in torch.tensor(model.generation_config.eos_token_id).view(-1).tolist()
        results.append((tokenizer.decode(added[:-1] if stopped else added), stopped))
    return results


def assert_as_transformers(answers, folder, device="cpu", form="u:{};a:"):
    assert [answer.prompt for answer in answers] == PROMPTS
    expected = greedy(folder, map(form.format, PROMPTS), device)
    assert [(answer.text, answer.stopped) for answer in answers] == expected
    assert len({answer.text for answer in answers}) == len(PROMPTS)


@pytest.mark.parametrize(
    ("architecture", "more"),
    [
        ("llama", "lora.rank=2"),
        ("gpt_oss", "data.pack=true model.router_loss=0.1"),
        ("qwen3_5_text", "data.pack=true"),
        slow("bamba", "swap=resident"),
        slow("gemma2", "data.pack=true"),
        slow("mamba", "swap=direct"),
        slow("qwen3_moe", "lora.rank=2 lora.experts=true"),
    ],
)
def test_answers_are_those_of_transformers_on_the_export(device, tmp_path, architecture, more, warnings_logged):
    words = [*job_words(tmp_path, architecture), *more.split()]
    answers, *_ = train_and_answer(World(device), words, tmp_path / "model")
    assert_as_transformers(answers, tmp_path / "model", device)
    assert not any("key-value cache" in text for text in warnings_logged())


@pytest.mark.parametrize(
    ("ranks", "replicas", "schedule"), [(2, 1, "looped"), slow(2, 2, "looped"), slow(4, 2, "1f1b")]
)
def test_every_rank_of_any_layout_gets_those_answers(on_ranks, device, tmp_path, ranks, replicas, schedule):
    words = [*job_words(tmp_path, "mistral", tie_word_embeddings=replicas == 1), f"schedule={schedule}"]
    for answers, *_ in on_ranks(ranks, device, train_and_answer, words, tmp_path / "model", replicas):
        assert_as_transformers(answers, tmp_path / "model", device)


def test_a_run_on_text_continues_its_prompts_and_stops_at_its_stop_tokens(tmp_path):
    words = [*job_words(tmp_path, text=True, eos_token_id=list(range(0, 257, 17)))]
    answers, *_ = train_and_answer(CPU, words, tmp_path / "model")
    assert_as_transformers(answers, tmp_path / "model", form="{}")
    assert {answer.stopped for answer in answers} == {True, False}


@pytest.mark.slow
def test_packed_weights_on_disk_and_a_cache_on_the_host_change_no_answer(device, tmp_path):
    words = [
        *job_words(tmp_path, hidden_size=64, intermediate_size=64, head_dim=16),
        "lora.rank=2",
        "model.quantize=nf4",
    ]
    with mock.patch.object(budget, "spill_threshold", return_value=0), mock.patch.object(samples, "_CACHE_BYTES", 0):
        answers, *_ = train_and_answer(World(device), [*words, f"swap.disk={tmp_path}/spill"], tmp_path / "model")
    assert_as_transformers(answers, tmp_path / "model", device)


def test_training_with_dropout_is_bit_equal_with_and_without_prompts(device, tmp_path):
    words = [*job_words(tmp_path, "gpt2", tie_word_embeddings=False, resid_pdrop=0.1, attn_pdrop=0.1), "data.pack=true"]
    answered, plain = (train_and_answer(World(device), words, tmp_path / str(on), answering=on) for on in (True, False))
    torch.testing.assert_close(answered[1], plain[1], rtol=0, atol=0)
    assert_as_transformers(answered[0], tmp_path / "True", device)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_moe_text"])
@pytest.mark.parametrize("kind", [slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_bf16_training_has_the_same_graphs_and_weights_with_prompts(tmp_path, kind, architecture):
    world = World(torch.device(kind, 0) if kind == "cuda" else torch.device(kind))
    words = [*job_words(tmp_path, architecture), "train.precision=bf16", "train.compile=true", "data.pack=true"]
    results = []
    for answering in (False, True):
        torch.compiler.reset()
        results.append(train_and_answer(world, words, tmp_path / str(answering), answering=answering))
    (_, plain, plain_graphs), (answers, weights, graphs) = results
    assert graphs == plain_graphs > 0
    torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    if architecture == "llama":  # in bf16 the experts' kernel rounds differently from transformers'
        assert_as_transformers(answers, tmp_path / "True", world.device)


def test_a_model_that_the_cache_cannot_serve_says_so_and_recomputes(tmp_path, warnings_logged):
    words = [*job_words(tmp_path, "roberta"), "data.pack=false", "train.micro_batch_size=4"]
    answers, *_ = train_and_answer(CPU, words, tmp_path / "model")
    [warning] = [text for text in warnings_logged() if "without a key-value cache" in text]
    assert "in the stem, the cache changes the result" in warning
    tokenizer, model = byte_tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    for answer in answers:
        ids = tokenizer.encode(f"u:{answer.prompt};a:")
        for _ in range(NEW_TOKENS):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert answer.text == tokenizer.decode(ids[-NEW_TOKENS:])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (f"report.prompts=[a,{'b' * 40}]", "Prompt 2 of report.prompts has 45 tokens, but data.seq_len is 40"),
        ("report.max_new_tokens=40", "Prompt 2 .* 35 tokens .* can take 64 in all"),
        ("objective=classify", "objective=classify trains a score head"),
    ],
)
def test_prompts_that_cannot_be_answered_are_refused_before_weights_load(tmp_path, more, message):
    words = job_words(tmp_path, "gpt2")
    if "classify" in more:
        (tmp_path / "rows.jsonl").write_text('{"text": "a", "label": 0}\n{"text": "b", "label": 1}\n')
    with pytest.raises(HeadraceError, match=message):
        Sampler(prepared(CPU, [*words, more]))


def test_longrope_generates_only_as_far_as_its_cached_keys_hold(tmp_path):
    rotary = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
    words = job_words(tmp_path, rope_parameters=rotary | {"original_max_position_embeddings": 38, "rope_theta": 1e4})
    with pytest.raises(HeadraceError, match="can take 38 in all"):
        Sampler(prepared(CPU, words))
