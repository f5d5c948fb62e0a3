"""Translates what is Axolotl's own, as of its release 0.21."""

from framework.errors import require
from framework.importing import sources, training, tuning
from framework.importing.axolotl_data import carry_data
from framework.importing.draft import Draft

DEFAULTS = {
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_epochs": 1,
    "lr_scheduler": "cosine",
    "warmup_ratio": 0.03,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "seed": 42,
    "bf16": "auto",
    "sequence_len": 512,
    "rl_beta": 0.1,
}
_OBJECTIVES = {"dpo": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo", "kto": "kto"}
_OBJECTIVE_KEYS = (
    "orpo_alpha dpo_beta rl_beta dpo_label_smoothing simpo_gamma kto_desirable_weight kto_undesirable_weight "
    "center_rewards_coefficient"
)
_KERNEL_PLUGINS = (".liger.", ".cut_cross_entropy.", ".kernels.")
_SPREADING_A_ROW = ("context_parallel_size sequence_parallel_degree", "tensor_parallel_size")


def translate(draft: Draft) -> None:
    """Fills the draft in from an Axolotl recipe."""
    _model(draft)
    _adapters(draft)
    objective = _objective(draft)
    carry_data(draft, objective)
    _batch(draft)
    training.carry_training(draft)
    _trackers(draft)
    theirs = draft.theirs
    require(theirs.has("learning_rate"), "The recipe has no learning_rate, which Axolotl requires")
    if "lr_schedule.warmup_ratio" in draft.settings and not (theirs.has("warmup_ratio") or theirs.has("warmup_steps")):
        theirs.differs("warmup_ratio", "Axolotl's default warm-up is 3% of the run, but at most 100 steps.")
    if all(any(kind in plugin for kind in _KERNEL_PLUGINS) for plugin in theirs.names("plugins")):
        theirs.needless("plugins", "Headrace chooses its own kernels.")
    else:
        theirs.differs("plugins", "Axolotl's plug-ins do not run here.")


def _model(draft: Draft) -> None:
    theirs = draft.theirs
    for names in ("base_model", "revision_of_model model_revision", "tokenizer_config"):
        draft.carry(names, str)
    draft.carry("trust_remote_code", bool)
    draft.carry("overrides_of_model_config model_config", dict)
    if theirs.values.get("base_model_config") == theirs.values["base_model"]:
        theirs.needless("base_model_config", "It is read from the model's files.")
    if theirs.take("reinit_weights", bool):
        draft.set("model.init", "random", "reinit_weights")
    special = theirs.within("special_tokens")
    sources.add_tokens(draft, theirs.names("tokens"), "tokens")
    sources.add_tokens(draft, special.names("additional_special_tokens"), "additional_special_tokens")
    special.needless("pad_token", "Headrace sizes and pads micro-batches itself.")
    special.lost("bos_token unk_token", "The tokenizer keeps its own.")
    special.lost("eos_token", sources.ON_ANOTHER_EOS)
    theirs.needless("eot_tokens", "The token that ends a turn is found from the chat template.")


def _adapters(draft: Draft) -> None:
    theirs = draft.theirs
    if kind := theirs.take("adapter", str):
        require(kind in ("lora", "qlora"), f"adapter is {kind}, but Headrace trains only lora and qlora")
        draft.carry("lora_model_dir", str)
        targets = theirs.names("lora_target_modules")
        if theirs.take("lora_target_linear", bool):
            targets.append(tuning.ALL_LINEAR)
        key = theirs.spelling("lora_target_modules", "lora_target_linear")
        tuning.carry_lora(draft, "lora_r", key, targets)
    else:
        tuning.leave_out_lora(draft)
    for key, bits in (("load_in_4bit", 4), ("load_in_8bit", 8)):
        if theirs.values.get(key) and theirs.take(key, bool):
            tuning.carry_quantization(draft, key, bits)


def _objective(draft: Draft) -> str:
    theirs = draft.theirs
    require(not theirs.values.get("process_reward_model"), "Headrace does not train a process_reward_model")
    if method := theirs.take("rl", str):
        name, origin = tuning.require_objective("rl", method, _OBJECTIVES), "rl"
    else:
        name, origin = "reward" if theirs.take("reward_model", bool) else "sft", "reward_model"
    tuning.carry_objective(draft, name, origin, _OBJECTIVE_KEYS)
    if (options := theirs.within("trl")).has("beta") and method:
        draft.set("objective.beta", options.take("beta", float), "trl.beta")
    if method == "ipo":
        draft.set("objective.loss", "ipo", "rl")
    elif name == "dpo":
        draft.carry("rpo_alpha", float)
        tuning.carry_dpo_loss(draft, "dpo_loss_type", "dpo_loss_weights")
    elif name == "simpo":
        draft.set("objective.sft_weight", theirs.take("cpo_alpha", float, 1.0), draft.origin("cpo_alpha"))
    elif name == "reward":
        theirs.needless("num_labels", "A reward model has one score.")
    if name != "sft":
        tuning.leave_out_dropout(draft)
    return name


def _batch(draft: Draft) -> None:
    theirs, spread = draft.theirs, 1
    for names in _SPREADING_A_ROW:
        spread *= theirs.take(theirs.spelling(*names.split()), int) or 1
    if theirs.has("batch_size"):  # the rows of a step on each GPU
        theirs.needless("micro_batch_size", "Headrace sizes and pads micro-batches itself.")
    factors = ("batch_size",) if theirs.has("batch_size") else ("micro_batch_size", "gradient_accumulation_steps")
    training.carry_batch(draft, factors, spread)


def _trackers(draft: Draft) -> None:
    theirs = draft.theirs
    switches = {"wandb": ("use_wandb", "wandb_project"), "mlflow": ("use_mlflow", "mlflow_experiment_name")}
    on = [name for name, (flag, project) in switches.items() if theirs.take(flag, bool) or theirs.has(project)]
    if on and theirs.values.get("wandb_mode") == "disabled":
        on = [name for name in on if name != "wandb"]
    if on:
        draft.set("report.to", on, ", ".join(theirs.spelling(*switches[name]) for name in on))
        draft.carry("wandb_project mlflow_experiment_name", str)
        draft.carry("wandb_name mlflow_run_name", str)
    names = ("wandb_project", "mlflow_experiment_name", "wandb_name", "mlflow_run_name")
    unused = [name for name in names if name not in map(draft.origins.get, ("report.project", "report.name"))]
    theirs.needless(" ".join(unused), "All trackers share one project and name." if on else "No tracker is on.")
