"""Translates what is LLaMA-Factory's own, as of its release 0.9.5."""

import os
from pathlib import Path
from typing import Any

from framework.errors import require
from framework.importing import sources, training, tuning
from framework.importing.draft import Draft
from framework.importing.images import carry_images
from framework.importing.keys import Keys
from framework.importing.reading import read_keys
from framework.importing.sources import MESSAGE_FIELDS, ROLES, Source

DEFAULTS = training.DEFAULTS | {"cutoff_len": 2048, "lora_rank": 8, "pref_beta": 0.1}
_STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_OBJECTIVE_KEYS = "pref_beta pref_ftx dpo_label_smoothing simpo_gamma kto_chosen_weight kto_rejected_weight ref_model"
# For each `formatting`, their names for the fields in dataset_info.json, and ours.
_SHARED_COLUMNS = {name: name for name in ("system", "tools", "chosen", "rejected", "images")} | {"kto_tag": "label"}
_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output", "history": "history"} | _SHARED_COLUMNS,
    "sharegpt": {"messages": "messages"} | _SHARED_COLUMNS,
}
_TAGS = {
    "role_tag": MESSAGE_FIELDS["role"],
    "content_tag": MESSAGE_FIELDS["content"],
    "user_tag": ROLES["user"],
    "assistant_tag": ROLES["assistant"],
    "system_tag": ROLES["system"],
    "observation_tag": ROLES["tool"],
    "function_tag": ("function_call",),
}


def translate(draft: Draft, dataset_info: Path | None = None) -> None:
    """Fills the draft in from a LLaMA-Factory recipe. `dataset_info` replaces the file in its `dataset_dir`."""
    theirs = draft.theirs
    require(
        theirs.values.get("do_train") is not False and not theirs.has("export_dir"),
        "The recipe trains nothing. To evaluate or to export, see `headrace --help`.",
    )
    stage = theirs.take("stage", str, "sft")
    _model(draft)
    _method(draft)
    _objective(draft, stage)
    _data(draft, stage, dataset_info)
    training.carry_batch(draft, ("per_device_train_batch_size", "gradient_accumulation_steps"))
    training.carry_training(draft)
    training.carry_trackers(draft)
    if draft.has_adapters and draft.settings.get("train.precision") == "fp32":
        del draft.settings["train.precision"]  # it leaves a frozen base in the checkpoint's own bf16


def _model(draft: Draft) -> None:
    theirs = draft.theirs
    draft.carry("model_name_or_path", str)
    draft.carry("model_revision", str)
    draft.carry("trust_remote_code", bool)
    draft.carry("moe_aux_loss_coef", float)
    if theirs.take("train_from_scratch", bool):
        draft.set("model.init", "random", "train_from_scratch")
    for key in ("add_tokens", "add_special_tokens"):
        sources.add_tokens(draft, theirs.names(key), key)
    theirs.needless("resize_vocab", "The embeddings grow when model.add_tokens needs it.")
    theirs.lost("rope_scaling", "Its factor depends on the model. Give it in model.config.rope_parameters.")


def _method(draft: Draft) -> None:
    theirs = draft.theirs
    kind = theirs.take("finetuning_type", str, "lora")
    require(kind in ("lora", "full", "freeze"), f"finetuning_type is {kind}, which Headrace does not train")
    if kind == "lora":
        adapters = theirs.names("adapter_name_or_path")
        if len(adapters) == 1 and not theirs.take("create_new_adapter", bool):
            draft.set("lora.adapter", adapters[0], "adapter_name_or_path")
        elif adapters:
            theirs.differs("adapter_name_or_path", "Merge these into the base first, and name that in model.path.")
        targets = theirs.names("lora_target") or ["all"]
        tuning.carry_lora(draft, "lora_rank", "lora_target", [tuning.ALL_LINEAR] if targets == ["all"] else targets)
    else:
        tuning.leave_out_lora(draft)
    if kind == "freeze":
        reason = "Which layers stay frozen depends on the model, so all train until train.freeze lists the others."
        theirs.differs("finetuning_type", reason)
        theirs.lost("freeze_trainable_layers freeze_trainable_modules freeze_extra_modules", reason)
    if bits := theirs.take("quantization_bit", int):
        method = theirs.take("quantization_method", str, "bnb")
        form = theirs.take("quantization_type", str, "nf4") if method in ("bnb", "bitsandbytes") else method
        tuning.carry_quantization(draft, "quantization_bit", bits, form)


def _objective(draft: Draft, stage: str) -> None:
    theirs, name = draft.theirs, tuning.require_objective("stage", stage, _STAGES)
    if name == "dpo" and theirs.values.get("pref_loss") in ("orpo", "simpo"):
        name = theirs.take("pref_loss", str)
    tuning.carry_objective(draft, name, "pref_loss" if name in ("orpo", "simpo") else "stage", _OBJECTIVE_KEYS)
    if name == "dpo":
        tuning.carry_dpo_loss(draft, "pref_loss")
    elif stage != "dpo":
        theirs.needless("pref_loss", f"objective={name} has no such setting.")
    if stage in ("dpo", "kto"):
        tuning.leave_out_dropout(draft)


def _data(draft: Draft, stage: str, file: Path | None) -> None:
    theirs = draft.theirs
    names, eval_names = theirs.names("dataset"), theirs.names("eval_dataset")
    require(names, "The recipe names no training data: it has no dataset")
    folder = theirs.take("dataset_dir", str, "data")
    if folder == "ONLINE" and not file:
        catalogue: dict[str, Any] = {name: {"hf_hub_url": name} for name in (*names, *eval_names)}
    else:
        file = file or Path(folder) / "dataset_info.json"
        remedy = "Run this where LLaMA-Factory runs, or name the file with --dataset-info."
        require(os.path.isfile(file), f"There is no {file}, which describes the recipe's data sets. {remedy}")
        catalogue, folder = read_keys(file), str(file.parent)

    found = {}
    for name in dict.fromkeys((*names, *eval_names)):
        require(isinstance(catalogue.get(name), dict), f"{file} does not describe the data set {name}")
        found[name] = _source(theirs.including(catalogue[name], f"dataset_info.json: {name}."), folder, stage)
    carry_images(draft, folder, [source for name, source in found.items() if _has_images(catalogue[name])])
    train, validation = ([dict(found[name]) for name in each] for each in (names, eval_names))
    if most := theirs.take("max_samples", int):
        draft.carry("max_samples", int)
        for source in (*validation, *(source for source in train if "max_rows" in source)):
            source["max_rows"] = min(source.get("max_rows", most), most)
    sources.set_sources(draft, "data.eval", validation, "eval_dataset")
    sources.set_data(draft, train, "dataset", theirs, "val_size")
    _mix(draft, len(train))
    if stage == "pt":
        theirs.needless("template", "Pretraining has no chats.")
    else:
        sources.carry_named_template(draft, theirs, "template")
    if theirs.has("enable_thinking"):
        theirs.differs("enable_thinking", "Give the rows an enable_thinking field.")
    if theirs.take("disable_shuffling", bool):
        draft.set("data.shuffle", False, "disable_shuffling")
    draft.carry("cutoff_len", int)
    _packing(draft, stage)


def _has_images(entry: dict[str, Any]) -> bool:
    return bool((entry.get("columns") or {}).get("images"))


def _mix(draft: Draft, count: int) -> None:
    theirs = draft.theirs
    if theirs.take("mix_strategy", str, "concat") == "concat" or count == 1:
        theirs.needless("interleave_probs", "The data sets are not interleaved.")
        return
    shares = theirs.list_of("interleave_probs", float)
    draft.set("data.weights", shares or [1] * count, draft.origin("interleave_probs"))
    theirs.differs("mix_strategy", "The sources keep their shares, but an epoch may have another number of rows.")


def _packing(draft: Draft, stage: str) -> None:
    theirs = draft.theirs
    packs, is_neat = theirs.take("packing", bool, stage == "pt"), theirs.take("neat_packing", bool)
    if stage not in ("pt", "sft"):
        theirs.needless("packing", "LLaMA-Factory packs only for pt and sft.")
    elif packs or is_neat:
        draft.set("data.pack", True, "neat_packing" if is_neat else draft.origin("packing"))
        if not is_neat:
            theirs.differs("packing", "Packed documents do not attend to each other, and none runs on into a next row.")


def _source(entry: Keys, folder: str, stage: str) -> Source:
    """Translates one entry of dataset_info.json."""
    if entry.has("hf_hub_url"):
        (source,) = sources.sources_at(entry, "hf_hub_url", "subset", entry.take("split", str, "train"))
        entry.needless("ms_hub_url om_hub_url", "The data is read from the Hugging Face hub.")
        entry.lost("folder", "A data set is read whole. Download that folder, and name it in its place.")
    else:
        require(entry.has("file_name"), f"{entry.prefix[:-1]} has no file_name or hf_hub_url. Download its data.")
        source = {"path": os.path.join(folder, entry.take("file_name", str))}
        if bounds := entry.take("split", str, "").partition("[")[2]:
            source["split"] = f"[{bounds}"
    if count := entry.take("num_samples", int):
        source["max_rows"] = count
        entry.differs("num_samples", "The first so many rows are taken, with none repeated, and not a random sample.")
    entry.take("ranking", bool)  # the objective says whether rows are pairs
    entry.needless("file_sha1", "Headrace notices by itself when a file changes.")
    tags = entry.within("tags")
    for key, known in _TAGS.items():
        sources.check_names(tags, key, tags.names(key), known)
    return _with_columns(source, entry, stage)


def _with_columns(source: Source, entry: Keys, stage: str) -> Source:
    formatting, given = entry.take("formatting", str, "alpaca"), entry.within("columns")
    given.lost("videos audios", "Only text and images are trained on, and rows that have these are refused.")
    if stage == "pt":
        return sources.with_columns([source], {"text": given.take("prompt", str, "instruction")})[0]
    fields = _COLUMNS["alpaca" if formatting == "alpaca" else "sharegpt"]
    columns = {ours: given.take(name, str) for name, ours in fields.items()}
    if columns.get("messages") == "conversations":
        del columns["messages"]
    (source,) = sources.with_columns([source], columns)
    # LLaMA-Factory reads these fields only where they are listed, and Headrace wherever they are.
    optional: list[str] = [field for field in ("system", "tools", "history") if field in columns and not columns[field]]
    optional += ["input"] if "query" in given.values and not columns.get("input") else []
    unlisted = [field for field in optional if field not in columns.values()]
    return source | {"ignore": unlisted} if unlisted else source
