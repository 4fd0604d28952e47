"""What completions and chats share. The same code turns a streamed delta, or a whole choice, into JSON."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Generic, TypeVar

import attrs
from quart import Response, g

import creche
from creche import InvalidRequestError
from creche.engine.formats.chat_format import ChatFormat
from creche.http.apis.bodies import Body
from creche.http.apis.fields import refuse_unsupported
from creche.http.apis.handling import event_stream, read_body, start_job
from creche.http.errors import api_error
from creche.http.jobs.generation import TOKENS_IN_A_SLICE, Generation, Part
from creche.http.jobs.job import Job
from creche.http.service import Service
from creche.http.transport.encoding import Chunks, encode, members, sliced_response, slices
from creche.nursery import Pace, Sliced, at_once

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


@attrs.frozen
class StreamOptions:
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


@attrs.frozen(kw_only=True)
class ChoicesBody(Body):
    """The body of an API whose reply is a list of choices."""

    stream_options: StreamOptions = StreamOptions()
    n: int = 1
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False

    def job(self, chat_format: ChatFormat) -> Job:
        raise NotImplementedError

    def _sampling_fields(self, **own: Any) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        return Body._sampling_fields(self, n=self.n, prompt_logprobs=self.prompt_logprobs, **own)


AnyBody = TypeVar("AnyBody", bound=ChoicesBody)


async def reply_with_choices(
    service: Service, kind: type[AnyBody], reply_kind: "type[Reply[AnyBody]]"
) -> Response:
    body = await read_body(service, kind, refuse_unsupported)
    generation = await start_job(service, body, body.job, f"{reply_kind.id_prefix}-{uuid.uuid4().hex}")
    reply = reply_kind(body, generation, g.model, await service.loaded_engine())
    return event_stream(reply.events()) if body.stream else await reply.whole()


class Reply(ABC, Generic[AnyBody]):
    id_prefix: str
    whole_object: str  # the `object` field of a whole reply
    chunk_object: str  # the `object` field of a streamed chunk
    prompt_in_choice: bool  # whether facts about the prompt go in each choice, or beside `choices`

    def __init__(self, body: AnyBody, generation: Generation, model: str, engine: creche.Engine) -> None:
        self._body = body
        self._generation = generation
        self._prompt_ids = generation.stream.prompts
        self._begun: set[int] = set()  # the choices of which some part has been written
        self._token_bytes = engine.token_bytes
        self._labels = {"id": generation.stream.id, "created": int(time.time()), "model": model}

    @cached_property
    def _head(self) -> Json:
        """Not made before the first delta, since a request that waits may get new weights."""
        return self._labels | {"system_fingerprint": self._generation.stream.system_fingerprint}

    @abstractmethod
    def choice(self, part: Part, *, streamed: bool) -> Sliced[Json]:
        """One entry of `choices`. A list with an item for each token is an iterator, to be encoded lazily."""

    @abstractmethod
    def text_choice(self, index: int, text: str) -> Json:
        """What `choice` gives for a chunk in the middle of an answer, if there is only text to tell."""

    async def whole(self) -> Response:
        records = await self._generation.whole()
        return await sliced_response(self._document(records, self._usage(), streamed=False))

    async def events(self) -> AsyncIterator[bytes]:
        """The server-sent events of a streamed reply.

        This generator may be dropped at any point, so it has no clean-up. `Exchange.exits` ends the request.
        """
        with_usage, pace = self._body.stream_options.include_usage, Pace()
        tells_of_prompt = self._body.echo or self._body.return_token_ids
        # By choice, the bytes before and after the text, which are all that most chunks need besides it.
        frames: dict[int, list[bytes]] = {}
        is_only_text = self._is_only_text()
        try:
            async for delta in self._generation:
                if (around := frames.get(delta.index)) and not delta.finish_reason:
                    yield encode(delta.text).join(around)
                    continue
                if is_only_text and not delta.finish_reason:
                    frames[delta.index] = self._frame(delta.index)
                usage = (
                    self._usage() if with_usage and self._body.stream_options.continuous_usage_stats else None
                )
                if len(delta.token_ids) > TOKENS_IN_A_SLICE or (
                    tells_of_prompt and delta.index not in self._begun
                ):
                    event = chain([b"data: "], self._document([delta], usage, streamed=True), [b"\n\n"])
                    chunks = Chunks(event, pace)
                    while not chunks.is_finished:
                        yield await chunks.next()
                else:
                    choice, beside = at_once(self._render(delta, streamed=True))
                    yield self._chunk([choice], usage, **beside)
        except Exception as error:
            yield _event(api_error(error).body()) + DONE
        else:
            yield (self._chunk([], self._usage()) if with_usage else b"") + DONE

    def _is_only_text(self) -> bool:
        """Whether the chunks between a choice's first and its last differ in nothing but their text."""
        body, job = self._body, self._generation.job
        wants_scores = job.sampling.logprobs is not None or job.sampling.prompt_logprobs is not None
        wants_more = body.return_token_ids or body.stream_options.continuous_usage_stats
        return job.reading.is_plain_text and not (wants_scores or wants_more)

    def _frame(self, index: int) -> list[bytes]:
        # From the right, since the request's id comes first and may be anything.
        return self._chunk([self.text_choice(index, "?")], usage=None).rsplit(b'"?"', 1)

    def _chunk(self, choices: list[Json], usage: Json | None, **beside: Any) -> bytes:
        return _event({**self._head, "object": self.chunk_object, "choices": choices, "usage": usage} | beside)

    def _document(self, parts: Sequence[Part], usage: Json | None, *, streamed: bool) -> Iterator[bytes | None]:
        """JSON with the same fields as `_chunk`, in fragments for `Chunks`.

        Each choice is made only when the one before has been written.
        """
        kind = self.chunk_object if streamed else self.whole_object
        yield encode({**self._head, "object": kind}).removesuffix(b"}") + b',"choices":['
        beside: Json = {}
        for index, part in enumerate(parts):
            choice, beside = yield from self._render(part, streamed=streamed)
            yield b"," if index else b""
            yield from slices(choice)
            yield None
        yield b"],"
        yield from members({"usage": usage} | beside)
        yield b"}"

    def _usage(self) -> Json:
        usage = self._generation.stream.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _spell(self, token_id: int) -> str:
        as_id = self._body.return_tokens_as_token_ids
        return f"token_id:{token_id}" if as_id else spell(self._token_bytes(token_id))

    def _render(self, part: Part, *, streamed: bool) -> Sliced[tuple[Json, Json]]:
        """The choice with vLLM's extra fields, and the extra fields that go beside `choices` instead."""
        choice = yield from self.choice(part, streamed=streamed)
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        of_prompt: Json = {}
        if self._body.return_token_ids:
            choice["token_ids"] = iter(part.token_ids)
            if part.index not in self._begun:
                of_prompt["prompt_token_ids"] = iter(self._prompt_ids[part.index])
        if (num_top := self._body.prompt_logprobs) is not None:
            of_prompt["prompt_logprobs"] = (
                entry and self._ranked(entry, num_top) for entry in part.prompt_logprobs
            )
        self._begun.add(part.index)
        return (choice | of_prompt, {}) if self.prompt_in_choice else (choice, of_prompt)

    def _ranked(self, entry: creche.Logprob, num_top: int) -> Json:
        ranked = [(*top, rank) for rank, top in enumerate(entry.top[:num_top], 1)]
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": self._spell(token_id)}
            for token_id, logprob, rank in [(entry.token_id, entry.logprob, entry.rank), *ranked]
        }


def spell(data: bytes) -> str:
    """A token as text. Bytes that are not valid UTF-8 are escaped as OpenAI does, so tokens stay distinct."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _event(payload: object) -> bytes:
    return b"data: " + encode(payload) + b"\n\n"
