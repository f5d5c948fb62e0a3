"""`headrace data`."""

import pytest
import transformers

from framework.cli.data import show_data
from framework.job.compose import compose
from tests.data.support import CHATML, chat, tokenizer_with, write
from tests.support.launching import ROOT, run_launch
from tests.support.processors import save_processor, write_image_rows
from tests.support.vision import vision_config


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A folder with no weights."""
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
    shape = {"vocab_size": 300, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 100}
    transformers.GPT2Config(**shape, bos_token_id=None, eos_token_id=None).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_the_command_shows_targets_lengths_and_losses(tmp_path, model):
    tokenizer_with(CHATML).save_pretrained(model)
    reply = "[red]é\x1b[2J\u202e:smile:\n  learn > no"
    write(tmp_path, [{"messages": chat("1?", reply)}, {"text": ""}, {"messages": chat("2?", "b" * 200)}])
    words = ["data", "model.path=model", "data.train=a.jsonl", "--samples", "1"]
    result = run_launch(words, tmp_path, PYTHONIOENCODING="ascii")
    assert result.stdout.splitlines()[:13] == [
        "Training row 1: 58 tokens",
        r"        | <s><|start|>user\n",
        r"        | 1?<|stop|>\n",
        r"        | <|start|>assistant\n",
        r"  learn > [red]\xe9\x1b[2J\u202e:smile:\n",
        r"  learn >   learn > no<|stop|>",
        r"        | \n",
        "",
        "a.jsonl: messages, 2 rows, 158 tokens",
        "  1 of 3 rows were dropped, since their text, prompt or reply is empty (first: a.jsonl, line 2)",
        "  1 of 3 rows were cut short to data.seq_len=100 (first: a.jsonl, line 3)",
        "  124 tokens were cut off. The longest row had 224",
        "Training: 2 rows, 158 tokens, 113 of them targets (72%)",
    ]
    assert "least 58, median 58, 95% within 100, most 100" in result.stdout
    assert result.stdout.endswith("Replies end with <|stop|> (259)\n")
    assert result.stderr == "" and not (tmp_path / "runs").exists()


def test_a_files_name_cannot_act_on_the_terminal_in_an_error(tmp_path):
    result = run_launch(["data", "model=tiny", "data.train=a\x1b[2J.txt"], tmp_path, status=1)
    assert result.stderr == "error: No file matches a\\x1b[2J.txt\n"


def test_rows_of_ids_are_shown_as_ids_with_the_held_out_ones(tmp_path, model, capsys):
    path = write(tmp_path, [{"input_ids": [5, 6, 7], "labels": [5, -100, 8]}] * 4)
    show_data(compose([f"model.path={model}", f"data.train={path}", "data.eval_fraction=0.25"]))
    shown = capsys.readouterr().out
    assert shown.count("        | 5 6\n  learn > 8\n") == 4
    assert "Training: 3 rows" in shown and "Held out: 1 row," in shown and "nothing was cut or dropped" in shown


def test_each_source_of_a_mix_is_shown_with_its_share(tmp_path, model, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, [{"input_ids": [5, at]} for at in range(4)]).rename("few.jsonl")
    write(tmp_path, [{"input_ids": [7, 7, 7, at]} for at in range(12)]).rename("many.jsonl")
    words = ["data.train=[few.jsonl,many.jsonl]", "data.weights=[3,1]", "data.eval_fraction=0.25"]
    show_data(compose([f"model.path={model}", *words]), 1)
    shown = capsys.readouterr().out
    assert "few: Training row 1: 2 tokens\n        | 5\n" in shown
    assert "many: Held-out row 1: 4 tokens\n        | 7\n" in shown
    assert (
        "Training: 12 rows, 42 tokens, 30 of them targets (71%)\n"
        "  few: 3 rows, 6 tokens, 3 of them targets (50%)\n"
        "    75.0% of an epoch: 9 rows from its 3, so they repeat (3.00 passes)\n"
        "    50.0% of an epoch's targets\n"
        "  many: 9 rows, 36 tokens, 27 of them targets (75%)\n"
        "    25.0% of an epoch: 3 rows of its 9, and the next epoch goes on with the rest\n"
    ) in shown
    assert "  many: 3 rows, 12 tokens" in shown.partition("Held out:")[2]


def test_the_summary_names_unused_fields_and_claims_nothing_whole_that_is_not(tmp_path, model, capsys):
    tokenizer_with(CHATML).save_pretrained(model)

    def summary(reply):
        path = write(
            tmp_path, [{"id": 1, "messages": [*chat("1?"), {"role": "assistant", "content": "a", **reply}]}] * 2
        )
        show_data(compose([f"model.path={model}", f"data.train={path}", "data.ignore=[label]"]))
        return capsys.readouterr().out

    whole, lossy = summary({}), summary({"reasoning": "hm"})
    assert whole.count("fields that are not used: 'id'") == 1 and "nothing was cut or dropped" in whole
    assert "2 of 2 rows have reasoning" in lossy and "nothing was cut or dropped" not in lossy


@pytest.mark.parametrize(
    ("objective", "name", "lines"),
    [
        ("dpo", "preferences.jsonl", ["pair 1, chosen: ", "pair 1, rejected: ", "Training: 60 pairs, "]),
        ("kto", "verdicts.jsonl", ["row 1, desirable: ", "  undesirable: 8 rows (50%)\n  desirable: 8 rows (50%)"]),
        ("classify", "classes.csv", ["row 1, class 'billing': ", "  class 2, 'fault': 6 rows (33%)"]),
    ],
)
def test_pairs_verdicts_and_classes_are_shown_with_their_counts(model, capsys, objective, name, lines):
    tokenizer_with(CHATML).save_pretrained(model)
    path = ROOT / "examples" / name
    show_data(compose([f"model.path={model}", f"objective={objective}", f"data.train={path}", "data.seq_len=300"]), 1)
    shown = capsys.readouterr().out
    assert all(line in shown for line in lines) and "nothing was cut or dropped," in shown
    assert ("learn >" in shown) == (objective != "classify")


def test_images_are_shown_in_their_places_with_their_tokens(tmp_path, model, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_image_rows(tmp_path, [2, 0])
    vision_config("qwen2_5_vl").save_pretrained(model)
    save_processor("qwen2_5_vl", model)
    show_data(compose(["model.path=model", "data.train=rows.jsonl"]), samples=1)
    lines = capsys.readouterr().out.splitlines()
    assert lines[2:7] == [
        "        | <|vision_start|>",
        "  image > 0-0.png, 24 x 16 pixels: 6 tokens",
        "        | <|vision_end|>and<|vision_start|>",
        "  image > 0-1.png, 16 x 40 pixels: 10 tokens",
        r"        | <|vision_end|>Row 0?<|im_end|>\n",
    ]
    assert "  2 images in 1 of the rows: 6 to 10 tokens each, and 16 in all (17%)" in lines
