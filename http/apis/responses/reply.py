"""A reply of the Responses API: its events, and the response that they add up to."""

import time
from collections.abc import Iterator
from itertools import count

import creche
from creche.http.apis.blocks import Block, BlockReply, Json
from creche.http.apis.conversation import Conversation
from creche.http.apis.responses.body import ResponsesBody, add_item
from creche.http.apis.responses.store import Shelf, Stored
from creche.http.errors import ApiError
from creche.http.jobs.generation import Generation
from creche.http.transport.encoding import Chunks, slices
from creche.nursery import Pace

ECHOED = (  # the fields of the body that a response repeats
    *("instructions", "previous_response_id", "store", "metadata", "max_output_tokens", "temperature", "top_p"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)
ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    def __init__(
        self,
        generation: Generation,
        engine: creche.Engine,
        head: Json,
        body: ResponsesBody,
        conversation: Conversation,
        shelf: Shelf,
    ) -> None:
        super().__init__(generation)
        self._head: Json = head | {"object": "response", "created_at": int(time.time())}
        self._body, self._conversation, self._shelf = body, conversation, shelf
        self._numbers = count()
        self._token_bytes = engine.token_bytes
        tags = generation.job.reading.reasoning_tags
        self._closer, self._recent = tags[1].encode() if tags else b"", b""
        self._num_until_closer = 0

    def began(self) -> Iterator[Json]:
        yield self._event("created", response=self.document())
        yield self._event("in_progress", response=self.document())

    def opened(self, block: Block) -> Iterator[Json]:
        empty: Json = {} if block.kind == "call" else {"content": []}
        item = _item(block) | empty | {"status": "in_progress"}
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def grew(self, block: Block, text: str) -> Json:
        return self._text_event(block, "delta", delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._text_event(block, "done", name=block.name, arguments=block.text)
        else:
            yield self._text_event(block, "done", text=block.text)
            yield self._event("content_part.done", **_place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=_item(block))

    def ended(self) -> Iterator[Json]:
        response = self.document()
        yield self._event(response["status"], response=response)

    def failed(self, error: ApiError) -> Iterator[Json]:
        facts = {"code": error.code, "message": error.message, "param": error.param}
        # OpenAI's SDKs raise only for an event that has the error nested, and their types have it flat.
        yield {"type": "error", "sequence_number": next(self._numbers), **facts, **error.body()}
        reason = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": error.message}
        yield self._event("failed", response=self.document() | {"status": "failed", "error": reason})

    def document(self) -> Json:
        body, is_cut = self._body, self.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if is_cut else "completed" if self.finish_reason else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "system_fingerprint": self.generation.stream.system_fingerprint,
            "output": [_item(block) for block in self.blocks],
            "usage": self._usage() if self.finish_reason else None,
            **{name: getattr(body, name) for name in ECHOED},
            "reasoning": {"effort": body.reasoning.effort},
            "text": {"format": body.text.format or {"type": "text"}},
        }

    def count(self, token_ids: tuple[int, ...]) -> None:
        for token_id in token_ids:
            if self._closer not in self._recent:
                self._recent = self._recent[-len(self._closer) :] + self._token_bytes(token_id)
                self._num_until_closer += 1

    async def conclude(self) -> None:
        if self._body.store:
            document, pace = self.document(), Pace()
            for item in document["output"]:
                await pace.run(add_item(self._conversation, item, "output"))
            history = {"messages": self._conversation.messages}
            stored = Stored(await self._encode(document, pace), await self._encode(history, pace))
            self._shelf.put(self._head["id"], stored)

    async def _encode(self, value: Json, pace: Pace) -> bytes:
        chunks, parts = Chunks(slices(value), pace), []
        while not chunks.is_finished:
            parts.append(await chunks.next())
            await self.generation.hold(len(parts[-1]))
        return b"".join(parts)

    def _usage(self) -> Json:
        usage = self.generation.stream.usage
        num_reasoning = self._num_until_closer if self.generation.has_reasoned(0) else 0
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": num_reasoning},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _text_event(self, block: Block, what: str, **fields: object) -> Json:
        scores: Json = {"logprobs": []} if block.kind == "content" else {}
        return self._event(f"{TEXT_EVENTS[block.kind]}.{what}", **_place(block), **fields, **scores)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _id(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.id}"


def _place(block: Block) -> Json:
    place = {"item_id": _id(block), "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> Json:
    part = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part


def _item(block: Block) -> Json:
    item = {"id": _id(block), "status": "completed" if block.is_whole else "incomplete"}
    if block.kind == "call":
        return item | {
            "type": "function_call",
            "call_id": block.id,
            "name": block.name,
            "arguments": block.text,
        }
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
