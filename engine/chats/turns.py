"""`Engine.chat`: the next turn of one chat or of many, as one request."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, Unpack, get_args

import attrs

from creche.engine.chats.plan import ChatPlan, Effort, plan_chat
from creche.engine.chats.stream import ChatStream
from creche.engine.chats.tools import read_tool_choice
from creche.engine.errors import InvalidRequestError, naming_prompt
from creche.engine.formats.calls import FORMATS
from creche.engine.formats.chat_format import REASONING_TAGS, ChatFormat, Model
from creche.engine.requests.request import TermKeywords
from creche.engine.requests.sampling import Sampling, one_for_each
from creche.engine.requests.stream import Stream
from creche.engine.text.prompts import Chat, ChatMessage, explicit, listed, split_prompts
from creche.engine.text.reasoning import THINK_TAGS
from creche.nursery import Pace

Chats = Chat | Sequence[ChatMessage] | Sequence[Chat | Sequence[ChatMessage]]
Tools = Sequence[Mapping[str, Any]]


class ChatKeywords(TermKeywords, total=False):
    tools: Tools | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: Effort | None
    tool_call_parser: str | None
    reasoning_parser: str | None


class StreamingModel(Model, Protocol):
    def stream(
        self, prompt: Sequence[Chat], sampling: Sequence[Sampling], **terms: Unpack[TermKeywords]
    ) -> AbstractAsyncContextManager[Stream]: ...


@asynccontextmanager
async def stream_chat(
    engine: StreamingModel,
    messages: Chats,
    sampling: Sampling | Sequence[Sampling] | None,
    *,
    tools: Tools | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
    reasoning_effort: Effort | None = None,
    tool_call_parser: str | None = None,
    reasoning_parser: str | None = None,
    **terms: Unpack[TermKeywords],
) -> AsyncIterator[ChatStream]:
    _check_among("reasoning_effort", reasoning_effort, get_args(Effort))
    _check_among("tool_call_parser", tool_call_parser, [*FORMATS])
    _check_among("reasoning_parser", reasoning_parser, [*REASONING_TAGS, "none"])
    model = ChatFormat.of(engine, tool_call_parser, reasoning_parser, chooses_tools=True)
    choice = read_tool_choice(tool_choice, parallel_tool_calls)

    tools = listed(tools)
    chats, plans, pace = split_prompts(messages), list[ChatPlan](), Pace()
    for index, (chat, own) in enumerate(zip(chats, one_for_each(sampling, len(chats)), strict=True)):
        async with pace:
            with naming_prompt(index if len(chats) > 1 else None):
                plans.append(plan_chat(_with_tools(chat, tools), _fields(own), model, choice, reasoning_effort))
    async with engine.stream([p.chat for p in plans], [p.sampling for p in plans], **terms) as stream:
        yield ChatStream(stream, plans)


def _with_tools(given: object, tools: Tools | None) -> Chat:
    if not isinstance(chat := explicit(given), Chat):
        raise InvalidRequestError(
            'messages must be a list such as [{"role": "user", "content": "Hi"}]', "messages"
        )
    if tools and chat.tools:
        raise InvalidRequestError("give tools either as a keyword or in the Chat, not both", "tools")
    return attrs.evolve(chat, tools=tools) if tools else chat


def _fields(sampling: Sampling) -> dict[str, Any]:
    if sampling.reasoning_tags != THINK_TAGS:
        raise InvalidRequestError("a chat's reasoning_tags come from reasoning_parser", "reasoning_tags")
    return attrs.asdict(sampling, recurse=False)


def _check_among(name: str, value: object, allowed: Sequence[str]) -> None:
    if value is not None and value not in allowed:
        raise InvalidRequestError(f"{name} must be one of {', '.join(allowed)}", name)
