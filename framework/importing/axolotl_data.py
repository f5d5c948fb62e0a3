"""Translates Axolotl's `datasets`, whose `type` says how rows become prompts and replies."""

import os

from framework.importing import sources
from framework.importing.draft import Draft
from framework.importing.keys import Keys
from framework.importing.sources import MESSAGE_FIELDS, ROLES, Source

_CHATS = ("chat_template", "sharegpt", "bradley_terry")
# Types such as chatml.intel, in which the first part is a template, and the second says where the prompt is.
_FIXED_TEMPLATES = ("chatml", "llama3", "zephyr")
_PROMPT_FIELDS = {"intel": "question", "icr": "input", "prompt_pairs": "prompt", "ultra": "prompt"}
_FIELDS_OF_A_CUSTOM_TYPE = {
    "sft": ("system", "instruction", "input", "output"),
    "kto": ("system", "prompt", "completion", "label"),
}
_FIELDS_OF_A_PAIR = ("system", "prompt", "chosen", "rejected")
_FORMATS = "format no_input_format system_prompt system_format prompt_format chosen_format rejected_format"
_AS_A_CHAT = "Rows go through the chat template, and not through Axolotl's own wording. `headrace data` shows them."


def carry_data(draft: Draft, objective: str) -> None:
    """Sets the `data` section."""
    theirs = draft.theirs
    key = theirs.spelling("datasets", "pretraining_dataset")
    entries, tests = theirs.each(key), theirs.each("test_datasets")
    train = [source for entry in entries for source in _sources(draft, entry, objective, None)]
    validation = [source for entry in tests for source in _sources(draft, entry, objective, "test")]
    sources.set_sources(draft, "data.eval", validation, "test_datasets")
    sources.set_data(draft, train, key, theirs, "val_set_size")
    if key == "pretraining_dataset":
        theirs.differs(key, "The data is read whole before training, and not streamed. data.max_rows limits it.")
    _template(draft, theirs)
    has_only_instructions = all(_kind(entry).startswith("alpaca") for entry in entries)
    if has_only_instructions and not (draft.template or theirs.has("chat_template")):
        draft.set("data.chat_template", "plain", "in place of Alpaca's prompt. Remove it to use the tokenizer's own")
    draft.carry("sequence_len", int)
    draft.carry("sample_packing", bool)
    if theirs.take("excess_length_strategy", str) != "truncate":
        theirs.differs("excess_length_strategy", "Rows past data.seq_len are cut. By default, Axolotl drops them.")
    theirs.needless("shuffle_merged_datasets shuffle_before_merging_datasets", "Each epoch shuffles all rows.")


def _kind(entry: Keys) -> str:
    kind = entry.values.get("type")
    return kind if isinstance(kind, str) else ""


def _sources(draft: Draft, entry: Keys, objective: str, usual_split: str | None) -> list[Source]:
    found = sources.sources_at(entry, "path", "name", entry.take("split", str, usual_split))
    sources.subsample(entry, found)
    entry.needless("ds_type preprocess_shards", "A file's format is detected.")
    entry.lost("shards shards_idx skip", "All rows are read. A split such as train[:25%] takes a part.")
    entry.lost("revision", "The newest revision is read.")
    entry.lost("trust_remote_code", "A data set's own code never runs.")
    _template(draft, entry)
    return sources.with_columns(found, _columns(entry, objective))


def _columns(entry: Keys, objective: str) -> dict[str, str | None]:
    """Returns the data's names for the usual fields."""
    if isinstance(entry.values.get("type"), dict):
        custom = entry.within("type")
        custom.lost(f"{_FORMATS} completion_format", _AS_A_CHAT)
        fields = _FIELDS_OF_A_CUSTOM_TYPE.get(objective, _FIELDS_OF_A_PAIR)
        return {field: custom.take(f"field_{field}", str) for field in fields}
    kind = entry.take("type", str, "")
    family, _, variant = kind.partition(".")
    if family in _CHATS:
        return _chat_columns(entry)
    if kind in ("completion", "pretrain") or entry.has("text_column"):
        entry.differs("type", "A text that is longer than data.seq_len is cut, where Axolotl makes several rows of it.")
        return {"text": entry.take(entry.spelling("field", "text_column"), str)}
    if family in _FIXED_TEMPLATES and variant in _PROMPT_FIELDS:
        entry.differs("type", _AS_A_CHAT)
        return {"prompt": _PROMPT_FIELDS[variant]}
    if kind == "alpaca":
        entry.differs("type", _AS_A_CHAT)
    elif kind:  # with none, the rows are token ids
        entry.differs("type", f"{kind} is not known, so rows are read by their fields' names. See `headrace data`.")
    return {}


def _chat_columns(entry: Keys) -> dict[str, str | None]:
    mappings, roles = entry.within("message_property_mappings"), entry.within("roles")
    for field, known in MESSAGE_FIELDS.items():
        for owner, key in ((mappings, field), (entry, f"message_field_{field}")):
            sources.check_names(owner, key, owner.names(key), known)
    for role, names in ROLES.items():
        sources.check_names(roles, role, roles.names(role), names)
    if set(entry.names("roles_to_train")) - set(ROLES["assistant"]):
        entry.differs("roles_to_train", "Only the assistant's turns are learned.")
    for key in ("train_on_eos", "train_on_eot"):
        if entry.take(key, str, "turn") != "turn":
            entry.differs(key, "The token that ends each reply is learned, and no other turn's.")
    return {field: entry.take(f"field_{field}", str) for field in ("messages", "tools", "chosen", "rejected")}


def _template(draft: Draft, owner: Keys) -> None:
    """Translates the chat template of the recipe, or of one data set. Here, all data has one template."""
    earlier = draft.template, draft.settings.get("data.chat_template")
    if text := owner.take("chat_template_jinja", str):
        owner.take("chat_template", str)
        if os.path.isfile(text) or text.endswith(".jinja"):
            draft.template = None
            draft.set("data.chat_template", text, "chat_template_jinja")
        else:
            draft.template = text
    else:
        sources.carry_named_template(draft, owner, "chat_template")
    if any(earlier) and earlier != (draft.template, draft.settings.get("data.chat_template")):
        owner.differs("chat_template", "All data has one chat template, so this replaces that of an earlier data set.")
