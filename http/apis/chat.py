"""POST /v1/chat/completions."""

from typing import Any

import attrs
from quart import Response
from quart_trio import QuartTrio

import creche
from creche import InvalidRequestError
from creche.engine.chats.message import gather
from creche.engine.chats.plan import Effort
from creche.engine.chats.tools import read_tool_choice
from creche.engine.formats.chat_format import ChatFormat
from creche.http.apis.openapi import takes
from creche.http.apis.replies import ChoicesBody, Json, Reply, reply_with_choices
from creche.http.jobs.generation import Part
from creche.http.jobs.job import Job, chat_job
from creche.http.service import Service
from creche.nursery import Sliced


def add_routes(app: QuartTrio, service: Service) -> None:
    @app.post("/v1/chat/completions")
    @takes(ChatBody)
    async def chat_completions() -> Response:
        """A chat's next turn, whole or streamed."""
        return await reply_with_choices(service, ChatBody, ChatReply)


@attrs.frozen(kw_only=True, slots=False)
class ChatFields:
    """The fields that /v1/chat/completions and /tokenize share."""

    tools: list[dict[str, Any]] = attrs.Factory(list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = attrs.Factory(dict)
    reasoning_effort: Effort | None = None

    def chat(self, messages: list[dict[str, Any]], add_special_tokens: bool) -> creche.Chat:
        continues = self.continue_final_message
        opens_turn = not continues if self.add_generation_prompt is None else self.add_generation_prompt
        return creche.Chat(
            messages,
            add_generation_prompt=opens_turn,
            continue_final_message=continues,
            template_kwargs=self.chat_template_kwargs,
            tools=self.tools or None,
            add_special_tokens=add_special_tokens,
        )


@attrs.frozen(kw_only=True)
class ChatBody(ChoicesBody, ChatFields):
    messages: list[dict[str, Any]]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    def job(self, chat_format: ChatFormat) -> Job:
        if self.echo:
            raise InvalidRequestError("echo is supported on /v1/completions only", "echo")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        fields = self._sampling_fields(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        chat = self.chat(self.messages, self.add_special_tokens)
        choice = read_tool_choice(self.tool_choice, self.parallel_tool_calls)
        return self._with_terms(
            chat_job(chat, fields, chat_format, choice, self.reasoning_effort, self.include_reasoning)
        )

    def _own_names(self) -> dict[str, str]:
        names = ChoicesBody._own_names(self) | {"logprobs": "top_logprobs"}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names | ({"structured": "tools"} if self.tools else {})


class ChatReply(Reply[ChatBody]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choice = False

    def choice(self, part: Part, *, streamed: bool) -> Sliced[Json]:
        generation = self._generation
        message: Json = {} if part.index in self._begun else {"role": "assistant"}
        if generation.job.reading.is_plain_text:
            message["content"] = part.text
        else:
            message |= yield from self._message(part, streamed)
        return {
            "index": part.index,
            "delta" if streamed else "message": message,
            "logprobs": {"content": map(self._entry, part.logprobs)} if self._body.logprobs else None,
            "finish_reason": generation.chat_finish_reason(part),
        }

    def text_choice(self, index: int, text: str) -> Json:
        return {"index": index, "delta": {"content": text}, "logprobs": None, "finish_reason": None}

    def _message(self, part: Part, streamed: bool) -> Sliced[Json]:
        found = yield from gather(self._generation.pieces(part))
        calls = []
        for call in found.tool_calls:
            calls.append(call.to_dict() | ({"index": call.index} if streamed else {}))
            yield
        message: Json = {"content": found.content or (None if calls or found.reasoning else "")}
        if found.reasoning:
            message |= {"reasoning": found.reasoning, "reasoning_content": found.reasoning}
        return message | ({"tool_calls": calls} if calls else {})

    def _entry(self, entry: creche.Logprob) -> Json:
        top = [self._token(*alternative) for alternative in entry.top]
        return self._token(entry.token_id, entry.logprob) | {"top_logprobs": top}

    def _token(self, token_id: int, logprob: float) -> Json:
        return {"token": self._spell(token_id), "logprob": logprob, "bytes": list(self._token_bytes(token_id))}
