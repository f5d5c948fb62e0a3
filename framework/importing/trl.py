"""Translates what is TRL's own, as of its release 1.20, and the data keys that the Alignment Handbook adds to it."""

import os

from framework.errors import require
from framework.importing import sources, training, tuning
from framework.importing.draft import Draft
from framework.importing.keys import Keys
from framework.importing.sources import Source

DEFAULTS = training.DEFAULTS | {
    "logging_steps": 10,
    "bf16": True,
    "max_length": 1024,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "beta": 0.1,
}
LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "orpo": 1e-6, "simpo": 1e-6, "reward": 1e-4}
# A recipe does not name its trainer. These keys give one away, and the first that is there counts.
_SIGNS = {
    "simpo": ("simpo_gamma",),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("beta", "label_smoothing", "loss_weights", "rpo_alpha", "precompute_ref_log_probs"),
}
_LOSS_SIGNS = {"nll": "sft", "chunked_nll": "sft", "dft": "sft", "simpo": "simpo", "kto": "kto"}
_SIGNS_OF_SAMPLING = ("num_generations", "reward_funcs", "reward_model_name_or_path", "use_vllm", "reward_model_path")
_OBJECTIVE_KEYS = "beta label_smoothing simpo_gamma desirable_weight undesirable_weight center_rewards_coefficient"


def translate(draft: Draft) -> None:
    """Fills the draft in from a recipe for one of TRL's commands, such as `trl sft`."""
    theirs, objective = draft.theirs, _trainer(draft)
    draft.defaults = {**draft.defaults, "learning_rate": LEARNING_RATES[objective]}
    _model(draft)
    _objective(draft, objective)
    _data(draft, objective)
    if draft.gpus is None:
        draft.gpus = theirs.take("num_processes", int)
    training.carry_batch(draft, ("per_device_train_batch_size", "gradient_accumulation_steps"))
    training.carry_training(draft)
    training.carry_trackers(draft)
    if theirs.values.get("max_grad_norm", 1) is None:
        draft.set("train.clip_norm", None, "max_grad_norm")
    theirs.needless("env", "Set environment variables in the shell.")


def _trainer(draft: Draft) -> str:
    """Returns the objective that the user named, or else the one that the keys suggest."""
    theirs = draft.theirs
    online = next(filter(theirs.has, _SIGNS_OF_SAMPLING), None)
    require(not online, f"The recipe has {online}, so it is for an online method such as GRPO, which Headrace lacks")
    if draft.objective:
        return draft.objective
    signs = [_LOSS_SIGNS.get(loss, "dpo") for loss in theirs.names("loss_type")]
    signs += ["reward"] * (theirs.values.get("lora_task_type") == "SEQ_CLS")
    signs += [name for name, keys in _SIGNS.items() if any(map(theirs.has, keys))]
    guess = next(iter(signs), "sft")
    theirs.differs("The trainer", f"The recipe does not name it, and {guess} is assumed. --objective names another.")
    return guess


def _model(draft: Draft) -> None:
    theirs = draft.theirs
    for names in ("model_name_or_path", "model_revision", "tokenizer_name_or_path"):
        draft.carry(names, str)
    draft.carry("trust_remote_code", bool)
    draft.carry("router_aux_loss_coef", float)
    if theirs.take("use_peft", bool):
        tuning.carry_lora(draft, "lora_r", "lora_target_modules", theirs.names("lora_target_modules"))
    else:
        tuning.leave_out_lora(draft)
    for key, bits in (("load_in_4bit", 4), ("load_in_8bit", 8)):
        if theirs.values.get(key) and theirs.take(key, bool):
            tuning.carry_quantization(draft, key, bits, theirs.take("bnb_4bit_quant_type", str, "nf4"))
    theirs.lost("eos_token", sources.ON_ANOTHER_EOS)


def _objective(draft: Draft, name: str) -> None:
    theirs = draft.theirs
    tuning.carry_objective(draft, name, "--objective" if draft.objective else "assumed", _OBJECTIVE_KEYS)
    if name == "dpo":
        draft.carry("rpo_alpha", float)
        tuning.carry_dpo_loss(draft, "loss_type")
        if draft.settings.get("objective.label_smoothing"):
            theirs.differs("label_smoothing", "It applies here, as in TRL 0.x. TRL 1.20's sigmoid loss ignores it.")
    elif set(theirs.names("loss_type")) - {name, "nll", "chunked_nll"}:
        theirs.differs("loss_type", f"objective={name} has only its usual loss.")
    if name == "simpo":
        draft.set("objective.sft_weight", theirs.take("cpo_alpha", float, 1.0), draft.origin("cpo_alpha"))
    if name != "sft" and theirs.take("disable_dropout", bool, True):
        tuning.leave_out_dropout(draft)


def _data(draft: Draft, objective: str) -> None:
    theirs = draft.theirs
    if theirs.has("datasets"):
        train = [source for entry in theirs.each("datasets") for source in _mixed(entry)]
        owner, origin = theirs, "datasets"
    elif theirs.has("dataset_mixture"):
        owner, origin = theirs.within("dataset_mixture"), "dataset_mixture"
        train = [source for entry in owner.each("datasets") for source in _subsampled(entry)]
        owner.needless("seed", "train.seed seeds the shuffle too.")
    else:
        owner, origin = theirs, theirs.spelling("dataset_name", "dataset_mixer")
        train, validation = _of_mixer(theirs) if origin == "dataset_mixer" else _of_name(draft)
        sources.set_sources(draft, "data.eval", validation, origin)
    if origin != "dataset_name":
        theirs.needless("dataset_name dataset_config dataset_train_split dataset_test_split", f"{origin} has the data.")
    if any("weight" in source for source in train):
        theirs.differs("fraction", "The sources keep their shares, but an epoch may have another number of rows.")
    sources.set_data(draft, train, origin, owner, "test_split_size")
    draft.carry("chat_template_path", str)
    draft.template = theirs.take("chat_template", str)
    if (field := theirs.take("dataset_text_field", str, "text")) != "text":
        draft.set("data.columns", {"text": field}, "dataset_text_field")
    _rows(draft, objective)


def _rows(draft: Draft, objective: str) -> None:
    """Translates how rows are cut, packed, ordered and learned."""
    theirs = draft.theirs
    if theirs.values.get("max_length", 1) is None:
        theirs.differs("max_length", "Rows are always cut, at data.seq_len. Set it to the length of the longest.")
    else:
        draft.carry("max_length max_seq_length", int)
    if theirs.take("truncation_mode", str, "keep_start") != "keep_start":
        theirs.differs("truncation_mode", "A long row loses its end.")
    draft.carry("packing", bool)
    if theirs.take("packing_strategy", str, "bfd") not in ("bfd", "ffd") and draft.settings.get("data.pack"):
        theirs.differs("packing_strategy", "Whole documents are packed, and none runs on into a next row.")
    order = theirs.take("train_sampling_strategy", str, "sequential" if objective == "kto" else "random")
    if order == "sequential":
        draft.set("data.shuffle", False, draft.origin("train_sampling_strategy"))
    elif order != "random":
        theirs.differs("train_sampling_strategy", "Steps take rows in shuffled order.")
    theirs.needless("shuffle_dataset", "Each epoch shuffles all rows, unless data.shuffle=false.")
    if objective == "sft" and not theirs.take("assistant_only_loss", bool):
        theirs.differs("assistant_only_loss", "If the rows are chats, only the replies are learned. TRL learns it all.")
    if theirs.take("completion_only_loss", bool) is False:
        theirs.differs("completion_only_loss", "If the rows have a prompt and a completion, only that is learned.")


def _of_name(draft: Draft) -> tuple[list[Source], list[Source]]:
    """Returns the sources for training and for validation that `dataset_name` and its splits give."""
    theirs = draft.theirs
    if not theirs.has("dataset_name"):
        return [], []

    def split(key: str, usual: str) -> list[Source]:
        return sources.sources_at(theirs, "dataset_name", "dataset_config", theirs.take(key, str, usual))

    if draft.take(theirs.spelling("eval_strategy", "evaluation_strategy"), str) == "no":
        theirs.needless("dataset_test_split", "There is no validation data.")
        return split("dataset_train_split", "train"), []
    return split("dataset_train_split", "train"), split("dataset_test_split", "test")


def _mixed(entry: Keys) -> list[Source]:
    """Translates an entry of `datasets`, whose `fraction` is its share of the mix."""
    found = sources.sources_at(entry, "path", "name", entry.take("split", str, "train"))
    if entry.has("data_files") and os.path.isdir(folder := entry.take("path", str)):
        found = [source | {"path": os.path.join(folder, source["path"])} for source in found]
    _keep_columns(entry)
    if not entry.has("fraction"):
        return found
    if len(found) > 1:
        entry.differs("data_files", "Each file gets an equal part of the fraction, whatever its size.")
    return [source | {"weight": entry.take("fraction", float) / len(found)} for source in found]


def _subsampled(entry: Keys) -> list[Source]:
    """Translates an entry of `dataset_mixture`, whose `weight` is the share of its own rows to use."""
    found = sources.sources_at(entry, "id", "config", entry.take("split", str, "train"))
    _keep_columns(entry)
    sources.subsample(entry, found)
    return found


def _keep_columns(entry: Keys) -> None:
    """Remarks on a list of the only columns to keep, unless the others would not be read anyway."""
    # Messages are read in preference to any other field, and a pair's own prompt in preference to a `prompt`.
    if sorted(entry.names("columns")) not in ([], ["messages"], ["chosen", "rejected"]):
        entry.differs(
            "columns", "A row's other fields are read too. If they change its shape, list them in data.ignore."
        )


def _of_mixer(theirs: Keys) -> tuple[list[Source], list[Source]]:
    """Translates the older `dataset_mixer`, which maps each data set to the share of its training rows to use."""
    train: list[Source] = []
    validation: list[Source] = []
    for path, share in theirs.take("dataset_mixer", dict).items():
        for split in theirs.names("dataset_splits") or ["train", "test"]:
            trains = "train" in split
            entry = theirs.including({"path": path, "weight": share} if trains else {"path": path}, "dataset_mixer.")
            found = sources.sources_at(entry, "path", "name", split)
            sources.subsample(entry, found)
            (train if trains else validation).extend(found)
    return train, validation
