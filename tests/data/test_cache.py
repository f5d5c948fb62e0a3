import errno
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from framework.data import cache as cache_module
from framework.data import corpus
from framework.data.config import DataConfig
from framework.data.reading import sources
from framework.data.rows import RowWriter
from framework.errors import HeadraceError
from tests.data.support import CHATML, INSTRUCT, chat, corpus_of, read, tokenizer_with, write

RECORDS = [{"messages": chat("1?", "a")}, {"messages": chat("2?", "b" * 600)}, {"text": ""}]


@pytest.fixture
def builds(monkeypatch):
    """Grows by one each time that a source is tokenised."""
    calls, write_rows = [], corpus.write_rows
    monkeypatch.setattr(corpus, "write_rows", lambda *arguments: calls.append(1) or write_rows(*arguments))
    return calls


def test_a_second_launch_tokenises_nothing_and_says_the_same(tmp_path, builds, warnings_logged):
    first, second = (corpus_of(write(tmp_path, RECORDS), tokenizer_with(CHATML)) for _ in range(2))
    assert len(builds) == 1
    assert (first.train.digest, first.stop_tokens) == (second.train.digest, second.stop_tokens)
    said = warnings_logged()
    assert len(said) == 4 and said[:2] == said[2:]


def test_whatever_changes_the_rows_tokenises_again(tmp_path, builds):
    other = tokenizer_with(CHATML)
    other.add_tokens(["1?"])
    digests = [
        read(tmp_path, RECORDS, tokenizer_with(CHATML)).digest,
        read(tmp_path, [{"messages": chat("1?", "c")}, *RECORDS[1:]], tokenizer_with(CHATML)).digest,
        read(tmp_path, RECORDS, other).digest,
        read(tmp_path, RECORDS, tokenizer_with(INSTRUCT)).digest,
        read(tmp_path, RECORDS, tokenizer_with(CHATML), chat_template="plain").digest,
        read(tmp_path, RECORDS, tokenizer_with(CHATML), seq_len=400).digest,
    ]
    assert len(set(digests)) == len(builds) == 6
    assert read(tmp_path, RECORDS, tokenizer_with(CHATML), shuffle=False, pack=True).digest == digests[0]
    assert len(builds) == 6
    with pytest.raises(HeadraceError, match="run from 0 to 256"):
        corpus_of(tmp_path / "a.jsonl", tokenizer_with(CHATML), vocabulary=257)


def test_a_tokenizer_written_in_python_is_told_apart_too(tmp_path, builds):
    for ends in ("</s>", "</s>", "<unk>"):
        tokenizer = transformers.ByT5Tokenizer(eos_token=ends, extra_ids=0)
        assert read(tmp_path, "ab", tokenizer)[0].input_ids.tolist() == tokenizer.encode("ab")
    assert len(builds) == 2


def test_a_large_file_is_told_by_its_times_even_if_they_are_put_back(tmp_path, builds, monkeypatch):
    monkeypatch.setattr(sources, "_HASHED_BYTES", 0)
    path = write(tmp_path, [{"input_ids": [1, 2]}])
    assert corpus_of(path).train.digest == corpus_of(path).train.digest and len(builds) == 1
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(write(tmp_path, [{"input_ids": [1, 3]}]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert corpus_of(path).train[0].input_ids.tolist() == [1, 3]


def test_token_rows_never_ask_for_a_tokenizer(tmp_path, builds):
    config = DataConfig(str(write(tmp_path, [{"input_ids": [1, 2]}])))
    assert [len(corpus.open_corpus(config, pytest.fail, 10, 10).train) for _ in range(2)] == [1, 1]
    assert len(builds) == 1


def test_the_digest_is_of_the_rows_alone(tmp_path):
    (tmp_path / "b.csv").write_text('input_ids\n"[1, 2]"\n"[3, 4]"')
    digests = [
        read(tmp_path, [{"input_ids": ids} | more for ids in rows]).digest
        for rows, more in [
            ([[1, 2], [3, 4]], {}),
            ([[3, 4], [1, 2]], {}),
            ([[1, 2, 3, 4]], {}),
            ([[1, 2], [3, 4]], {"labels": [-100, 4]}),
        ]
    ]
    assert len(set(digests)) == 4 and digests[0] == corpus_of(tmp_path / "b.csv").train.digest


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["index", "tokens", "manifest.json"])
@pytest.mark.parametrize("damage", [flip, os.remove, lambda path: os.truncate(path, 8)], ids=["flip", "remove", "cut"])
def test_a_damaged_entry_is_made_again(tmp_path, cache, builds, name, damage, warnings_logged):
    expected = [row.labels.tolist() for row in read(tmp_path, RECORDS, tokenizer_with(CHATML))]
    damage(*cache.glob(f"*/*/{name}"))
    assert [row.labels.tolist() for row in read(tmp_path, RECORDS, tokenizer_with(CHATML))] == expected
    assert len(builds) == 2 and sum("were damaged" in text for text in warnings_logged()) == 1


def test_what_a_killed_launch_left_is_never_read(tmp_path, cache, builds):
    read(tmp_path, [{"input_ids": [1, 2]}])
    (entry,) = cache.glob("*/ids")
    entry.rename(entry.with_name("partial"))
    assert len(read(tmp_path, [{"input_ids": [1, 2]}])) == 1
    assert len(builds) == 2 and not list(cache.glob("*/partial"))


@pytest.mark.parametrize("last", [2, 999])
def test_of_ranks_that_start_together_one_does_the_work(tmp_path, monkeypatch, builds, last):
    path, waiting, write_rows = write(tmp_path, [{"input_ids": [1, last]}]), threading.Semaphore(0), corpus.write_rows

    def once_all_wait(*arguments):
        assert all(waiting.acquire(timeout=60) for _ in range(3))
        return write_rows(*arguments)

    monkeypatch.setattr(cache_module.log, "info", lambda *_: waiting.release())
    monkeypatch.setattr(corpus, "write_rows", once_all_wait)
    with ThreadPoolExecutor(4) as ranks:
        results = [ranks.submit(corpus_of, path) for _ in range(4)]
    if last == 2:
        assert [result.result().train[0].input_ids.tolist() for result in results] == [[1, 2]] * 4
    else:
        assert all("line 1: input_ids hold 999" in str(result.exception()) for result in results)
    assert len(builds) == 1


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch, warnings_logged):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "file"))
    assert read(tmp_path, [{"input_ids": [1, 2]}])[0].labels.tolist() == [1, 2]
    (warning,) = warnings_logged()
    assert "Not a directory" in warning and "HEADRACE_CACHE" in warning


def test_a_full_disk_is_named_and_what_was_written_is_removed(tmp_path, cache, monkeypatch):
    def add(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(RowWriter, "add", add)
    with pytest.raises(HeadraceError, match=r"No space left on device\. HEADRACE_CACHE"):
        read(tmp_path, [{"input_ids": [1, 2]}])
    assert not list(cache.glob("*/*/*"))


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(RowWriter, "add", lambda *_: write(tmp_path, [{"input_ids": [1, 3]}]))
    with pytest.raises(HeadraceError, match="changed while it was being read"):
        read(tmp_path, [{"input_ids": [1, 2]}])


def test_only_entries_that_have_long_been_unused_are_removed(tmp_path, cache):
    read(tmp_path, [{"input_ids": [1, 2]}])
    (used,) = cache.iterdir()
    unused, foreign = (shutil.copytree(used, cache / name) for name in ("0" * 24, "mine"))
    for folder in (used, unused, foreign):
        os.utime(folder, (0, time.time() - 31 * 24 * 3600))
    read(tmp_path, [{"input_ids": [1, 2]}])
    read(tmp_path, [{"input_ids": [1, 3]}])
    assert [folder.exists() for folder in (used, unused, foreign)] == [True, False, True]


def test_a_share_is_held_out_by_content_and_the_rest_stays_in_order(tmp_path):
    records = [{"input_ids": [0, number]} for number in range(100)] + [{"input_ids": [100]}]

    def parts(records, share):
        found = corpus_of(write(tmp_path, records), eval_fraction=share)
        return [[int(row.input_ids[-1]) for row in rows] for rows in (found.train, found.held_out)]

    train, held_out = parts(records, 0.1)
    assert len(held_out) == 10 and held_out != list(range(held_out[0], held_out[0] + 10))
    assert train == [number for number in range(101) if number not in held_out]
    assert parts(records[::-1], 0.1)[1] == held_out[::-1]
    assert parts(records * 2, 0.1)[1] == held_out * 2
    assert (len(parts(records, 1e-9)[1]), len(parts(records, 0.9999)[1])) == (1, 99)
    with pytest.raises(HeadraceError, match="needs two rows with targets"):
        parts(records[-2:], 0.5)
