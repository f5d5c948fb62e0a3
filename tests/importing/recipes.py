"""A small recipe for each tool, and ways to import them with changes."""

import json
from pathlib import Path

import yaml

from framework.importing.convert import convert

AXOLOTL = {"base_model": "mill/base", "datasets": [{"path": "a.jsonl", "type": "chat_template"}], "learning_rate": 1e-4}
LLAMA_FACTORY = {"model_name_or_path": "mill/base", "dataset": "weirs", "bf16": True}
TRL = {"model_name_or_path": "mill/base", "dataset_name": "mill/weirs"}
CATALOGUE = {
    "weirs": {"file_name": "weirs.json"},
    "sluices": {
        "hf_hub_url": "mill/sluices",
        "subset": "en",
        "columns": {"prompt": "question", "response": "answer", "query": None, "system": "rules"},
    },
    "chats": {
        "file_name": "chats.json",
        "formatting": "sharegpt",
        "columns": {"messages": "turns", "kto_tag": "liked", "tools": "tools"},
        "tags": {"role_tag": "role", "content_tag": "text", "user_tag": "customer", "assistant_tag": "assistant"},
        "num_samples": 50,
    },
    "photos": {"file_name": "photos/rows.json", "formatting": "sharegpt", "columns": {"images": "shots"}},
    "pages": {"file_name": "pages.jsonl", "columns": {"prompt": "body"}},
    "elsewhere": {"ms_hub_url": "mill/elsewhere"},
}


def save(recipe, changes=""):
    """Writes theirs.yaml and data/dataset_info.json in the working directory. `changes` is YAML in flow style."""
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps(CATALOGUE))
    Path("theirs.yaml").write_text(yaml.safe_dump(recipe | yaml.safe_load(f"{{{changes}}}")))
    return Path("theirs.yaml")


def imported(recipe, changes="", gpus=1, **options):
    return convert(save(recipe, changes), gpus, **options)


def flagged(draft):
    """The keys that the user is told to check."""
    return {remark.key for remark in draft.theirs.remarks if remark.matters}
