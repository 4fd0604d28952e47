"""The door: turns what a caller sent into tokens and a recipe that are certain to run, or refuses it."""

from array import array
from collections.abc import Sequence

import attrs

from creche.engine import checks
from creche.engine.device.protocol import Recipe
from creche.engine.door.recipes import base_recipe, check_ids
from creche.engine.errors import InvalidRequestError
from creche.engine.models.config import GenerationConfig
from creche.engine.options import MAX_LOGPROBS
from creche.engine.pooler import Pooler
from creche.engine.requests.sampling import Sampling
from creche.engine.text.prompts import Chat, Text, explicit
from creche.engine.text.template import Template
from creche.engine.text.tokenizer import Tokenizer

PART_CHARACTERS = 1 << 16  # `_refuse_early` tokenizes this many at a time


@attrs.frozen
class Door:
    """The door's blocking work, whose time grows with the input. `Intake` decides where each call runs."""

    tokenizer: Tokenizer
    defaults: GenerationConfig
    vocab_size: int
    max_model_len: int
    limited_by_pool: bool = False  # `max_model_len` was lowered to what the pool holds
    template: Template = attrs.Factory(Template)
    caps_answers: bool = False  # the operator set `max_new_tokens`, which makes it a limit and not a default
    max_logprobs: int = MAX_LOGPROBS
    pooler: Pooler | None = None  # with one, the model pools and cannot generate

    @property
    def max_characters(self) -> int:
        """The length beyond which no text can fit in the context."""
        return self.max_model_len * self.tokenizer.max_token_length

    def recipe(self, sampling: Sampling, seed: int, grammar: str | None = None) -> Recipe:
        for param in ("logprobs", "prompt_logprobs"):
            if (asked := getattr(sampling, param) or 0) > self.max_logprobs:
                raise InvalidRequestError(
                    f"{param} must be at most {self.max_logprobs}, not {asked}. Ask for fewer, or raise "
                    f"--max-logprobs, which goes up to {MAX_LOGPROBS}.",
                    param,
                )
        return base_recipe(
            sampling,
            seed,
            grammar,
            tokenizer=self.tokenizer,
            defaults=self.defaults,
            vocab_size=self.vocab_size,
        )

    def read(self, given: object, kept: slice | None, max_tokens: int | None) -> Sequence[int]:
        """A prompt's tokens, or the `kept` ones. Refuses a prompt that leaves no room to answer."""
        prompt, param = self.render(given)
        if isinstance(prompt, Text) and not kept:
            self._refuse_early(prompt, param)
        token_ids = self._encode(prompt, param, kept)
        if not token_ids:
            raise InvalidRequestError(f"{param} must not be empty", param)
        self.max_length(len(token_ids), max_tokens, param)
        return self.as_array(token_ids, param)

    def kept(self, sampling: Sampling) -> slice | None:
        """The part of each prompt's tokens that truncation leaves."""
        if (count := sampling.truncate_prompt_tokens) is None:
            return None
        if count == -1:
            count = max(self.max_model_len - (self.room_needed(sampling) or 1), 1)
        return slice(-count, None) if sampling.truncation_side == "left" else slice(None, count)

    def encode(self, given: object) -> Sequence[int]:
        """A prompt's tokens, whether or not they fit in the context."""
        prompt, param = self.render(given)
        return self.as_array(self._encode(prompt, param), param)

    def decode(self, token_ids: Sequence[int]) -> str:
        check_ids(token_ids, self.vocab_size, "tokens")
        return self.tokenizer.decode(token_ids)

    def max_length(self, num_prompt_tokens: int, max_tokens: int | None, param: str = "prompt") -> int:
        """The most tokens in the prompt and its answer together. Raises if they cannot fit in the context."""
        room = self.max_model_len - num_prompt_tokens
        if room < (0 if max_tokens == 0 else 1):
            raise self.too_long(f"the prompt has {num_prompt_tokens} and the answer needs room too", param)
        if max_tokens is None:
            return self.max_model_len
        if max_tokens > room:
            total, asked = checks.show(num_prompt_tokens + max_tokens), checks.show(max_tokens)
            problem = f"the request needs {total} ({num_prompt_tokens} in the prompt, {asked} in max_tokens)"
            raise self.too_long(problem, "max_tokens")
        return num_prompt_tokens + max(max_tokens, 1)  # for 0, a token is still sampled, and then dropped

    def length_limit(self, num_prompt_tokens: int, sampling: Sampling) -> int:
        """The length at which the prompt and its answer end, by all the limits together."""
        max_length = self.max_length(num_prompt_tokens, self.room_needed(sampling))
        if sampling.min_tokens > max_length - num_prompt_tokens:
            raise self.too_long("the prompt and min_tokens need more", "min_tokens")
        return min(max_length, num_prompt_tokens + self._answer_limit(sampling))

    def room_needed(self, sampling: Sampling) -> int | None:
        """The tokens of answer for which the context must have room, or None if any room at all will do."""
        return None if sampling.clamp_max_tokens and sampling.max_tokens else sampling.max_tokens

    def _answer_limit(self, sampling: Sampling) -> int:
        """The most tokens in an answer, by `max_tokens` and the generation config's `max_new_tokens`."""
        limit = self.defaults.max_new_tokens
        asked = self.max_model_len if sampling.max_tokens is None else max(sampling.max_tokens, 1)
        if limit is None or (sampling.max_tokens is not None and not self.caps_answers):
            return asked
        if self.caps_answers and sampling.min_tokens > limit:
            raise InvalidRequestError(f"min_tokens must be at most {limit}, this server's limit", "min_tokens")
        return min(asked, max(limit, sampling.min_tokens))

    def too_long(self, problem: str, param: str) -> InvalidRequestError:
        remedy = (
            "Shorten it, or give truncate_prompt_tokens."
            if self.pooler
            else "Shorten the prompt or lower max_tokens."
        )
        why = " (all that the KV pool holds)" if self.limited_by_pool else ""
        return InvalidRequestError(
            f"This model's maximum context length is {self.max_model_len} tokens{why}, but {problem}. {remedy}",
            param,
            code="context_length_exceeded",
        )

    def render(self, given: object) -> tuple[object, str]:
        """The prompt, with any chat rendered as text, and the name of the field that its errors should cite."""
        prompt = explicit(given)
        if isinstance(prompt, Chat):
            return Text(self.tokenizer.render(self.template.fit(prompt)), prompt.add_special_tokens), "messages"
        return prompt, "prompt"

    def as_array(self, token_ids: Sequence[int], param: str) -> Sequence[int]:
        check_ids(token_ids, self.vocab_size, param)
        return array("i", token_ids)

    def _encode(self, prompt: object, param: str, kept: slice | None = None) -> Sequence[int]:
        if isinstance(prompt, Text):
            if kept and (kept.stop or -kept.start) <= self.max_model_len:
                # The tokens that are kept lie within this many characters of their end, so skip the rest.
                text, most = prompt.text, self.max_characters
                prompt = attrs.evolve(prompt, text=text[:most] if kept.stop else text[-most:])
            self._check_text(prompt.text, param)
            special = prompt.add_special_tokens
            prompt = self.tokenizer.encode(prompt.text, add_special_tokens=special) if prompt.text else []
        if not isinstance(prompt, list | tuple | range):
            raise InvalidRequestError("prompt must be text, a list of token ids or a list of messages", param)
        return prompt[kept] if kept else prompt

    def _refuse_early(self, prompt: Text, param: str) -> None:
        """Count a very long text's tokens a part at a time, and stop once they are far too many."""
        if len(prompt.text) > max(PART_CHARACTERS, 8 * self.max_model_len):
            self._check_text(prompt.text, param)
            count = 0
            for start in range(0, len(prompt.text), PART_CHARACTERS):
                part = prompt.text[start : start + PART_CHARACTERS]
                count += len(self.tokenizer.encode(part, add_special_tokens=False))
                if count > 2 * self.max_model_len:
                    raise self.too_long(f"the prompt has more than {2 * self.max_model_len}", param)

    def _check_text(self, text: str, param: str) -> None:
        if len(text) > self.max_characters:
            raise self.too_long(f"the prompt's {len(text)} characters cannot fit", param)
        check_unicode(text, param)


def check_unicode(text: str, param: str) -> None:
    if not checks.is_unicode(text):
        raise InvalidRequestError(f"{param} holds a lone surrogate, which is not valid Unicode", param)
