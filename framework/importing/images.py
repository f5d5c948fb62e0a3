"""Translates LLaMA-Factory's keys for models that read images."""

import os
from typing import Any

from framework.importing.draft import Draft
from framework.importing.vocabulary import TERMS

_FROZEN = ("freeze_vision_tower", "freeze_multi_modal_projector")  # both are on by default


def carry_images(draft: Draft, dataset_dir: str, sources: list[dict[str, Any]]) -> None:
    """Says where the images of these sources are, and which of the parts that read them train."""
    theirs = draft.theirs
    if not sources:
        names = " ".join([*_FROZEN, "media_dir", "image_max_pixels", "image_min_pixels"])
        theirs.needless(names, "No data set has a column of images.")
        return
    folder = theirs.take("media_dir", str, dataset_dir)
    if any(os.path.normpath(os.path.dirname(source["path"])) != os.path.normpath(folder) for source in sources):
        draft.set("data.image_folder", folder, draft.origin("media_dir"))
    theirs.differs("image_max_pixels", f"LLaMA-Factory scales images down first. {TERMS['image_*'].note}")
    tower, projector = (not theirs.take(name, bool, True) for name in _FROZEN)
    if draft.has_adapters and tower:
        draft.set("lora.vision", True, _FROZEN[0])
        theirs.differs(_FROZEN[0], "The projector gets adapters too.")
    elif draft.has_adapters and projector:
        theirs.differs(_FROZEN[1], "The projector stays frozen. model.train_vision=projector trains it in full.")
    elif tower or projector:
        draft.set("model.train_vision", "all" if tower else "projector", _FROZEN[0] if tower else _FROZEN[1])
        if not projector:
            theirs.differs(_FROZEN[1], "The projector trains with the tower, unless train.freeze names it.")
