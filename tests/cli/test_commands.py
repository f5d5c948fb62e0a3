import gc
import importlib.util
import os
import sys
import types

import pytest
import yaml

from framework.cli import commands
from framework.cli.commands import SAME_ON_EVERY_RANK
from framework.errors import HeadraceError
from framework.job.compose import known_keys

RECIPE = "model: tiny\ndata: {train: a.txt}\ntrain: {steps: 7, seed: 1}\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line beside a recipe, and gives what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    (tmp_path / "mine.yaml").write_text(RECIPE)

    def run(line):
        commands._dispatch(line.split())
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", SAME_ON_EVERY_RANK)
def test_a_logger_that_other_ranks_silence_is_a_package(name):
    assert importlib.util.find_spec(name).submodule_search_locations


@pytest.mark.parametrize(
    "start",
    [
        "mine.yaml",
        "mine",
        "train mine.yaml",
        "train --config mine.yaml",
        "--config=mine.yaml",
        "--config-name mine",
        "-cd . -cn mine.yaml train",
        "train.seed=2 mine.yaml",
    ],
)
def test_each_spelling_trains_the_recipe_under_the_overrides(run, monkeypatch, start):
    monkeypatch.setattr(commands, "_train", lambda config: print(config.train.steps, config.train.seed))
    assert run(f"{start} train.seed=3") == "7 3\n"


def test_plan_and_data_take_a_recipe(run, monkeypatch):
    monkeypatch.setattr(commands, "_plan", lambda config, options: print("plan", config.train.steps, options))
    monkeypatch.setattr(commands, "_show_data", lambda config, samples: print("data", config.train.steps, samples))
    assert run("plan mine.yaml --gpus 2") == "plan 7 {'gpus': 2}\n"
    assert run("data --samples 1 mine.yaml") == "data 7 1\n"


def test_an_equals_sign_makes_a_word_an_override_unless_it_is_a_file(run, tmp_path):
    (tmp_path / "steps=7.yaml").write_text(RECIPE)
    config = yaml.safe_load(run("steps=7.yaml output_dir=out.yaml --cfg"))
    assert (config["train"]["steps"], config["output_dir"]) == (7, "out.yaml")


@pytest.mark.parametrize(("command", "module"), [("chat", "chat"), ("eval", "evaluate")])
def test_a_command_with_words_of_its_own_gets_them_also_under_an_old_launcher(run, monkeypatch, command, module):
    monkeypatch.setitem(sys.modules, f"framework.cli.{module}", types.SimpleNamespace(main=print))
    monkeypatch.setattr(os, "environ", {})
    assert run(f"--local-rank=1 {command} runs/a --l 5 a=b --help") == "['runs/a', '--l', '5', 'a=b', '--help']\n"
    assert os.environ == {"LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian mine.yaml", "Did you mean `headrace train`"),
        ("preprocess mine.yaml", "Did you mean `headrace data`"),
        ("chats.jsonl", "not a command or a YAML recipe.* See `headrace --help`"),
        ("merge runs/a", "Did you mean `headrace export`"),
        ("resume runs/a", "repeat its command with the same output_dir"),
        ("train chats.jsonl", r"'chats.jsonl' is not of the form key=value, as in .*data\.train=FILE"),
        ("--model a/b", r"Give model\.path=VALUE"),
        ("mine.yaml --gpus 4", "torchrun --nproc-per-node 4 -m framework"),
        ("mine.yaml lora=true", r"lora\.rank=16, turns LoRA on"),
        ("mine.yaml data=a.txt", r"give data\.train\.$"),
        ("chat a max_new_tokens=5", "give --max-new-tokens VALUE"),
        ("chat a Hello", "Messages are typed after it starts"),
        ("absent.yaml", "There is no recipe absent.yaml"),
        ("mine.yaml --config other.yaml", "Give one recipe, and not other.yaml and mine.yaml"),
        ("mine.yaml --learning_rate 1e-4", r"no option --learning_rate.* Did you mean optimizer\.lr\?"),
        ("train --num-train-epochs=2", r"no option --num-train-epochs.* Did you mean train\.epochs\?"),
        ("--optimizer.lr 1e-4", r"Give optimizer\.lr=VALUE"),
        ("--output_dir out", "Give output_dir=VALUE"),
        ("plan --gpus many", "invalid int value: 'many'. See `headrace --help`"),
        ("mine.yaml -x", "unrecognized arguments: -x"),
        ("keys learning_rate", r"Did you mean optimizer\.lr\?"),
    ],
)
def test_a_mistake_gets_its_remedy(run, line, message):
    with pytest.raises(HeadraceError, match=message):
        run(line)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base_model: a/b\noptimizer: adamw_bnb_8bit", "for Axolotl.*: headrace import theirs.yaml recipe.yaml"),
        ("model_name_or_path: a/b\nstage: sft", "is a recipe for LLaMA-Factory"),
        ("model_name_or_path: a/b\ndataset_name: c/d", "is a recipe for TRL"),
        ("base_model: a/b\ndata: {train: a.txt}", r"no key base_model\. Did you mean model\.path\?"),
        (RECIPE + "learning_rate: 1e-4", r"no key learning_rate\. Did you mean optimizer\.lr\?"),
        (RECIPE + "lora: {r: 8}", r"no key lora\.r\. Did you mean lora\.rank\?"),
        (RECIPE + "optimizer: {learning_rate: 1}", r"Did you mean optimizer\.lr\?"),
        (RECIPE + "wandb: {project: mill}", r"report\.to=wandb"),
    ],
)
def test_another_tools_recipe_or_key_gets_its_remedy(run, tmp_path, text, message):
    (tmp_path / "theirs.yaml").write_text(text)
    with pytest.raises(HeadraceError, match=message):
        run("train theirs.yaml")


def test_a_file_given_to_eval_is_taken_for_its_rows(run, tmp_path):
    (tmp_path / "test.jsonl").touch()
    with pytest.raises(HeadraceError, match=r"give data\.eval=test\.jsonl"):
        run("eval runs/a test.jsonl")


@pytest.mark.parametrize("command", ["chat", "eval"])
def test_a_misspelt_run_gets_the_one_that_is_like_it(run, tmp_path, command):
    (tmp_path / "my/runs/mills").mkdir(parents=True)
    (tmp_path / "my/runs/mills/run.json").touch()
    with pytest.raises(HeadraceError, match=r"^There is no run my/runs/mils\. Did you mean my/runs/mills\?"):
        run(f"{command} my/runs/mils device=cpu")
    with pytest.raises(HeadraceError, match=r"^There is (no model folder|nothing to evaluate)"):
        run(f"{command} my/runs/other device=cpu")


@pytest.mark.parametrize("line", ["--help", "help", "train -h"])
def test_help_lists_the_commands_and_leads_to_the_keys(run, capsys, line):
    with pytest.raises(SystemExit, match="0"):
        run(line)
    text = capsys.readouterr().out
    assert all(f"\n  {command} " in text for command in ("train", "chat", "eval", "plan", "data", "import", "export"))
    assert "`headrace keys`" in text and os.path.isfile(f"{text.split()[-1]}/configuration.md")


def test_keys_lists_every_key_or_those_that_mention_a_word(run):
    def listed(line):
        return {row.partition("  (default: ")[0] for row in run(line).splitlines() if "  (default: " in row}

    assert {key.removesuffix(".name") for key in known_keys()} - {"report"} <= listed("keys")
    assert "train.batch_size" in listed("keys accumulation") and "optimizer.lr" not in listed("keys accumulation")
    assert run("keys peak").startswith("optimizer.lr  (default: 2e-5)\n    The peak learning rate\n")
    assert "](" not in run("keys")
