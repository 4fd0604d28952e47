"""`Engine.chat`, on a model that writes what a script says."""

import json

import pytest
import trio

import creche
from support.scripted import scripted_server
from support.servers import CHAT, chat
from support.simulated import settled

HI = CHAT["messages"]
PARAMETERS = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": PARAMETERS}}]
CALL = '<tool_call>{"name": "lamp", "arguments": {"on": true}}</tool_call>'
SCRIPT = f"<think>It is dark.</think>Sure. {CALL}{CALL}"


def added_up(deltas):
    calls = []
    for call in (call for delta in deltas for call in delta.tool_calls):
        assert bool(call.id) == bool(call.name) == (call.index == len(calls))
        calls += [[call.name, ""]] * bool(call.id)
        calls[call.index][1] += call.arguments
    return {
        "content": "".join(delta.content for delta in deltas),
        "reasoning": "".join(delta.reasoning for delta in deltas),
        "calls": calls,
        "finish_reason": deltas[-1].finish_reason,
    }


async def test_a_chat_gives_its_reasoning_content_and_calls_and_can_be_continued():
    async with scripted_server(SCRIPT) as server:
        result = await server.engine.chat(HI, tools=TOOLS)
        assert (result.reasoning, result.content, result.text) == ("It is dark.", "Sure. ", SCRIPT)
        assert [(c.name, json.loads(c.arguments)) for c in result.tool_calls] == [("lamp", {"on": True})] * 2
        assert (result.finish_reason, len({call.id for call in result.tool_calls})) == ("tool_calls", 2)

        answers = [{"role": "tool", "tool_call_id": c.id, "content": "done"} for c in result.tool_calls]
        await server.engine.chat([*HI, result.message, *answers], tools=TOOLS)
        assert f"[assistant]{SCRIPT}\n[tool]done\n[tool]done\n" in server.prompts[-1]


async def test_whole_and_streamed_it_says_what_http_says():
    cases = [
        ({}, 400),
        ({"tools": TOOLS}, 400),
        ({"tools": TOOLS}, 55),  # cut off inside a call
        ({"tools": TOOLS, "parallel_tool_calls": False}, 400),
        ({"tools": TOOLS, "tool_choice": "none"}, 400),
        ({"tools": TOOLS, "tool_choice": "required"}, 400),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "lamp"}}}, 400),
        ({"reasoning_effort": "none"}, 400),
    ]
    async with scripted_server(SCRIPT) as server:
        for keywords, max_tokens in cases:
            sampling = creche.Sampling(max_tokens=max_tokens, seed=1)
            expected = await chat(server, max_tokens=max_tokens, **keywords)
            assert added_up((await server.engine.chat(HI, sampling, **keywords)).choices) == expected
            async with server.engine.stream_chat(HI, sampling, **keywords) as stream:
                assert added_up([delta async for delta in stream]) == expected
            assert len(set(server.prompts[-4:])) == 1


async def test_parsers_can_be_named_and_their_special_tokens_stay_out_of_the_content():
    async with scripted_server('[THINK]hm[/THINK][TOOL_CALLS]lamp[ARGS]{"on": false}') as server:
        result = await server.engine.chat(
            HI, tools=TOOLS, tool_call_parser="mistral", reasoning_parser="mistral"
        )
    assert added_up(result.choices) == {
        "content": "",
        "reasoning": "hm",
        "calls": [["lamp", '{"on": false}']],
        "finish_reason": "tool_calls",
    }


async def test_each_chat_of_a_list_is_read_with_its_own_tools_and_sampling():
    async with scripted_server(CALL) as server:
        result = await server.engine.chat(
            [HI, creche.Chat(HI, tools=TOOLS)], [creche.Sampling(n=2), creche.Sampling()]
        )
    plain, calling = result.by_prompt()
    assert [choice.content for choice in plain.choices] == [CALL, CALL]
    assert (calling.content, [call.name for call in calling.tool_calls]) == ("", ["lamp"])


async def test_the_rest_of_a_stream_goes_on_from_what_was_read():
    async with scripted_server(SCRIPT) as server:
        async with server.engine.stream_chat(HI, tools=TOOLS) as stream:
            first = await anext(stream)
            with trio.CancelScope() as scope:
                scope.cancel()
                await anext(stream)
            rest = await stream.result()
        assert added_up([first, *rest.choices]) == await chat(server, tools=TOOLS)


async def test_a_refusal_names_its_argument_and_in_a_list_its_chat():
    cases = [
        ("Hi", {}, "messages", None),
        ([HI, "Hi"], {}, "messages", 1),
        (HI, {"tools": [print]}, "tools", None),
        ([HI, creche.Chat(HI, tools=TOOLS)], {"tools": TOOLS}, "tools", 1),
        (HI, {"tools": TOOLS, "tool_choice": "lamp"}, "tool_choice", None),
        (HI, {"tool_choice": "required"}, "tool_choice", None),
        (HI, {"reasoning_effort": "lots"}, "reasoning_effort", None),
        (HI, {"tool_call_parser": "hermes2"}, "tool_call_parser", None),
        (HI, {"reasoning_parser": "qwen"}, "reasoning_parser", None),
        (HI, {"sampling": creche.Sampling(reasoning_tags=("[", "]"))}, "reasoning_tags", None),
    ]
    async with scripted_server("") as server:
        for messages, keywords, param, index in cases:
            with pytest.raises(creche.InvalidRequestError) as caught:
                await server.engine.chat(messages, **keywords)
            assert (caught.value.param, caught.value.index) == (param, index)
        await settled(server.engine)
