"""Rows with a verdict or a class."""

import hashlib

import numpy as np
import pytest
import tokenizers

from framework.data import preparation
from framework.errors import HeadraceError
from framework.objectives.config import CLASSES, TEXT, VERDICTS
from tests.data.support import BOS, CHATML, EOS, chat, corpus_of, read, shown, tokenizer_with, write

CHATTY = tokenizer_with(CHATML)


def labelled(*labels):
    return [{"input_ids": [1, 2 + at], "label": label} for at, label in enumerate(labels)]


def test_a_verdict_is_on_the_last_reply_in_every_shape(tmp_path):
    turns = chat("1?", "a", "2?", "b")
    records = [
        {"prompt": turns[:3], "completion": turns[3:], "label": True},
        {"messages": turns, "label": False},
        {"conversations": turns, "kto_tag": "true"},
        {"instruction": "2?", "output": "b", "history": [["1?", "a"]], "kto_tag": 0},
    ]
    rows = read(tmp_path, records, CHATTY, kind=VERDICTS)
    (text,) = {shown(row, CHATTY) for row in rows}
    assert text.count("«") == 1 and text.endswith("«b<|stop|>»\n") and "\na<|stop|>" in text
    assert rows.labels.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("name", ["is_rejected", "Rejected", "undesirable", "isBad"])
def test_a_field_that_flags_bad_replies_gives_the_opposite_verdict(tmp_path, name):
    records = [{"prompt": "1?", "completion": "a", name: value} for value in (True, "false", 1, 0, "good", "bad")]
    rows = read(tmp_path, records, CHATTY, kind=VERDICTS, columns={"label": name})
    assert rows.labels.tolist() == [0, 1, 0, 1, 1, 0]


def test_verdicts_may_be_cells_of_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("q;a;liked\n1?;a;FALSE\n2?;b;1\n3?;c;True\n4?;d;0\n5?;;1\n")
    columns = {"prompt": "q", "completion": "a", "label": "liked"}
    assert corpus_of(tmp_path / "a.csv", CHATTY, kind=VERDICTS, columns=columns).train.labels.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        (["sport", " art", "None", "art"], ("None", "art", "sport"), [2, 1, 0, 1]),
        ([10, "9", -1, 9.0, "10.0"], ("-1", "9", "10"), [2, 1, 0, 1, 2]),
        (["caf\u00e9", "cafe\u0301", "bar"], ("bar", "caf\u00e9"), [1, 1, 0]),
        ([True, "FALSE", "True"], ("false", "true"), [1, 0, 1]),
    ],
)
def test_classes_are_numbered_in_sorted_order_also_from_the_cache(tmp_path, labels, classes, numbers):
    path = write(tmp_path, labelled(*labels))
    for _ in range(2):
        corpus = corpus_of(path, kind=CLASSES)
        assert (corpus.classes, corpus.train.labels.tolist()) == (classes, numbers)


def test_validation_rows_take_the_numbers_of_the_training_classes(tmp_path):
    path, held_out = write(tmp_path, labelled("a", "b", "c")), tmp_path / "b.csv"
    held_out.write_text("input_ids,label\n[1],c\n[2],b\n")
    assert corpus_of(path, kind=CLASSES, eval=str(held_out)).held_out.labels.tolist() == [2, 1]
    held_out.write_text("input_ids,label\n[1],c\n[2],d\n")
    with pytest.raises(HeadraceError, match=r"b\.csv, line 3: the class is 'd'"):
        corpus_of(path, kind=CLASSES, eval=str(held_out))


@pytest.mark.parametrize("special", ["<s> $A", "<s> $A end"])
def test_a_classifier_gets_the_tokenizers_own_ids_and_no_targets(tmp_path, special):
    tokenizer, turns = tokenizer_with(CHATML), chat("1?", "a", "2?")
    processor = tokenizers.processors.TemplateProcessing(special, special_tokens=[("<s>", BOS), ("end", EOS)])
    tokenizer.backend_tokenizer.post_processor = processor
    records = [{"text": " Good. ", "label": 0}, {"messages": turns, "label": 1}, {"text": " ", "label": 2}]
    corpus = corpus_of(write(tmp_path, records), tokenizer, kind=CLASSES)
    expected = [tokenizer(" Good. ")["input_ids"], tokenizer.apply_chat_template(turns, return_dict=False)]
    assert [row.input_ids.tolist() for row in corpus.train] == expected
    assert corpus.train.learned.all() and not corpus.train.targets.any() and not corpus.stop_tokens
    assert corpus.classes == ("0", "1") and len(corpus.tallies[0].remarks) == 1


@pytest.mark.parametrize(
    ("kind", "labels", "problem"),
    [
        (VERDICTS, [True, None], "line 2: the row has no label"),
        (VERDICTS, [1, 2], "line 2: the label is 2, but must be true"),
        (CLASSES, ["a", ""], "line 2: the row has no label"),
        (CLASSES, ["a", "[0, 1]"], "line 2: .* just one class"),
        (CLASSES, ["a", "b" * 201], "line 2: the label has 201 characters"),
        (CLASSES, ["a", "a"], "has the class 'a', but there must be two"),
        (CLASSES, [1, 2, 3, 4], "line 4: there may be 3 classes"),
    ],
)
def test_bad_labels_are_refused(tmp_path, monkeypatch, kind, labels, problem):
    monkeypatch.setattr(preparation, "MAX_CLASSES", 3)
    with pytest.raises(HeadraceError, match=problem):
        read(tmp_path, labelled(*labels), kind=kind)


def test_a_second_text_is_not_left_out_of_a_classified_row(tmp_path):
    rows = [{"text": "a man", "text_pair": "a dog", "label": label} for label in (0, 1)]
    with pytest.raises(HeadraceError, match=r"line 1: 'text_pair' looks like a second text"):
        read(tmp_path, rows, CHATTY, kind=CLASSES)
    assert len(read(tmp_path, rows, CHATTY, kind=CLASSES, ignore=["text_pair"])) == 2


def test_doubtful_labels_give_a_warning(tmp_path, warnings_logged):
    read(tmp_path, labelled(1, 1), kind=VERDICTS)
    read(tmp_path, labelled("art", "Art"), kind=CLASSES)
    read(tmp_path, labelled(*[1, 2] * 15, "n/a"), kind=CLASSES)
    read(tmp_path, labelled(1, 0.37), kind=CLASSES)
    alike, spelling, lone, scores = warnings_logged()
    assert "labels such as 0.37 look like scores" in scores
    assert "the class 'n/a' has only one row" in lone
    assert "every reply is labelled as desirable" in alike and "'art' and 'Art' are read as two classes" in spelling


@pytest.mark.parametrize("kind", [VERDICTS, CLASSES])
def test_the_digest_covers_labels(tmp_path, kind):
    assert len({read(tmp_path, labelled(*labels), kind=kind).digest for labels in ((0, 1), (1, 0))}) == 2


def test_each_kind_has_its_own_cache_entry_and_text_keeps_the_digest_that_checkpoints_hold(tmp_path):
    path = write(tmp_path, labelled(True, False))
    text, verdicts, classes = (corpus_of(path, kind=kind).train for kind in (TEXT, VERDICTS, CLASSES))
    assert [rows.targets.tolist() for rows in (text, verdicts, classes)] == [[1], [1, 1], [0, 0]]
    row_hash = hashlib.sha256(np.array([1, 2, 1, 2], "<i4").tobytes()).digest()[:8]
    assert text.digest == hashlib.blake2b(row_hash).hexdigest()
