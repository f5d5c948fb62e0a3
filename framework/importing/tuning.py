"""Translates adapters, quantization and objectives, which the tools take from peft, bitsandbytes and TRL."""

import re

from framework.errors import require
from framework.importing.draft import Draft
from framework.importing.vocabulary import TERMS
from framework.objectives.config import OBJECTIVES

ALL_LINEAR = "all-linear"
_NOT_LINEAR = ("embed_tokens", "lm_head")
_DPO_LOSSES = ("sigmoid", "ipo", "hinge")


def require_objective(key: str, value: str, known: dict[str, str]) -> str:
    """Returns our objective for their name of one. With any other, there is nothing to import."""
    require(value in known, f"{key} is {value}, which Headrace does not train. It can import: {', '.join(known)}")
    return known[value]


def carry_objective(draft: Draft, name: str, origin: str, keys: str) -> None:
    """Chooses the objective, and copies those of their `keys` that it reads. Of two for one of ours, the last wins."""
    if name != "sft":
        draft.set("objective.name", name, origin)
    for key in keys.split():
        ours = str(TERMS[key].ours)
        if ours == "objective.sft_weight" and name in ("orpo", "kto"):
            draft.theirs.lost(key, f"objective={name} adds no further cross-entropy.")
        elif ours.removeprefix("objective.") not in OBJECTIVES[name][1]:
            draft.theirs.needless(key, f"objective={name} has no such setting.")
        elif draft.theirs.has(key) or ours not in draft.settings:
            draft.carry(key, str if ours == "objective.reference" else float)


def carry_dpo_loss(draft: Draft, key: str, weights_key: str = "loss_weights") -> None:
    """Translates DPO's loss, or TRL's list of weighted losses."""
    theirs = draft.theirs
    names = theirs.names(key) or ["sigmoid"]
    weights = dict(zip(names, theirs.list_of(weights_key, float) or [1.0] * len(names), strict=False))
    if "sft" in weights:
        draft.set("objective.sft_weight", weights.pop("sft"), f"{key}: sft")
    loss = next((name for name in weights if name in _DPO_LOSSES), "sigmoid")
    if loss != "sigmoid":
        draft.set("objective.loss", loss, key)
        if draft.settings.pop("objective.label_smoothing", None):
            theirs.differs("Label smoothing", "It needs the sigmoid loss, so it is left out.")
    if weights != {loss: 1}:
        theirs.differs(key, f"DPO has one loss here, of {', '.join(_DPO_LOSSES)}. This recipe has {loss}, unweighted.")


def carry_lora(draft: Draft, rank_key: str, targets_key: str, targets: list[str]) -> None:
    """Translates the adapters' keys. `targets` are those of `targets_key`, or none for peft's default."""
    theirs = draft.theirs
    draft.carry("lora_dropout", float)
    if "lora.adapter" in draft.settings:
        shape = "lora_alpha use_dora peft_use_dora use_rslora peft_use_rslora lora_modules_to_save additional_target"
        theirs.needless(f"{rank_key} {targets_key} {shape}", "The adapter that training goes on from sets it.")
        return
    draft.carry(rank_key, int)
    require("lora.rank" in draft.settings, f"The recipe trains adapters, but has no {rank_key}")
    draft.carry("lora_alpha", float)
    _targets(draft, targets_key, targets)
    draft.carry("lora_modules_to_save additional_target", list)
    draft.carry("use_dora peft_use_dora", bool)
    draft.carry("use_rslora peft_use_rslora", bool)
    if theirs.names("lora_target_parameters"):
        draft.set("lora.experts", True, "lora_target_parameters")
        draft.set("lora.dropout", 0.0, "adapters on experts take no dropout")
        theirs.differs("lora_target_parameters", "All fused experts get adapters, whichever it names.")


def leave_out_lora(draft: Draft) -> None:
    """Accounts for the adapters' keys in a recipe that trains none."""
    keys = [name for name, term in TERMS.items() if (term.ours or "").startswith("lora.") and name != "finetuning_type"]
    draft.theirs.needless(" ".join(keys), "The recipe trains no adapters.")


def leave_out_dropout(draft: Draft) -> None:
    """Turns the adapters' dropout off, as TRL's trainers do for every objective but SFT."""
    if draft.settings.get("lora.dropout"):
        draft.set("lora.dropout", 0.0, f"{draft.title} turns dropout off for this objective, whatever lora_dropout is")


def carry_quantization(draft: Draft, key: str, bits: int | None, form: str = "nf4") -> None:
    """Translates loading the base in so many bits."""
    if bits == 4 and draft.has_adapters:
        draft.set("model.quantize", "nf4", key)
        if form != "nf4":
            draft.theirs.differs(key, f"The base is packed as NF4, and not as {form}.")
    elif bits:
        remedy = "With LoRA, model.quantize=fp8 packs it in 8 bits, and nf4 in 4."
        draft.theirs.differs(key, f"The base is not quantized. {remedy}")


def _targets(draft: Draft, key: str, targets: list[str]) -> None:
    theirs = draft.theirs
    if not targets:
        draft.set("lora.targets", ["q_proj", "v_proj"], "peft's default for Llama, Qwen, Mistral and Gemma")
        theirs.differs(key, "With none given, peft chooses by the model's type. Check lora.targets for yours.")
        return
    if not all(re.fullmatch(r"[\w.-]+", target) for target in targets):
        theirs.differs(key, "lora.targets takes names and shell patterns, so every linear layer gets an adapter.")
        targets = [ALL_LINEAR]
    if left_out := [target for target in targets if target.rpartition(".")[2] in _NOT_LINEAR]:
        theirs.differs(key, f"No adapter goes on {' or '.join(left_out)}. lora.train can train that in full.")
    kept = [target for target in targets if target not in left_out]
    draft.set("lora.targets", [ALL_LINEAR] if ALL_LINEAR in kept or not kept else kept, draft.origin(key))
