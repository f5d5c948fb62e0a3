import codecs
import gzip
import itertools
import json
import os

import pytest

from framework.data.reading import files, formats
from framework.errors import HeadraceError
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from tests.data.support import corpus_of

TOKENIZER = byte_tokenizer()
TEXT = "Première ligne\n\n  then\u2028one more, with a € in it\n"
RECORDS = [{"text": "naïve\u2028line\nand another"}, {"id": 7, "text": "007"}, {"text": "null", "id": "x"}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

SAVINGS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big end first": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16, no mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "no last line end": lambda text: text.rstrip().encode(),
    "blank lines around": lambda text: f"\n{text}\n \n".encode(),
}


def texts(path, content, encoding=None, **settings):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = corpus_of(path, TOKENIZER, 100, 257, encoding=encoding, **settings).train
    return [TOKENIZER.decode(row.input_ids, skip_special_tokens=True) for row in rows]


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    assert texts(tmp_path / "a.txt", save(TEXT)) == [TEXT.rstrip()]
    assert texts(tmp_path / "a.jsonl", save(LINES)) == [record["text"] for record in RECORDS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.JSONL", "\n\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("a.jsonl", "".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS)),
        ("a.jsonl", LINES.replace('"text"', '"Text"')),
        ("a.txt", LINES),
        ("a.json", json.dumps({"authors": [{"name": "a"}], "data": RECORDS})),
    ],
    ids=["array", "indented", "joined files", "capitals", "another suffix", "wrapped"],
)
def test_rows_in_other_layouts(tmp_path, name, content):
    assert texts(tmp_path / name, content) == [record["text"] for record in RECORDS]


def test_an_encoding_that_cannot_be_told_must_be_given(tmp_path):
    content = "one\ncafé".encode("cp1252")
    with pytest.raises(HeadraceError, match=r"a\.txt, line 2: not valid utf-8.*data\.encoding"):
        texts(tmp_path / "a.txt", content)
    assert texts(tmp_path / "a.txt", content, "cp1252") == ["one\ncafé"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut sho', "not valid JSON"),
        ('"text"', "must be a JSON object"),
        ('{"prompt": "a"}', r"needs one of: .*messages.*text\. This one has prompt\..*data\.columns"),
        ('{"text": 7}', "text must be a string"),
        ('{"text": "\\ud83d"}', "surrogate"),
        ('{"input_ids": [1, 257]}', "hold 257, but .* 0 to 256"),
        ('{"input_ids": [1, 1e30]}', "0 to 256"),
        ('{"input_ids": [1, -100]}', "hold -100"),
        ('{"input_ids": [1, 2.5]}', "whole numbers"),
        ('{"input_ids": [1, 2], "labels": [2]}', "2 input_ids but 1 labels"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no chat template"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, line, message):
    with pytest.raises(HeadraceError, match=rf"a\.jsonl, line 5: .*{message}"):
        texts(tmp_path / "a.jsonl", f"{LINES}\n{line}\n{LINES}")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.xlsx", "text\nhello", r"is a \.xlsx file"),
        ("a.txt", '{"question": "a", "answer": "b"}', "has question, answer"),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-9], "incomplete gzip file"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "train, test each hold rows"),
        ("a.bin", b"\0\0\1\2\3", "not text"),
        ("a.json", json.dumps(RECORDS)[:-1], "cut short"),
    ],
)
def test_a_file_that_is_no_data_is_refused(tmp_path, name, content, message):
    with pytest.raises(HeadraceError, match=message):
        texts(tmp_path / name, content)


def test_missing_files_and_pipes_are_refused(tmp_path):
    with pytest.raises(HeadraceError, match="No such file"):
        corpus_of(tmp_path / "a.txt")
    os.mkfifo(tmp_path / "a.txt")
    for name in (tmp_path / "a.txt", tmp_path):
        with pytest.raises(HeadraceError, match="not a regular file"):
            corpus_of(name)


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', "a"),
        ("a.json", '[{"text": "a"},\n{"input_ids": [', "1," + " " * 30),
        ("a.csv", "text\n", "a"),
        ("a.csv", 'text,id\n"', "an open quotation\n"),
    ],
)
def test_a_row_that_never_ends_is_refused_at_the_limit(name, start, repeated, tmp_path, monkeypatch):
    (tmp_path / name).touch()
    chunk, taken = repeated * ((1 << 20) // len(repeated)), itertools.count()
    endless = (chunk for _ in taken)
    monkeypatch.setattr(formats, "read_text", lambda *_: itertools.chain([start], endless))
    with pytest.raises(HeadraceError, match=f"{name}, line 2: a row may have 16,777,216 characters"):
        corpus_of(tmp_path / name, TOKENIZER)
    assert next(taken) <= 18


def test_a_whole_row_past_the_limit_is_refused(tmp_path):
    with pytest.raises(HeadraceError, match="line 1: a row may have 16,777,216 characters"):
        texts(tmp_path / "a.jsonl", json.dumps({"text": "a" * files.MAX_ROW_CHARACTERS}))


def test_a_gzip_bomb_is_refused_before_any_text_is_given(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a b\n" * (1 << 18)) * 1000)
    with pytest.raises(HeadraceError, match="unpacks to over 250 times its size"):
        next(files.read_text(str(tmp_path / "a.txt.gz")))


@pytest.mark.parametrize("block", [4, 5, 7, 64])
def test_where_the_blocks_end_changes_nothing(tmp_path, monkeypatch, block):
    monkeypatch.setattr(files, "_BLOCK", block)
    rows = [*RECORDS, {"text": "\U0001f600 \\", "more": [True, None, -1.5e-7, {"a": "}"}]}]
    for save in (SAVINGS[name] for name in ("BOM", "CRLF", "UTF-16")):
        assert texts(tmp_path / "a.json", save(json.dumps(rows, indent=1))) == [row["text"] for row in rows]
        assert texts(tmp_path / "a.txt", save(TEXT)) == [TEXT.rstrip()]
    with pytest.raises(HeadraceError, match=r"line 4: the row that starts here is not valid JSON .* on line 5"):
        texts(tmp_path / "a.jsonl", f'{LINES}{{"text": "a",\n oops}}\n{LINES}'.replace("\n", "\r\n"))
    with pytest.raises(HeadraceError, match="line 5: not valid utf-8"):
        texts(tmp_path / "a.jsonl", LINES.encode() + b"\n    \xff")
