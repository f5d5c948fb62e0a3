import csv
import gzip
import io
import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from framework.data.reading import columnar, files
from framework.errors import HeadraceError
from tests.data.support import TOOLS, corpus_of, shown, tokenizer_with, write

TOKENIZER = tokenizer_with()
PAIRS = [("null", "NA"), ("007", "1,5; 2|3"), ('She said "né"', " two\n\nlines\u2028and\ta tab"), ("1e3", "true")]
EXPECTED = [f"<s>{prompt}«{completion}<|end of text|>»" for prompt, completion in PAIRS]


def table(header=("id", "prompt", "completion"), end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *((at, *pair) for at, pair in enumerate(PAIRS))])
    return text.getvalue().replace("\r\n", "\n").replace("\n", end)


def rows(path, content=None, tokenizer=TOKENIZER, **settings):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [shown(row, tokenizer) for row in corpus_of(path, tokenizer, 2000, **settings).train]


SAVED = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.TSV": table(delimiter="\t"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "windows.csv": table(end="\r\n").encode("utf-8-sig"),
    "old mac.csv": table(end="\r"),
    "unicode text.txt": table(end="\r\n", delimiter="\t").encode("utf-16"),
    "capitals.csv": table(("ID", " Prompt", "COMPLETION ")),
    "empty rows.csv": "\n,,\n" + table().replace("\n1,", "\n,,\n\n1,") + ",,\n \n",
    "title.csv": 'My data, from "March\n\n' + table(),
    "sep line.csv": "sep=;\n" + table(delimiter=";"),
    "joined.csv": table().replace("\n2,", "\n\ufeffid,prompt,completion\n2,"),
    "no last line end.csv": table().rstrip(),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, warnings_logged):
    assert rows(tmp_path / name, SAVED[name]) == EXPECTED
    assert ["above a table's header" in text for text in warnings_logged()] == [True] * name.startswith(
        ("title", "sep")
    )


def test_another_separator_and_other_names_can_be_given(tmp_path):
    content, columns = (
        table(("id", "Frage", "Die Antwort"), delimiter="~"),
        {"prompt": "frage", "completion": "Die Antwort"},
    )
    with pytest.raises(HeadraceError, match=r"frage and Die Antwort.*data\.separator"):
        rows(tmp_path / "a.csv", content, columns=columns)
    assert rows(tmp_path / "a.dat", content, columns=columns, separator="~") == EXPECTED


def test_one_column_keeps_its_commas_and_bare_tabs_keep_their_quotes(tmp_path, warnings_logged):
    assert rows(tmp_path / "a.csv", 'Text\na, b; c\n"d\ne"') == [
        f"«<s>{text}<|end of text|>»" for text in ("a, b; c", "d\ne")
    ]
    assert (
        rows(tmp_path / "a.tsv", 'prompt\tcompletion\na\tb\n"Hi," I said\t"x')[1]
        == '<s>"Hi," I said«"x<|end of text|>»'
    )
    assert "quotation marks are read as text" in warnings_logged()[0]


def test_a_quoted_cell_that_crosses_the_first_block_is_no_stray_quote(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 28)
    assert rows(tmp_path / "a.tsv", 'prompt\tcompletion\na\t"b\nccccccccc"\n') == ["<s>a«b\nccccccccc<|end of text|>»"]


def test_prose_that_names_a_field_stays_prose(tmp_path):
    for text in ("Text\nis a word", "prompt, completion\nand so on", "A poem\nverse,text\nend", "return\n\ttext\nend"):
        assert rows(tmp_path / "a.txt", text) == [f"«<s>{text}<|end of text|>»"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: this row has 3 cells, but the header has 2"),
        ("Title\nprompt,completion\na,b\nc\n", "line 4: this row has 1 cells"),
        ('prompt,completion\na,b\nc,"d\ne,f\n', "line 3: .*quotation mark that is not closed"),
        ("prompt,completion,prompt\na,b,c\n", "line 1: two columns are named 'prompt'"),
        ("Title\nquestion;answer\na;b\n", r"line 2: .*This one has question, answer\..*data\.columns\.prompt="),
        ("prompt,completion\n", "is empty"),
    ],
)
def test_a_broken_table_is_named_by_file_and_line(tmp_path, content, message):
    with pytest.raises(HeadraceError, match=rf"a\.csv,? {message}"):
        rows(tmp_path / "a.csv", content)


CALLS = [
    {
        "messages": [
            {"role": "user", "content": "it's"},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
        ]
    }
    for arguments in ({"city": "Oslo"}, {"days": 2})
]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_can_spell_a_list(tmp_path, spell):
    text, tokenizer = io.StringIO(), tokenizer_with(TOOLS)
    csv.writer(text).writerows([["messages"], *([spell(row["messages"])] for row in CALLS)])
    assert rows(tmp_path / "a.csv", text.getvalue(), tokenizer) == rows(write(tmp_path, CALLS), None, tokenizer)
    assert corpus_of_ids(tmp_path, f'input_ids,labels\n"{spell([5, 6])}","{spell([-100, 7])}"') == [[5, 6], [-100, 7]]


def corpus_of_ids(tmp_path, content):
    (tmp_path / "ids.csv").write_text(content)
    return [part.tolist() for part in corpus_of(tmp_path / "ids.csv").train[0]]


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", pyarrow.parquet.write_table),
        ("a", pyarrow.parquet.write_table),
        ("a.arrow", pyarrow.feather.write_feather),
    ],
)
def test_tool_calls_gain_no_null_arguments_from_a_schema(tmp_path, name, save):
    tokenizer = tokenizer_with(TOOLS)
    save(
        pyarrow.Table.from_pylist([row | {"picture": b"\xff", "input": b"\xff"} for row in CALLS * 20]), tmp_path / name
    )
    found = rows(tmp_path / name, None, tokenizer)
    assert found == rows(write(tmp_path, CALLS * 20), None, tokenizer)
    assert 'f{"days": 2}' in found[-1]


def test_columns_of_bytes_json_and_token_ids(tmp_path):
    prompts = pyarrow.array([prompt.encode() for prompt, _ in PAIRS])
    completions = pyarrow.array([json.dumps(completion) for _, completion in PAIRS], pyarrow.json_())
    pyarrow.parquet.write_table(pyarrow.table({"Prompt": prompts, "completion": completions}), tmp_path / "a.parquet")
    assert rows(tmp_path / "a.parquet") == EXPECTED
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[1, 2], [3, None]]}), tmp_path / "a.parquet")
    with pytest.raises(HeadraceError, match="row 2: input_ids must be a list of whole numbers"):
        rows(tmp_path / "a.parquet")


def test_broken_and_oversized_parquet_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    monkeypatch.setattr(columnar, "MAX_ROW_CHARACTERS", 100)
    for length, message in ((101, "row 2: a row may have"), (2000, "in rows 1 to 2: a row may have")):
        pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b" * length]}), path)
        with pytest.raises(HeadraceError, match=message):
            rows(path)
    with pytest.raises(HeadraceError, match=r"Cannot read .*a\.parquet"):
        rows(path, path.read_bytes()[:-9])


def test_a_cell_that_names_a_field_makes_no_header(tmp_path):
    with pytest.raises(HeadraceError, match=r"line 1: .* has question, answer, type"):
        rows(tmp_path / "a.csv", "question,answer,type\nWhat?,That,text\nHow?,So,code\n")


def test_the_header_settles_the_shape_and_an_unused_context_is_reported(tmp_path, warnings_logged):
    content = "prompt,completion,text,context\na,b,ab,c\nd,,de,\n"
    assert rows(tmp_path / "a.csv", content) == ["<s>a«b<|end of text|>»"]
    assert any("1 of 2 rows have a field 'context'" in warning for warning in warnings_logged())
