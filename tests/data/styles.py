"""Small chat templates in the styles of well-known models. Each also states its own targets.

They write `{{ L }}` and `{{ R }}` around what the model must generate. Both are undefined, and so empty, when Headrace
renders a chat. `expected` sets them, and so knows the targets without any of the code that is under test.
"""

import re
from typing import NamedTuple

from tests.data.support import tokenizer_with

EOS = "<|end of text|>"


class Style(NamedTuple):
    template: str
    stop_tokens: set[str]  # of a data set that has both words and calls


def _each(body, prompt, before=""):
    """`l` and `r` are the marks of the message `m`, which a weight of 0 turns off."""
    marks = "{% set l, r = (L, R) if L and m.weight != 0 else ('', '') %}"
    last_request = (
        "{% set seen = namespace(request=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set seen.request = loop.index %}{% endif %}{% endfor %}"
    )
    loop = "{% for m in messages %}" + marks + body + "{% endfor %}"
    return last_request + before + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


CALL = "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
CALLS = "{% for c in m.tool_calls or [] %}" + CALL + "{% endfor %}"
# Reasoning comes from its field, or from the content's own block.
SPLIT = (
    "{% set why = m.reasoning_content or (m.content.split('</think>')[0].split('<think>')[-1] "
    "if '</think>' in m.content else '') %}{% set words = m.content.split('</think>')[-1] | trim %}"
)
OTHERS = "{% if m.role != 'assistant' %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% else %}"
HEADER = "<|start|>assistant\n"
WORDS_AND_CALLS = "{{ words }}" + CALLS + "<|stop|>{{ r }}\n{% endif %}"


def _thinking(prompt, block):
    """Only replies after the last request keep their reasoning."""
    reply = "{% if loop.index > seen.request %}" + block + "{% else %}{{ l }}{% endif %}"
    return Style(_each(OTHERS + SPLIT + HEADER + reply + WORDS_AND_CALLS, HEADER + prompt), {"<|stop|>"})


STYLES = {
    "chatml": Style(
        _each(OTHERS + HEADER + "{{ l }}{{ m.content }}" + CALLS + "<|stop|>{{ r }}\n{% endif %}", HEADER), {"<|stop|>"}
    ),
    "qwen3": _thinking("", "{{ l }}<think>{{ why | trim }}</think>"),
    "qwen3.5 thinking": _thinking("<think>", "<think>{{ l }}{{ why | trim }}</think>"),
    "qwen3.5 not thinking": _thinking(
        "<think>{{ '</think>' if not enable_thinking }}",
        "<think>{% if why %}{{ l }}{{ why | trim }}</think>{% else %}</think>{{ l }}{% endif %}",
    ),
    # A call has an end of its own, and no words. Only the first is rendered, and results are escaped.
    "llama3": Style(
        _each(
            "<|start|>{{ m.role }}<|body|>{% if m.tool_calls %}{% set c = m.tool_calls[0] %}{{ l }}"
            + CALL
            + "<|wait|>{{ r }}{% elif m.role == 'assistant' %}{{ l }}{{ m.content | trim }}<|stop|>{{ r }}"
            "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}<|stop|>{% endif %}",
            "<|start|>assistant<|body|>",
        ),
        {"<|stop|>", "<|wait|>"},
    ),
    # There is no header, and the system message moves to the last request.
    "mistral": Style(
        _each(
            "{% if m.role == 'user' %}[INST]{{ messages[0].content + ' ' if loop.index == seen.request and "
            "messages[0].role == 'system' }}{{ m.content }}[/INST]{% elif m.role == 'tool' %}[OUT]{{ m.content }}[/OUT]"
            "{% elif m.role == 'assistant' %}{{ l }}{% if m.tool_calls %}"
            + CALLS
            + "{% else %} {{ m.content }}{% endif %}{{ eos_token }}{{ r }}{% endif %}",
            "",
        ),
        {EOS},
    ),
    # The prompt opens a reasoning block that no reply is rendered with, and a reply after a result has no header.
    "deepseek": Style(
        _each(
            "{% if m.role == 'assistant' %}{{ '<|model|>' if loop.previtem.role != 'tool' }}"
            + SPLIT
            + "{{ l }}{{ words }}"
            + CALLS
            + "{{ eos_token }}{{ r }}{% elif m.role == 'tool' %}<|result|>{{ m.content }}<|done|>"
            "{% else %}<|{{ m.role }}|>{{ m.content }}{% endif %}",
            "{{ '<|model|><think>' if messages[-1].role != 'tool' }}",
        ),
        {EOS},
    ),
    # Results stand inside the model's turn, before the words that came with the call.
    "gemma4": Style(
        _each(
            "{% if m.role in ('system', 'user') %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|stop|>\n"
            "{% elif m.role == 'assistant' %}{{ '<|start|>model\n' if loop.previtem.role != 'tool' }}{{ l }}"
            "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
            + CALLS
            + "{% if m.tool_calls %}<|result|>{{ r }}{% set go = namespace(on=true) %}"
            "{% for t in messages[loop.index:] %}{% if go.on and t.role == 'tool' %}"
            "{{ '<|result|>' if not loop.first }}"
            "{{ m.tool_calls[loop.index0].function.name }}={{ t.content }}<|done|>"
            "{% else %}{% set go.on = false %}{% endif %}{% endfor %}"
            "{% if not loop.last %}{{ l }}{{ m.content | trim }}{{ r }}{% endif %}"
            "{% else %}{{ m.content | trim }}<|stop|>{{ r }}\n{% endif %}{% endif %}",
            "{{ '<|start|>model\n' if messages[-1].role != 'tool' }}",
        ),
        {"<|stop|>", "<|result|>"},
    ),
    # The next role's mark ends a turn, so the last one has no end until one is added.
    "glm4": Style(
        _each(
            "{% if m.role == 'assistant' %}<|model|>"
            + SPLIT
            + "{{ l }}<think>{{ why | trim }}</think>{{ '\n' + words if words }}"
            + CALLS
            + "{{ ('<|result|>' if m.tool_calls else '<|user|>') + r if loop.last and r }}{% else %}"
            "{{ '<|result|>' if m.role == 'tool' else '<|' + m.role + '|>' }}"
            "{{ R if not loop.first and loop.previtem.role == 'assistant' and loop.previtem.weight != 0 }}"
            "{{ m.content }}{% endif %}",
            "<|model|>",
        ),
        {"<|user|>", "<|result|>"},
    ),
    # <|done|> closes reasoning, and in the history it stands where the model wrote <|stop|>.
    "gpt-oss": Style(
        _each(
            "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|body|>{{ m.content }}<|done|>{% else %}"
            "<|start|>assistant{{ l }}{% if m.reasoning_content and loop.index > seen.request %}"
            " analysis<|body|>{{ m.reasoning_content }}<|done|><|start|>assistant{% endif %}"
            "{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}"
            " to={{ c.name }}<|body|>{{ c.arguments | tojson }}<|wait|>"
            "{% else %} final<|body|>{{ m.content }}{{ '<|stop|>' if loop.last or l else '<|done|>' }}{% endif %}"
            "{{ r }}{% endif %}",
            "<|start|>assistant",
        ),
        {"<|stop|>", "<|wait|>"},
    ),
    # A block closes before the turn does.
    "command": Style(
        _each(
            OTHERS + HEADER + "{{ l }}<|body|>{{ m.content }}<|done|>" + CALLS + "<|stop|>{{ r }}\n{% endif %}", HEADER
        ),
        {"<|stop|>"},
    ),
    # It reads only lists of parts, and renders a string as nothing.
    "smolvlm": Style(
        _each(
            "{{ m.role }}:{{ l if m.role == 'assistant' }} {% for part in m.content %}{{ part.text }}{% endfor %}"
            + CALLS
            + "<|stop|>{{ r if m.role == 'assistant' }}\n",
            "assistant:",
        ),
        {"<|stop|>"},
    ),
}


def tokenizer_of(style):
    template = STYLES[style].template if style in STYLES else style
    tokenizer = tokenizer_with(template)
    marks = ["<|body|>", "<|wait|>", "<|done|>", "<|model|>", "<|user|>", "<|system|>", "<|result|>"]
    tokenizer.add_tokens([*marks, "<think>", "</think>", "<call>", "</call>"], special_tokens=True)
    return tokenizer


def expected(style, tokenizer, messages):
    """The chat's text, with its targets between « and »."""
    if style == "smolvlm":
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    text = tokenizer.apply_chat_template(messages, tokenize=False, L="«", R="»")
    return re.sub("«»|»«", "", text.replace("»«", ""))
