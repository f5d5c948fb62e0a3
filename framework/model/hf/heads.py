"""Tells a language model's checkpoint from that of a classifier, a reward model or another head on the same blocks."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import transformers

from framework.errors import HeadraceError, require
from framework.model.hf.classifier import is_classifier, names_classifier

# Parts of class names, in transformers and in models that bring their own code.
_LANGUAGE_MODEL = re.compile("CausalLM|LMHead|ConditionalGeneration")
_OTHER_HEAD = re.compile("Classif|Reward|Regression|Ranking|Retrieval|QuestionAnswering|MultipleChoice|MaskedLM")


def names_language_model(model: Any) -> bool:
    """Whether the config says that the checkpoint was saved from a model that generates text."""
    saved_as = model.config.architectures or ()
    own = None if is_classifier(model) else type(model).__name__
    return any(name == own or _LANGUAGE_MODEL.search(name) for name in saved_as)


def refuse_other_head(model: Any) -> None:
    """Refuses a checkpoint whose config names a class with another head.

    With tied embeddings, such a checkpoint would load without a fault.
    """
    if is_classifier(model) and names_classifier(model.config.architectures):
        return
    others = [name for name in model.config.architectures or () if _OTHER_HEAD.search(name)]
    require(not others or names_language_model(model), other_head(model, f"was saved from a {', '.join(others)}"))


@contextlib.contextmanager
def explaining_encoders(config: Any, as_classifier: bool) -> Iterator[None]:
    """Says what works for an encoder such as BERT, if the model that is built inside the `with` is refused."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder = is_masked and not any(getattr(config, key, False) for key in ("is_decoder", "is_encoder_decoder"))
    try:
        yield
    except (HeadraceError, ValueError) as error:
        if not is_encoder:
            raise
        has_decoder = not as_classifier and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        raise HeadraceError(
            f"A {config.model_type} model is an encoder: its tokens attend to later ones, and the command line trains "
            "only decoders. To classify with it, give its AutoModelForSequenceClassification to the Python Trainer "
            "(docs/models.md, Encoders). Or use objective=classify with a decoder, such as HuggingFaceTB/SmolLM2-135M."
            + " To make a decoder of it, set model.config.is_decoder=true."
            * has_decoder
        ) from error


def other_head(model: Any, sign: str) -> str:
    """Returns the message that refuses such a checkpoint. `sign` says how it was recognised."""
    if is_classifier(model):
        return (
            f"The checkpoint {sign}, and a new score head would replace that head. Give model.path a language model, "
            f'or a checkpoint whose config.json has "architectures": ["{type(model).__name__}"].'
        )
    refusal = (
        f"The checkpoint {sign}, so it is a classifier, a reward model or the like. Training it on next tokens would "
        "lose that head. Give objective=classify or objective=reward, or else give model.path the language model that "
        "it was made from."
    )
    # Only with tied embeddings does such a checkpoint have an output layer to train.
    if not getattr(model.config, "tie_word_embeddings", False):
        return refusal
    return f'{refusal} Or, to train it as one, set "architectures" to ["{type(model).__name__}"] in its config.json.'
