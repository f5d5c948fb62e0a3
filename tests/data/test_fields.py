"""A field that changes a row's meaning is honoured or refused, and the others are named."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from framework.errors import HeadraceError
from tests.data.support import CHATML, EOS, chat, corpus_of, shown, tokenizer_with

TOKENIZER = tokenizer_with("{{ reasoning_effort }}{{ 'quick' if enable_thinking is false }}" + CHATML)
GOOD, BAD = {"messages": chat("1?", "good")}, {"messages": chat("1?", "bad")}
PAIR = {"prompt": "1?", "completion": "good"}
IDS = {"input_ids": [5, 6, 7, 8]}


def as_json(folder, records):
    (path := folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return path


def as_csv(folder, records):
    with (path := folder / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    return path


def as_parquet(folder, records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path := folder / "a.parquet")
    return path


@pytest.fixture(params=[as_json, as_csv, as_parquet])
def open_saved(request, tmp_path):
    return lambda records, **settings: corpus_of(request.param(tmp_path, records), TOKENIZER, **settings)


@pytest.fixture
def open_rows(tmp_path):
    return lambda records, **settings: corpus_of(as_json(tmp_path, records), TOKENIZER, **settings)


def learned(corpus):
    return [TOKENIZER.decode(row.labels[row.labels != -100]).replace("<|stop|>", ";") for row in corpus.train]


@pytest.mark.parametrize(
    ("name", "yes", "no"),
    [
        ("label", True, False),
        ("KTO_tag", 1, 0),
        ("weight", 1.0, 0.0),
        ("chosen", True, False),
        ("rejected", False, True),
        ("is_rejected", 0, 1),
    ],
)
def test_a_row_that_is_labelled_bad_is_dropped_and_counted(open_saved, name, yes, no, warnings_logged):
    records = [GOOD | {name: yes}, BAD | {name: no}]
    corpus = open_saved(records)
    assert learned(corpus) == ["good;"] and not corpus.tallies[0].unused
    (warning,) = warnings_logged()
    assert f"1 of 2 rows were dropped, since their {name!r} says not to learn them" in warning
    assert ("objective=kto" in warning) == (name != "weight")
    assert learned(open_saved(records, ignore=[name])) == ["good;", "bad;"]


def test_a_class_is_no_preference(open_rows, warnings_logged):
    corpus = open_rows([{"text": "a", "label": 0}, {"text": "b", "label": False}, PAIR | {"label": "sport"}])
    assert len(corpus.train) == 3 and list(corpus.tallies[0].unused) == ["label"]
    (warning,) = warnings_logged()
    assert "2 of 3 rows have a label, which only objective=classify learns" in warning
    corpus = open_rows([{"text": "1?", "label": False}], columns={"prompt": "text", "completion": "label"})
    assert learned(corpus) == ["false;"]
    with pytest.raises(HeadraceError, match=r"line 2: 'label' is neither true nor false.*data\.ignore=\[label\]"):
        open_rows([PAIR | {"label": 0}, PAIR | {"label": 2}])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "1?", "chosen": "a", "rejected": "b"}, "'chosen' makes this a preference row"),
        ({"chosen_messages": chat("1?", "a"), "rejected_messages": chat("1?", "b")}, "preference row"),
        (GOOD | {"chosen": {"role": "assistant", "content": "a"}, "rejected": "b"}, "preference row"),
        (GOOD | {"rejected_response": "b"}, "'rejected_response' makes this a preference row"),
        (
            GOOD | {"images": ["a.png"]},
            r"'images' holds images, but the model reads only text.*data\.ignore=\[images\]",
        ),
        (GOOD | {"image_list": ["a b"]}, "'image_list' holds images"),
        (GOOD | {"media": "my cat.png"}, "'media' holds images"),
        (GOOD | {"multi_modal_data": {"image": ["a"]}}, "'multi_modal_data' holds images"),
        (PAIR | {"Audio": "a.wav"}, "'Audio' holds sound"),
        ({"text": "a", "video_path": "a.mp4"}, "'video_path' holds video"),
        (IDS | {"pixel_values": [[0.5]]}, "'pixel_values' holds images"),
        (GOOD | {"sample_weight": 0.5}, "weight can only be 0 or 1"),
        (GOOD | {"completion_mask": [0, 1]}, "'completion_mask' looks like a choice of targets"),
        (IDS | {"response_mask": [0, 0, 1, 1]}, r"data\.columns\.loss_mask=response_mask"),
        (IDS | {"attention_mask": [1, 1, 2, 2]}, "attention_mask must hold only 0 and 1"),
        (IDS | {"position_ids": [0, 1, 0, 1]}, "several documents"),
        (GOOD | {"chat_template": "other"}, "a template of its own"),
        (GOOD | {"chat_template_kwargs": {"tokenize": True}}, "'tokenize', which Headrace sets itself"),
        (GOOD | {"chat_template_kwargs": "high"}, "must be a JSON object"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_in_every_format(open_saved, record, message):
    with pytest.raises(HeadraceError, match=message):
        open_saved([record])


def test_a_field_that_only_has_such_a_name_is_not_refused(open_saved):
    others = {"video": False, "speech": "We shall go on.", "weight": "70 kg"}
    messages = [{"role": "user", "content": "1?", "label": 0}, {"role": "assistant", "content": "good", "label": 1}]
    corpus = open_saved([{"messages": messages, "chat_template_kwargs": {"add_generation_prompt": False}, **others}])
    assert learned(corpus) == ["good;"]
    assert set(corpus.tallies[0].unused) == {*others, "messages.label", "add_generation_prompt"}


def test_the_bytes_of_an_image_are_refused_as_an_image_or_ignored(tmp_path):
    path = as_parquet(tmp_path, [GOOD | {"image": None}, GOOD | {"image": {"bytes": b"\xff", "path": None}}])
    with pytest.raises(HeadraceError, match="row 2: 'image' holds images"):
        corpus_of(path, TOKENIZER)
    corpus = corpus_of(path, TOKENIZER, ignore=["image"])
    assert learned(corpus) == ["good;"] * 2 and not corpus.tallies[0].unused


def test_chosen_replies_can_be_named_as_the_ones_to_learn(open_rows):
    answers = {"chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}}
    columns = {"prompt": "conversations", "completion": "chosen"}
    assert learned(open_rows([{"conversations": chat("0?", "a", "1?"), **answers}], columns=columns)) == ["good;"]
    chats = {"chosen": GOOD["messages"], "rejected": BAD["messages"]}
    assert learned(open_rows([chats], columns={"messages": "chosen"})) == ["good;"]
    corpus = open_rows([GOOD | chats])
    assert learned(corpus) == ["good;"] and list(corpus.tallies[0].unused) == ["chosen", "rejected"]


def test_unused_fields_are_named_once_and_blank_ones_change_nothing(open_saved, warnings_logged):
    others = {"id": 7, "source": "web", "images": [], "tools": " ", "chat_template_kwargs": {"style": "x"}}
    messages = [{"role": "user", "content": "1?", "lang": "en"}, {"role": "assistant", "content": "good", "lang": "en"}]
    corpus = open_saved([{"messages": messages, **others}] * 3)
    assert learned(corpus) == ["good;"] * 3 and warnings_logged() == []
    assert sorted(corpus.tallies[0].unused) == ["id", "messages.lang", "source", "style"]


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": False}},
        {"chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": "false"}},
        {"reasoning_effort": "high", "enable_thinking": False},
    ],
)
def test_a_rows_options_reach_the_template(open_saved, options):
    corpus = open_saved([PAIR | options, PAIR])
    first, second = (shown(row, TOKENIZER) for row in corpus.train)
    assert first == "highquick" + second and not corpus.tallies[0].unused


def detail(*ranges):
    return [{"begin_offset": begin, "end_offset": end, "train": train} for begin, end, train in ranges]


def with_first_reply(fields):
    messages = chat("1?", "bad", "2?", "good")
    messages[1] |= fields
    return [{"messages": messages}]


@pytest.mark.parametrize(
    ("off", "on"),
    [
        *(({key: False}, {key: True}) for key in ("train", "training", "loss", "has_loss")),
        *(({key: 0.0}, {key: 1.0}) for key in ("weight", "loss_weight", "loss_scale", "sample_weight")),
        ({"masked": True}, {"masked": False}),
        ({"train": "False"}, {"train": None}),
        ({"train_detail": detail((0, 2, False))}, {"train_detail": detail((0, 0, True), (1, 2, True))}),
        tuple({"content": [{"type": "text", "text": "bad", "train": train}]} for train in (False, True)),
    ],
)
def test_other_tools_switches_turn_a_reply_off(open_rows, off, on, warnings_logged):
    corpus = open_rows(with_first_reply(off) + with_first_reply(on))
    assert learned(corpus) == ["good;", "bad;good;"]
    assert warnings_logged() == [] and not corpus.tallies[0].unused


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"loss_weight": 0.5}, "loss_weight must be 0 or 1"),
        ({"train_detail": detail((0, 0, False), (1, 2, True))}, "only some of a message"),
        ({"train_detail": detail((0, 1, True))}, "only some of a message"),
        ({"train_detail": "all"}, "must list objects"),
        ({"content": [{"type": "text", "text": "a", "train": False}, "b"]}, "only some of a message"),
        ({"role": "user", "train": True}, "a user message's train asks for it to be learned"),
        ({"images": ["a.png"]}, "'messages.images' holds images"),
        (
            {"role": "tool", "content": [{"type": "image", "url": "a.png"}]},
            "parts hold images, but the model reads only text",
        ),
        ({"mask": 1}, "could mean either"),
        ({"label": False}, "label is False"),
        ({"label": "bad"}, "label is bad"),
        ({"rejected": True}, "rejected is True"),
        ({"channel": "analysis"}, "does not read a reply's 'channel'"),
        ({"toolCalls": [{"name": "f"}]}, "does not read a reply's 'toolcalls'"),
        ({"content": "", "function_calls": "f(x=1)"}, "does not read a reply's 'function_calls'"),
        ({"value": "other"}, "two contents"),
        ({"tool_calls": [{"name": "f", "params": {"x": 1}}]}, "has params, but its arguments must be under"),
    ],
)
def test_a_message_that_cannot_be_honoured_is_refused(open_rows, fields, message):
    with pytest.raises(HeadraceError, match=message):
        open_rows(with_first_reply(fields))


def test_a_reply_that_declines_is_learned(open_rows):
    assert learned(open_rows(with_first_reply({"content": None, "refusal": "no"}))) == ["no;good;"]


def test_reasoning_under_another_name_is_counted_as_left_out(open_rows, warnings_logged):
    assert open_rows(with_first_reply({"thought": "hm", "reasoning_details": []})).tallies[0].has_losses
    (warning,) = warnings_logged()
    assert "have reasoning in 'thought'" in warning


def test_a_template_may_read_calls_under_another_name(tmp_path):
    tokenizer = tokenizer_with(CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.function_calls }}"))
    corpus = corpus_of(as_json(tmp_path, with_first_reply({"content": "", "function_calls": "f()"})), tokenizer)
    assert learned(corpus) == ["f();good;"] and corpus.tallies[0].is_whole


@pytest.mark.parametrize(("ending", "count"), [("", 1), ("<|end of text|>\n", 1), ("<|end of text|>b", 2)])
def test_a_text_that_has_its_end_gets_no_second(open_rows, ending, count):
    (row,) = open_rows([{"text": "a" + ending}]).train
    assert row.input_ids.tolist().count(EOS) == count


@pytest.mark.parametrize(
    ("content", "is_whole"),
    [
        ('prompt\tcompletion\n1?\t"a\n2?\tb\n3?\t5"\n', False),
        ('prompt,completion\n1?,"a\n2?,5"\n', False),
        ('prompt,completion\n1?,"Hello\nYes, it is"\n', True),
        ('prompt\tcompletion\n1?\t"if a:\n\tb\nelse"\n', True),
        ("A title\nprompt,completion\n1?,a\n", False),
        ("prompt,completion,context\n1?,a,b\n", False),
    ],
)
def test_a_table_is_whole_only_if_no_line_is_lost(tmp_path, content, is_whole, warnings_logged):
    (tmp_path / "a.csv").write_text(content)
    (tally,) = corpus_of(tmp_path / "a.csv", TOKENIZER).tallies
    assert (tally.is_whole, len(warnings_logged())) == (is_whole, int(not is_whole))


@pytest.mark.parametrize(("text", "is_whole"), [("abcdef", True), ("abcdefg", False)])
def test_a_last_token_that_is_left_alone_is_counted(tmp_path, text, is_whole):
    (tmp_path / "a.txt").write_text(text)
    assert corpus_of(tmp_path / "a.txt", TOKENIZER, 4).tallies[0].is_whole == is_whole


def test_a_folder_with_files_that_are_not_read_is_not_whole(tmp_path):
    as_json(tmp_path, [GOOD])
    assert corpus_of(tmp_path, TOKENIZER).tallies[0].is_whole
    (tmp_path / "more.xlsx").write_bytes(b"PK")
    assert not corpus_of(tmp_path, TOKENIZER).tallies[0].is_whole
