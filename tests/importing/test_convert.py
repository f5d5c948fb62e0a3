"""What each tool's keys become."""

import copy
import dataclasses

import pytest
import yaml

from framework.data.chat import messages
from framework.errors import HeadraceError
from framework.importing import sources, trl, writing
from framework.importing.convert import convert
from framework.importing.vocabulary import TERMS
from framework.job.compose import CONFIGS, choices_of, compose, known_keys
from tests.importing.recipes import AXOLOTL, LLAMA_FACTORY, TRL, flagged, imported, save

TOOLS = {"axolotl": AXOLOTL, "factory": LLAMA_FACTORY, "trl": TRL}
LORA = "adapter: lora, lora_r: 4, lora_alpha: 8, lora_target_linear: true"
SHARED = {"model.path": "mill/base", "train.seed": 42, "train.clip_norm": 1.0, "optimizer.weight_decay": 0.0}


def test_axolotls_defaults_are_written_out():
    draft = imported(AXOLOTL)
    assert draft.settings == SHARED | {
        "data.train": "a.jsonl",
        "data.seq_len": 512,
        "train.batch_size": 1,
        "train.epochs": 1,
        "optimizer.lr": 1e-4,
        "lr_schedule.name": "cosine",
        "lr_schedule.warmup_ratio": 0.03,
    }
    assert flagged(draft) == {"excess_length_strategy", "warmup_ratio"}


def test_llama_factorys_defaults_are_written_out():
    draft = imported(LLAMA_FACTORY)
    assert draft.settings == SHARED | {
        "lora.rank": 8,
        "lora.targets": ["all-linear"],
        "data.train": [{"path": "data/weirs.json", "ignore": ["system", "tools", "history"]}],
        "data.seq_len": 2048,
        "train.batch_size": 8,
        "train.epochs": 3,
        "optimizer.lr": 5e-5,
        "lr_schedule.name": "linear",
    }
    assert flagged(draft) == set()


@pytest.mark.parametrize(
    ("changes", "trained", "to_check"),
    [
        ("freeze_vision_tower: true, video_max_pixels: 9", {}, set()),
        ("freeze_vision_tower: false", {"lora.vision": True}, {"freeze_vision_tower"}),
        ("finetuning_type: full, freeze_multi_modal_projector: false", {"model.train_vision": "projector"}, set()),
        (
            "finetuning_type: full, freeze_vision_tower: false",
            {"model.train_vision": "all"},
            {"freeze_multi_modal_projector"},
        ),
    ],
)
def test_llama_factorys_images_and_frozen_parts_are_carried_over(changes, trained, to_check):
    draft = imported(LLAMA_FACTORY, f"dataset: photos, {changes}")
    assert draft.settings["data.train"][0]["columns"] == {"images": "shots"}
    assert draft.settings["data.image_folder"] == "data"
    assert {key: value for key, value in draft.settings.items() if "vision" in key} == trained
    assert flagged(draft) == {"image_max_pixels", *to_check}
    assert flagged(imported(LLAMA_FACTORY, changes)) == set()


def test_trls_defaults_are_written_out():
    draft = imported(TRL, "use_peft: true", gpus=None)
    assert draft.settings == SHARED | {
        "lora.rank": 16,
        "lora.alpha": 32,
        "lora.dropout": 0.05,
        "lora.targets": ["q_proj", "v_proj"],
        "data.train": [{"path": "mill/weirs", "split": "train"}],
        "data.seq_len": 1024,
        "train.batch_size": 8,
        "train.epochs": 3,
        "optimizer.lr": 2e-5,
        "lr_schedule.name": "linear",
    }
    assert flagged(draft) == {"The trainer", "The number of GPUs", "assistant_only_loss", "lora_target_modules"}


@pytest.mark.slow
def test_those_are_the_defaults_of_the_installed_trl():
    from trl import DPOConfig, KTOConfig, ModelConfig, RewardConfig, SFTConfig

    kinds = (ModelConfig, DPOConfig, SFTConfig)
    theirs = {field.name: field.default for kind in kinds for field in dataclasses.fields(kind)} | {"bf16": True}
    assert {name: theirs[name] for name in trl.DEFAULTS} == trl.DEFAULTS | {"learning_rate": 2e-5}
    for name, kind in {"sft": SFTConfig, "dpo": DPOConfig, "kto": KTOConfig, "reward": RewardConfig}.items():
        assert trl.LEARNING_RATES[name] == kind.learning_rate


@pytest.mark.parametrize(
    ("tool", "changes", "gpus", "rows"),
    [
        ("axolotl", "micro_batch_size: 2, gradient_accumulation_steps: 3", 5, 30),
        ("axolotl", "micro_batch_size: 2, batch_size: 6", 4, 24),
        ("axolotl", "micro_batch_size: 3, context_parallel_size: 2, tensor_parallel_size: 2", 8, 6),
        ("factory", "per_device_train_batch_size: 2, gradient_accumulation_steps: 3", 5, 30),
        ("trl", "gradient_accumulation_steps: 3, num_processes: 2", None, 48),
    ],
)
def test_the_batch_is_that_of_a_whole_step(tool, changes, gpus, rows):
    assert imported(TOOLS[tool], changes, gpus).settings["train.batch_size"] == rows


# The tool, their keys, our settings (where null is absent), and the further keys that the user is told to check.
CASES = [
    ("trl", "max_steps: 7, num_train_epochs: 2", "train.steps: 7, train.epochs: null", ""),
    ("trl", "learning_rate: 3e-4, adam_beta2: 0.95", "optimizer.lr: 0.0003, optimizer.betas: [0.9, 0.95]", ""),
    ("trl", "optim: paged_adamw_8bit, max_grad_norm: 0", "optimizer.moments: 8bit, train.clip_norm: null", ""),
    ("trl", "optim: adafactor, lr_scheduler_type: inverse_sqrt", "lr_schedule.name: cosine", "optim lr_scheduler_type"),
    ("trl", "lr_scheduler_type: constant, warmup_steps: 5", "lr_schedule.warmup_steps: null", ""),
    ("trl", "lr_scheduler_type: constant_with_warmup, warmup_steps: 5", "lr_schedule.warmup_steps: 5", ""),
    ("trl", "warmup_steps: 0.1", "lr_schedule.warmup_ratio: 0.1, lr_schedule.warmup_steps: null", ""),
    ("trl", "warmup_steps: 4, warmup_ratio: 0.1", "lr_schedule.warmup_steps: 4, lr_schedule.warmup_ratio: null", ""),
    (
        "trl",
        "lr_scheduler_type: cosine_with_min_lr, lr_scheduler_kwargs: {min_lr: 2e-6, num_cycles: 2}",
        "lr_schedule.final_ratio: 0.1",
        "lr_scheduler_kwargs.num_cycles",
    ),
    ("trl", "bf16: false", "train.precision: fp32", ""),
    ("trl", "bf16: false, fp16: true", "train.precision: fp16", ""),
    ("trl", "fp16: true", "train.precision: fp16", ""),
    ("axolotl", "bf16: auto, fp16: true", "train.precision: null", ""),
    ("trl", "eval_strategy: no, eval_steps: 5", "data.eval: null, train.eval_every: null", ""),
    ("trl", "eval_strategy: steps", "data.eval: [{path: mill/weirs, split: test}], train.eval_every: 10", ""),
    (
        "trl",
        "eval_strategy: steps, eval_steps: 0.1, save_strategy: epoch, load_best_model_at_end: true",
        "train.eval_every: 0.3epoch, checkpoint.every: epoch, checkpoint.best: true",
        "",
    ),
    ("trl", "max_steps: 25, save_steps: 0.1, save_total_limit: 0", "checkpoint.every: 3, checkpoint.keep: null", ""),
    ("trl", "report_to: [wandb, trackio], run_name: a", "report.to: [wandb], report.name: a", ""),
    ("trl", "lora_r: 4, lora_target_modules: [q_proj]", "lora.rank: null, lora.targets: null", ""),
    (
        "trl",
        "use_peft: true, lora_target_modules: [q_proj, lm_head], lora_modules_to_save: [norm], load_in_4bit: true",
        "lora.targets: [q_proj], lora.train: [norm], model.quantize: nf4",
        "lora_target_modules",
    ),
    ("trl", "use_peft: true, lora_target_modules: '.*(q|v)_proj'", "lora.targets: [all-linear]", "lora_target_modules"),
    (
        "trl",
        "loss_type: [ipo, sft], loss_weights: [1, 0.5], use_peft: true, lora_target_modules: all-linear",
        "objective.name: dpo, objective.loss: ipo, objective.sft_weight: 0.5, lora.dropout: 0, optimizer.lr: 1.0e-6",
        "",
    ),
    ("trl", "loss_type: apo_zero", "objective.name: dpo, objective.loss: null", "loss_type"),
    ("trl", "loss_type: simpo", "objective.name: simpo, objective.beta: 0.1, objective.sft_weight: 1", ""),
    ("trl", "desirable_weight: 2", "objective.name: kto, objective.desirable_weight: 2, data.shuffle: false", ""),
    ("trl", "loss_type: dft, completion_only_loss: false", "objective.name: null", "loss_type completion_only_loss"),
    ("trl", "max_length: null, dataset_text_field: body", "data.columns: {text: body}", "max_length"),
    (
        "trl",
        "datasets: [{path: a/b, name: c, fraction: 0.7}, {path: json, data_files: d.json, fraction: 0.3}], "
        "test_split_size: 0.1",
        "data.train: [{path: a/b, subset: c, split: train, weight: 0.7}, {path: d.json, weight: 0.3}], "
        "data.eval_fraction: 0.1",
        "fraction",
    ),
    (
        "trl",
        "dataset_mixture: {datasets: [{id: a/b, weight: 0.5}, {id: a/c, split: more}], test_split_size: 9}",
        "data.train: [{path: a/b, split: 'train[:50%]'}, {path: a/c, split: 'more[:-9]'}], "
        "data.eval: [{path: a/c, split: 'more[-9:]'}]",
        "dataset_mixture.datasets[0].weight dataset_mixture.test_split_size",
    ),
    (
        "trl",
        "dataset_name: null, dataset_mixer: {a/b: 1.0}, dataset_splits: [train_a, test_a]",
        "data.train: [{path: a/b, split: train_a}], data.eval: [{path: a/b, split: test_a}]",
        "",
    ),
    (
        "axolotl",
        "val_set_size: 0.1, evals_per_epoch: 3, saves_per_epoch: 1, early_stopping_patience: 2",
        "data.eval_fraction: 0.1, train.eval_every: 0.333333epoch, checkpoint.every: epoch, train.early_stopping: 2",
        "",
    ),
    (
        "axolotl",
        "test_datasets: [{path: b.jsonl, split: train}], load_best_model_at_end: true",
        "data.eval: b.jsonl, checkpoint.best: null",
        "load_best_model_at_end",
    ),
    ("axolotl", "optimizer: muon, cosine_min_lr_ratio: 0.2", "optimizer.name: muon, lr_schedule.final_ratio: 0.2", ""),
    ("axolotl", f"{LORA}, load_in_8bit: true, load_in_4bit: false", "model.quantize: null", "load_in_8bit"),
    ("axolotl", f"{LORA}, peft_use_dora: true, lora_dropout: 0.1", "lora.dora: true, lora.dropout: 0.1", ""),
    ("axolotl", f"{LORA}, lora_model_dir: old", "lora.adapter: old, lora.rank: null, lora.targets: null", ""),
    (
        "axolotl",
        "tokens: [<a>], special_tokens: {pad_token: <p>, eos_token: <e>}, model_config: {rope_theta: 5}",
        "model.add_tokens: [<a>], model.config: {rope_theta: 5}",
        "special_tokens.eos_token",
    ),
    ("axolotl", "chat_template: chatml, tokens: [<|im_end|>]", "model.add_tokens: [<|im_end|>, <|im_start|>]", ""),
    ("axolotl", "wandb_project: p, wandb_name: n", "report.to: [wandb], report.project: p, report.name: n", ""),
    ("axolotl", "wandb_project: null, wandb_name: n", "report.to: null, report.name: null", ""),
    ("axolotl", "rl: orpo, orpo_alpha: 0.3", "objective.name: orpo, objective.beta: 0.3", ""),
    ("axolotl", "rl: ipo, trl: {beta: 0.2}", "objective.name: dpo, objective.loss: ipo, objective.beta: 0.2", ""),
    ("axolotl", "reward_model: true, num_labels: 1", "objective.name: reward, objective.beta: null", ""),
    (
        "axolotl",
        "rl: dpo, datasets: [{path: a/b, type: chatml.intel}]",
        "data.train: [{path: a/b, columns: {prompt: question}}]",
        "datasets[0].type",
    ),
    (
        "axolotl",
        "datasets: [{path: a.csv, split: 'train[:9]', type: {field_instruction: q, field_output: a, format: x}}]",
        "data.train: [{path: a.csv, split: '[:9]', columns: {instruction: q, output: a}}]",
        "datasets[0].type.format",
    ),
    ("axolotl", "datasets: [{path: a/b, type: alpaca}]", "data.chat_template: plain", "datasets[0].type"),
    (
        "axolotl",
        "datasets: [{path: a/b, type: chat_template, field_messages: turns, roles_to_train: [user, assistant], "
        "message_property_mappings: {role: from, content: said}, roles: {user: [gpt]}, data_files: x, colour: red}]",
        "data.train: [{path: a/b, columns: {messages: turns}}]",
        "datasets[0].roles_to_train datasets[0].message_property_mappings.content datasets[0].roles.user "
        "datasets[0].data_files datasets[0].colour",
    ),
    (
        "axolotl",
        "train_on_inputs: true, neftune_noise_alpha: 5, group_by_length: false, flash_attention: true, novel: false, "
        "plugins: [mine.Plugin], deepspeed: zero3.json, unfrozen_parameters: [lm_head]",
        "train.freeze: null",
        "train_on_inputs neftune_noise_alpha novel plugins deepspeed unfrozen_parameters",
    ),
    ("factory", "finetuning_type: full, lora_rank: 4, bf16: false", "lora.rank: null, train.precision: fp32", ""),
    ("factory", "finetuning_type: freeze", "lora.rank: null", "finetuning_type"),
    (
        "factory",
        "lora_target: 'q_proj, v_proj', additional_target: lm_head, quantization_bit: 4, add_tokens: '<a>,<b>'",
        "lora.targets: [q_proj, v_proj], lora.train: [lm_head], model.quantize: nf4, model.add_tokens: [<a>, <b>]",
        "model.add_tokens",
    ),
    ("factory", "adapter_name_or_path: a, create_new_adapter: true", "lora.adapter: null", "adapter_name_or_path"),
    ("factory", "stage: dpo, pref_loss: simpo", "objective.name: simpo, objective.beta: 0.1", ""),
    ("factory", "stage: dpo, pref_ftx: 0.2, lora_dropout: 0.1", "objective.sft_weight: 0.2, lora.dropout: 0", ""),
    ("factory", "stage: rm, lora_dropout: 0.1, pref_beta: 1", "objective.name: reward, lora.dropout: 0.1", ""),
    (
        "factory",
        "stage: pt, dataset: pages",
        "data.train: [{path: data/pages.jsonl, columns: {text: body}}], data.pack: true",
        "packing",
    ),
    (
        "factory",
        "dataset: 'weirs,pages', mix_strategy: interleave_over, interleave_probs: '0.75,0.25', template: llama3",
        "data.weights: [0.75, 0.25]",
        "mix_strategy template",
    ),
    (
        "factory",
        "eval_dataset: sluices, max_samples: 20, train_on_prompt: true",
        "data.max_rows: 20, data.eval: [{path: mill/sluices, subset: en, split: train, max_rows: 20, "
        "columns: {instruction: question, output: answer, system: rules}, ignore: [tools, history, input]}]",
        "train_on_prompt",
    ),
    (
        "factory",
        "stage: kto, dataset: chats, pref_ftx: 1",
        "data.train: [{path: data/chats.json, max_rows: 50, columns: {messages: turns, label: liked}, "
        "ignore: [system]}]",
        "pref_ftx chats.num_samples chats.tags.content_tag chats.tags.user_tag",
    ),
]


@pytest.mark.parametrize(("tool", "changes", "expected", "to_check"), CASES, ids=[case[1][:40] for case in CASES])
def test_their_keys_become_ours_or_are_flagged(tool, changes, expected, to_check):
    always = flagged(imported(TOOLS[tool]))
    draft, expected = imported(TOOLS[tool], changes), yaml.safe_load(f"{{{expected}}}")
    assert {key: draft.settings.get(key) for key in expected} == expected
    assert {key.removeprefix("dataset_info.json: ") for key in flagged(draft) - always} == set(to_check.split())


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "changes"), [case[:2] for case in CASES])
def test_each_of_those_composes_to_its_settings(tmp_path, tool, changes):
    draft = imported(TOOLS[tool], changes)
    (tmp_path / "ours.yaml").write_text(writing.recipe_of(draft, "theirs.yaml"))
    config = dataclasses.asdict(compose([], tmp_path / "ours.yaml"))
    for key, value in draft.settings.items():
        section, _, name = key.rpartition(".")
        assert (config[section] if section else config)[name] == value


@pytest.mark.parametrize(
    ("tool", "changes", "message"),
    [
        ("axolotl", "rl: grpo", "rl is grpo, which Headrace does not train"),
        ("axolotl", "adapter: llama-adapter", "only lora and qlora"),
        ("axolotl", "adapter: lora", "has no lora_r"),
        ("axolotl", "learning_rate: null", "no learning_rate"),
        ("axolotl", "learning_rate: fast", "learning_rate is 'fast', but must be a number"),
        ("axolotl", "datasets: [{type: alpaca}]", r"datasets\[0\]\.path is missing"),
        ("axolotl", "datasets: ['s3://a/b']", "is a URL"),
        ("axolotl", "tensor_parallel_size: 2", "spreads each row over 2 GPUs"),
        ("factory", "stage: ppo", "stage is ppo"),
        ("factory", "export_dir: merged", "trains nothing"),
        ("factory", "dataset: absent", "does not describe the data set absent"),
        ("factory", "dataset: elsewhere", "no file_name or hf_hub_url"),
        ("factory", "dataset_dir: other", "no other/dataset_info.json.* --dataset-info"),
        ("trl", "num_generations: 8, beta: 0.04", "online method such as GRPO"),
        ("trl", "model_revision: 12e3", "must be text, in quotes"),
        ("trl", "dataset_name: null", "names no training data"),
        ("trl", "model_name_or_path: null", "names no model"),
    ],
)
def test_what_cannot_be_imported_is_refused_with_the_cause(tool, changes, message):
    with pytest.raises(HeadraceError, match=f"Cannot import theirs.yaml: .*{message}"):
        imported(TOOLS[tool], changes)


def places_in(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places_in(inner)


@pytest.mark.slow
@pytest.mark.parametrize(("tool", "changes"), [case[:2] for case in CASES])
def test_a_value_of_any_kind_is_imported_or_refused_and_never_crashes(tool, changes):
    recipe, outcomes = copy.deepcopy(TOOLS[tool]) | yaml.safe_load(f"{{{changes}}}"), set()
    for holder, key in list(places_in(recipe)):
        original = holder[key]
        for holder[key] in (None, True, -1, 0, 0.5, float("nan"), float("inf"), "", "x", [], [[1]], {}, {1: {}}, b"x"):
            try:
                outcomes.add(type(yaml.safe_load(writing.recipe_of(convert(save(recipe), 1), "theirs.yaml"))))
            except HeadraceError:
                outcomes.add(HeadraceError)
        holder[key] = original
    assert outcomes == {dict, HeadraceError}


def test_the_vocabulary_names_only_keys_that_exist():
    assert {term.ours for term in TERMS.values()} - {*known_keys(), *choices_of([CONFIGS])} == {
        None,
        "data.columns.text",
    }


def test_the_roles_are_those_of_the_data_reader():
    read = {name: "system" if role == "developer" else role for name, role in messages._ROLES.items()}
    assert {name: role for role, names in sources.ROLES.items() for name in names} == read
