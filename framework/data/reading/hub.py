"""Opens a data set of the Hugging Face hub, through the optional `datasets`."""

import logging
import re
from typing import Any

from framework.errors import HeadraceError, first_line, require, require_extra

log = logging.getLogger(__name__)

HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")  # owner/name:subset:split

_HELD_OUT = ("validation", "valid", "val", "eval", "dev", "test")


def identity_of(dataset: Any) -> list[str]:
    """Lists a data set's cached files, whose paths hold its revision."""
    return [file["filename"] for file in dataset.cache_files]


def with_parts(name: str, subset: str | None, split: str | None) -> str:
    """Returns a data set's name with a subset and a split that were given apart from it."""
    path, own_subset, own_split = [*name.split(":"), "", ""][:3]
    require(not (subset and own_subset), f"{name} names a subset already, so leave out subset: {subset}")
    require(not (split and own_split), f"{name} names a split already, so leave out split: {split}")
    if not (subset or split):
        return name
    whole = f"{path}:{subset or own_subset}:{split or own_split}".rstrip(":")
    require(
        HUB_NAME.fullmatch(whole),
        f"{whole} does not name one subset and one split. To join splits, list each as a source of its own.",
    )
    return whole


def open_split(name: str, held_out: bool) -> Any:
    """Loads the split that `name` gives. By default that is `train`, or for `held_out` one such as `validation`."""
    match = HUB_NAME.fullmatch(name)
    assert match is not None
    path, subset, split = match.groups()
    require_extra("hub", f"There is no file or folder {name}. If it is a hub data set, that")
    import datasets

    try:
        # Since version 4, datasets runs no loading script.
        splits = datasets.load_dataset(path, subset or None, keep_in_memory=False)
    except Exception as error:  # the hub's client, the file readers and datasets each have their own
        raise HeadraceError(
            f"There is no file or folder {name}, and the hub did not give it: {first_line(error)} "
            "(a data set is named as owner/name:subset:split, of which the last two are optional)"
        ) from error
    usual = [each for each in (_HELD_OUT if held_out else ("train",)) if each in splits]
    if not split and usual:
        split = usual[0]
    elif not split and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        raise HeadraceError(f"{path} has the splits {', '.join(splits)}. Name one, as in {path}:{subset or ''}:SPLIT.")
    log.info("%s: the split %s, from the hub", name, split)
    return splits[split]
