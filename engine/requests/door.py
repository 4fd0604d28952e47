"""The door: turns what a caller sent into a `Request` that is certain to be runnable, or refuses it."""

from array import array
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import TypeVar

import attrs

from creche.engine import checks
from creche.engine.device.protocol import Recipe
from creche.engine.errors import InvalidRequestError
from creche.engine.models.config import GenerationConfig
from creche.engine.requests.prompts import Chat, Text
from creche.engine.requests.sampling import RequestPart, Sampling
from creche.engine.requests.tokenizer import Tokenizer

GREEDY_BELOW = 1e-5  # a lower temperature would overflow the logits, to the same effect
Value = TypeVar("Value")


@attrs.frozen
class Terms(RequestPart):
    """What a caller may ask of the scheduler."""

    request_id: str = attrs.field(validator=checks.text(256))
    priority: int = attrs.field(default=0, validator=checks.integer(-(2**31), 2**31 - 1))
    timeout: float | None = attrs.field(default=None, validator=checks.number(0, above=True))
    cache_salt: str | None = attrs.field(default=None, validator=checks.text(1024))


@attrs.frozen
class Order:
    """One choice to generate."""

    index: int
    prompt: tuple[int, ...]
    recipe: Recipe
    fingerprint: bytes  # the same whenever this prompt is sent with these settings


@attrs.frozen
class Request:
    id: str
    arrival: float
    priority: int
    salt: bytes | None  # None keeps it out of the prefix cache
    sampling: Sampling
    orders: tuple[Order, ...]  # the `n` choices of the first prompt, then those of the next


@attrs.frozen
class Door:
    tokenizer: Tokenizer
    defaults: GenerationConfig
    vocab_size: int
    max_model_len: int
    limited_by_pool: bool = False

    def orders(self, prompts: Sequence[object], sampling: Sampling, seed: int) -> tuple[Order, ...]:
        """Tokenizes, so it belongs off the event loop."""
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        orders: list[Order] = []
        for prompt in prompts:
            token_ids, param = self._encode(prompt)
            recipe = self._recipe(sampling, seed, self._max_length(len(token_ids), sampling.max_tokens, param))
            fingerprint = sha256(repr(sampling).encode() + array("q", token_ids).tobytes()).digest()
            for choice in range(sampling.n):
                orders.append(Order(len(orders), token_ids, attrs.evolve(recipe, choice=choice), fingerprint))
        return tuple(orders)

    def _encode(self, prompt: object) -> tuple[tuple[int, ...], str]:
        """The prompt's tokens, and the field to blame for them."""
        param = "prompt"
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = Chat(prompt)
        if isinstance(prompt, Chat):
            # The template writes any special tokens itself.
            prompt, param = Text(self.tokenizer.render(prompt), add_special_tokens=False), "messages"
        if isinstance(prompt, str):
            prompt = Text(prompt)
        if isinstance(prompt, Text):
            prompt = self._tokenize(prompt, param) if prompt.text else []
        if not isinstance(prompt, list | tuple | range):
            raise InvalidRequestError("prompt must be text, a list of token ids or a list of messages", param)
        if not prompt:
            raise InvalidRequestError(f"{param} must not be empty", param)
        if len(prompt) <= self.max_model_len:  # a longer one is refused next, without being read
            self._check_ids(prompt, param)
        return tuple(prompt), param

    def _tokenize(self, prompt: Text, param: str) -> list[int]:
        if len(prompt.text) > self.max_model_len * self.tokenizer.max_token_length:
            raise self._too_long(f"the prompt's {len(prompt.text)} characters cannot fit", param)
        if not checks.is_unicode(prompt.text):
            raise InvalidRequestError(f"{param} holds a lone surrogate, which is not valid Unicode", param)
        return self.tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)

    def _check_ids(self, token_ids: Sequence[object], param: str) -> None:
        for index, token_id in enumerate(token_ids):
            if type(token_id) is not int or not 0 <= token_id < self.vocab_size:
                raise InvalidRequestError(
                    f"token {index} of {param} must be an id from 0 to {self.vocab_size - 1}", param
                )

    def _max_length(self, num_prompt_tokens: int, max_tokens: int | None, param: str) -> int:
        room = self.max_model_len - num_prompt_tokens
        if room < (0 if max_tokens == 0 else 1):
            raise self._too_long(f"the prompt has {num_prompt_tokens} and the answer needs room too", param)
        if max_tokens is None:
            return self.max_model_len
        if max_tokens > room:
            total = num_prompt_tokens + max_tokens
            problem = (
                f"the request needs {total} ({num_prompt_tokens} in the prompt, {max_tokens} in max_tokens)"
            )
            raise self._too_long(problem, "max_tokens")
        return num_prompt_tokens + max(max_tokens, 1)  # for 0, one is sampled and the transcript drops it

    def _too_long(self, problem: str, param: str) -> InvalidRequestError:
        why = " (all that the KV pool holds)" if self.limited_by_pool else ""
        return InvalidRequestError(
            f"This model's maximum context length is {self.max_model_len} tokens{why}, but {problem}. "
            "Shorten the prompt or lower max_tokens.",
            param,
        )

    def _recipe(self, sampling: Sampling, seed: int, max_length: int) -> Recipe:
        temperature = _first(sampling.temperature, self.defaults.temperature, 1.0)
        top_k = _first(sampling.top_k, self.defaults.top_k, 0)
        eos = [] if sampling.ignore_eos else [*self.defaults.eos_token_ids, *self.tokenizer.eos_token_ids]
        return Recipe(
            seed=seed if sampling.seed is None else sampling.seed,
            choice=0,
            temperature=0.0 if temperature < GREEDY_BELOW else float(temperature),
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            top_p=float(_first(sampling.top_p, self.defaults.top_p, 1.0)),
            min_p=float(_first(sampling.min_p, self.defaults.min_p, 0.0)),
            stop_token_ids=tuple(sorted({*sampling.stop_token_ids, *eos})),
            max_length=max_length,
            logprobs=sampling.logprobs,
            prompt_logprobs=sampling.prompt_logprobs,
        )


def _first(asked: Value | None, default: Value | None, neutral: Value) -> Value:
    return asked if asked is not None else default if default is not None else neutral
