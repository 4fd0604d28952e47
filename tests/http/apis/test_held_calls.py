"""Grammars over calls, in every format, against a model that tries to break them."""

import json

import pytest

from support.scripted import CAPABLE, scripted_server
from support.servers import CHAT, chat

PARAMETERS = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
STRICT = [
    {"type": "function", "function": {"name": "lamp", "parameters": PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "note", "parameters": {"not": {"type": "null"}}}},
]
LOOSE = [{"type": "function", "function": {"name": "lamp", "parameters": PARAMETERS}}]
SHAPE = {
    "type": "json_schema",
    "json_schema": {"schema": {"properties": {"name": {"type": "string"}}, "type": "object"}},
}
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
CALLS = {  # each format's text before an answer's content, and a call with room for its name and arguments
    "hermes": ("", '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'),
    "qwen3_coder": ("", "<tool_call>\n<function=%s>\n%s\n</function>\n</tool_call>"),
    "mistral": ("", "[TOOL_CALLS]%s[CALL_ID]abcdefghi[ARGS]%s"),
    "gemma4": ("", "<|tool_call>call:%s%s<tool_call|>"),
    "llama3_json": ("", '{"name": "%s", "parameters": %s}'),
    "lfm2": ("", "<|tool_call_start|>[%s(**%s)]<|tool_call_end|>"),  # markers that are not single tokens
    "pythonic": ("", "[%s(**%s)]"),
    "openai": (
        f"{ANALYSIS}<|channel|>final<|message|>",
        f"{ANALYSIS}<|channel|>commentary to=functions.%s <|constrain|>json<|message|>%s",
    ),
}


@pytest.mark.parametrize("parser", CALLS)
@pytest.mark.slow
async def test_auto_holds_a_strict_call_to_its_schema_and_allows_a_call_beside_a_response_format(parser):
    async def answer(script, **body):
        server.script = script
        message = await chat(server, **body)
        calls = [(name, json.loads(arguments)) for name, arguments in message["calls"]]
        assert message["finish_reason"] == ("tool_calls" if calls else "stop")
        return message["content"], calls

    lead, call = CALLS[parser]
    wrong = call % ("lamp", '{"on": "yes"}')
    async with scripted_server("", http={"tool_call_parser": parser}) as server:
        assert await answer(wrong, tools=LOOSE) == ("", [("lamp", {"on": "yes"})])
        assert await answer(wrong, tools=STRICT) == ("", [("lamp", {"on": True})])
        assert await answer(call % ("note", '{"x": 1}'), tools=STRICT) == ("", [("note", {"x": 1})])
        assert await answer(f"{lead}No need <to call.", tools=STRICT) == ("No need <to call.", [])

        shaped = {"tools": LOOSE, "response_format": SHAPE}
        assert await answer(call % ("lamp", '{"on": false}'), **shaped) == ("", [("lamp", {"on": False})])
        assert await answer(f"{lead}Prose.", **shaped) == ('{"name": ""}', [])
        quoting = '{"name": "lamps"}'
        assert await answer(lead + quoting, **shaped) == (quoting, [])
        assert await answer(wrong, tools=LOOSE, tool_choice="required", parallel_tool_calls=False) in [
            ("", [("lamp", {"on": on})]) for on in (True, False)
        ]
        assert await answer(lead + '{"name": 1', response_format=SHAPE) == ('{"name": ""}', [])


@pytest.mark.parametrize("parser", ["hermes", "mistral"])
async def test_text_and_reasoning_may_come_before_a_strict_call(parser):
    script = "<think>hm</think>Sure. " + CALLS[parser][1] % ("lamp", '{"on": false}') * 2
    async with scripted_server(script, http={"tool_call_parser": parser}) as server:
        message = await chat(server, tools=STRICT)
    calls = [["lamp", '{"on": false}']] * 2
    assert message == {"reasoning": "hm", "content": "Sure. ", "calls": calls, "finish_reason": "tool_calls"}


async def test_a_refusal_names_the_tool_and_the_keyword_or_the_format_at_fault():
    named = {"type": "function", "function": {"name": "note"}}
    bad_shape = {"type": "json_schema", "json_schema": {"schema": {"contains": {"const": 1}}}}
    quoting = {"type": "json_schema", "json_schema": {"schema": {"type": "name of the tool"}}}
    bad_tool = {"type": "function", "function": STRICT[1]["function"] | {"strict": True}}
    async with scripted_server("") as server:
        for body, param, words in [
            ({"tools": STRICT, "tool_choice": "required"}, "tools", ["'note'", '"not"']),
            ({"tools": STRICT, "tool_choice": named}, "tools", ["'note'", '"not"']),
            ({"tools": LOOSE, "response_format": bad_shape}, "response_format", ['"contains"']),
            ({"tools": LOOSE, "response_format": quoting}, "response_format", ["name of the tool"]),
            ({"tools": [bad_tool], "response_format": SHAPE}, "tools", ["'note'", '"not"']),
        ]:
            error = (await server.client.post("/v1/chat/completions", json=CHAT | body)).json()["error"]
            assert error["param"] == param and all(word in error["message"] for word in words), error


async def test_auto_is_refused_where_the_template_asks_for_a_format_that_is_not_read():
    async with scripted_server("", CAPABLE.replace("tool_call>", "invoke>")) as server:
        response = await server.client.post("/v1/chat/completions", json=CHAT | {"tools": LOOSE})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "tool_choice")
    assert "--tool-call-parser" in error["message"]
