"""The transcript: one choice's tokens so far. It is the truth; the KV is only a cache of it."""

from array import array

import numpy as np

from creche.engine.device.protocol import FinishReason, Logprob, RowResult
from creche.engine.errors import GenerationError, InvalidRequestError
from creche.engine.requests.pooling import Vectors
from creche.engine.requests.request import Choice
from creche.engine.requests.results import Delta
from creche.engine.requests.sampling import Sampling
from creche.engine.text.stream import Stops, TextStream
from creche.engine.text.tokenizer import Tokenizer


class Transcript:
    def __init__(self, choice: Choice, sampling: Sampling, stops: Stops, tokenizer: Tokenizer) -> None:
        self.choice = choice
        self.output = array("i")
        self.finish_reason: str | None = None
        self._stop_reason: str | int | None = None
        self._sampling = sampling
        self._tokenizer = tokenizer
        self._text = TextStream(stops, include_stop=sampling.include_stop_str_in_output)
        # Empty if they are not wanted, or have been delivered. The first token has none: nothing predicts it.
        self._prompt_logprobs: list[Logprob | None] = [] if sampling.prompt_logprobs is None else [None]

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.choice.prompt + tuple(self.output)  # with no output, this does not copy the shared prompt

    @property
    def unscored(self) -> tuple[int, int]:
        """The range of prompt tokens whose logprobs are wanted and have not come yet."""
        return (len(self._prompt_logprobs), len(self.choice.prompt)) if self._prompt_logprobs else (0, 0)

    def extend(self, result: RowResult) -> Delta | None:
        """Take in a result, and return what the reader should see of it."""
        if result.error is not None:
            raise (InvalidRequestError if result.dead_end else GenerationError)(result.error)
        self._prompt_logprobs += result.prompt_logprobs
        token_ids = result.token_ids
        if not token_ids:
            return None
        prompt_logprobs = tuple(self._prompt_logprobs)
        self._prompt_logprobs.clear()
        if self._sampling.max_tokens == 0:  # the device samples one token anyway, and it is dropped
            self.finish_reason = "length"
        text, count, last = "", 0, len(token_ids) - 1
        while self.finish_reason is None and count <= last:  # a stop string may end it before the last
            text += self._append(token_ids[count], result.finish_reason if count == last else None)
            count += 1
        token_ids, logprobs = token_ids[:count], result.logprobs[:count]
        return Delta(
            self.choice.index, text, token_ids, logprobs, prompt_logprobs, self.finish_reason, self._stop_reason
        )

    def _append(self, token_id: int, finish_reason: FinishReason | None) -> str:
        """Add a token, and return the text that it makes safe to send."""
        self.output.append(token_id)
        sampling = self._sampling
        data = self._tokenizer.token_bytes(token_id)
        if (token_id in self.choice.recipe.stop_token_ids and not sampling.include_stop_str_in_output) or (
            sampling.skip_special_tokens
            and self._tokenizer.is_special(token_id)
            and data.decode() not in sampling.kept_special_tokens
        ):
            data = b""
        may_stop = len(self.output) > sampling.min_tokens
        text = self._text.push(data, final=finish_reason is not None, may_stop=may_stop)
        if self._text.stopped:
            self.finish_reason, self._stop_reason = "stop", self._text.stopped
        elif finish_reason is not None:
            self.finish_reason = finish_reason
            self._stop_reason = token_id if token_id in sampling.stop_token_ids else None
        return text


class VectorTranscript:
    """A pooling choice's. It has no tokens beyond its prompt, and ends with the worker's vector."""

    output = ()
    unscored = (0, 0)

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.token_ids = choice.prompt
        self.vector: Vectors = np.empty(0, np.float32)
        self.finished = False

    def extend(self, result: RowResult) -> Delta | None:
        self.vector = np.frombuffer(result.vector, np.float32)
        if result.error is not None or not np.isfinite(self.vector).all():
            raise GenerationError(result.error or "the model's vector was not finite")
        self.finished = True
        return Delta(self.choice.index, text="", token_ids=(), finish_reason=result.finish_reason)


AnyTranscript = Transcript | VectorTranscript
