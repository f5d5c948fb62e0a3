"""Writes a tokenizer's files, for transformers 5 and 4 and for converters such as llama.cpp's."""

import json
from pathlib import Path
from typing import Any

from framework.model.hf.vocabulary.tokenizer import REPLACED_EOS, source_files

_SPECIAL_TOKENS = "special_tokens_map.json"


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Writes what `save_pretrained` does, and the vocabulary files that it drops, such as tokenizer.model.

    A processor, which holds a tokenizer, is written as it writes itself.
    """
    tokenizer.save_pretrained(folder)
    if hasattr(tokenizer, "image_processor"):
        return
    path = folder / "tokenizer_config.json"
    if not path.exists():  # Mistral's own tokenizers have a single file
        return
    for name, content in source_files(tokenizer).items():
        # A processor's own template would hide the one that the model was trained with.
        outdated = name == "chat_template.json" and tokenizer.chat_template
        if not outdated and not (folder / name).exists():
            (folder / name).write_bytes(content)
    settings = json.loads(path.read_bytes())
    _spell_for_version_4(settings, tokenizer)
    for new, old in settings.get(REPLACED_EOS, {}).items():
        settings["eos_token"] = new
        _pin_eos_in_templates(folder, old or "")
    _write_json(settings, path)
    if (folder / _SPECIAL_TOKENS).exists():
        names = [*tokenizer.special_tokens_map, "eos_token", "additional_special_tokens"]
        _write_json({name: settings[name] for name in names if settings.get(name)}, folder / _SPECIAL_TOKENS)


def _spell_for_version_4(settings: dict[str, Any], tokenizer: Any) -> None:
    """Puts settings in the form that both versions read."""
    if settings["tokenizer_class"] == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    # Version 4 takes `extra_special_tokens` for named ones, and fails on a list.
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    # Its processors need the named ones. Given both, 5.17 drops the list, though those tokens stay special.
    if named := settings.get("model_specific_special_tokens"):
        settings["extra_special_tokens"] = named
    # With a tokenizer.model, llama.cpp learns from this table which tokens are marks.
    added = tokenizer.added_tokens_decoder
    settings["added_tokens_decoder"] = {str(index): token.__getstate__() for index, token in added.items()}
    settings["model_input_names"] = list(tokenizer.model_input_names)
    # Version 4's Llama and Gemma tokenizers go by these two, and not by tokenizer.json.
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
    if ids and tokenizer.is_fast:
        settings["add_bos_token"] = bool(is_added[0]) and ids[0] == tokenizer.bos_token_id
        settings["add_eos_token"] = bool(is_added[-1]) and ids[-1] == tokenizer.eos_token_id


def _pin_eos_in_templates(folder: Path, eos: str) -> None:
    """Makes a template that uses `eos_token` render as it did in training, though the tokenizer has another."""
    line = f"{{% set eos_token = {json.dumps(eos, ensure_ascii=False)} %}}\n".encode()
    for path in folder.rglob("*.jinja"):
        template = path.read_bytes()
        if b"eos_token" in template and not template.startswith(line):
            path.write_bytes(line + template)


def _write_json(values: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", "utf-8")
