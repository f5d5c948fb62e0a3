"""Builds the entries of `data.train` and `data.eval`, and chooses the chat template."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from framework.errors import require
from framework.importing.draft import Draft
from framework.importing.keys import Keys

Source = dict[str, Any]  # with the keys of an entry of `data.train`

# The names by which the data reader knows each role.
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
MESSAGE_FIELDS = {"role": ("role", "from"), "content": ("content", "value")}
ON_ANOTHER_EOS = (
    "Replies end as the chat template ends them, and texts with the tokenizer's own EOS. If the template writes this "
    "token and the tokenizer lacks it, put it in model.add_tokens."
)
_LOADERS = ("json", "csv", "parquet", "arrow", "text")  # a path that only tells `datasets` the files' format
_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".gz")
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\\n' ~ turn.content ~ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def sources_at(entry: Keys, path_key: str, subset_key: str, split: str | None) -> list[Source]:
    """Translates the arguments of `datasets.load_dataset`. Each of its `data_files` is a source."""
    path = entry.take(path_key, str)
    require(path, f"{entry.prefix}{path_key} is missing")
    require("://" not in path, f"{entry.prefix}{path_key} is a URL. Download the data, and give its path.")
    name, bracket, bounds = (split or "").partition("[")
    part = {"split": bracket + bounds} if bracket else {}
    if entry.has("data_files") and (path in _LOADERS or os.path.isdir(path)):
        files = entry.take("data_files", object)
        files = files.get(name or "train") if isinstance(files, dict) else files
        require(files, f"{entry.prefix}data_files has no files for the split {name or 'train'}")
        return [{"path": file, **part} for file in Keys({"data_files": files}, entry.prefix).names("data_files")]
    entry.lost("data_files data_dir", "A data set is read whole. Download these files, and name them in its place.")
    if not is_local(path):
        return [_given(path=path, subset=entry.take(subset_key, str), split=split)]
    if name and os.path.isdir(path):
        entry.differs(path_key, f"All the files in the folder are read, and not only those of the split {name}.")
    return [{"path": path, **part}]


def is_local(path: str) -> bool:
    """Tells a file or a folder, which need not be on this machine, from a data set on the hub."""
    return os.path.exists(path) or path.startswith(("/", ".", "~")) or path.lower().endswith(_SUFFIXES)


def with_columns(sources: list[Source], columns: Mapping[str, str | None]) -> list[Source]:
    """Gives the sources those of these names for the usual fields that are not the usual ones."""
    renamed = {field: name for field, name in columns.items() if name not in (None, field)}
    return [source | _given(columns=renamed) for source in sources]


def subsample(entry: Keys, sources: list[Source]) -> None:
    """Translates a `weight` that is the share of a data set's own rows to use, as a slice."""
    share = entry.take("weight", float, 1)
    if share == 1:
        return
    if 0 < share < 1 and all(_slice(source, f"[:{share * 100:g}%]") for source in sources):
        entry.differs("weight", "That share is taken from the start of the data set, and not at random.")
    else:
        entry.differs("weight", "It is left out. Give the source a slice, max_rows, or its share in data.weights.")


def set_sources(draft: Draft, key: str, sources: list[Source], origin: str) -> None:
    """Sets `data.train` or `data.eval`, in the shortest form."""
    require(sources or key == "data.eval", f"The recipe names no training data: it has no {origin}")
    entries = [source if source.keys() > {"path"} else source["path"] for source in sources]
    if entries:
        draft.set(key, entries[0] if len(entries) == 1 and isinstance(entries[0], str) else entries, origin)


def set_data(draft: Draft, sources: list[Source], origin: str, owner: Keys, held_out_key: str) -> None:
    """Sets `data.train`, and holds out the share or the number of rows that a key of `owner` gives."""
    size = owner.take(held_out_key, float, 0)
    if size and "data.eval" in draft.settings:
        owner.needless(held_out_key, "The recipe has validation data of its own.")
    elif size >= 1 and sources:
        held_out, count = dict(sources[-1]), owner.take(held_out_key, int)
        if _slice(held_out, f"[-{count}:]") and _slice(sources[-1], f"[:-{count}]"):
            held_out.pop("weight", None)
            set_sources(draft, "data.eval", [held_out], held_out_key)
            owner.differs(held_out_key, "The rows that are held out are the last ones of the last source.")
        else:
            owner.differs(held_out_key, "No rows are held out. Give their share in data.eval_fraction.")
    elif size:
        draft.set("data.eval_fraction", size, held_out_key)
    set_sources(draft, "data.train", sources, origin)


def carry_named_template(draft: Draft, owner: Keys, key: str) -> None:
    """Translates the name of one of their built-in chat templates."""
    name = owner.take(key, str, "tokenizer_default")
    if name == "chatml":
        draft.template = _CHATML
        add_tokens(draft, _CHATML_TOKENS, "ChatML's marks")
    elif name != "tokenizer_default":
        owner.differs(
            key,
            f"Chats take the tokenizer's own template, and not {draft.title}'s {name}. `headrace data` shows the "
            "result. For a base model with none, name its instruct model in data.chat_template.",
        )


def add_tokens(draft: Draft, tokens: Sequence[str], origin: str) -> None:
    """Adds those of the tokens to `model.add_tokens` that it lacks."""
    earlier, key = draft.settings.get("model.add_tokens", []), "model.add_tokens"
    if new := [token for token in dict.fromkeys(tokens) if token not in earlier]:
        draft.set(key, [*earlier, *new], f"{draft.origins[key]}, {origin}" if earlier else origin)


def check_names(owner: Keys, key: str, names: list[str], known: tuple[str, ...]) -> None:
    """Remarks on a name for a role, or for a field of a message, that the data reader does not take in that sense."""
    if set(names) - set(known):
        owner.differs(key, f"Rename this in the data, to one of: {', '.join(known)}.")


def _slice(source: Source, bounds: str) -> bool:
    """Limits a source to a slice, unless it has one. Returns whether it did."""
    split = source.get("split", "" if is_local(str(source["path"])) else "train")
    if "[" not in split:
        source["split"] = split + bounds
    return "[" not in split


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}
