"""A group's sequences stay together, from the file to the micro-batch."""

import numpy as np
import pytest

from framework.data.batching.packing import pack
from framework.data.batching.steps import Batching, unpacked
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.objectives.config import CLASSES, PAIRS, VERDICTS
from tests.data.support import corpus_of, write

SEQ_LEN = 12


def records_of(kind, random, count):
    """Each record's tokens start with its own number. Some are too long, and some have no target."""

    def ids():
        return random.integers(100, 200, random.integers(1, SEQ_LEN)).tolist()

    for number in range(count):
        is_barren = number % 7 == 6
        if kind != PAIRS:
            yield {"input_ids": [number] if is_barren else [number, *ids()], "label": number % 2}
        elif is_barren:
            yield {"chosen_ids": [number, 3], "rejected_ids": [number, 3, 2]}
        else:
            yield {"prompt_ids": [number], "chosen_ids": [1, *ids()], "rejected_ids": [2, *ids()]}


def numbers_in(batch, rows):
    """Checks a micro-batch against the rows that it names, and returns their numbers."""
    sequences = batch.sequences
    assert ((sequences.of_token >= 0) == batch.real).all() and sequences.of_token.max() == len(sequences) - 1
    for at, number in enumerate(sequences.numbers.tolist()):
        row, own = rows[number], sequences.of_token == at
        assert own.any(1).sum() == 1 and batch.input_ids[own].tolist() == row.input_ids.tolist()
        assert batch.labels[own][1:].tolist() == row.labels[1:].tolist()
        if batch.position_ids is not None:
            assert batch.position_ids[own].tolist() == list(range(len(row.input_ids)))
        if rows.kind == PAIRS:
            assert row.input_ids[1] == 1 + at % 2 and number == sequences.numbers[at - at % 2] + at % 2
            assert row.input_ids[0] == rows[number ^ 1].input_ids[0] and sequences.labels is None
        else:
            assert sequences.labels[at] == row.input_ids[0] % 2
    return sequences.numbers.tolist()


@pytest.mark.parametrize("kind", [PAIRS, VERDICTS, CLASSES])
@pytest.mark.parametrize("is_packed", [False, True])
def test_groups_stay_whole(tmp_path, kind, is_packed):
    for seed in range(8):
        random = np.random.default_rng(seed)
        count = int(random.integers(4, 30))
        path = write(tmp_path, records_of(kind, random, count))
        corpus = corpus_of(path, seq_len=SEQ_LEN, kind=kind, eval_fraction=0.3)
        size = corpus.train.group_size
        assert len(corpus.train) + len(corpus.held_out) == count * size
        for rows in (corpus.train, corpus.held_out):
            sizes = *random.integers(1, 7, 2).tolist(), SEQ_LEN * (size if is_packed else 1), int(random.choice([1, 8]))
            dealt = pack(rows, SEQ_LEN * size, seed) if is_packed else unpacked(rows)
            batching = (
                Batching(*sizes, dealt.most_documents, SEQ_LEN) if is_packed else Batching(*sizes, group_size=size)
            )
            assert is_packed or len(dealt) * size == len(rows)

            def steps(stop, start=0, batching=batching, dealt=dealt, rows=rows, seed=seed):
                limits = batching.limits
                for step in batching.steps(dealt, stop, seed, start):
                    assert len(step.batches) <= limits.micro_batches
                    assert all(
                        each.size <= limits.rows and len(each.labels[0]) <= limits.length for each in step.batches
                    )
                    yield [number for batch in step.batches for number in numbers_in(batch, rows)]

            epoch = [number for step in steps(len(dealt)) for number in step]
            assert sorted(epoch) == np.flatnonzero(rows.learned).tolist()
            stop = 2 * len(dealt) + batching.batch_size
            assert list(steps(stop, batching.batch_size)) == list(steps(stop))[1:]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_job_counts_pairs(tmp_path, monkeypatch, is_packed):
    monkeypatch.setattr("framework.job.prepare.objective_of", lambda *_, **__: None)
    monkeypatch.setattr("framework.model.batch._MICRO_BATCH_TOKENS", 48)
    path = write(tmp_path, [{"prompt_ids": [1] * 7, "chosen_ids": [2], "rejected_ids": [3]}] * 10)
    words = ["model=tiny", "objective=simpo", f"data.train={path}", "data.seq_len=8", f"data.pack={is_packed}"]
    job = prepare(compose([*words, "train.batch_size=6"]), Target(False, 1, None))
    limits = job.batching.limits
    assert (len(job.rows), job.batching.micro_batch_size, limits.micro_batches) == (10, 3, 2)
    assert (limits.rows, limits.length, limits.longest) == ((3, 16, 8) if is_packed else (6, 8, None))
