"""POST /v1/completions."""

import codecs
from collections.abc import Sequence
from itertools import chain

import attrs
from quart import Response
from quart_trio import QuartTrio

import creche
from creche import InvalidRequestError
from creche.engine.formats.chat_format import ChatFormat
from creche.http.apis.openapi import takes
from creche.http.apis.replies import ChoicesBody, Json, Reply, reply_with_choices
from creche.http.jobs.generation import Generation, Part
from creche.http.jobs.job import Job, text_job
from creche.http.service import Service
from creche.nursery import Sliced

MAX_PROMPTS = 2048


def add_routes(app: QuartTrio, service: Service) -> None:
    @app.post("/v1/completions")
    @takes(CompletionBody)
    async def completions() -> Response:
        """The continuation of text or token ids, or of a list of either."""
        return await reply_with_choices(service, CompletionBody, CompletionReply)


@attrs.frozen(kw_only=True)
class CompletionBody(ChoicesBody):
    prompt: str | list[int | str | list[int]]
    max_tokens: int = 16
    logprobs: int | None = None
    add_special_tokens: bool = True

    def job(self, chat_format: ChatFormat) -> Job:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = self.prompt if many else [self.prompt]
        if len(prompts) > MAX_PROMPTS:
            raise InvalidRequestError(f"prompt may hold at most {MAX_PROMPTS} prompts", "prompt")
        texts = [creche.Text(p, self.add_special_tokens) if isinstance(p, str) else p for p in prompts]
        fields = self._sampling_fields(max_tokens=self.max_tokens, logprobs=self.logprobs)
        job = self._with_terms(text_job(texts, fields, chat_format))
        if self.echo and self.logprobs is not None:  # the echoed tokens need logprobs too
            num_top = max(self.logprobs, self.prompt_logprobs or 0)
            return attrs.evolve(job, sampling=attrs.evolve(job.sampling, prompt_logprobs=num_top))
        return job


class _Offsets:
    """Where each token of a choice begins, in characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.next = 0

    def advance(self, data: bytes) -> int:
        offset = self.next
        self.next += len(self._decoder.decode(data))
        return offset


class CompletionReply(Reply[CompletionBody]):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_in_choice = True

    def __init__(self, body: CompletionBody, generation: Generation, model: str, engine: creche.Engine) -> None:
        super().__init__(body, generation, model, engine)
        self._prompts = generation.job.prompts
        self._offsets: dict[int, _Offsets] = {}
        self._last_echo: tuple[int, str, int] = (-1, "", 0)  # a prompt's number, and what `_echo` returned

    def choice(self, part: Part, *, streamed: bool) -> Sliced[Json]:
        text, prompt_ids, num_added = part.text, tuple[int, ...](), 0
        if (offsets := self._offsets.get(part.index)) is None:
            offsets = self._offsets[part.index] = _Offsets()
            if self._body.echo:
                prompt_ids = self._prompt_ids[part.index]
                echoed, num_added = yield from self._echo(part.index // self._body.n, prompt_ids)
                text, offsets.next = echoed + text, len(echoed)
        logprobs = None
        if self._body.logprobs is not None:
            scored, in_prompt = part.prompt_logprobs if self._body.echo else (), _Offsets()
            logprobs = {
                "tokens": map(self._spell, chain(prompt_ids, part.token_ids)),
                "token_logprobs": (entry and entry.logprob for entry in chain(scored, part.logprobs)),
                "top_logprobs": (entry and self._alternatives(entry) for entry in chain(scored, part.logprobs)),
                "text_offset": chain(
                    (max(in_prompt.advance(self._token_bytes(t)) - num_added, 0) for t in prompt_ids),
                    (offsets.advance(self._token_bytes(t)) for t in part.token_ids),
                ),
            }
        return {"index": part.index, "text": text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def text_choice(self, index: int, text: str) -> Json:
        return {"index": index, "text": text, "logprobs": None, "finish_reason": None}

    def _echo(self, number: int, token_ids: Sequence[int]) -> Sliced[tuple[str, int]]:
        """The prompt's text as it was sent, and how many characters the tokenizer put before it.

        Those are a BOS or a leading space, and `text_offset` must not count them.
        """
        if self._last_echo[0] != number:
            data = bytearray()
            for start in range(0, len(token_ids), 256):
                data += b"".join(map(self._token_bytes, token_ids[start : start + 256]))
                yield
            prompt, decoded = self._prompts[number], data.decode(errors="replace")
            whole = isinstance(prompt, creche.Text) and self._body.truncate_prompt_tokens is None
            text = prompt.text if whole else decoded
            self._last_echo = number, text, max(len(decoded) - len(text), 0)
        return self._last_echo[1:]

    def _alternatives(self, entry: creche.Logprob) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token_id, logprob in (*entry.top[: self._body.logprobs], (entry.token_id, entry.logprob)):
            alternatives.setdefault(self._spell(token_id), logprob)
        return alternatives
