"""A request to the Messages API, and its translation into a job."""

from typing import Any, Literal

import attrs

import creche
from creche.engine.chats.plan import Effort
from creche.engine.chats.tools import ToolChoice
from creche.engine.formats.chat_format import ChatFormat
from creche.http.apis.bodies import Body
from creche.http.apis.conversation import (
    Conversation,
    Json,
    function_tool,
    read,
    read_text,
    refusal,
    type_of,
    unsupported,
)
from creche.http.apis.fields import UNSUPPORTED, refuse_fields
from creche.http.apis.structured_outputs import ResponseFormat, StructuredOutputs
from creche.http.errors import ApiError
from creche.http.jobs.job import Job, chat_job
from creche.nursery import Sliced

REFUSED = {
    **UNSUPPORTED,
    **dict.fromkeys(("compaction", "container", "diagnostics"), ()),
    "mcp_servers": ([],),
    "n": (1,),
    "resumption": ({"type": "disabled"},),
}
# Claude Code starts its system prompt with a block like this. It changes with each request, which would leave
# nothing for the prefix cache, and it says nothing to the model.
BILLING_BLOCK = "x-anthropic-billing-header:"


def check_fields(fields: dict[str, Any]) -> None:
    if fields.get("thread") is not None:  # on this code, Anthropic's SDK carries on without one
        problem = "thread is not supported: leave it out, and send the whole conversation"
        raise ApiError(400, problem, "thread", code="thread_unsupported_request")
    refuse_fields(fields, REFUSED)


@attrs.frozen
class Thinking:
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


@attrs.frozen
class OutputFormat:
    type: Literal["json_schema"]
    schema: dict[str, Any]


@attrs.frozen
class OutputConfig:
    effort: Effort | None = None
    format: OutputFormat | None = None


@attrs.frozen
class Choice:
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def neutral(self) -> ToolChoice:
        mode = {"any": "required", "tool": "named"}.get(self.type, self.type)
        return ToolChoice(mode, (self.name,) if mode == "named" else None, not self.disable_parallel_tool_use)


@attrs.frozen
class _Tool:
    name: str
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None


@attrs.frozen
class _Message:
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


@attrs.frozen
class _ToolUse:
    id: str
    name: str
    input: Any = None


@attrs.frozen
class _ToolResult:
    tool_use_id: str
    content: Any = None
    is_error: bool | None = None


@attrs.frozen(kw_only=True)
class CountBody(Body):
    messages: list[Json]
    system: str | list[Json] = ""
    tools: list[Json] = attrs.Factory(list)
    tool_choice: Choice = Choice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = attrs.Factory(dict)

    @property
    def effort(self) -> Effort | None:
        return "none" if self.thinking and self.thinking.type == "disabled" else self.output_config.effort

    def chat(self) -> Sliced[creche.Chat]:
        conversation, system = Conversation(), self.system
        if isinstance(system, list) and system and str(system[0].get("text")).startswith(BILLING_BLOCK):
            system = system[1:]
        if text := (yield from read_text(system, "system")):
            conversation.say("system", text)
        for index, given in enumerate(self.messages):
            message = read(given, _Message, f"messages[{index}]")
            blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else None
            for place, block in enumerate(blocks or message.content):
                yield from _add_block(conversation, message.role, block, f"messages[{index}].content[{place}]")
            yield
        tools = []
        for index, tool in enumerate(self.tools):
            tools.append(_function(tool, f"tools[{index}]"))
            yield
        messages = conversation.messages
        is_prefilled = bool(messages) and messages[-1]["role"] == "assistant"
        if is_prefilled and "tool_calls" in messages[-1]:
            raise refusal("messages", "end with a tool_use block: add a user's turn with its tool_result")
        return creche.Chat(
            messages,
            add_generation_prompt=not is_prefilled,
            continue_final_message=is_prefilled,
            template_kwargs=({"enable_thinking": self.effort != "none"} if self.thinking else {})
            | self.chat_template_kwargs,
            tools=tools or None,
        )


@attrs.frozen(kw_only=True)
class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: list[str] = attrs.Factory(list)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    def job(self, chat: creche.Chat, model: ChatFormat) -> Job:
        fields = self._sampling_fields(max_tokens=self.max_tokens, stop=self.stop_sequences or self.stop)
        fields["clamp_max_tokens"] = True  # the field is required, so clients send more than any context holds
        if self.thinking and self.thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        shows_reasoning = not self.thinking or self.thinking.display != "omitted"
        return self._with_terms(
            chat_job(chat, fields, model, self.tool_choice.neutral(), self.effort, shows_reasoning)
        )

    def _own_names(self) -> dict[str, str]:
        names = CountBody._own_names(self) | {"stop": "stop_sequences", "thinking_token_budget": "thinking"}
        return names | ({"structured": "tools"} if self.tools else {})

    def _shapes(self) -> dict[str, ResponseFormat | StructuredOutputs]:
        own = {"output_config": self.output_config.format, "output_format": self.output_format}
        return CountBody._shapes(self) | {
            name: StructuredOutputs(json=shape.schema) for name, shape in own.items() if shape
        }


def _add_block(conversation: Conversation, role: str, block: Any, where: str) -> Sliced[None]:
    match type_of(block, where), role:
        case "text", _:
            if text := read(block.get("text"), str, f"{where}.text"):
                conversation.say(role, text)
        case "thinking", "assistant":
            conversation.reason(read(block.get("thinking"), str, f"{where}.thinking"))
        case "redacted_thinking", "assistant":
            pass  # another provider encrypted it, and no model here could read it
        case "tool_use", "assistant":
            use = read(block, _ToolUse, where)
            conversation.call(use.id, use.name, use.input)
        case "tool_result", "user":
            result = read(block, _ToolResult, where)
            text = yield from read_text(result.content or "", f"{where}.content")
            conversation.result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
        case kind, _:
            raise unsupported(
                where, kind, "text, the assistant's thinking and tool_use, and the user's tool_result"
            )
    yield


def _function(given: Json, where: str) -> Json:
    if (kind := type_of(given, where, default="custom")) != "custom":
        raise unsupported(where, kind, "tools with an input_schema, which the client runs")
    tool = read(given, _Tool, where)
    return function_tool(
        name=tool.name, description=tool.description, parameters=tool.input_schema, strict=tool.strict
    )
