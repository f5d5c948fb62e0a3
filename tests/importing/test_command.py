"""`headrace import`, from its words to its files."""

import json
import re
from pathlib import Path

import pytest
import yaml

from framework.cli import commands
from framework.errors import HeadraceError
from framework.importing.convert import convert
from framework.job.compose import compose
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer
from tests.importing.recipes import AXOLOTL, LLAMA_FACTORY, TRL, save
from tests.support.jobs import tiny_model
from tests.support.launching import ROOT, metrics, run_here


def run(words="theirs.yaml ours.yaml"):
    commands._dispatch(["import", *words.split()])


def test_an_imported_recipe_trains_on_their_batch_with_their_template():
    tiny_model(vocab_size=257, num_hidden_layers=1).save_pretrained("base")
    byte_tokenizer().save_pretrained("base")
    turns = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "Yes"}]
    Path("a.jsonl").write_text(f"{json.dumps({'turns': turns})}\n" * 12)
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    changes = "base_model: base, micro_batch_size: 1, gradient_accumulation_steps: 3, warmup_steps: 2, output_dir: run"
    data = [{"path": "a.jsonl", "type": "chat_template", "field_messages": "turns"}]
    save(AXOLOTL | {"datasets": data, "chat_template": "jinja", "chat_template_jinja": template}, changes)
    run("theirs.yaml new/ours.yaml --gpus 2")
    assert Path("new/ours.jinja").read_text() == template
    steps = [(line["tokens"], line["targets"], line["lr"]) for line in metrics(run_here([], Path("new/ours.yaml")))]
    assert steps == [(60, 24, 5e-5), (60, 24, 1e-4)]


def test_the_console_and_the_recipe_list_what_was_left_out_but_no_values(capsys):
    save(TRL, "hub_token: hf_secret, my_api_key: secret, neftune_noise_alpha: 5, gradient_checkpointing: true")
    run()
    for text in (capsys.readouterr().out, Path("ours.yaml").read_text()):
        to_check, _, harmless = text.partition("no effect on what is learned")
        assert "my_api_key: The importer does not know" in to_check and "neftune_noise_alpha: There is no" in to_check
        assert "hub_token: " in harmless and "gradient_checkpointing: " in harmless
        assert "secret" not in text


def test_their_text_stays_text(capsys):
    texts = ["${oc.env:HOME}", "a\\${b}", "1e3", "no", "x: [y] # z", "é\n\x1b[2J", "'\""]
    data = [{"path": f"{text}.json", "type": "chat_template", "field_messages": text} for text in texts]
    theirs = AXOLOTL | {"tokens": texts, "datasets": data, "wandb_project": texts[0], "bad\ndevice: cpu\x1b": 1}
    Path("theirs.yaml").write_text(json.dumps(theirs))
    run()
    config = compose([], Path("ours.yaml"))
    assert config.model.add_tokens == texts and config.report.project == texts[0] and config.device == "auto"
    assert config.data.train == [{"path": f"{text}.json", "columns": {"messages": text}} for text in texts]
    assert "\x1b" not in capsys.readouterr().out


@pytest.mark.parametrize("taken", ["ours.yaml", "ours.jinja"])
def test_no_file_is_replaced(taken):
    save(AXOLOTL, "chat_template: chatml")
    Path(taken).write_text("mine")
    with pytest.raises(HeadraceError, match=f"{taken} exists, and is never replaced"):
        run()
    assert [(file.name, file.read_text()) for file in Path().glob("ours.*")] == [(taken, "mine")]


def test_a_recipe_that_would_not_compose_is_not_written():
    save(TRL, "learning_rate: -1")
    with pytest.raises(HeadraceError, match=r"would refuse the result: optimizer\.lr is -1"):
        run()
    assert not Path("ours.yaml").exists()


def test_the_options_name_trls_trainer_and_llama_factorys_data():
    save(TRL, "beta: 0.2")
    run("theirs.yaml a.yaml --objective orpo")
    assert yaml.safe_load(Path("a.yaml").read_text())["objective"] == {"name": "orpo", "beta": 0.2}
    save(LLAMA_FACTORY)
    Path("data").rename("moved")
    run("theirs.yaml b.yaml --dataset-info moved/dataset_info.json")
    assert yaml.safe_load(Path("b.yaml").read_text())["data"]["train"][0]["path"] == "moved/weirs.json"


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (b"train: {steps: 3}", "", "no recipe for Axolotl, LLaMA-Factory or TRL"),
        (b"- a", "", "must hold keys and values"),
        (b"a: [", "", "Cannot read theirs.yaml: .*line 1"),
        (b"a: caf\xe9 noir", "", "Save the file as UTF-8"),
        (b"a: !!python/object/apply:os.getcwd []", "", "could not determine a constructor"),
        (b"a: &a [*a]", "", "too many for a recipe"),
        (b"#" * 2**21, "", "larger than 1 MiB"),
        (b"base_model: a", "--objective dpo", "--objective is for TRL"),
        (b"base_model: a", "--gpus 0", "must be above 0"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_bad_input_is_named(content, words, message):
    Path("theirs.yaml").write_bytes(content)
    with pytest.raises(HeadraceError, match=message):
        run(f"theirs.yaml ours.yaml {words}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_read_as_clean_ones_do(encoding):
    theirs = save(LLAMA_FACTORY)
    clean = convert(theirs).settings
    for file in (theirs, Path("data/dataset_info.json")):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert convert(theirs).settings == clean


def test_the_manuals_first_command_writes_the_recipe_that_it_shows():
    command, _, shown = re.findall(r"```\w*\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)[:3]
    Path("examples").symlink_to(ROOT / "examples")
    run(command.splitlines()[0].removeprefix("headrace import "))
    assert shown in Path("recipe.yaml").read_text()


def test_chatml_renders_as_chatml():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = convert(save(LLAMA_FACTORY, "template: chatml")).template
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    assert text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
