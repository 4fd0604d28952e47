"""A request to the Responses API, and its translation into a job."""

from typing import Any, Literal

import attrs

import creche
from creche.engine.chats.plan import Effort
from creche.engine.chats.tools import MAX_TOOLS, ToolChoice, names_of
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
from creche.http.apis.structured_outputs import NamedSchema, ResponseFormat, StructuredOutputs
from creche.http.jobs.job import Job, chat_job
from creche.nursery import Sliced

REFUSED = {
    **UNSUPPORTED,
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "enable_response_messages": (False,),
    "image": (),
    "n": (1,),
    "previous_input_messages": ([],),
    "prompt": (),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}


def check_fields(fields: dict[str, Any]) -> None:
    refuse_fields(fields, REFUSED)


@attrs.frozen
class Reasoning:
    effort: Effort | None = None


@attrs.frozen
class TextConfig:
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


@attrs.frozen
class _Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


@attrs.frozen
class _Message:
    role: Literal["user", "assistant", "system", "developer"]
    content: Any


@attrs.frozen
class _Call:
    call_id: str
    name: str
    arguments: str


@attrs.frozen
class _Output:
    call_id: str
    output: Any


@attrs.frozen(kw_only=True)
class ResponsesBody(Body):
    input: str | list[Json] = attrs.Factory(list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Json] = attrs.Factory(list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    include_reasoning: bool = True
    include: list[str] = attrs.Factory(list)
    metadata: dict[str, str] = attrs.Factory(dict)
    chat_template_kwargs: dict[str, Any] = attrs.Factory(dict)

    def conversation(self, earlier: list[Json]) -> Sliced[Conversation]:
        """All that a later response inherits, which the instructions are no part of."""
        conversation = Conversation(earlier)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for index, item in enumerate(items):
            yield from add_item(conversation, item, f"input[{index}]")
        return conversation

    def chat(self, conversation: Conversation) -> Sliced[creche.Chat]:
        tools = []
        for index, given in enumerate(self.tools):
            if (kind := type_of(given, f"tools[{index}]")) != "function":
                raise unsupported(f"tools[{index}]", kind, "function tools, which the client runs")
            tools.append(function_tool(**attrs.asdict(read(given, _Tool, f"tools[{index}]"), recurse=False)))
            yield
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return creche.Chat(
            [*system, *conversation.messages], template_kwargs=self.chat_template_kwargs, tools=tools or None
        )

    def job(self, chat: creche.Chat, model: ChatFormat) -> Job:
        if "message.output_text.logprobs" in self.include:
            raise refusal("include", "asks for logprobs, which only /v1/chat/completions gives")
        fields = self._sampling_fields(max_tokens=self.max_output_tokens)
        return self._with_terms(
            chat_job(chat, fields, model, self._choice(), self.reasoning.effort, self.include_reasoning)
        )

    def _choice(self) -> ToolChoice:
        match self.tool_choice:
            case "auto" | "none" | "required" as mode:
                return ToolChoice(mode, parallel=self.parallel_tool_calls)
            case {"type": "function", "name": str(name)}:
                return ToolChoice("named", (name,), self.parallel_tool_calls)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                return ToolChoice(mode, names_of(tools[: MAX_TOOLS + 1]), self.parallel_tool_calls)
        raise refusal("tool_choice", "must be none, auto, required, a function or allowed_tools")

    def _own_names(self) -> dict[str, str]:
        names = Body._own_names(self) | {"max_tokens": "max_output_tokens", "messages": "input"}
        return names | ({"structured": "tools"} if self.tools else {})

    def _shapes(self) -> dict[str, ResponseFormat | StructuredOutputs]:
        if not (given := self.text.format):
            return Body._shapes(self)
        kind, schema = type_of(given, "text.format"), read(given, NamedSchema, "text.format")
        return Body._shapes(self) | {"text": ResponseFormat(kind, schema)}


def add_item(conversation: Conversation, item: Json, where: str) -> Sliced[None]:
    match type_of(item, where, default="message"):
        case "message":
            message = read(item, _Message, where)
            conversation.say(message.role, (yield from read_text(message.content, f"{where}.content")))
        case "reasoning":
            parts = item.get("content") or item.get("summary") or []
            if text := (yield from read_text(parts, f"{where}.content")):
                conversation.reason(text)
        case "function_call":
            call = read(item, _Call, where)
            conversation.call(call.call_id, call.name, call.arguments)
        case "function_call_output":
            output = read(item, _Output, where)
            conversation.result(output.call_id, (yield from read_text(output.output, f"{where}.output")))
        case kind:
            raise unsupported(where, kind, "message, reasoning, function_call and function_call_output")
    yield
