"""gpt-oss's chats, with no flags, on a template that asks of a chat what the published one does."""

from support.scripted import scripted_server
from support.servers import chat

# It joins a tool's description to a string, shows one call a turn, and takes `thinking` only without content.
TEMPLATE = """\
<|start|>system<|message|>Reasoning: {{ reasoning_effort | default("medium") }}<|end|>
{%- for t in tools or [] %}{{ "// " + t.function.description + " type " + t.function.name }}{% endfor %}
{%- for m in messages %}
{%- if m.content and m.thinking %}{{ raise_exception("either content or thinking") }}{% endif %}
{%- if "tool_calls" in m %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif -%}
<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>
{{- m.tool_calls[0].function.arguments | tojson }}<eos>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}<|start|>assistant"""
TOOLS = [{"type": "function", "function": {"name": "lamp", "parameters": {"type": "object"}}}]
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


async def test_a_tool_with_no_description_is_called_and_the_reasoning_goes_back_with_its_result():
    script = f'{ANALYSIS}<|channel|>commentary to=functions.lamp <|constrain|>json<|message|>{{"on": true}}'
    messages = [{"role": "user", "content": "Light"}]
    async with scripted_server(script, TEMPLATE) as server:
        first = await chat(server, messages=messages, tools=TOOLS, reasoning_effort="low")
        assert (first["reasoning"], first["calls"]) == ("hm", [["lamp", '{"on": true}']])
        assert "Reasoning: low<|end|>//  type lamp" in server.prompts[-1]

        call = {"id": "1", "type": "function", "function": {"name": "lamp", "arguments": '{"on": true}'}}
        messages.append({"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": "lit"})
        server.script = f"{ANALYSIS}<|channel|>final<|message|>Done."
        second = await chat(server, messages=messages, tools=TOOLS)
    assert second == {"reasoning": "hm", "content": "Done.", "calls": [], "finish_reason": "stop"}
    assert f"{ANALYSIS} to=functions.lamp<|channel|>commentary json" in server.prompts[-1]
