"""Targets are exactly what the model must generate, and all of a row's text is accounted for."""

import itertools
import random

import pytest

from framework.data.encoder import Encoder
from framework.data.reading.columns import Columns
from framework.errors import HeadraceError
from tests.data.styles import CALL, HEADER, OTHERS, STYLES, expected, tokenizer_of
from tests.data.support import CHATML, chat, corpus_of, shown, write

# Twins, escapes, other scripts, markup, and what the markers of passages look like.
FILLERS = ["ok", "ok", 'a "b" \\ c', "d\n\ne", "né 水", "<b>f</b>", "~0^1^", "{g}", "assistant"]
CALLED = {"role": "assistant", "content": "", "tool_calls": [{"name": "gauge", "arguments": {"site": "north"}}]}
RESULT = {"role": "tool", "content": "41"}


def generated_chat(draw):
    """Its messages, and a word from each passage that is in no other."""
    words, numbers = [], itertools.count()

    def word():
        words.append(f"w{next(numbers)}x")
        return words[-1]

    def text():
        if draw.random() < 0.1:
            return ""
        return draw.choice(["", "", " ", "\n"]) + f"{draw.choice(FILLERS)} {word()}" + draw.choice(["", "", "\n"])

    def reply(calls):
        message = {"role": "assistant", "content": "" if calls and draw.random() < 0.6 else text()}
        if (form := draw.random()) < 0.3:
            message["reasoning_content"] = f"{word()} {draw.choice(FILLERS)}"
        elif form < 0.45 and not calls:
            message["content"] = f"<think>{word()}</think>{message['content']}"
        if calls:
            functions = [{"name": word(), "arguments": {"at": [text(), 2], "n": 1}} for _ in range(calls)]
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return message | ({"weight": 0} if draw.random() < 0.15 else {})

    messages = [{"role": "system", "content": word()}] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for calls in draw.choices([1, 2], k=draw.choice([0, 0, 1, 2])):
            messages.append(reply(calls))
            if draw.random() < 0.1:
                return messages, words
            messages += [{"role": "tool", "content": text()} for _ in range(calls)]
        messages.append(reply(0))
    return messages, words


def encode(tokenizer, messages, seq_len=100_000, **fields):
    example = Columns({}).example("here", {"messages": messages, **fields}, 0)
    return Encoder(lambda: tokenizer, 300, seq_len)([example])[0]


def with_labels(row, tokenizer):
    """As `shown`, with each target as the model must generate it."""
    ids = [id if label == -100 else label for id, label in zip(*row, strict=True)]
    return shown((ids, row.labels), tokenizer)


@pytest.mark.parametrize("style", STYLES)
def test_each_passage_is_learned_is_context_or_is_counted_as_dropped(style):
    tokenizer, draw, stop_tokens = tokenizer_of(style), random.Random(0), set()
    encoder = Encoder(lambda: tokenizer, 300, 100_000)
    for _ in range(60):
        messages, words = generated_chat(draw)
        (result,) = encoder([Columns({}).example("here", {"messages": messages}, 0)])
        text = with_labels(result.row, tokenizer)
        assert text == expected(style, tokenizer, messages)
        assert bool(result.losses) == any(word not in text for word in words), text
        assert (result.notes, result.unused, result.mid_turn_tokens) == ([], [], [])
        stop_tokens.update(tokenizer.convert_ids_to_tokens(result.stop_tokens))
    assert stop_tokens == STYLES[style].stop_tokens


def test_the_history_keeps_its_own_end_where_the_model_learns_to_stop():
    tokenizer, messages = tokenizer_of("gpt-oss"), chat("1?", "a", "2?", "b")
    row = encode(tokenizer, messages).row
    assert row.input_ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
    assert tokenizer.decode(row.labels[row.labels != -100]) == " final<|body|>a<|stop|> final<|body|>b<|stop|>"


def test_a_token_that_closes_both_reasoning_and_the_turn_stops_only_data_without_reasoning(tmp_path, warnings_logged):
    tokenizer = tokenizer_of(
        "{% for m in messages %}{% if m.thinking %}<|start|>think\n{{ m.thinking }}<|stop|>{% endif %}"
        "<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}"
    )
    plain = {"messages": chat("1?", "a")}
    thinking = {"messages": [*chat("1?"), {"role": "assistant", "content": "a", "reasoning": "hm"}]}
    assert tokenizer.decode(corpus_of(write(tmp_path, [plain]), tokenizer).stop_tokens) == "<|stop|>"
    corpus = corpus_of(write(tmp_path, [plain, thinking]), tokenizer)
    assert shown(corpus.train[1], tokenizer).endswith("hm<|stop|><|start|>assistant\na<|stop|>»")
    assert corpus.stop_tokens == ()
    (warning,) = warnings_logged()
    assert "1 of 2 rows have a reply that goes on after <|stop|>" in warning


def test_results_that_a_reply_holds_itself_are_context():
    tokenizer = tokenizer_of(
        "{% for m in messages %}<|start|>{{ m.role }}\n{% for c in m.tool_calls or [] %}" + CALL + "{% endfor %}"
        "{{ '<|result|>' if m.tool_calls }}{% for r in m.tool_responses or [] %}{{ r.name }}={{ r.response }}<|done|>"
        "{% endfor %}{{ m.content }}{{ '<|stop|>' if m.content }}{% endfor %}"
        + "{{ '<|start|>assistant\n' if add_generation_prompt }}"
    )
    reply = CALLED | {"content": "High.", "tool_responses": [{"name": "gauge", "response": 41}]}
    assert shown(encode(tokenizer, [*chat("1?"), reply]).row, tokenizer).endswith(
        '\n«<call>gauge {"site": "north"}</call><|result|>»gauge=41<|done|>«High.<|stop|>»'
    )


def test_a_template_that_compares_contents_is_not_misled_by_markers():
    tokenizer = tokenizer_of(
        "{% for m in messages %}" + OTHERS + HEADER + "{{ '!' if m.content == 'yes' }}{{ m.content }}<|stop|>\n"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}" + HEADER + "{% endif %}"
    )
    result = encode(tokenizer, chat("yes", "yes", "yes", "no"))
    assert tokenizer.decode(result.row.labels[result.row.labels != -100]) == "!yes<|stop|>no<|stop|>"
    assert result.losses == []


@pytest.mark.parametrize(
    ("style", "messages", "said"),
    [
        ("deepseek", chat("1?", "<think>a</think>a"), "have reasoning that the chat template leaves out"),
        ("llama3", [*chat("1?"), CALLED | {"content": "Wait."}], "have words beside a tool call"),
        ("llama3", [*chat("1?"), CALLED | {"tool_calls": CALLED["tool_calls"] * 2}], "have a tool call"),
        ("mistral", [*chat("1?", "a"), {"role": "system", "content": "a"}, *chat("2?", "b")], "of the system role"),
        (CHATML.replace("m.content", "m.content[:20]"), chat("1?" * 20, "a"), "of the user role"),
        (CHATML.replace("m.content", "m.content.replace('bad ', '')"), chat("1?", "a bad b"), "of the assistant role"),
    ],
)
def test_what_a_template_leaves_out_is_counted(tmp_path, style, messages, said, warnings_logged):
    (tally,) = corpus_of(write(tmp_path, [{"messages": messages}]), tokenizer_of(style)).tallies
    (warning,) = warnings_logged()
    assert "1 of 1 rows" in warning and said in warning
    assert not tally.is_whole


def test_a_reply_that_is_not_rendered_is_refused():
    tokenizer = tokenizer_of(
        "{% for m in messages %}{% if m.role == 'user' or loop.last %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}" + HEADER + "{% endif %}"
    )
    with pytest.raises(HeadraceError, match="does not render message 2"):
        encode(tokenizer, chat("1?", "a", "2?", "b"))


def test_a_template_of_parts_can_be_given_as_a_file(tmp_path):
    (tmp_path / "parts.jinja").write_text(STYLES["smolvlm"].template)
    tokenizer, path = tokenizer_of("chatml"), write(tmp_path, [{"prompt": "1?", "completion": "a"}])
    corpus = corpus_of(path, tokenizer, chat_template=str(tmp_path / "parts.jinja"))
    assert shown(corpus.train[0], tokenizer) == "user: 1?<|stop|>\nassistant:« a<|stop|>»\n"


@pytest.mark.parametrize(
    "reply",
    [
        {"from": "function_call", "value": '<think>Hm.</think>{"name": "gauge", "arguments": {"site": "north"}}'},
        {
            "from": "function_call",
            "value": '<think>Hm.</think>\n<tool_call>\n{"name": "gauge", "arguments": {"site": "north"}}\n</tool_call>',
        },
        CALLED | {"thinking": "Hm."},
        CALLED | {"reasoning": "Hm.", "tool_calls": [{"name": "gauge", "args": {"site": "north"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "reasoning", "value": "Hm."},
                {"type": "tool_call", "value": '{"name": "gauge", "arguments": {"site": "north"}}'},
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm."},
                {"type": "tool_use", "name": "gauge", "input": {"site": "north"}},
            ],
        },
    ],
)
def test_a_thought_before_a_call_is_learned_with_it_in_every_form(reply):
    tokenizer = tokenizer_of("qwen3")
    row = encode(tokenizer, [*chat([{"type": "text", "value": "1?"}]), reply, RESULT], tools=" ").row
    learned = tokenizer.decode(row.labels[row.labels != -100])
    assert learned == '<think>Hm.</think><call>gauge {"site": "north"}</call><|stop|>'


def test_the_end_of_a_turn_follows_each_rows_options():
    tokenizer = tokenizer_of(
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ '<|done|>' if brief else '<|stop|>' }}\n"
        "{% endfor %}{% if add_generation_prompt %}" + HEADER + "{% endif %}"
    )
    encoder = Encoder(lambda: tokenizer, 300, 100)
    for brief, end in ((False, "<|stop|>"), (True, "<|done|>"), (False, "<|stop|>")):
        row = {"messages": chat("1?", "a", "2?", "b"), "chat_template_kwargs": {"brief": brief}}
        (result,) = encoder([Columns({}).example("here", row, 0)])
        assert tokenizer.decode(result.row.labels[result.row.labels != -100]) == f"a{end}b{end}"
        assert (tokenizer.decode(result.stop_tokens), result.notes) == (end, [])


def test_reasoning_that_only_an_option_shows_is_learned_from_any_field():
    tokenizer = tokenizer_of(
        "{% for m in messages %}<|start|>{{ m.role }}\n"
        "{% if deep and m.thinking %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}<|stop|>\n"
        "{% endfor %}{% if add_generation_prompt %}" + HEADER + "{% endif %}"
    )
    messages = [*chat("1?"), {"role": "assistant", "content": "a", "reasoning_content": "hm"}]
    result = encode(tokenizer, messages, chat_template_kwargs={"deep": True})
    assert shown(result.row, tokenizer).endswith("«<think>hm</think>a<|stop|>»\n") and not result.losses
