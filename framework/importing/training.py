"""Translates what all three tools take from transformers' `TrainingArguments`."""

import math

from framework.errors import require
from framework.importing.draft import Draft

# transformers' defaults, which a tool's own replace.
DEFAULTS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "seed": 42,
    "logging_steps": 500,
    "save_strategy": "steps",
    "eval_strategy": "no",
}
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit", "adamw")
_ADAMW_8BIT = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_CURVES = {
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
}
_TRACKERS = ("wandb", "mlflow")


def carry_training(draft: Draft) -> None:
    """Translates the run's length, optimizer, schedule, precision, evaluations and checkpoints, after its data."""
    _length(draft)
    _optimizer(draft)
    _schedule(draft)
    _precision(draft)
    _evaluations(draft)
    _checkpoints(draft)
    draft.carry("seed", int)
    draft.carry("output_dir", str)
    if draft.theirs.values.get("torch_compile") is True:
        draft.carry("torch_compile", bool)
    else:
        draft.theirs.needless("torch_compile", "Headrace compiles on a GPU, unless train.compile=false.")
    draft.theirs.needless("data_seed", "train.seed seeds the shuffle too.")


def carry_batch(draft: Draft, factors: tuple[str, ...], gpus_in_a_replica: int = 1) -> None:
    """Multiplies their keys `factors` and the number of GPUs into the rows of a step."""
    if draft.gpus is None:
        reason = (
            "The recipe does not say, so one is assumed. For more, import it with --gpus N: the batch grows with it."
        )
        draft.theirs.differs("The number of GPUs", reason)
    require(
        (draft.gpus or gpus_in_a_replica) % gpus_in_a_replica == 0,
        f"--gpus is {draft.gpus}, but the recipe spreads each row over {gpus_in_a_replica} GPUs",
    )
    replicas = (draft.gpus or gpus_in_a_replica) // gpus_in_a_replica
    counts = {name: draft.take(name, int) for name in factors}
    terms = [*(f"{name} {count}" for name, count in counts.items()), f"{replicas} GPU{'s' * (replicas > 1)}"]
    draft.set("train.batch_size", math.prod(counts.values()) * replicas, " x ".join(terms))


def carry_trackers(draft: Draft) -> None:
    """Translates `report_to` and `run_name`."""
    names = draft.theirs.names("report_to")
    if trackers := [name for name in _TRACKERS if name in names]:
        draft.set("report.to", trackers, "report_to")
        draft.carry("run_name", str)
    else:
        draft.theirs.needless("run_name", "No tracker is on.")
    if not trackers or set(names) - {*_TRACKERS, "tensorboard"}:
        draft.theirs.needless("report_to", "TensorBoard is always written, and report.to takes wandb and mlflow.")


def _length(draft: Draft) -> None:
    if draft.theirs.take("max_steps", int, -1) > 0:
        draft.carry("max_steps", int)
        draft.theirs.needless("num_train_epochs num_epochs", "max_steps takes its place.")
    else:
        draft.carry("num_epochs" if "num_epochs" in draft.defaults else "num_train_epochs", float)
        draft.theirs.needless("max_steps", "Empty, or off.")


def _optimizer(draft: Draft) -> None:
    theirs = draft.theirs
    key = theirs.spelling("optim", "optimizer")
    name = theirs.take(key, str, "adamw")
    if name == "muon" or theirs.take("use_muon", bool):
        draft.set("optimizer.name", "muon", key if name == "muon" else "use_muon")
    elif name in _ADAMW_8BIT:
        draft.set("optimizer.moments", "8bit", f"{key}: {name}")
    elif name not in _ADAMW:
        theirs.differs(key, f"There is no {name}, so AdamW runs. It may need another learning rate.")
    draft.carry("learning_rate", float)
    draft.carry("weight_decay", float)
    draft.carry("adam_epsilon", float)
    if theirs.has("adam_beta1") or theirs.has("adam_beta2"):
        betas = [theirs.take("adam_beta1", float, 0.9), theirs.take("adam_beta2", float, 0.999)]
        draft.set("optimizer.betas", betas, "adam_beta1, adam_beta2")
    limit = draft.take("max_grad_norm", float)
    draft.set("train.clip_norm", limit if limit > 0 else None, draft.origin("max_grad_norm"))


def _schedule(draft: Draft) -> None:
    theirs = draft.theirs
    key = "lr_scheduler" if "lr_scheduler" in draft.defaults else "lr_scheduler_type"
    name = draft.take(key, str)
    if name not in _CURVES:
        theirs.differs(key, f"There is no {name} schedule, so the rate follows a cosine.")
    draft.set("lr_schedule.name", _CURVES.get(name, "cosine"), draft.origin(key))
    if name == "constant":
        theirs.needless("warmup_steps warmup_ratio", "Their constant schedule has no warm-up.")
    else:
        _warmup(draft)
    if name == "cosine":
        draft.carry("cosine_min_lr_ratio", float)
    options = theirs.within("lr_scheduler_kwargs")
    if name.endswith("_with_min_lr"):
        if (least := options.take("min_lr", float)) and (peak := draft.settings.get("optimizer.lr")):
            draft.set("lr_schedule.final_ratio", round(least / peak, 12), "min_lr / learning_rate")
        elif options.has("min_lr_rate"):
            draft.set("lr_schedule.final_ratio", options.take("min_lr_rate", float), "min_lr_rate")


def _warmup(draft: Draft) -> None:
    theirs = draft.theirs
    steps = theirs.take("warmup_steps", float)
    if steps is None or (steps == 0 and theirs.has("warmup_ratio")):
        draft.carry("warmup_ratio", float)
        return
    theirs.needless("warmup_ratio", "warmup_steps takes its place.")
    if 0 < steps < 1:  # transformers reads that as a share
        draft.set("lr_schedule.warmup_ratio", steps, "warmup_steps")
    else:
        draft.carry("warmup_steps", int)


def _precision(draft: Draft) -> None:
    theirs = draft.theirs
    fp16 = [name for name in ("fp16", "float16") if theirs.take(name, object)]
    is_bf16 = any(draft.take(name, object) for name in ("bf16", "bfloat16", "pure_bf16"))
    if theirs.take("fp8", bool):
        draft.set("train.precision", "fp8", "fp8")
    elif theirs.take("float32", bool) or not (is_bf16 or fp16):
        draft.set("train.precision", "fp32", "neither bf16 nor fp16 is on")
    elif fp16 and not any(theirs.values.get(name) for name in ("bf16", "bfloat16")):
        draft.set("train.precision", "fp16", fp16[0])
    theirs.lost("pure_bf16", "Headrace keeps fp32 master weights. optimizer.weights=stochastic keeps only bf16 ones.")
    theirs.needless("dtype torch_dtype", "Headrace computes in train.precision, over fp32 master weights.")


def _evaluations(draft: Draft) -> None:
    theirs = draft.theirs
    patience = "early_stopping_patience early_stopping_steps"
    if not draft.settings.keys() & {"data.eval", "data.eval_fraction"}:
        keys = f"eval_strategy evaluation_strategy eval_steps evals_per_epoch eval_on_start {patience}"
        theirs.needless(keys, "There is no validation data.")
        theirs.lost("load_best_model_at_end", "There is no validation data, so the last weights are exported.")
        return
    strategy = theirs.spelling("eval_strategy", "evaluation_strategy")
    _every(draft, "train.eval_every", strategy, "eval_steps", "evals_per_epoch")
    if draft.take(strategy, str) == "steps" and "train.eval_every" not in draft.settings:
        _every(draft, "train.eval_every", strategy, "logging_steps", "evals_per_epoch")
    draft.carry("eval_on_start", bool)
    if "train.eval_every" in draft.settings:
        draft.carry("load_best_model_at_end", bool)
        draft.carry(patience, int)
    else:
        theirs.lost(f"load_best_model_at_end {patience}", "It needs evaluations during the run: set train.eval_every.")
    if theirs.values.get("metric_for_best_model") in ("loss", "eval_loss"):
        theirs.needless("metric_for_best_model", "The best checkpoint is the one with the lowest evaluation loss.")


def _checkpoints(draft: Draft) -> None:
    _every(draft, "checkpoint.every", "save_strategy", "save_steps", "saves_per_epoch")
    if draft.theirs.take("save_total_limit", int, 0) > 0:  # to them, 0 means all
        draft.carry("save_total_limit", int)
    else:
        draft.theirs.needless("save_total_limit", "checkpoint.keep says how many checkpoints to keep.")


def _every(draft: Draft, ours: str, strategy_key: str, steps_key: str, per_epoch_key: str) -> None:
    """Translates how often to evaluate or to save. A number of steps below 1 is a share of the run."""
    theirs = draft.theirs
    strategy, steps = draft.take(strategy_key, str), draft.take(steps_key, float)
    if strategy not in ("steps", "epoch", None):
        theirs.needless(f"{steps_key} {per_epoch_key}", f"{strategy_key} does not go by steps.")
        theirs.needless(strategy_key, f"It goes by neither steps nor epochs, so {ours} is not set.")
    elif (times := theirs.take(per_epoch_key, float, 0)) > 0:
        draft.set(ours, _epochs(1 / times), per_epoch_key)
        theirs.needless(steps_key, f"{per_epoch_key} takes its place.")
    elif strategy == "epoch":
        draft.set(ours, "epoch", strategy_key)
        theirs.needless(steps_key, f"{strategy_key} does not go by steps.")
    elif steps and 0 < steps < 1:
        total = draft.settings.get("train.steps")
        every = math.ceil(steps * total) if total else _epochs(steps * draft.settings["train.epochs"])
        draft.set(ours, every, f"{steps_key}, a share of the run")
    elif steps:
        draft.set(ours, draft.take(steps_key, int), draft.origin(steps_key))


def _epochs(count: float) -> str:
    return "epoch" if count == 1 else f"{count:.6f}".rstrip("0").rstrip(".") + "epoch"
