import json

import pytest

from framework.errors import HeadraceError
from tests.data.support import CHATML, EOS, STOP, TOOLS, chat, corpus_of, shown, tokenizer_with, write

PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
BARE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}" + PROMPT
# It knows no system role, and needs the others to alternate.
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles') }}"
    "{% endif %}<|start|>{{ m.role }}\n{{ m.content }}<|stop|>{% endfor %}" + PROMPT
)
# Arguments are text, a turn has calls or words, and the tools come before the last request.
MOVING = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m == (messages | selectattr('role', 'eq', 'user') | list)[-1] %}T:{{ tools[0].function.name }}"
    "{% endif %}U:{{ m.content }}{% elif m.role == 'tool' %}R:{{ m.content }}{% elif m.tool_calls %}"
    "{% for c in m.tool_calls %}C:{{ c.function.name + c.function.arguments }}{% endfor %}<|stop|>"
    "{% else %}A:{{ m.content }}<|stop|>{% endif %}{% endfor %}"
)
SYSTEM = {"role": "system", "content": "S"}
TOOL = {"name": "f", "parameters": {"type": "object"}}
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "1?"},
        {"from": "function_call", "value": '[{"name": "f", "arguments": {"é": 1}}, {"name": "f", "arguments": "{}"}]'},
        {"from": "observation", "value": "x"},
        {"from": "observation", "value": "y"},
        {"from": "gpt", "value": "a"},
    ],
    "tools": json.dumps([TOOL]),
}
OPENAI = {
    "messages": [
        *chat("1?"),
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [
                {"id": f"call0000{at}", "type": "function", "function": {"name": "f", "arguments": arguments}}
                for at, arguments in ((1, '{"é": 1}'), (2, {}))
            ],
        },
        {"role": "tool", "tool_call_id": "call00001", "content": "x"},
        {"role": "tool", "tool_call_id": "call00002", "content": [{"type": "text", "text": "y"}]},
        {"role": "assistant", "content": "a"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def rows(tmp_path, records, template=BARE, **settings):
    tokenizer = tokenizer_with(template)
    return [shown(row, tokenizer) for row in corpus_of(write(tmp_path, records), tokenizer, 2000, **settings).train]


def turns(*pairs):
    return "".join(
        f"<|start|>{role}\n" + (f"«{text}<|stop|>»" if role == "assistant" else f"{text}<|stop|>")
        for role, text in pairs
    )


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [SYSTEM, *chat("1?", "a", "2?\nb", "42")], "prompt": "unused", "text": "unused"},
        {"Messages": [{"Role": "User", "Content": "1?"}, *chat("", "a", "2?\nb", "42")[1:]], "system": "S"},
        {"messages": [SYSTEM, *chat("1?", "a", [{"type": "text", "text": "2?"}, {"type": "text", "text": "b"}], "42")]},
        {
            "conversations": [
                {"from": who, "value": text}
                for who, text in zip(["human", "gpt"] * 2, ["1?", "a", "2?\nb", "42"], strict=True)
            ],
            "system": "S",
            "tools": "[]",
        },
        {"instruction": "2?", "input": "b", "output": 42, "system": "S", "history": [["1?", "a"]], "text": "unused"},
        {"instruction": "2?\nb", "input": float("nan"), "output": "42", "system": "S", "history": '[["1?", "a"]]'},
        {"prompt": [SYSTEM, *chat("1?")], "completion": chat("", "a", "2?\nb", "42")[1:]},
    ],
)
def test_every_shape_gives_the_same_chat(tmp_path, record, warnings_logged):
    expected = turns(("system", "S"), ("user", "1?"), ("assistant", "a"), ("user", "2?\nb"), ("assistant", "42"))
    assert rows(tmp_path, [record]) == [expected]
    assert warnings_logged() == []


def test_a_prompt_is_never_learned_and_is_a_turn_only_for_a_chat_model(tmp_path):
    pair = {"prompt": "1?", "completion": "a"}
    assert rows(tmp_path, [pair]) == [turns(("user", "1?"), ("assistant", "a"))]
    assert rows(tmp_path, [pair], None) == ["<s>1?«a<|end of text|>»"]
    (row,) = rows(tmp_path, [{"prompt": chat("1?", "a", "2?"), "completion": "b"}])
    assert row.count("«") == 1 and row.endswith("«b<|stop|>»")
    with pytest.raises(HeadraceError, match=r"no chat template.*data\.chat_template=plain"):
        rows(tmp_path, [{"instruction": "1?", "output": "a"}], None)


def test_named_columns_choose_the_shape(tmp_path):
    record = {"Question": "1?", "output": "a", "instruction": "b", "prompt": "c"}
    columns = {"prompt": "question", "completion": "output"}
    assert rows(tmp_path, [record], columns=columns) == [turns(("user", "1?"), ("assistant", "a"))]
    assert rows(tmp_path, [record], columns={"text": "output"}) == ["«<s>a<|end of text|>»"]
    with pytest.raises(HeadraceError, match=r"data\.columns\.system is 'sytem', but no row"):
        rows(tmp_path, [record], columns=columns | {"system": "sytem"})


def test_empty_rows_are_dropped_and_counted_but_token_rows_keep_their_place(tmp_path, warnings_logged):
    records = [
        {"text": "a"},
        {"text": " "},
        {"prompt": "a", "completion": None},
        {},
        {"input_ids": []},
        {"input_ids": [1, 2]},
    ]
    train = corpus_of(write(tmp_path, records), tokenizer_with()).train
    assert (train.lengths.tolist(), train.learned.tolist()) == ([3, 0, 2], [True, False, True])
    dropped, without = warnings_logged()
    assert "3 of 6 rows were dropped" in dropped and "a.jsonl, line 2" in dropped
    assert "1 of 6 rows have no token" in without and "a.jsonl, line 5" in without


def test_a_template_that_knows_tools_gets_them(tmp_path, warnings_logged):
    calls = 'call00001 f{"é": 1}call00002 f{}'
    expected = "TOOLS f" + turns(
        ("user", "1?"), ("assistant", calls), ("tool", "call00001 x"), ("tool", "call00002 y"), ("assistant", "a")
    )
    assert rows(tmp_path, [SHAREGPT, OPENAI], TOOLS) == [expected] * 2
    assert warnings_logged() == []


def test_calls_are_found_although_the_template_moves_the_tools(tmp_path):
    record = {"messages": [*chat("0?", "z"), *OPENAI["messages"], *chat("2?", "b")], "tools": [TOOL]}
    expected = 'U:0?«A:z<|stop|>»U:1?«C:f{"é": 1}C:f{}<|stop|>»R:xR:y«A:a<|stop|>»T:fU:2?«A:b<|stop|>»'
    (row,) = rows(tmp_path, [record], MOVING)
    assert row.replace("A:«", "«A:") == expected


@pytest.mark.parametrize("template", [BARE, STRICT])
def test_other_templates_get_tools_as_text_with_one_warning(tmp_path, template, warnings_logged):
    tools = f"You can call these tools:\n<tools>\n{json.dumps(OPENAI['tools'][0])}\n</tools>"
    calls = (
        '<tool_call>\n{"name": "f", "arguments": {"é": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    )
    results = "<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>"
    opening = [("system", tools), ("user", "1?")] if template == BARE else [("user", f"{tools}\n\n1?")]
    expected = turns(*opening, ("assistant", calls), ("user", results), ("assistant", "a"))
    assert rows(tmp_path, [SHAREGPT, OPENAI], template) == [expected] * 2
    (warning,) = warnings_logged()
    assert "2 of 2 rows use tools" in warning and "as text" in warning


@pytest.mark.parametrize(
    ("messages", "said", "request_"),
    [
        ([SYSTEM, *chat("1?", "a")], "have a system message", "S\n\n1?"),
        ([SYSTEM | {"role": "developer"}, *chat("1?", "a")], "have a system message", "S\n\n1?"),
        ([*chat("1?"), {"role": "assistant", "content": "a", "reasoning_content": "hm"}], "have reasoning", "1?"),
        (chat("1<|stop|>?", "a"), "end-of-turn token inside a message", "1<|stop|>?"),
    ],
)
def test_what_a_template_cannot_keep_is_reported(tmp_path, messages, said, request_, warnings_logged):
    assert rows(tmp_path, [{"messages": messages}], STRICT) == [turns(("user", request_), ("assistant", "a"))]
    (warning,) = warnings_logged()
    assert said in warning


def test_stop_tokens_are_those_that_end_learned_replies(tmp_path):
    def stops(record, template, seq_len=100):
        return corpus_of(write(tmp_path, [record]), tokenizer_with(template), seq_len).stop_tokens

    assert stops({"messages": chat("1?", "a")}, CHATML) == (STOP,)
    assert stops({"messages": chat("1?", "a" * 100)}, CHATML) == ()
    assert stops({"prompt": "1?", "completion": "a"}, None) == (EOS,)
    assert stops({"text": "a"}, CHATML) == ()
