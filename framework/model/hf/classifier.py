"""transformers' sequence classifiers: a language model's blocks, with a `score` head in place of its output layer.

A reward model is such a classifier with one label.
"""

import re
from collections.abc import Sequence
from typing import Any

import transformers
from torch import nn

from framework.errors import require

HEAD = "score"
REWARD_LABELS = ("LABEL_0",)  # transformers' own name for a single output

_CLASS = "ForSequenceClassification"


def is_classifier(model: Any) -> bool:
    return type(model).__name__.endswith(_CLASS)


def names_classifier(architectures: Sequence[str] | None) -> bool:
    """Whether a config's `architectures` say that its checkpoint was saved from a sequence classifier."""
    return any(name.endswith(_CLASS) for name in architectures or ())


def head_names(model: Any) -> list[str]:
    """Returns the names of the score head's parameters. A language model has none."""
    if not is_classifier(model):
        return []
    return [name for name, _ in model.get_submodule(HEAD).named_parameters(prefix=HEAD)]


def new_head_names(model: Any) -> list[str]:
    """Returns those of `head_names` that the model's checkpoint does not have, so that they are drawn."""
    return head_names(model) if getattr(model, "_has_new_head", False) else []  # noted by `open_model`


def labels_of(config: Any) -> list[str]:
    """Returns the names of a classifier's outputs, in order."""
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def classifier_class(config: Any) -> Any:
    """Returns the auto class that builds the config's classifier, and refuses a family that has none."""
    auto_class = transformers.AutoModelForSequenceClassification
    brings_own = auto_class.__name__ in (getattr(config, "auto_map", None) or {})
    require(
        brings_own or type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        f"transformers has no sequence classifier for {config.model_type} models, so nothing could load the export. "
        "Choose a model of another family, such as llama, qwen3 or gemma3.",
    )
    return auto_class


def require_score_head(model: Any) -> None:
    """Refuses a classifier that does not score a sequence by a linear map of its last token, such as an encoder's."""
    require(
        is_classifier(model) and isinstance(getattr(model, HEAD, None), nn.Linear),
        f"{type(model).__name__} has no `{HEAD}` head on the last token, as the classifiers of decoders have. "
        "Choose a model of another family, such as llama, qwen3 or gemma3.",
    )


def set_labels(config: Any, labels: Sequence[str], keeps_head: bool) -> None:
    """Gives the config these labels. A head that is kept must have them already, and their order stays its own."""
    if keeps_head:
        _require_same_labels(labels_of(config), labels)
    else:
        config.id2label = dict(enumerate(labels))
    config.label2id = {name: index for index, name in enumerate(labels_of(config))}
    # By this, pipelines and servers choose between the raw score and a softmax.
    config.problem_type = "regression" if len(labels) == 1 else "single_label_classification"


def settings_for_base(model: Any) -> dict[str, Any]:
    """Returns the arguments with which `from_pretrained` makes this classifier of the model that it began as."""
    config, text = model.config, model.config.get_text_config()
    padding = {"pad_token_id": text.pad_token_id}
    labels = {key: getattr(config, key) for key in ("id2label", "label2id", "problem_type")}
    return labels | (padding if text is config else {"text_config": padding})


def _require_same_labels(own: Sequence[str], wanted: Sequence[str]) -> None:
    # Classes that are only numbered mean the head's outputs in order, whatever it calls them.
    numbered = all(re.fullmatch(f"(LABEL_)?{index}", name) for index, name in enumerate(wanted))
    require(
        sorted(own) == sorted(wanted) or (numbered and len(own) == len(wanted)),
        f"The checkpoint's head gives {_described(own)}, but this job needs {_described(wanted)}. To go on with that "
        "head, the labels must be the same. For a new head, give model.path a language model.",
    )


def _described(labels: Sequence[str]) -> str:
    if len(labels) == 1:
        return "one score"
    return f"{len(labels)} classes ({', '.join(labels[:8])}{', ...' if len(labels) > 8 else ''})"
