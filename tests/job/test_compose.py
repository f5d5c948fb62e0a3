import re

import pytest

from framework.cli.startup import recipe_at
from framework.data.config import DataConfig
from framework.errors import HeadraceError
from framework.job.compose import CONFIGS, choices_of, compose, instantiated, known_keys, to_yaml
from framework.job.wording.verbatim import sources_in
from tests.support.launching import ROOT, run_here

BASE = ["model=tiny", "data.train=a.txt"]


def test_the_manual_lists_exactly_the_keys_and_choices_that_there_are():
    manual = (ROOT / "docs/configuration.md").read_text().partition("## Planning a job")[0]
    listed = set(re.findall(r"^\| `([a-z_.]+)` \|", manual, re.MULTILINE))
    assert listed == {key if key == "report.name" else key.removesuffix(".name") for key in known_keys()} | {"model"}
    for choices in choices_of([CONFIGS]).values():
        assert all(f"`{choice}`" in manual for choice in choices)


KEYS = {
    "model": "path init tokenizer shape shape_of trust_remote_code router_loss kernels quantize revision config "
    "add_tokens train_vision",
    "lora": "rank alpha dropout targets merge experts train adapter dora rslora vision",
    "data": "train eval eval_fraction encoding separator columns chat_template seq_len shuffle pack ignore "
    "weights max_rows image_folder processor",
    "train": "steps epochs batch_size micro_batch_size seed precision clip_norm freeze update compile eval_every "
    "trace_step time_limit eval_first early_stopping",
    "optimizer": "name lr betas eps weight_decay moments weights muon_lr momentum nesterov ns_steps adjust_lr_fn",
    "objective": "name beta gamma loss label_smoothing sft_weight desirable_weight undesirable_weight center "
    "temperature reference teacher teacher_quantize",
    "lr_schedule": "name warmup_steps final_ratio warmup_ratio",
    "swap": "name gpu_memory host_memory disk",
    "schedule": "name owners head_owners",
    "parallel": "data share_gpu timeout numa_bind",
    "checkpoint": "every interval keep retune best",
    "report": "to project name prompts max_new_tokens callbacks",
}


def test_each_new_key_is_a_decision():
    keys = {f"{section}.{key}" for section, own in KEYS.items() for key in own.split()}
    assert set(known_keys()) == keys | {"device", "output_dir", "plugin_dir"}


def test_with_neither_a_model_nor_data_the_job_says_that_it_is_a_demonstration(warnings_logged, tmp_path):
    config = compose(["train.steps=3", "data.seq_len=8"])
    assert (config.model, config.data.train) == (compose(BASE).model, "builtin:pydoc")
    assert (config.train.steps, config.data.seq_len) == (3, 8)
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert compose([], tmp_path / "config.yaml") == config
    assert ["only a demonstration" in warning for warning in warnings_logged()] == [True]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model=tiny", r"Give data\.train"),
        ("model.path=mine", r"Give data\.train"),
        ("data.train=a.txt", r"Give a model\.path"),
        ("data.eval=a.txt", r"Give a model\.path"),
        ("model.init=random", r"Give a model\.path"),
    ],
)
def test_the_demonstration_hides_no_forgotten_half(word, message):
    with pytest.raises(HeadraceError, match=message):
        run_here([word])


def test_groups_and_values_are_typed():
    words = ["swap=resident", "swap.gpu_memory=1.5GiB", "+train.steps=3", "optimizer.lr=1", "train.clip_norm=null"]
    config = compose([*BASE, *words, "lr_schedule=cosine", "optimizer.betas=[0,0.5]", "model.shape.hidden_size=8"])
    assert (config.swap.name, config.swap.gpu_bytes, config.lr_schedule.name) == ("resident", 3 << 29, "cosine")
    assert (config.train.steps, config.train.clip_norm, config.model.shape["hidden_size"]) == (3, None, 8)
    assert repr((config.optimizer.lr, config.optimizer.betas)) == "(1.0, [0.0, 0.5])"


@pytest.mark.parametrize(
    "path", ["2025_01_02", "données.jsonl", "a=b", "1e3", "true", "my data, [v2].txt", "${HOME}", r"a\${b}\c", "it's"]
)
def test_paths_stay_text_also_in_the_saved_config(path, tmp_path):
    config = compose([f"model.path={path}", f"data.train={path}", f"output_dir={path}"])
    assert (config.model.path, config.data.train, config.output_dir) == (path, path, path)
    (tmp_path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert compose([], tmp_path / "config.yaml") == config


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.stpes=3", r"Did you mean train\.steps"),
        ("+optimiser.lr=1", r"Did you mean optimizer\.lr"),
        ("lr=1", r"Did you mean optimizer\.lr"),
        ("swap=prefech", "must be one of: auto, direct, on_demand, prefetch, resident"),
        ("model=Qwen/Qwen3-4B", r"use model\.path"),
        ("train.steps=many", r"Cannot set train\.steps"),
        ("train.steps=1,2", "Cannot read the configuration"),
        ("train.batch_size=0", "must be above 0"),
        ("train.precision=fp64", "must be one of: bf16, fp32"),
        ("swap.gpu_memory=24", "a size with a unit"),
        ("data.encoding=base64", "not a text encoding"),
        ("data.eval_fraction=1", "must be above 0 and below 1"),
        ("data.separator=;;", "must be one character"),
        ("data.columns.promt=a", r"Did you mean data\.columns\.prompt\?"),
        ("data.columns.question=prompt", r"Did you mean data\.columns\.prompt=question"),
        ("data.columns={text: a, prompt: b}", "no kind of row has together"),
        ("report.prompts=[a[,b]", "a bracket without its pair"),
        ("train", "not of the form key=value"),
    ],
)
def test_a_mistake_is_named(word, message):
    with pytest.raises(HeadraceError, match=message):
        compose([*BASE, word])


@pytest.mark.parametrize("separator", [",", ";", "|", "\t", " ", ":"])
def test_separators_and_column_names_stay_text_also_in_the_saved_config(separator, tmp_path):
    words = [f"data.separator={separator}", "data.columns.prompt=Q, (${é})", "data.columns.completion=007"]
    config = compose([*BASE, *words, "data.chat_template=my template=1.jinja"])
    assert (config.data.delimiter, config.data.chat_template) == (separator, "my template=1.jinja")
    assert config.data.columns == {"prompt": "Q, (${é})", "completion": "007"}
    (tmp_path / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
    assert compose([], tmp_path / "config.yaml") == config
    assert compose(["data.columns.prompt=null"], tmp_path / "config.yaml").data.columns == {"completion": "007"}


def saved_and_read(config, folder):
    (folder / "saved.yaml").write_text(to_yaml(config), encoding="utf-8")
    return compose([], folder / "saved.yaml")


@pytest.mark.parametrize(
    ("value", "sources"),
    [
        ("[a.txt, 007,1e3,${b}]", ["a.txt", "007", "1e3", "${b}"]),
        ("[me/set::train[:10%],[ab]*.txt,'c, d.txt',it's]", ["me/set::train[:10%]", "[ab]*.txt", "c, d.txt", "it's"]),
        ("{path:a=1,max_rows:5}", {"path": "a=1", "max_rows": 5}),
        (
            "[a,{path: me/set:en, split: train[:5], columns: {text: '${Q}, 1'}, ignore: [x,y], separator: ','}]",
            [
                "a",
                {
                    "path": "me/set:en",
                    "split": "train[:5]",
                    "columns": {"text": "${Q}, 1"},
                    "ignore": ["x", "y"],
                    "separator": ",",
                },
            ],
        ),
        ("[a-c]x[0-9]", "[a-c]x[0-9]"),
        ("a,b.txt", "a,b.txt"),
        ("'[a,b]'", "[a,b]"),
        ("[mine, v2]", "[mine, v2]"),  # a file
        ("[xy]", "[xy]"),  # a glob that matches
    ],
)
def test_sources_are_listed_on_the_command_line_and_names_keep_their_meaning(value, sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("[mine, v2]", "x"):
        (tmp_path / name).touch()
    config = compose(["model=tiny", f"data.train={value}", f"data.eval={value}"])
    assert config.data.train == config.data.eval == sources
    assert saved_and_read(config, tmp_path) == config


def test_a_recipe_lists_sources_and_the_command_line_replaces_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    recipe = tmp_path / "mine.yaml"
    recipe.write_text("{model: tiny, data: {train: [~/a, {path: ~/b, max_rows: 2}], eval: {path: c, name: c}}}")
    data = compose(["data.weights=3,1", "data.max_rows=9"], recipe).data
    told = [(source.path, source.weight, source.max_rows) for source in data.train_sources]
    assert told == [("/home/me/a", 3, 9), ("/home/me/b", 1, 2)]
    data = compose(["data.train=d", "data.eval={path:e}", "data.weights=null"], recipe).data
    assert (data.train, data.eval) == ("d", {"path": "e"})


@pytest.mark.parametrize(
    ("value", "others", "message"),
    [
        ("[]", {}, "data.train is empty"),
        ("[a]", {"weights": [1, 2]}, "has 2 for 1"),
        ("[a]", {"weights": [0]}, "above 0"),
        ("[a]", {"max_rows": 0}, "above 0"),
        ("[a]", {"eval": {"path": "b", "weight": 2}}, "takes each row once"),
        ("[a,{path:b,weight:2}]", {}, "a has none"),
        ("{path:b,weight:2}", {"weights": [1]}, "not both"),
        ("[a,{pth:b}]", {}, r"Source 2 of data\.train: there is no key pth\. Did you mean path"),
        ("{name:b}", {}, "needs a path"),
        ("{path:b,c}", {}, "has 'c' where key:value belongs"),
        ("{path:b,weight:nan}", {}, "a number above 0"),
        ("{path:b,max_rows:1.5}", {}, "a whole number"),
        ("{path:b,columns:{promt:q}}", {}, r"Source 1 .* Did you mean data\.columns\.prompt"),
        ("{path:b,split:train[a:b]}", {}, "a slice is written as"),
        ("{path:b,name:a/b}", {}, "up to 40 letters"),
        ("[{path:a,name:n},{path:b,name:n}]", {}, "Two sources"),
    ],
)
def test_a_mistake_in_a_list_of_sources_is_named(value, others, message):
    with pytest.raises(HeadraceError, match=message):
        DataConfig(sources_in("data.train", value), **others)


TEXTS = [
    "<|im_start|>",
    "What's 2+2?",
    "${",
    "${a}",
    "???",
    "no",
    "1e3",
    "[PAD]",
    r"a\${b}",
    "Sort [3,1]: é 🙂",
    "a, b",
]


@pytest.mark.parametrize("key", ["model.add_tokens", "report.prompts"])
def test_users_text_stays_text(key, tmp_path):
    section, name = key.split(".")
    config = compose([*BASE, f"{key}=[{','.join(TEXTS[:-1])}, 'a, b']"])
    assert getattr(getattr(config, section), name) == TEXTS
    assert saved_and_read(config, tmp_path) == config
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(f'{section}:\r\n  {name}: [Why?, no, 007, <a|b>, "${{", "a\\n b"]\r\n', encoding="utf-16")
    config = compose(BASE, recipe)
    assert getattr(getattr(config, section), name) == ["Why?", "no", "007", "<a|b>", "${", "a\n b"]
    assert saved_and_read(config, tmp_path) == config


def test_without_brackets_commas_part_tokens_but_not_a_prompt():
    config = compose([*BASE, "model.add_tokens=<tool>,</tool>", "report.prompts=Hello, who are you?"])
    assert (config.model.add_tokens, config.report.prompts) == (["<tool>", "</tool>"], ["Hello, who are you?"])


def test_callbacks_and_the_models_config_take_any_keys(tmp_path):
    words = [r"report.callbacks=[{_target_:a.B,note:'\${a}'}]", "model.config.rope_parameters.factor=4.0"]
    config = compose([*BASE, *words, "model.path=me/model", "model.revision=1e10", "report.to=wandb,mlflow"])
    assert (config.report.callbacks, config.plugin_dir) == ([{"_target_": "a.B", "note": "${a}"}], ".")
    assert (config.model.config, config.model.revision) == ({"rope_parameters": {"factor": 4.0}}, "1e10")
    assert saved_and_read(config, tmp_path) == config


def test_a_target_is_built_with_its_arguments_as_text(tmp_path):
    made = instantiated({"_target_": "types.SimpleNamespace", "note": "${a}"}, str(tmp_path))
    assert made.note == "${a}"


def test_rows_are_held_out_in_one_way_only():
    with pytest.raises(HeadraceError, match=r"data\.eval or data\.eval_fraction"):
        compose([*BASE, "data.eval=b.txt", "data.eval_fraction=0.1"])


def test_the_command_line_beats_a_recipe():
    config = compose(["lr_schedule=linear", "train.steps=7"], ROOT / "examples/quickstart.yaml")
    assert (config.lr_schedule.name, config.train.steps, config.model.shape["vocab_size"]) == ("linear", 7, 257)


@pytest.mark.parametrize(
    "text",
    [
        "{model: tiny, swap: {name: resident, gpu_memory: 1GiB}}",
        "{defaults: [config, _self_, override model: tiny, override swap: resident], swap: {gpu_memory: 1GiB}}",
        "{defaults: [override model: mine], swap: {name: resident, gpu_memory: 1GiB}}",
    ],
)
def test_a_group_on_the_command_line_beats_any_recipe(tmp_path, text):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("shape: {vocab_size: 257}")
    (tmp_path / "config.yaml").write_text(text)
    alone = compose(["data.train=a"], tmp_path / "config.yaml")
    assert (alone.swap.name, alone.model.shape["vocab_size"]) == ("resident", 257)
    (tmp_path / "saved.yaml").write_text(to_yaml(alone))
    for recipe in ("config.yaml", "saved.yaml"):
        config = compose(["data.train=a", "swap=on_demand", "model=qwen3_4b"], tmp_path / recipe)
        assert (config.swap.name, config.swap.gpu_memory) == ("on_demand", "1GiB")
        assert config.model == compose(["data.train=a", "model=qwen3_4b"]).model


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {stpes: 3}", r"Did you mean train\.steps"),
        ("output_dir: 2025_01_02", "reads as 20250102. Put it in quotes"),
        ("a: [", "Cannot read"),
        ("[1]", "must hold keys"),
    ],
)
def test_a_recipes_mistake_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(HeadraceError, match=message):
        compose(BASE, tmp_path / "mine.yaml")


def test_a_shape_that_would_be_ignored_is_refused():
    with pytest.raises(HeadraceError, match="no effect"):
        compose([*BASE, "model.path=other", "model.shape.hidden_size=8"])


def test_a_home_folder_is_expanded(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert compose(["model=tiny", "data.train=~/a.txt"]).data.train == "/home/me/a.txt"


def test_lists_need_no_brackets():
    config = compose([*BASE, "train.freeze=embed_tokens", "lora.rank=2", "lora.targets=q_proj,v_proj"])
    assert (config.train.freeze, config.lora.targets) == (["embed_tokens"], ["q_proj", "v_proj"])
    assert compose([*BASE, "data.ignore=images,label"]).data.ignore == ["images", "label"]


@pytest.mark.parametrize(
    ("file", "name"), [("a.yml", "a.yml"), ("a.yml", "a"), ("a.yaml", "a"), ("a.YML", "a.YML"), ("a.1.yml", "a.1")]
)
def test_a_recipe_is_found_with_either_ending(tmp_path, file, name):
    (tmp_path / file).write_text("train: {batch_size: 7}")
    for recipe in (recipe_at(tmp_path, name), recipe_at(None, str(tmp_path / name))):
        assert compose(["model=tiny"], recipe).train.batch_size == 7


def test_a_recipe_that_gives_a_hub_name_as_the_preset_is_told_of_the_path(tmp_path):
    (tmp_path / "a.yaml").write_text("model: owner/name\n")
    with pytest.raises(HeadraceError, match=r"model is 'owner/name', but must be one of: .* use model\.path"):
        compose([], tmp_path / "a.yaml")
