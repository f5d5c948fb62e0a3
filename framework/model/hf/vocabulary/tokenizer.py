"""Finds the model's tokenizer."""

from typing import Any

import tokenizers
import transformers

from framework.errors import HeadraceError, first_line, require
from framework.model.config import BYTES, ModelConfig
from framework.model.hf.source import find_file

_SIGNS = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
# What tools read beside tokenizer.json, or in its place.
_OTHER_FILES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.json",
)
# In an export's tokenizer_config.json, this maps its `eos_token` to the one that the data was read with.
REPLACED_EOS = "replaced_eos"


class Tokenizer:
    """A function that returns the job's tokenizer, or refuses if there is none.

    It loads on first use, since rows of token ids need no tokenizer and a preset's would need the network.
    """

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._name = config.tokenizer or config.path or BYTES
        self._loaded: Any = None

    def __call__(self) -> Any:
        tokenizer = self.if_any()
        require(tokenizer is not None, f"The data is text, but {self._name} has no tokenizer. Give model.tokenizer.")
        return tokenizer

    def for_export(self) -> Any:
        """Returns the tokenizer to export: None if the model has none, or if it is a preset's that was not needed."""
        if self._config.tokenizer:
            return self()
        return self._loaded if self._config.uses_shape else self.if_any()

    def if_any(self) -> Any:
        """Returns the tokenizer, or None if the model has none."""
        if self._loaded is None:
            name, trusted = self._name, self._config.trust_remote_code
            revision = self._config.revision if name == self._config.path else None
            self._loaded = byte_tokenizer() if name == BYTES else pretrained_tokenizer(name, trusted, revision)
        return self._loaded


def has_tokenizer(name: str, revision: str | None = None) -> bool:
    """Whether a folder or hub repository has a tokenizer's files."""
    return any(find_file(name, sign, revision) for sign in _SIGNS)


def pretrained_tokenizer(name: str, trust_remote_code: bool = False, revision: str | None = None) -> Any:
    """Loads the tokenizer of a folder or hub repository. Returns None if it has none."""
    if not has_tokenizer(name, revision):  # transformers would make up an empty one
        return None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=trust_remote_code, revision=revision
        )
        # Held in memory, so that an export does not depend on a folder that may be gone by then.
        names = {*_OTHER_FILES, *tokenizer.vocab_files_names.values()} - {"tokenizer.json", "tokenizer_config.json"}
        files = {file_name: find_file(name, file_name, revision) for file_name in sorted(names)}
        tokenizer.source_files = {file_name: file.read_bytes() for file_name, file in files.items() if file}
        _restore_eos(tokenizer)
        return tokenizer
    except Exception as error:  # the tokenizers library raises bare exceptions
        raise HeadraceError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from error


def source_files(tokenizer: Any) -> dict[str, bytes]:
    """Returns the contents of the files that lay beside the tokenizer's tokenizer.json, by name."""
    return getattr(tokenizer, "source_files", {})


def replace_eos_on_export(tokenizer: Any, token: str) -> None:
    """Sets the `eos_token` that the exported files will have. The tokenizer keeps its own, for reading the data."""
    tokenizer.init_kwargs.pop(REPLACED_EOS, None)
    if token != tokenizer.eos_token:
        tokenizer.init_kwargs[REPLACED_EOS] = {token: tokenizer.eos_token}


def _restore_eos(tokenizer: Any) -> None:
    """Gives an export's tokenizer its first EOS back, so that texts end as they did for the model it came from."""
    replaced = tokenizer.init_kwargs.pop(REPLACED_EOS, {})
    exported = tokenizer.eos_token
    if exported in replaced:  # unless the user has chosen another since
        tokenizer.eos_token = replaced[exported]
        replace_eos_on_export(tokenizer, exported)


def byte_tokenizer() -> Any:
    """Builds a tokenizer with a token for each byte of UTF-8, and one for the end of a text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end of text|>")
