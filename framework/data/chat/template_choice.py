"""Gives a tokenizer the chat template that `data.chat_template` names."""

import os
from typing import Any

from framework.data.chat.template import ChatTemplate
from framework.data.reading.files import read_text
from framework.data.sequences import opening_of
from framework.errors import HeadraceError, first_line, require
from framework.model.hf.vocabulary.tokenizer import pretrained_tokenizer

PLAIN = "plain"
MAX_TEMPLATE_CHARACTERS = 1 << 20

# A heading ends its line, so that a prompt's last token is the same with a reply after it as without.
_PLAIN = """\
{%- for message in messages -%}
    {{- '### ' + message['role'] | capitalize + ':\\n' + message['content'] -}}
    {{- (eos_token if message['role'] == 'assistant' else '') + '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '### Assistant:\\n' -}}
{%- endif -%}
"""
_FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt", ".json")


def set_template(tokenizer: Any, name: str) -> None:
    """Sets the tokenizer's chat template, and checks that it renders. An export then saves it with the tokenizer.

    `name` is `plain`, a Jinja file, or a model whose template to take.
    """
    tokenizer.chat_template = _template(tokenizer, name)
    try:
        text = ChatTemplate(tokenizer).render([{"role": "user", "content": "Qmessage"}])
    except HeadraceError as error:
        cause = first_line(error.__cause__ or error)
        raise HeadraceError(f"data.chat_template: {name} cannot render a chat: {cause}") from error
    require("Qmessage" in text, f"data.chat_template: {name} is not a Jinja template that renders `messages`")


def _template(tokenizer: Any, name: str) -> Any:
    if name == PLAIN:
        require(
            tokenizer.eos_token, "data.chat_template=plain ends replies with an EOS token, but the tokenizer has none"
        )
        opening = tokenizer.convert_ids_to_tokens(opening_of(tokenizer))
        return ("{{- bos_token -}}\n" if opening and opening == [tokenizer.bos_token] else "") + _PLAIN
    if _is_file(name):
        require(not name.lower().endswith(".json"), f"data.chat_template is {name}. Name its folder, or a Jinja file.")
        text = ""
        for chunk in read_text(name):
            text += chunk
            require(len(text) <= MAX_TEMPLATE_CHARACTERS, f"{name} is past {MAX_TEMPLATE_CHARACTERS:,} characters")
        return text
    return lender_of(name).chat_template


def _is_file(name: str) -> bool:
    return os.path.isfile(name) or name.lower().endswith(_FILE_SUFFIXES)


def lender_of(name: str) -> Any:
    """Loads the tokenizer of the model that `data.chat_template` names. Returns None if it names no model."""
    if name == PLAIN or _is_file(name):
        return None
    try:
        lender = pretrained_tokenizer(name)
    except HeadraceError as error:
        raise HeadraceError(f"data.chat_template must be a Jinja file, a model or `{PLAIN}`. {error}") from error
    require(lender is not None and lender.chat_template, f"data.chat_template is {name}, which has no chat template")
    return lender
