import gzip
import json
import sys

import pytest

from framework.data.config import DataConfig
from framework.data.corpus import open_corpus
from framework.errors import HeadraceError
from tests.data.support import CHATML, chat, corpus_of, read, tokenizer_with

TOKENIZER = tokenizer_with(CHATML)


def texts(rows):
    return [TOKENIZER.decode(row.input_ids, skip_special_tokens=True) for row in rows]


def fill(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())


def test_folders_and_globs_give_their_files_in_order(tmp_path, warnings_logged):
    contents = {"part10.txt": "c", "part2.jsonl.gz": '{"text": "b"}', "more/a.CSV": "text\na", "empty.txt": ""}
    fill(tmp_path / "set [v1]", contents | {"README.md": "no", ".hidden/a.txt": "no", "notes.py": "d"})
    assert texts(corpus_of(tmp_path / "set [v1]", TOKENIZER).train) == ["a", "b", "c"]
    (warning,) = warnings_logged()
    assert "1 file of another kind is left out" in warning and "notes.py" in warning
    assert texts(corpus_of(tmp_path / "*/part*", TOKENIZER).train) == ["b", "c"]
    assert texts(corpus_of(tmp_path / "**/*.py", TOKENIZER).train) == ["d"]


def test_a_test_split_among_the_training_files_is_pointed_out(tmp_path, warnings_logged):
    fill(tmp_path, {"train-0.txt": "a", "test-0.txt": "b"})
    corpus_of(tmp_path / "train*", TOKENIZER)
    assert warnings_logged() == []
    corpus_of(tmp_path, TOKENIZER)
    assert "test-0.txt' together with the training files" in warnings_logged()[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("*.csv", "No file matches"),
        (".", "holds no file ending in"),
        ("owner/chats.jsonl", "No such file"),
        ("here/chats", "No such file"),
        ("s3://bucket/a", "is an address"),
        ("owner/chats", r"needs the `datasets` package: pip install datasets"),
    ],
)
def test_a_name_that_gives_no_data_is_refused(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "here").mkdir()
    with pytest.raises(HeadraceError, match=message):
        corpus_of(name)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands in for the hub's repositories."""
    datasets = pytest.importorskip("datasets")
    load = datasets.load_dataset

    def load_here(path, subset, **options):
        if not (tmp_path / path).is_dir():
            raise FileNotFoundError(f"Dataset {path} doesn't exist")
        return load(str(tmp_path / path), subset, cache_dir=str(tmp_path / "downloads"), **options)

    monkeypatch.setattr(datasets, "load_dataset", load_here)
    return tmp_path


def test_a_hub_data_set_gives_the_split_that_fits_or_is_named(hub):
    fill(hub / "me/set", {"train.jsonl": '{"text": "a", "id": 1}', "test.jsonl": '{"text": "b", "id": 2}'})
    corpus = open_corpus(DataConfig("me/set", "me/set"), lambda: TOKENIZER, 300, 10)
    assert (texts(corpus.train), texts(corpus.held_out)) == (["a"], ["b"])
    assert texts(corpus_of("me/set:default:test", TOKENIZER).train) == ["b"]
    with pytest.raises(HeadraceError, match=r"has the splits train, test\. Name one, as in me/set::SPLIT"):
        corpus_of("me/set::tset")
    with pytest.raises(HeadraceError, match="no file or folder me/other, and the hub did not give it: Dataset"):
        corpus_of("me/other")
    fill(hub / "me/set", {"train.jsonl": '{"text": "new", "id": 1}'})
    assert texts(corpus_of("me/set", TOKENIZER).train) == ["new"]


def test_a_slice_of_a_hub_data_set_or_a_file_takes_the_rows_that_datasets_does(hub):
    import datasets

    fill(hub / "me/set", {"train.jsonl": "\n".join(json.dumps({"text": f"{at}"}) for at in range(25))})

    def taken(source):
        return texts(open_corpus(DataConfig(source), lambda: TOKENIZER, 300, 10).train)

    for bounds in ("[:7]", "[-3:]", "[10%:50%]", "[-30%:-10%]"):
        wanted = list(datasets.load_dataset("me/set", None, split=f"train{bounds}")["text"])
        assert taken(f"me/set::train{bounds}") == taken(f"{hub}/me/set/train.jsonl{bounds}") == wanted
    assert taken({"path": "me/set", "subset": "default", "split": "train[20:]", "max_rows": 2}) == ["20", "21"]
    with pytest.raises(HeadraceError, match="names a split already"):
        taken({"path": "me/set::train", "split": "test"})
    with pytest.raises(HeadraceError, match="list each as a source"):
        taken({"path": "me/set", "split": "train+test"})


def test_chats_are_the_same_from_the_hub_and_as_datasets_saves_them(hub):
    import datasets

    records = [{"messages": chat("1?", "a")}, {"messages": [*chat("2?"), chat("", "b")[1] | {"weight": 1}]}]
    fill(hub / "me/set", {"train.jsonl": "\n".join(map(json.dumps, records))})
    dataset = datasets.load_dataset("me/set", None)["train"]
    dataset.save_to_disk(hub / "saved")
    dataset.to_parquet(hub / "a.parquet")
    digests = {corpus_of(name, TOKENIZER).train.digest for name in ("me/set", hub / "saved", hub / "a.parquet")}
    assert digests == {read(hub, records, TOKENIZER).digest}
