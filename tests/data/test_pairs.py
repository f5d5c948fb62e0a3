"""Preference rows, in the shapes that other tools write."""

import csv
import json

import pytest
import tokenizers
import transformers

from framework.data import preparation, workers
from framework.data.encoder import Encoder
from framework.errors import HeadraceError
from framework.objectives.config import CLASSES, PAIRS, TEXT, VERDICTS
from tests.data.support import CHATML, EOS, STOP, TOOLS, chat, corpus_of, read, shown, tokenizer_with, write

CHATTY, BASE = tokenizer_with(CHATML), tokenizer_with()
YES, NO = ({"role": "assistant", "content": word} for word in ("yes", "no"))
PROMPT = chat("1?", "a", "2?")
SHAREGPT = [{"from": "human", "value": "1?"}, {"from": "gpt", "value": "a"}, {"from": "human", "value": "2?"}]
WHOLE = {"chosen": [*PROMPT, YES], "rejected": [*PROMPT, NO]}
WORDS = {"chosen": "yes", "rejected": "no"}
RENDERED = (
    "<s><|start|>user\n1?<|stop|>\n<|start|>assistant\na<|stop|>\n<|start|>user\n2?<|stop|>\n<|start|>assistant\n"
)
EXPECTED = [f"{RENDERED}«{word}<|stop|>»\n" for word in ("yes", "no")]

SHAPES = {
    "explicit": {"prompt": PROMPT, "chosen": [YES], "rejected": [NO]},
    "string replies": {"prompt": PROMPT, **WORDS},
    "implicit": WHOLE,
    "a null prompt": {"prompt": None, **WHOLE},
    "ultrafeedback": {"prompt": "2?", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8.0},
    "a repeated prompt": {"prompt": PROMPT, **WHOLE},
    "a question beside chats": {"question": "2?", **WHOLE},
    "messages": {"messages": PROMPT, "chosen": YES, "rejected": NO},
    "messages with the chosen reply": {"messages": WHOLE["chosen"], **WORDS},
    "a prompt with the chosen reply": {"prompt": WHOLE["chosen"], **WORDS},
    "ShareGPT": {"conversations": SHAREGPT, **{side: {"from": "gpt", "value": word} for side, word in WORDS.items()}},
    "Alpaca": {"instruction": "2?", "input": "", "history": [["1?", "a"]], **WORDS},
    "a label beside the pair": {"label": 0, **WHOLE},
}


def sides(tmp_path, row, tokenizer=CHATTY, **settings):
    return [shown(side, tokenizer) for side in read(tmp_path, [row], tokenizer, kind=PAIRS, **settings)]


def test_every_shape_gives_the_same_pair_with_only_the_last_reply_as_targets(tmp_path, warnings_logged):
    corpus = corpus_of(write(tmp_path, SHAPES.values()), CHATTY, kind=PAIRS)
    found = [shown(row, CHATTY) for row in corpus.train]
    assert {name: found[2 * at : 2 * at + 2] for at, name in enumerate(SHAPES)} == dict.fromkeys(SHAPES, EXPECTED)
    assert corpus.stop_tokens == (STOP,) and corpus.tallies[0].is_whole and not warnings_logged()


@pytest.mark.parametrize("shape", ["explicit", "ultrafeedback", "ShareGPT", "Alpaca"])
def test_tables_give_the_same_pair(tmp_path, shape):
    row = SHAPES[shape]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()]]
        )
    assert [shown(side, CHATTY) for side in corpus_of(tmp_path / "a.csv", CHATTY, kind=PAIRS).train] == EXPECTED


def test_a_prompt_that_ends_with_another_reply_gives_a_warning(tmp_path, warnings_logged):
    sides(tmp_path, {"prompt": WHOLE["rejected"], **WORDS})
    (warning,) = warnings_logged()
    assert "have a prompt that ends with the assistant's turn" in warning


def test_a_reply_that_spells_a_message_beside_one_that_does_not_gives_a_warning(tmp_path, warnings_logged):
    assert sides(tmp_path, {"prompt": PROMPT, "chosen": json.dumps(YES), "rejected": "no"}) == EXPECTED
    (warning,) = warnings_logged()
    assert "is read as that message" in warning


def test_a_side_is_tokenised_as_in_fine_tuning_with_its_system_message_and_tools(tmp_path):
    tokenizer = tokenizer_with(TOOLS)
    shared = {"prompt": "1?", "system": "Be brief.", "tools": [{"name": "f", "parameters": {}}]}
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    alone = read(tmp_path, [shared | {"completion": reply} for reply in ([call], "no")], tokenizer)
    expected = [shown(row, tokenizer) for row in alone]
    assert sides(tmp_path, shared | {"chosen": [call], "rejected": "no"}, tokenizer) == expected
    assert "TOOLS f" in expected[1] and "Be brief." in expected[1]


def test_strings_are_joined_as_they_are_with_no_template_or_no_prompt(tmp_path):
    expected = [f"<s>It is: «{word}<|end of text|>»" for word in ("yes", "no")]
    assert sides(tmp_path, {"prompt": "It is: ", **WORDS}, BASE) == expected
    assert sides(tmp_path, {"chosen": "It is: yes", "rejected": "It is: no"}, CHATTY) == expected
    assert corpus_of(tmp_path / "a.jsonl", CHATTY, kind=PAIRS).stop_tokens == (EOS,)


def test_a_space_that_joins_only_one_reply_is_a_target_in_both(tmp_path):
    model = tokenizers.models.BPE({"a": 0, " ": 1, "b": 2, " b": 3, "c": 4}, [(" ", "b")])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model))
    rows = read(tmp_path, [{"prompt": "a ", "chosen": "b", "rejected": "c"}], tokenizer, kind=PAIRS)
    assert [row.labels.tolist() for row in rows] == [[-100, 3], [-100, 1, 4]]


def test_pairs_of_ids_need_no_tokenizer(tmp_path):
    explicit = {"prompt_ids": [1], "chosen_ids": [2, 3], "rejected_ids": [2, 4, 5]}
    rows = read(tmp_path, [explicit, {"chosen_ids": [1, 2, 3], "rejected_ids": [1, 2, 4, 5]}], kind=PAIRS)
    assert [row.input_ids.tolist() for row in rows] == [[1, 2, 3], [1, 2, 4, 5]] * 2
    assert [row.labels.tolist() for row in rows] == [[-100, 2, 3], [-100, 2, 4, 5], [-100, -100, 3], [-100, -100, 4, 5]]


def test_pairs_that_are_equal_empty_cut_or_without_targets_are_counted(tmp_path):
    replies = [([2], [3]), ([2], [2]), ([2, 2, 3], [2, 2, 4]), ([2], [3, 3, 3]), ([], [2])]
    records = [{"prompt_ids": [1], "chosen_ids": chosen, "rejected_ids": rejected} for chosen, rejected in replies]
    path = write(tmp_path, [*records, {"chosen_ids": [1, 2], "rejected_ids": [1, 2, 3]}])
    corpus = corpus_of(path, seq_len=3, kind=PAIRS)
    (tally,) = corpus.tallies
    assert [remark.replace(f"first: {path}, ", "") for remark in tally.remarks] == [
        "1 of 6 pairs were dropped, since chosen and rejected are the same (line 2)",
        "1 of 6 pairs were dropped, since chosen and rejected are the same once cut to data.seq_len=3 (line 3)",
        "1 of 6 pairs were cut short to data.seq_len=3 (line 4)",
        "1 of 6 pairs were dropped, since their text, prompt or reply is empty (line 5)",
        "1 of 6 pairs have no token to learn from on one side or both (line 6)",
    ]
    assert corpus.train.learned.tolist() == [True] * 4 + [False] * 2
    assert (tally.tokens_cut, tally.is_whole) == (1, False)


@pytest.mark.parametrize(
    ("row", "warning", "is_whole"),
    [
        ({"prompt": "Other?", **WHOLE}, "a prompt that is left out", False),
        ({"system": "s", "chosen": "It is: yes", "rejected": "It is: no"}, "'system', which is left out", False),
        ({"prompt": "1?", "context": "c", **WORDS}, "'context', which is not used", False),
        ({"chosen": chat("1?", "a"), "rejected": chat("2?", "a")}, "differ before their replies", True),
        ({"prompt": "1?", "chosen": "1? yes", "rejected": "1? no"}, "both repeat the prompt", True),
        (WORDS, "have no prompt", True),
    ],
)
def test_doubtful_pairs_give_a_warning(tmp_path, row, warning, is_whole):
    (tally,) = corpus_of(write(tmp_path, [row]), CHATTY, kind=PAIRS).tallies
    (remark,) = tally.remarks
    assert warning in remark and tally.is_whole == is_whole


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"chosen": WHOLE["chosen"], "rejected": "no"}, "one of chosen and rejected is text"),
        ({"prompt": "2?", "chosen": WHOLE["chosen"], "rejected": [NO]}, "one of chosen and rejected is a chat"),
        ({"prompt": [{"role": "system", "content": "s"}, *PROMPT], **WHOLE}, "only a part of the prompt"),
        ({"prompt": "1?", "chosen": True, "rejected": False}, "not true or false"),
        ({"prompt": "1?", "chosen": [{"content": "a"}], "rejected": "no"}, "role is None"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [300]}, "rejected_ids hold 300"),
        ({"images": ["a.png"], **WHOLE}, "holds images"),
    ],
)
def test_broken_pairs_are_refused_by_line(tmp_path, row, problem):
    with pytest.raises(HeadraceError, match=f"a.jsonl, line 1: .*{problem}"):
        sides(tmp_path, row)


def test_a_prompt_under_another_name_must_be_named_in_parquet_too(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.Table.from_pylist([{"question": "1?", **WORDS}]), path)
    with pytest.raises(HeadraceError, match=r"row 1: .*data\.columns\.prompt=question"):
        corpus_of(path, BASE, kind=PAIRS)
    swapped = {"prompt": "question", "chosen": "rejected", "rejected": "chosen"}
    assert shown(corpus_of(path, BASE, kind=PAIRS, columns=swapped).train[0], BASE) == "<s>1?«no<|end of text|>»"


@pytest.mark.parametrize(
    ("records", "objective", "refusing"),
    [
        ([WHOLE], "dpo", (TEXT, VERDICTS, CLASSES)),
        ([{"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}], "dpo", (TEXT, VERDICTS, CLASSES)),
        ([{"prompt": "1?", "completion": "a", "label": True}], "kto", (PAIRS, CLASSES)),
        ([{"text": "a", "label": "b"}], "classify", (PAIRS, VERDICTS)),
        ([{"messages": chat("1?", "a"), "label": "sport"}], "classify", (PAIRS, VERDICTS)),
        ([{"messages": chat("1?", "a")}], "sft", (PAIRS, VERDICTS, CLASSES)),
        ("Some prose.", "sft", (PAIRS, VERDICTS, CLASSES)),
    ],
)
def test_rows_of_another_kind_are_refused_with_their_objective(tmp_path, records, objective, refusing):
    for kind in refusing:
        with pytest.raises(HeadraceError, match=f"objective={objective}"):
            read(tmp_path, records, CHATTY, kind=kind)


def test_columns_of_another_kind_are_refused_with_their_objective(tmp_path):
    with pytest.raises(HeadraceError, match=r"data\.columns names chosen, .*objective=dpo"):
        read(tmp_path, [{"text": "a", "better": "b"}], BASE, columns={"chosen": "better"})


def test_workers_give_the_same_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "ALONE_CHARACTERS", 0)
    monkeypatch.setattr(preparation, "usable_cores", lambda: 2)
    monkeypatch.setattr(Encoder, "__call__", lambda *_: pytest.fail("the parent tokenised"))
    assert sides(tmp_path, WHOLE) == EXPECTED
