"""The door: turns what a caller sent into a `Request` that is certain to be runnable, or refuses it."""

from array import array
from collections.abc import Mapping, Sequence
from hashlib import sha256

import attrs

from creche.engine import checks
from creche.engine.device.protocol import Recipe
from creche.engine.errors import InvalidRequestError
from creche.engine.models.config import GenerationConfig
from creche.engine.requests.prompts import Chat, Text
from creche.engine.requests.recipes import base_recipe, check_ids, for_prompt, thinking_after
from creche.engine.requests.sampling import RequestPart, Sampling
from creche.engine.requests.tokenizer import Tokenizer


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
    starts_thinking: bool  # the prompt ends inside <think>


@attrs.frozen
class Request:
    id: str
    arrival: float
    priority: int
    salt: bytes | None  # None keeps it out of the prefix cache
    sampling: Sampling
    orders: tuple[Order, ...]  # the `n` choices of the first prompt, then those of the next

    @property
    def num_prompt_tokens(self) -> int:
        """A prompt counts once, however many choices it has."""
        return sum(len(order.prompt) for order in self.orders[:: self.sampling.n])


@attrs.frozen
class Door:
    tokenizer: Tokenizer
    defaults: GenerationConfig
    vocab_size: int
    max_model_len: int
    limited_by_pool: bool = False

    def orders(
        self, prompts: Sequence[object], sampling: Sampling, seed: int, grammar: str | None = None
    ) -> tuple[Order, ...]:
        """Tokenizes, so it belongs off the event loop."""
        base = base_recipe(sampling, seed, grammar, self.tokenizer, self.defaults, self.vocab_size)
        settings = sha256(repr(sampling).encode()).digest()
        keep = sampling.truncate_prompt_tokens
        if keep == -1:
            keep = max(self.max_model_len - (sampling.max_tokens or 1), 1)
        orders: list[Order] = []
        for prompt in prompts:
            token_ids, param = self.encode(prompt, keep)
            if not token_ids:
                raise InvalidRequestError(f"{param} must not be empty", param)
            max_length = self._max_length(len(token_ids), sampling.max_tokens, param)
            check_ids(token_ids, self.vocab_size, param)
            if sampling.min_tokens > max_length - len(token_ids):
                raise self._too_long("the prompt and min_tokens need more", "min_tokens")
            thinking = thinking_after(token_ids, self.tokenizer) if sampling.reasoning else False
            recipe = for_prompt(base, len(token_ids), max_length, thinking)
            fingerprint = sha256(settings + array("q", token_ids).tobytes()).digest()
            for choice in range(sampling.n):
                orders.append(
                    Order(
                        len(orders), token_ids, attrs.evolve(recipe, choice=choice), fingerprint, bool(thinking)
                    )
                )
        return tuple(orders)

    def decode(self, token_ids: Sequence[int]) -> str:
        if len(token_ids) > self._max_characters:
            raise InvalidRequestError(f"tokens may hold at most {self._max_characters} ids", "tokens")
        check_ids(token_ids, self.vocab_size, "tokens")
        return self.tokenizer.decode(token_ids)

    @property
    def _max_characters(self) -> int:
        """No longer text can fit in the context."""
        return self.max_model_len * self.tokenizer.max_token_length

    def encode(self, prompt: object, keep: int | None = None) -> tuple[tuple[int, ...], str]:
        """The prompt's tokens, or the last `keep` of them, and the field to blame for them."""
        param = "prompt"
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = Chat(prompt)
        if isinstance(prompt, Chat):
            prompt, param = Text(self.tokenizer.render(prompt), prompt.add_special_tokens), "messages"
        if isinstance(prompt, str):
            prompt = Text(prompt)
        if isinstance(prompt, Text):
            if keep and keep <= self.max_model_len:
                prompt = attrs.evolve(prompt, text=prompt.text[-self._max_characters :])
            prompt = self._tokenize(prompt, param) if prompt.text else []
        if not isinstance(prompt, list | tuple | range):
            raise InvalidRequestError("prompt must be text, a list of token ids or a list of messages", param)
        return tuple(prompt[-keep:] if keep else prompt), param

    def _tokenize(self, prompt: Text, param: str) -> list[int]:
        if len(prompt.text) > self._max_characters:
            raise self._too_long(f"the prompt's {len(prompt.text)} characters cannot fit", param)
        if not checks.is_unicode(prompt.text):
            raise InvalidRequestError(f"{param} holds a lone surrogate, which is not valid Unicode", param)
        return self.tokenizer.encode(prompt.text, add_special_tokens=prompt.add_special_tokens)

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
