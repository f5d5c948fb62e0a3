"""Translates a recipe with the code for its tool."""

from pathlib import Path

from framework.errors import HeadraceError, require
from framework.importing import axolotl, llamafactory, trl
from framework.importing.draft import Draft
from framework.importing.keys import Keys
from framework.importing.reading import AXOLOTL, LLAMA_FACTORY, TITLES, TRL, read_keys, tool_of

_DEFAULTS = {AXOLOTL: axolotl.DEFAULTS, LLAMA_FACTORY: llamafactory.DEFAULTS, TRL: trl.DEFAULTS}


def convert(
    file: Path, gpus: int | None = None, objective: str | None = None, dataset_info: Path | None = None
) -> Draft:
    """Returns our settings for another tool's recipe, with a remark on each key that is not carried over.

    `gpus` is how many their run had. `objective` names a TRL recipe's trainer, and `dataset_info` is LLaMA-Factory's.
    """
    values = read_keys(file)
    tool = tool_of(values)
    if tool is None:
        raise HeadraceError(
            f"{file} is no recipe for Axolotl, LLaMA-Factory or TRL, since it has no base_model or model_name_or_path"
        )
    title = TITLES[tool]
    require(tool == TRL or not objective, f"--objective is for TRL's recipes, and {file} is for {title}")
    require(
        tool == LLAMA_FACTORY or not dataset_info, f"--dataset-info is for LLaMA-Factory, and {file} is for {title}"
    )
    draft = Draft(Keys(values), title, _DEFAULTS[tool], gpus, objective)
    try:
        if tool == LLAMA_FACTORY:
            llamafactory.translate(draft, dataset_info)
        else:
            (axolotl if tool == AXOLOTL else trl).translate(draft)
        require("model.path" in draft.settings, "The recipe names no model")
    except HeadraceError as error:
        raise HeadraceError(f"Cannot import {file}: {error}") from error
    if draft.has_adapters and "model.add_tokens" in draft.settings:
        reason = "Their rows train beside the adapters, even those of a token that the model has already."
        draft.theirs.differs("model.add_tokens", reason)
    draft.theirs.finish()
    return draft
