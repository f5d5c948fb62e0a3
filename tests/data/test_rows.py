import numpy as np
import pytest

from framework.data import pieces
from framework.data.batching.steps import Batching
from framework.data.rows import IGNORE, Row
from framework.errors import HeadraceError
from framework.model.batch import IGNORE as MODELS_IGNORE
from tests.data.support import BOS, CHATML, EOS, INSTRUCT, REASONING, chat, read, tokenizer_with


@pytest.mark.parametrize(
    ("template", "messages", "learned"),
    [
        (CHATML, [{"role": "system", "content": "ok"}, *chat("ok", "ok", "2?", "é")], "ok<|stop|>é<|stop|>"),
        (CHATML, [*chat("1?"), {"role": "assistant", "content": "a", "weight": 0}, *chat("2?", "b")], "b<|stop|>"),
        (CHATML, chat("1?", "", "thanks"), "<|stop|>"),
        (
            CHATML,
            [*chat("1?"), {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}],
            "CALL f<|stop|>",
        ),
        (REASONING, chat("1?", "<think>hm</think>a", "2?", "b"), "a<|stop|><think></think>b<|stop|>"),
        (REASONING, chat("1?", "<think>hm</think>a"), "<think>hm</think>a<|stop|>"),
        (INSTRUCT, chat("1?", " a ", "2?", "b"), " a<|end of text|> b<|end of text|>"),
    ],
)
def test_replies_and_their_ends_are_the_only_targets(tmp_path, template, messages, learned):
    tokenizer = tokenizer_with(template)
    (row,) = read(tmp_path, [{"messages": messages}], tokenizer)
    filled = [message | {"content": message["content"] or ""} for message in messages]
    assert row.input_ids.tolist() == tokenizer.apply_chat_template(filled)["input_ids"]
    assert row.input_ids.tolist().count(BOS) == ("bos_token" in template)
    assert tokenizer.decode(row.labels[row.labels != -100]) == learned


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([{"speaker": "human", "content": "a"}], "role is None"),
        ([{"role": "user", "content": [{"type": "video_url"}]}], "part of type 'video_url'"),
        ([{"role": "function_call", "content": "f(1)"}], "a tool call must be a JSON object"),
        (chat("cut \ud83d", "b"), "surrogate"),
        (chat(*"ab" * 1001), "may have 2,000 messages"),
        ([{"role": "user", "content": 7}], "must be a string"),
        ([], "not empty"),
        (chat("no reply"), "no token to learn from"),
    ],
)
def test_a_bad_chat_is_refused(tmp_path, messages, problem):
    with pytest.raises(HeadraceError, match=problem):
        read(tmp_path, [{"messages": messages}], tokenizer_with(CHATML))


def test_labels_are_ignored_by_the_models_own_value():
    assert IGNORE == MODELS_IGNORE


def test_a_real_eos_is_a_target_and_padding_is_not_and_bos_comes_once(tmp_path):
    tokenizer = tokenizer_with()
    a, b = tokenizer.encode("ab", add_special_tokens=False)
    rows = read(tmp_path, [{"text": "ab"}, {"text": "<s>a<|end of text|>"}], tokenizer)
    ((batch,),) = (step.batches for step in Batching(2, 2, 4).steps(rows, 2))
    assert batch.labels.tolist() == [[BOS, a, b, EOS], [BOS, a, EOS, -100]]
    assert batch.targets == 5


def test_plain_text_is_cut_into_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 5)
    tokenizer, text = tokenizer_with(), "one\ntwo and three and four\nfive"
    rows = read(tmp_path, text, tokenizer, seq_len=10)
    assert [len(row.input_ids) for row in rows] == [10, 10, 10, 3]
    assert tokenizer.decode(np.concatenate([row.labels for row in rows])) == f"<s>{text}<|end of text|>"


def test_token_rows_need_no_tokenizer_and_lose_their_padding(tmp_path):
    records = [
        {"input_ids": [5, 6]},
        {"input_ids": [5, 6], "completion_mask": [0, 1]},
        {"input_ids": [0, 5, 6, 0], "labels": [0, -100, 7, 0], "attention_mask": [0, 1, 1, 0]},
    ]
    rows = [(row.input_ids.tolist(), row.labels.tolist()) for row in read(tmp_path, records)]
    assert rows == [([5, 6], [5, 6]), ([5, 6], [-100, 6]), ([5, 6], [-100, 7])]


def test_rows_cut_short_or_left_without_targets_are_counted(tmp_path, warnings_logged):
    late = {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]}
    assert len(read(tmp_path, [late, {"input_ids": [1, 2, 3, 4]}, {"input_ids": [1, 2]}], seq_len=3)) == 3
    cut, without = warnings_logged()
    assert "2 of 3 rows were cut short" in cut
    assert "1 of 3 rows have no token" in without
    with pytest.raises(HeadraceError, match=r"no token to learn from\. Raise data\.seq_len"):
        read(tmp_path, [late], seq_len=3)


def numbers_taken(count, seed=None):
    rows = [Row(np.array([number] * 2), np.array([number] * 2)) for number in range(10)]
    steps = Batching(4, 3, 2).steps(rows, count, seed)
    return [[number for batch in step.batches for number in batch.input_ids[:, 0].tolist()] for step in steps]


def test_steps_take_rows_in_file_order_across_epochs():
    assert numbers_taken(14) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1], [2, 3]]


def test_each_epoch_has_its_own_seeded_shuffle():
    numbers = [number for step in numbers_taken(20, seed=3) for number in step]
    assert sorted(numbers[:10]) == sorted(numbers[10:]) == list(range(10))
    assert numbers[:10] != numbers[10:]
    assert numbers_taken(20, seed=3) == numbers_taken(20, seed=3) != numbers_taken(20, seed=4)
