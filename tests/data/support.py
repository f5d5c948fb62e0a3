"""Small tokenizers and templates, and short ways to a corpus."""

import itertools
import json

import tokenizers

from framework.data.config import DataConfig
from framework.data.corpus import open_corpus
from framework.model.hf.vocabulary.tokenizer import byte_tokenizer

EOS, BOS, STOP = 256, 257, 259

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}CALL {{ call.name }}{% endfor %}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Only the last turn keeps its reasoning, and it has a block for that even if there is none.
REASONING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.content.split('</think>')[0].replace('<think>', '') if '</think>' in m.content }}</think>"
    "{% endif %}{{ m.content.split('</think>')[-1] }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOOLS = (
    "{% for tool in tools or [] %}TOOLS {{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.tool_call_id + ' ' if m.role == 'tool' }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.id }} {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|stop|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)


def tokenizer_with(template=None):
    """It adds a BOS of its own accord, and pads with its EOS."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "pad_token": tokenizer.eos_token})
    tokenizer.add_tokens(["<|start|>", "<|stop|>"], special_tokens=True)
    processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.backend_tokenizer.post_processor = processor
    tokenizer.chat_template = template
    return tokenizer


def read(tmp_path, records, tokenizer=None, seq_len=500, **settings):
    return corpus_of(write(tmp_path, records), tokenizer, seq_len, **settings).train


def write(tmp_path, records):
    path = tmp_path / ("a.txt" if isinstance(records, str) else "a.jsonl")
    path.write_text(records if isinstance(records, str) else "\n".join(map(json.dumps, records)))
    return path


def corpus_of(name, tokenizer=None, seq_len=500, vocabulary=300, kind="text", **settings):
    return open_corpus(DataConfig(str(name), **settings), lambda: tokenizer, vocabulary, seq_len, kind)


def shown(row, tokenizer):
    """The row's text, with its targets between « and »."""
    runs = itertools.groupby(zip(*row, strict=True), lambda pair: pair[1] != -100)
    return "".join(
        ("«{}»" if learned else "{}").format(tokenizer.decode([id for id, _ in run])) for learned, run in runs
    )


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
