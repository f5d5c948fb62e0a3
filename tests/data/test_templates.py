import pytest
import transformers

from framework.errors import HeadraceError
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from tests.data.support import CHATML, EOS, INSTRUCT, chat, corpus_of, read, shown, tokenizer_with, write

MESSAGES = [{"role": "system", "content": "S"}, *chat("1?", "a", "2?", "b")]


def with_template(tmp_path, tokenizer, name):
    return corpus_of(write(tmp_path, [{"messages": MESSAGES}]), tokenizer, chat_template=str(name))


@pytest.mark.parametrize(("make", "opening"), [(tokenizer_with, "<s>"), (byte_tokenizer, "")])
def test_the_plain_template_needs_no_new_token_and_is_saved(tmp_path, make, opening):
    for _ in ("tokenised", "cached"):
        tokenizer = make()
        corpus = with_template(tmp_path, tokenizer, "plain")
        assert shown(corpus.train[0], tokenizer) == (
            f"{opening}### System:\nS\n### User:\n1?\n### Assistant:\n«a<|end of text|>»\n"
            "### User:\n2?\n### Assistant:\n«b<|end of text|>»\n"
        )
        assert (corpus.stop_tokens, len(tokenizer)) == ((EOS,), len(make()))
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    prompt = saved.apply_chat_template(MESSAGES[:-1], add_generation_prompt=True)["input_ids"]
    assert prompt == corpus.train[0].input_ids[:-3].tolist()


def test_a_file_or_another_model_can_give_the_template(tmp_path):
    expected = corpus_of(write(tmp_path, [{"messages": MESSAGES}]), tokenizer_with(CHATML)).train.digest
    (tmp_path / "mine.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode("utf-8-sig"))
    tokenizer_with(CHATML).save_pretrained(tmp_path / "lender")
    for name in ("mine.jinja", "lender"):
        tokenizer = tokenizer_with(INSTRUCT)
        assert with_template(tmp_path, tokenizer, tmp_path / name).train.digest == expected
        assert tokenizer.chat_template == CHATML


def test_an_end_of_turn_that_is_no_token_is_learned_as_text_with_a_warning(tmp_path, warnings_logged):
    (tmp_path / "mine.jinja").write_text(CHATML)
    corpus = with_template(tmp_path, tokenizer := byte_tokenizer(), tmp_path / "mine.jinja")
    assert shown(corpus.train[0], tokenizer).endswith("assistant\n«b<|stop|>»\n")
    (warning,) = warnings_logged()
    assert "'<|stop|>', which is not a token" in warning and corpus.stop_tokens == ()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jinja", None, "Cannot read .*No such file"),
        ("a.jinja", "{% for", "cannot render a chat"),
        ("a.jinja", "hello", "not a Jinja template that renders"),
        ("a.jinja", "{{ messages.__class__.__base__.__subclasses__() }}", "cannot render a chat"),
        ("a.jinja", "a" * (1 << 21), "past 1,048,576 characters"),
        ("", None, "which has no chat template"),
        ("nowhere", None, "must be a Jinja file, a model or `plain`"),
    ],
    ids=range(7),
)
def test_a_bad_template_is_refused(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(HeadraceError, match=message):
        with_template(tmp_path, byte_tokenizer(), tmp_path / name)


def test_a_template_is_not_told_todays_date(tmp_path):
    turns = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer = tokenizer_with("  {% set today = strftime_now('%d %b %Y') %}{{ 'On ' + today }}" + turns)
    (row,) = read(tmp_path, [{"messages": chat("a", "b")}], tokenizer)
    assert shown(row, tokenizer).startswith("On 01 Jan 2025user:a")
