"""Tokens that `model.add_tokens` or a borrowed template adds reach the data, the model and every export."""

import pytest
import torch
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from framework.job import run as jobs
from framework.job.base_model import open_base
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.hf.vocabulary.added_tokens import add_tokens, marks_in_template
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from tests.data.support import CHATML, EOS, chat, tokenizer_with, write
from tests.support import scoring
from tests.support.adapters import word_tokenizer
from tests.support.jobs import tiny_model
from tests.support.launching import ROOT, assert_same_tensors, run_here, stored
from tests.support.lora import LOAD

MARKS = ["<|start|>", "<|stop|>"]
TOKENIZER = transformers.AutoTokenizer.from_pretrained


def borrowing(folder, tokenizer, rows, untrained=()):
    """Saves a base with no template, and returns the keys of a LoRA run on ChatML that another model lends."""
    model = tiny_model(vocab_size=rows, eos_token_id=EOS, num_hidden_layers=1, tie_word_embeddings=True)
    model.lm_head.weight.data[list(untrained)] = 0
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    tokenizer_with(CHATML).save_pretrained(folder / "lender")
    data = write(folder, [{"messages": chat("Z?", "Yes.")}] * 2)
    paths = [f"model.path={folder}/base", f"data.chat_template={folder}/lender", f"data.train={data}"]
    return [*paths, f"output_dir={folder}/run", "lora.rank=4", "train.steps=1", "swap=prefetch"]


def test_a_model_learns_to_stop_at_a_token_that_its_tokenizer_lacked(tmp_path, caplog, warnings_logged):
    run = run_here([*borrowing(tmp_path, byte_tokenizer(), 257), "train.steps=15", "optimizer.lr=2e-2"])
    assert caplog.text.count("the tokenizer lacks") == 1 and warnings_logged() == []
    tokenizer, model = TOKENIZER(run / "model"), LOAD(run / "model")
    assert len(tokenizer) == model.config.vocab_size == 259 and tokenizer.eos_token == "<|stop|>"
    prompt = tokenizer.apply_chat_template(chat("Z?", "")[:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer).endswith("<|stop|>")


@pytest.mark.parametrize(
    ("has_them", "more", "added"),
    [
        (True, [], ["<|stop|>"]),
        (True, ["lora.rank=null"], []),
        (True, ['model.add_tokens=["<tool>"]'], ["<tool>", "<|stop|>"]),
        (False, ["lora.rank=null"], MARKS),
        (False, ["train.freeze=[embed_tokens]"], []),
        (False, ["data.chat_template=plain"], []),
    ],
)
def test_only_the_tokens_that_need_it_are_added(tmp_path, has_them, more, added):
    words = borrowing(tmp_path, tokenizer_with() if has_them else byte_tokenizer(), 264, [259])
    assert open_base(compose([*words, *more]), torch.float32, began={}).config.model.add_tokens == added


def test_a_run_goes_on_with_the_tokens_that_it_began_with(tmp_path, monkeypatch):
    words = borrowing(tmp_path, byte_tokenizer(), 257)
    with monkeypatch.context() as released:
        released.setattr("framework.job.base_model.marks_in_template", lambda lender: [])
        run_here([*words, f"output_dir={tmp_path}/old"])
    run_here(words)
    for name, size in (("old", 257), ("run", 259)):
        run = run_here([*words, f"output_dir={tmp_path}/{name}", "train.steps=2"])
        assert len(TOKENIZER(run / "model")) == len(stored(run / "model")["model.embed_tokens.weight"]) == size
    for word in (f"model.path={tmp_path}/old/model", f"lora.adapter={tmp_path}/old/adapter"):
        assert open_base(compose([*words, word]), torch.float32, began={}).config.model.add_tokens == []
    with pytest.raises(HeadraceError, match=r"model\.add_tokens was \[\]"):
        run_here([*words, f"output_dir={tmp_path}/old", 'model.add_tokens=["<tool>"]'])


def test_a_templates_marks_are_those_that_it_spells_or_puts_together():
    lender = tokenizer_with("{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' + eos_token }}{% endfor %}")
    lender.add_tokens(["<|user|>", "<|other|>"], special_tokens=True)
    assert marks_in_template(lender) == ["<|user|>"]


def test_a_token_is_added_once_and_only_marks_are_special():
    tokenizer = byte_tokenizer()
    ids = add_tokens(tokenizer, ["<think>", "\t", "<|end|>", "[INST]", "<think>"], special=["[INST]"])
    assert ids == [257, *tokenizer.encode("\t"), 258, 259, 257] and len(tokenizer) == 260
    assert tokenizer.decode(ids[:4], skip_special_tokens=True) == "<think>\t"


def test_a_token_that_would_not_be_decoded_as_itself_is_refused():
    with pytest.raises(HeadraceError, match="would decode such a token as"):
        add_tokens(byte_tokenizer(), ["é"], [])


def test_a_token_past_the_embedding_gets_a_remedy_that_works(tmp_path):
    words = borrowing(tmp_path, tokenizer_with(CHATML), 258)
    words = [*words, "data.chat_template=null"]
    with pytest.raises(HeadraceError, match=r"run from 0 to 257.*model\.add_tokens.*model\.tokenizer"):
        prepare(compose(words), Target(False, 1, None))
    job = prepare(compose([*words, 'model.add_tokens=["<|start|>"]']), Target(False, 1, None))
    assert job.origin.adapter.parts.tokens == {"model.embed_tokens": [258, 259]}


@pytest.mark.slow
def test_a_classifier_takes_new_tokens(tmp_path):
    words = scoring.ScoringJob("reward", lora=True).saved(tmp_path)
    word_tokenizer(131).save_pretrained(tmp_path / "base")
    run = run_here([*words, 'model.add_tokens=["<|pad|>"]'])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "model")
    assert model.config.vocab_size == len(TOKENIZER(run / "model")) == 132
    assert_same_tensors(export_checkpoint(run, tmp_path / "offline"), run / "model")


@pytest.mark.slow
def test_the_borrowed_marks_of_a_real_base_model_train(tmp_path, caplog, warnings_logged):
    name = "HuggingFaceTB/SmolLM2-135M"
    words = [f"model.path={name}", f"data.chat_template={name}-Instruct", f"data.train={ROOT}/examples/chats.jsonl"]
    job = prepare(compose([*words, "lora.rank=2"]), Target(False, 1, None), began={})
    jobs.check_targets(job)
    assert job.config.model.add_tokens == ["<|im_start|>", "<|im_end|>"]
    assert not [warning for warning in warnings_logged() if "cannot learn" in warning]
