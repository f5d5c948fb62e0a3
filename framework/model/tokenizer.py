"""Finds the model's tokenizer."""

from typing import Any

import tokenizers
import transformers

from framework.errors import HeadraceError, first_line, require
from framework.model.config import BYTES, ModelConfig
from framework.model.source import find_file

_SIGNS = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


class Tokenizer:
    """Loads on first use, since rows of token ids need no tokenizer and a preset's would need the network."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._name = config.tokenizer or config.path or BYTES
        self._loaded: Any = None

    def __call__(self) -> Any:
        tokenizer = self._load()
        require(tokenizer is not None, f"The data is text, but {self._name} has no tokenizer. Give model.tokenizer.")
        return tokenizer

    def for_export(self) -> Any:
        """None if the model has none, or if it is a preset's that the data did not need."""
        if self._config.tokenizer:
            return self()
        return self._loaded if self._config.uses_shape else self._load()

    def _load(self) -> Any:
        if self._loaded is None:
            trusted = self._config.trust_remote_code
            self._loaded = byte_tokenizer() if self._name == BYTES else pretrained_tokenizer(self._name, trusted)
        return self._loaded


def pretrained_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """None if the model has none."""
    # For a folder with no tokenizer, transformers would make up an empty one.
    if not any(find_file(name, sign) for sign in _SIGNS):
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises bare exceptions
        raise HeadraceError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from error


def byte_tokenizer() -> Any:
    """A token for each byte of UTF-8, and one for the end of a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end of text|>")
