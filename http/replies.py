"""Replies in OpenAI's formats. The same code turns a piece of a stream, or a whole choice, into JSON."""

import codecs
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import msgspec
import trio
from quart import Response
from quart_trio.wrappers import TrioResponse

import creche
from creche.http.bodies import Body, CompletionBody, Job
from creche.http.errors import api_error

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"


class Reply(ABC):
    whole_object: str
    chunk_object: str
    prompt_in_choice: bool

    def __init__(self, body: Body, model: str, engine: creche.Engine, stream: creche.Stream) -> None:
        self._request = body
        self._prompt_ids = stream.prompts
        self._begun: set[int] = set()
        self._usage_options = body.stream_options
        self._token_bytes = engine.token_bytes
        self._stream = stream
        self._head = {"id": stream.id, "created": int(time.time()), "model": model}

    @abstractmethod
    def choice(self, delta: creche.Delta, *, streamed: bool) -> Json: ...

    async def whole(self) -> Json:
        result = await self._stream.result()
        choices = []
        beside: Json = {}
        for delta in result.choices:
            choice, beside = self._render(delta, streamed=False)
            choices.append(choice)
            await trio.lowlevel.checkpoint()  # there may be thousands, each with a long echo
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()} | beside

    async def events(self) -> AsyncIterator[bytes]:
        """Holds no scope and needs no clean-up: the handler's task is what leaves the request."""
        with_usage = self._usage_options.include_usage
        try:
            async for delta in self._stream:
                continuous = with_usage and self._usage_options.continuous_usage_stats
                choice, beside = self._render(delta, streamed=True)
                yield self._chunk([choice], self._usage() if continuous else None, **beside)
        except Exception as error:
            yield _event(api_error(error).body()) + DONE
        else:
            yield (self._chunk([], self._usage()) if with_usage else b"") + DONE

    def _chunk(self, choices: list[Json], usage: Json | None, **beside: Any) -> bytes:
        return _event({**self._head, "object": self.chunk_object, "choices": choices, "usage": usage} | beside)

    def _usage(self) -> Json:
        usage = self._stream.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _spell(self, token_id: int) -> str:
        return spell(self._token_bytes(token_id))

    def _render(self, delta: creche.Delta, *, streamed: bool) -> tuple[Json, Json]:
        """The choice with vLLM's additions, and those of them that go beside `choices`."""
        choice = self.choice(delta, streamed=streamed)
        of_prompt: Json = {}
        if self._request.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.index not in self._begun:
                self._begun.add(delta.index)
                of_prompt["prompt_token_ids"] = self._prompt_ids[delta.index]
        if (num_top := self._request.prompt_logprobs) is not None:
            of_prompt["prompt_logprobs"] = [
                entry and self._ranked(entry, num_top) for entry in delta.prompt_logprobs
            ]
        return (choice | of_prompt, {}) if self.prompt_in_choice else (choice, of_prompt)

    def _ranked(self, entry: creche.Logprob, num_top: int) -> Json:
        ranked = [(*top, rank) for rank, top in enumerate(entry.top[:num_top], 1)]
        return {
            str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": self._spell(token_id)}
            for token_id, logprob, rank in [(entry.token_id, entry.logprob, entry.rank), *ranked]
        }


def spell(data: bytes) -> str:
    """Part of a character is spelled as OpenAI does, so that different tokens stay different."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class _Offsets:
    """Where each token of a choice begins, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.next = 0

    def advance(self, data: bytes) -> int:
        offset = self.next
        self.next += len(self._decoder.decode(data))
        return offset


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"
    prompt_in_choice = True

    def __init__(
        self, body: CompletionBody, job: Job, model: str, engine: creche.Engine, stream: creche.Stream
    ) -> None:
        super().__init__(body, model, engine, stream)
        self._body = body
        self._prompts = job.prompts
        self._offsets: dict[int, _Offsets] = {}

    def choice(self, delta: creche.Delta, *, streamed: bool) -> Json:
        text, token_ids = delta.text, delta.token_ids
        starts: list[int] = []
        if (offsets := self._offsets.get(delta.index)) is None:
            offsets = self._offsets[delta.index] = _Offsets()
            if self._body.echo:
                prompt_ids = self._prompt_ids[delta.index]
                echoed, starts = self._echo(self._prompts[delta.index // self._body.n], prompt_ids)
                text, token_ids, offsets.next = echoed + text, prompt_ids + token_ids, len(echoed)
        logprobs = None
        if self._body.logprobs is not None:
            entries = [*(delta.prompt_logprobs if self._body.echo else ()), *delta.logprobs]
            logprobs = {
                "tokens": [self._spell(token_id) for token_id in token_ids],
                "token_logprobs": [entry and entry.logprob for entry in entries],
                "top_logprobs": [entry and self._alternatives(entry) for entry in entries],
                "text_offset": starts + [offsets.advance(self._token_bytes(t)) for t in delta.token_ids],
            }
        return {"index": delta.index, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _echo(self, prompt: Any, token_ids: Sequence[int]) -> tuple[str, list[int]]:
        """The prompt as it was sent, and where each of its tokens begins."""
        pieces = [self._token_bytes(token_id) for token_id in token_ids]
        decoded = b"".join(pieces).decode(errors="replace")
        whole = isinstance(prompt, creche.Text) and self._body.truncate_prompt_tokens is None
        text = prompt.text if whole else decoded
        if self._body.logprobs is None:
            return text, []
        added = max(len(decoded) - len(text), 0)  # by the tokenizer, in front: a BOS, a space
        offsets = _Offsets()
        return text, [max(offsets.advance(piece) - added, 0) for piece in pieces]

    def _alternatives(self, entry: creche.Logprob) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token_id, logprob in (*entry.top[: self._body.logprobs], (entry.token_id, entry.logprob)):
            alternatives.setdefault(self._spell(token_id), logprob)
        return alternatives


def json_response(payload: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return TrioResponse(
        msgspec.json.encode(payload), status, dict(headers or {}), content_type="application/json"
    )


def _event(payload: object) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"
