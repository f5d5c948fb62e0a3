"""Several sources: their slices, their shares of the rows, and what is held out of each."""

import itertools
import json
import tracemalloc
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.data.batching.dealing import deal
from framework.data.batching.mixing import Mix
from framework.data.batching.steps import Batching
from framework.data.config import DataConfig
from framework.data.corpus import open_corpus
from framework.errors import HeadraceError
from tests.data.support import CHATML, STOP, chat, shown, tokenizer_with

TOKENIZER = tokenizer_with(CHATML)
SEQ_LEN = 40


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return name


def numbered(name, numbers, length=2, kind="text", label=None):
    """Each row starts with its own number."""

    def record(number):
        if kind == "pairs":
            return {"prompt_ids": [number] * (length - 1), "chosen_ids": [1], "rejected_ids": [2]}
        return {"input_ids": [number] * length} | ({} if kind == "text" else {"label": label})

    return saved(name, map(record, numbers))


def opened(train, kind="text", seq_len=SEQ_LEN, **keys):
    return open_corpus(DataConfig(train, **keys), lambda: TOKENIZER, 1000, seq_len, kind)


def dealt(corpus, packs=False):
    shape = Batching(4, 4, SEQ_LEN, group_size=corpus.train.group_size)
    return deal(corpus, shape, SEQ_LEN if packs else None, 0)


def numbers(rows):
    return [int(row.input_ids[0]) for row in rows]


def drawn(mix, count, seed=0, start=0):
    return list(itertools.islice(mix.drawn(seed, start), count))


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 12)), min_size=2, max_size=5), st.integers(0, 150))
def test_shares_hold_from_the_first_row_and_any_start_continues_the_order(sizes_and_weights, start):
    sizes, weights = zip(*sizes_and_weights, strict=True)
    mix = Mix([[(at, row) for row in range(size)] for at, size in enumerate(sizes)], list(map(Fraction, weights)))
    rows, counts = drawn(mix, 200), Counter()
    assert drawn(mix, 200 - start, start=start) == rows[start:]
    for total, (source, _) in enumerate(rows, start=1):
        counts[source] += 1
        assert all(abs(counts[at] - total * own / sum(weights)) <= len(sizes) / 2 for at, own in enumerate(weights))
    for at, size in enumerate(sizes):
        own = [row for source, row in rows if source == at]
        assert all(len(set(own[first : first + size])) == len(own[first:][:size]) for first in range(0, len(own), size))
    seen = drawn(mix, mix.rows_to_see_all)
    assert len(set(seen)) == sum(sizes) > len(set(seen[: -len(sizes)]))


def test_a_late_start_does_not_replay_the_rows_before_it():
    mix = Mix(["abc", "xy"], [Fraction(3), Fraction(1)])
    assert drawn(mix, 8, None, 8 * 10**15) == drawn(mix, 8, None) == list("abxcabyc")


def test_an_epoch_repeats_a_small_source_and_goes_on_through_a_large_one(warnings_logged):
    sources = [numbered("few.jsonl", range(4)), numbered("many.jsonl", range(100, 136))]
    mix = dealt(opened(sources, weights=[0.3, 0.1])).rows
    rows = numbers(drawn(mix, 2 * len(mix)))
    few, many = ([number for number in rows if (number < 100) == is_few] for is_few in (True, False))
    assert (len(mix), len(few), len(set(many))) == (40, 60, 20)
    assert len({tuple(few[at : at + 4]) for at in range(0, 60, 4)}) > 5
    assert rows == numbers(drawn(dealt(opened(sources, weights=[3, 1])).rows, 80)) != numbers(drawn(mix, 80, seed=1))
    assert warnings_logged()[0] == "few is 75.0% of an epoch: 30 rows from its 4, so they repeat (7.50 passes)"


@pytest.mark.parametrize("packs", [False, True])
def test_without_weights_sources_are_as_one_file(packs):
    def steps(train, **keys):
        corpus = opened(train, **keys)
        own = dealt(corpus, packs)
        batches = [batch.input_ids.tolist() for step in own.shape.steps(own.rows, 50, 0) for batch in step.batches]
        return corpus.train.digest, corpus.mix, batches

    parts = [numbered("a.jsonl", range(9), 7), numbered("b.jsonl", range(9, 30), 7)]
    assert steps(parts) == steps(numbered("all.jsonl", range(30), 7)) == steps(["all.jsonl"], weights=[2])


def test_packing_keeps_the_shares_of_documents():
    sources = [numbered("short.jsonl", range(100), 2), numbered("long.jsonl", range(100, 200), 20)]
    mix = dealt(opened(sources, weights=[4, 1]), packs=True).rows
    assert Counter(number < 100 for row in drawn(mix, len(mix)) for number in numbers(row)) == {True: 160, False: 40}


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("kind", ["pairs", "verdicts", "classes"])
def test_every_sequence_has_its_number_and_label_in_the_corpus(kind, packs, warnings_logged):
    sources = [numbered("a.jsonl", range(10), 5, kind, True), numbered("b.jsonl", range(100, 120), 9, kind, False)]
    corpus = opened(sources, kind, weights=[1, 1], eval_fraction=0.2)
    own, size = dealt(corpus, packs), corpus.train.group_size
    by_source = {name: [each for row in rows for each in row] for name, rows in own.held_out_by_source.items()}
    assert {name: Counter(number < 100 for number in numbers(rows)) for name, rows in by_source.items()} == {
        "a": {True: 2 * size},
        "b": {False: 4 * size},
    }
    held_out = [each for row in own.held_out for each in row]
    assert numbers(held_out) == numbers(by_source["a"] + by_source["b"])
    trained = [each for row in drawn(own.rows, own.rows.rows_to_see_all) for each in row]
    for members, rows in ((trained, corpus.train), (held_out, corpus.held_out)):
        assert {member.number for member in members} == set(range(len(rows)))
        assert all(rows[member.number].input_ids.tolist() == member.input_ids.tolist() for member in members)
        assert all(member.label == (None if kind == "pairs" else member.input_ids[0] < 100) for member in members)
    assert not set(numbers(trained)) & set(numbers(held_out))
    assert not warnings_logged()  # though each source has only one label


def test_a_row_that_one_source_holds_out_is_not_learned_from_another(warnings_logged):
    corpus = opened([numbered("a.jsonl", range(8)), numbered("b.jsonl", range(200))], eval_fraction=0.25)
    assert set(numbers(corpus.train)) == set(range(200)) - set(numbers(corpus.held_out))
    assert "another source holds out the same" in warnings_logged()[0]


def test_each_source_is_read_in_its_own_way():
    Path("quiz.csv").write_bytes("Q:A:image\né?:oui:a.png\n".encode("cp1252"))
    quiz = {"path": "quiz.csv", "separator": ":", "encoding": "cp1252", "ignore": ["image"]}
    chats = {"path": saved("chats.jsonl", [{"messages": chat("1?", "a")}]), "columns": {}}
    sources = [saved("notes.jsonl", [{"body": "hi"}]), quiz | {"columns": {"prompt": "Q", "completion": "A"}}, chats]
    corpus = opened(sources, columns={"text": "body"}, eval=sources[::-1])
    assert [shown(row, TOKENIZER).partition("«")[2][:5] for row in corpus.train] == ["<s>hi", "oui<|", "a<|st"]
    assert [section.name for section in corpus.held_out_sections] == ["chats", "quiz", "notes"]
    assert corpus.stop_tokens == (STOP,)
    with pytest.raises(HeadraceError, match=r"own key replaces data\.columns: \{path: notes\.jsonl, columns"):
        opened(sources)


def test_names_are_short_and_tell_sources_apart():
    paths = [numbered(name, range(2)) for name in ("math/train.jsonl", "code/train.jsonl", "my data (v1.5).jsonl")]
    sources = [*paths, "math/", "math/*.jsonl", {"path": "code", "name": "math"}, f"{paths[2]}[:1]"]
    names = [section.name for section in opened(sources).train_sections]
    assert names == ["math_train", "code_train", "my_data_v1_5", "math_2", "math_3", "math", "my_data_v1_5_2"]


def test_tokens_are_not_copied_or_tokenised_again(cache):
    sources = [numbered(f"{at}.jsonl", range(at, at + 20), 10_000) for at in range(3)]
    opened(sources, seq_len=10_000)
    tracemalloc.start()
    own = dealt(opened(sources[::-1], seq_len=10_000, weights=[100, 1, 1], eval_fraction=0.1))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200_000 and own.rows  # a source's tokens take 800,000 bytes
    assert len(list(cache.iterdir())) == 3


@pytest.mark.parametrize(
    ("source", "keys", "wanted"),
    [
        ("a.jsonl[2:5]", {}, [2, 3, 4]),
        ("a.jsonl[80%:]", {}, [8, 9]),
        ("a.jsonl[:-8]", {"max_rows": 5}, [0, 1]),
        ("a.jsonl[7:1_000]", {"max_rows": 2}, [7, 8]),
        ({"path": "a.jsonl", "split": "train[0:25.5%]"}, {}, [0, 1, 2]),
        ({"path": "*.jsonl", "split": "[9:]", "max_rows": 2}, {"max_rows": 1}, [9, 10]),
        (["a.jsonl", "b.jsonl"], {"max_rows": 1}, [0, 10]),
        ("c[:1]", {}, [20, 21]),  # a file's name
        ("d[:1]", {}, [30, 31]),  # a glob
    ],
)
def test_a_slice_and_a_limit_choose_rows(source, keys, wanted):
    for name, own in {"a.jsonl": range(10), "b.jsonl": (10, 11), "c[:1]": (20, 21), "d1": (30, 31)}.items():
        numbered(name, own)
    assert numbers(opened(source, **keys).train) == wanted


def test_rows_are_counted_before_any_is_dropped_and_the_rest_are_not_read():
    saved("a.jsonl", [{"odd": 1}, {"text": ""}, {"text": "a"}, {"text": "b"}])
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() + "\n{broken")
    corpus = opened("a.jsonl[1:3]")
    assert [TOKENIZER.decode(row.input_ids, skip_special_tokens=True) for row in corpus.train] == ["a"]
    assert corpus.tallies[0].remarks[0].endswith("(first: a.jsonl, line 2)")


def test_plain_text_is_sliced_in_rows_of_the_sequence_length():
    Path("a.txt").write_text(" ".join(map(str, range(130))))
    whole = opened("a.txt").train
    assert len(whole) == 11
    assert opened("a.txt[:80%]").train.digest == whole[:9].digest
    assert opened("a.txt[80%:]", max_rows=1).train.digest == whole[9:10].digest


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"path": "a.jsonl[5:]", "columns": {"input_ids": "input_ids"}}, r"a\.jsonl\[5:\] is empty"),
        ("a.jsonl[:1%]", "the slice takes no row"),
        ("a.jsonl[1:50%]", "on both bounds or on neither"),
        ("a.jsonl[:101%]", "past 100%"),
        ("a.jsonl[::2]", "a slice is written as"),
        ({"path": "a.jsonl[:1]", "split": "[:2]"}, "Give one"),
        ({"path": "a.jsonl", "split": "test"}, "no split but train"),
        (["a.jsonl", "b.jsonl"], r"Cannot read b\.jsonl"),
    ],
)
def test_a_mistake_in_a_source_is_named(source, message):
    numbered("a.jsonl", range(3))
    with pytest.raises(HeadraceError, match=message):
        opened(source)
