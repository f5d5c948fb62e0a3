import json
import threading
import tracemalloc

import numpy as np
import psutil
import pytest
import tokenizers
import transformers

from framework.data import pieces, preparation, workers
from framework.data.encoder import Encoder
from framework.data.reading import files
from framework.errors import HeadraceError
from tests.data.support import CHATML, chat, corpus_of, read, tokenizer_with, write

RECORDS = [{"messages": chat(f"{at}?", "é" * at)} if at % 3 else {"text": f"row {at}"} for at in range(60)]


@pytest.fixture
def started(monkeypatch):
    """The workers, two of which start at once."""
    processes, start = [], workers._start
    monkeypatch.setattr(workers, "ALONE_CHARACTERS", 0)
    monkeypatch.setattr(workers, "_start", lambda: processes.append(start()) or processes[-1])
    monkeypatch.setattr(preparation, "_BATCH_ROWS", 4)
    monkeypatch.setattr(preparation, "usable_cores", lambda: 2)
    yield processes
    assert not any(psutil.pid_exists(process.pid) for process in processes)
    assert not any(thread.name.startswith("tokenise") for thread in threading.enumerate())


def alone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "usable_cores", lambda: 1)
        (tmp_path / "alone").mkdir()
        return read(tmp_path / "alone", RECORDS, tokenizer_with(CHATML)).digest


def test_workers_do_all_the_work_and_give_the_same_rows(tmp_path, monkeypatch, started, warnings_logged):
    expected = alone(tmp_path, monkeypatch)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(Encoder, "__call__", lambda *_: pytest.fail("the parent tokenised"))
    assert read(tmp_path, RECORDS, tokenizer_with(CHATML)).digest == expected
    assert len(started) == 2 and warnings_logged() == []


def test_a_worker_names_the_first_broken_row(tmp_path, started):
    with pytest.raises(HeadraceError, match="line 21: text must be a string"):
        read(tmp_path, [*RECORDS[:20], *[{"text": 7}] * 20], tokenizer_with(CHATML))
    assert len(started) == 2


def test_the_work_of_a_worker_that_dies_is_done_with_a_warning(tmp_path, monkeypatch, started, warnings_logged):
    monkeypatch.setattr(workers, "_PROGRAM", "raise SystemExit(1)")
    assert read(tmp_path, RECORDS, tokenizer_with(CHATML)).digest == alone(tmp_path, monkeypatch)
    (warning,) = warnings_logged()
    assert "goes on in one process" in warning


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "_BLOCK", 1 << 12)
    monkeypatch.setattr(pieces, "PIECE", 1 << 11)
    monkeypatch.setattr(preparation, "_BATCH_CHARACTERS", 1 << 12)
    texts, tokenizer = ["word " * 200] * 1000, tokenizer_with()
    rows = [json.dumps({"text": text}) for text in texts]
    contents = {".jsonl": "\n".join(rows), ".json": f"[{','.join(rows)}]", ".csv": "\n".join(["text", *texts])}
    (path := tmp_path / name).write_text(contents.get(path.suffix, "".join(texts)))
    peaks, write_rows = [], preparation.write_rows

    def measured(*arguments):
        tracemalloc.start()
        try:
            return write_rows(*arguments)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr("framework.data.corpus.write_rows", measured)
    assert corpus_of(path, tokenizer, 2000).train.lengths.sum() >= 1_000_000
    assert peaks[0] < path.stat().st_size / 2


@pytest.mark.parametrize("kind", [tokenizers.pre_tokenizers.Metaspace, tokenizers.pre_tokenizers.ByteLevel])
@pytest.mark.parametrize("between", [" ", "\n", ","])
def test_cutting_a_long_text_into_pieces_changes_no_token(tmp_path, monkeypatch, kind, between):
    """Both kinds put a space before whatever they are given."""
    text = between.join(np.random.default_rng(0).choice(["mill", "race", "water", "wheel"], 300))
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = kind()
    core.train_from_iterator(["mill race water wheel", "\n", ","], tokenizers.trainers.BpeTrainer(show_progress=False))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    monkeypatch.setattr(pieces, "PIECE", 40)
    expected = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert read(tmp_path, text, tokenizer, 5000)[0].input_ids.tolist() == expected
    path = write(tmp_path, [{"text": text}, {"prompt": text[:700], "completion": text[700:]}])
    whole, continued = corpus_of(path, tokenizer, 5000).train
    assert whole.input_ids.tolist() == continued.input_ids.tolist() == expected
    first = tokenizer(text).char_to_token(700)
    assert continued.labels.tolist() == [-100] * first + expected[first:]


def test_slow_tokenising_shows_its_progress_now_and_then(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(preparation, "_QUIET_SECONDS", 0)
    read(tmp_path, RECORDS, tokenizer_with(CHATML))
    assert capsys.readouterr().err.count("tokenising 99%") == 1
