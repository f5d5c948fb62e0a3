"""Every file of an export says where the model has learned to stop."""

import json

import pytest
import transformers

from framework.checkpoint.offline import export_checkpoint
from framework.job.compose import compose
from framework.job.identity import identity_of
from framework.job.prepare import Target, prepare
from framework.model.hf.vocabulary.stopping import add_stop_tokens
from framework.model.hf.vocabulary.tokenizer import pretrained_tokenizer
from framework.model.hf.vocabulary.tokenizer_files import write_tokenizer
from tests.data.support import CHATML, EOS, INSTRUCT, STOP, chat, tokenizer_with, write
from tests.support.jobs import tiny_model
from tests.support.launching import run_here

CHATS = [{"messages": chat("Is the gate open?", "It is.")}] * 2
TEXTS = [{"text": "The gate is open."}] * 2


def settings(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


def base_with(folder, template):
    tiny_model(vocab_size=264, eos_token_id=EOS).save_pretrained(folder / "base")
    tokenizer_with(template).save_pretrained(folder / "base")
    return folder / "base"


def words_for(model, rows, run):
    return [f"model.path={model}", f"data.train={rows}", f"output_dir={run}", "train.steps=1", "swap=prefetch"]


def prepared(model, rows):
    return prepare(compose(words_for(model, rows, "unused")), Target(False, 1, None))


def test_the_model_the_adapter_and_their_tokenizers_stop_at_the_learned_token(tmp_path):
    base = base_with(tmp_path, CHATML)
    (base / "tokenizer.model").write_bytes(b"pieces")
    (base / "special_tokens_map.json").write_text('{"eos_token": "<|end of text|>"}')
    run = run_here([*words_for(base, write(tmp_path, CHATS), tmp_path / "run"), "lora.rank=2"])
    later = export_checkpoint(run, tmp_path / "later")
    for folder in (run / "model", run / "adapter", later, tmp_path / "later-adapter"):
        assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [EOS, STOP]
        assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == STOP
        assert settings(folder, "special_tokens_map")["eos_token"] == "<|stop|>"
        assert (folder / "tokenizer.model").read_bytes() == b"pieces"
    for folder in (run / "model", later):
        assert transformers.AutoConfig.from_pretrained(folder).eos_token_id == [EOS, STOP]
    assert not (run / "adapter/config.json").exists()  # with one, transformers would look there for the base


def test_the_learned_token_is_no_part_of_a_runs_identity(tmp_path):
    job = prepared(base_with(tmp_path, CHATML), write(tmp_path, CHATS))
    assert job.corpus.stop_tokens == (STOP,)
    assert identity_of(job)["the model's eos_token_id"] == EOS


def test_going_on_from_an_export_reads_data_as_before_and_keeps_its_stop_token(tmp_path):
    base = base_with(tmp_path, CHATML.replace("{{ m.content }}", "{{ eos_token if m.role == 'user' }}{{ m.content }}"))
    first = run_here(words_for(base, write(tmp_path, CHATS), tmp_path / "first")) / "model"
    rendered = [
        transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(chat("a", "b"), tokenize=False)
        for folder in (base, first)
    ]
    assert rendered[0] == rendered[1] and "<|end of text|>" in rendered[1]
    for records in (CHATS, TEXTS):
        rows = write(tmp_path, records)
        assert prepared(first, rows).corpus.train.digest == prepared(base, rows).corpus.train.digest
    second = run_here(words_for(first, rows, tmp_path / "second")) / "model"
    assert transformers.AutoTokenizer.from_pretrained(second).eos_token_id == STOP
    assert (second / "chat_template.jinja").read_text() == (first / "chat_template.jinja").read_text()


def test_texts_stop_at_the_tokenizers_eos_where_the_model_names_another(tmp_path):
    base = base_with(tmp_path, CHATML)
    transformers.GenerationConfig(eos_token_id=STOP).save_pretrained(base)
    job = prepared(base, write(tmp_path, TEXTS))
    assert job.corpus.train[0].labels[-1] == EOS
    assert job.contents.model.generation_config.eos_token_id == [STOP, EOS]


def test_a_model_that_stops_at_its_own_eos_keeps_its_settings(tmp_path):
    base = base_with(tmp_path, INSTRUCT)
    model = run_here(words_for(base, write(tmp_path, CHATS), tmp_path / "run")) / "model"
    assert settings(model, "config")["eos_token_id"] == settings(model, "generation_config")["eos_token_id"] == EOS
    assert settings(model, "tokenizer_config")["eos_token"] == "<|end of text|>"
    assert (model / "chat_template.jinja").read_text() == INSTRUCT


@pytest.mark.parametrize(
    ("template", "eos"),
    [(CHATML, "<|stop|>"), ("{% for m in messages %}<|start|>{{ m.content }}{% endfor %}", "<|start|>")],
)
def test_of_several_stop_tokens_the_one_that_ends_words_is_the_eos(tmp_path, template, eos):
    tokenizer = tokenizer_with(template)
    add_stop_tokens(tiny_model(), tokenizer, [STOP - 2, STOP - 1, STOP])
    write_tokenizer(tokenizer, tmp_path)
    assert settings(tmp_path, "tokenizer_config")["eos_token"] == eos


def test_an_eos_that_the_user_sets_in_an_export_is_kept(tmp_path):
    tokenizer = tokenizer_with(CHATML)
    add_stop_tokens(tiny_model(), tokenizer, [STOP])
    write_tokenizer(tokenizer, tmp_path)
    edited = settings(tmp_path, "tokenizer_config") | {"eos_token": "<|start|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(edited))
    assert pretrained_tokenizer(str(tmp_path)).eos_token == "<|start|>"
