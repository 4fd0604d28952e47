"""From what a caller asked for to a recipe: defaults filled in, words tokenized, ids checked."""

from array import array
from collections.abc import Sequence
from typing import TypeVar

import attrs
import numpy as np

from creche.engine import checks
from creche.engine.device.protocol import Recipe, Steering
from creche.engine.errors import InvalidRequestError
from creche.engine.models.config import GenerationConfig
from creche.engine.requests.sampling import Sampling
from creche.engine.text.tokenizer import Tokenizer

GREEDY_BELOW = 1e-5  # a lower temperature is greedy in effect, and would overflow the logits
Value = TypeVar("Value")


def check_ids(token_ids: Sequence[object], vocab_size: int, param: str) -> None:
    if not checks.are_ids(token_ids, vocab_size):
        index = next(i for i, t in enumerate(token_ids) if type(t) is not int or not 0 <= t < vocab_size)
        raise InvalidRequestError(f"token {index} of {param} must be an id from 0 to {vocab_size - 1}", param)


def base_recipe(
    sampling: Sampling,
    seed: int,
    grammar: str | None,
    tokenizer: Tokenizer,
    defaults: GenerationConfig,
    vocab_size: int,
) -> Recipe:
    """The part of a recipe that all of a request's choices share. `for_prompt` completes it."""
    check_ids(sampling.stop_token_ids, vocab_size, "stop_token_ids")
    check_ids(sampling.allowed_token_ids or (), vocab_size, "allowed_token_ids")
    check_ids([token_id for token_id, _ in sampling.logit_bias], vocab_size, "logit_bias")

    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    words = [spelling for word in sampling.bad_words for spelling in (word.lstrip(), " " + word.lstrip())]
    steering = Steering(
        presence_penalty=float(sampling.presence_penalty),
        frequency_penalty=float(sampling.frequency_penalty),
        repetition_penalty=float(_first(sampling.repetition_penalty, defaults.repetition_penalty, 1.0)),
        logit_bias=tuple((token_id, float(bias)) for token_id, bias in sampling.logit_bias),
        min_tokens=sampling.min_tokens,
        allowed=_bit_mask(sampling.allowed_token_ids, vocab_size) if sampling.allowed_token_ids else None,
        bad_words=tuple(array("i", token_ids).tobytes() for token_ids in map(encode, words) if token_ids),
        grammar=grammar,
    )
    if sampling.reasoning and (grammar is not None or sampling.thinking_token_budget is not None):
        opener, closer = map(encode, sampling.reasoning_tags)
        if grammar is not None:
            # Under a grammar, the model opens its reasoning with one token that the grammar is made to allow.
            # That token must be the whole tag or a special one, or it could also begin an invalid answer.
            opener = opener[:1] if len(opener) == 1 or any(map(tokenizer.is_special, opener[:1])) else ()
        steering = attrs.evolve(
            steering, think_open=opener, think_close=closer, think_budget=sampling.thinking_token_budget
        )

    top_p = _first(sampling.top_p, defaults.top_p, 1.0)
    temperature = _first(sampling.temperature, defaults.temperature, 1.0) if top_p else 0.0
    top_k = _first(sampling.top_k, defaults.top_k, 0)
    eos = [] if sampling.ignore_eos else [*defaults.eos_token_ids, *tokenizer.eos_token_ids]
    return Recipe(
        seed=seed if sampling.seed is None else sampling.seed,
        temperature=0.0 if temperature < GREEDY_BELOW else float(temperature),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        top_p=float(top_p or 1.0),
        min_p=float(_first(sampling.min_p, defaults.min_p, 0.0)),
        stop_token_ids=tuple(sorted(t for t in {*sampling.stop_token_ids, *eos} if 0 <= t < vocab_size)),
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        steering=None if steering == Steering() else steering,
    )


def for_prompt(recipe: Recipe, num_prompt_tokens: int, max_length: int, thinking: bool | None) -> Recipe:
    """`thinking` is True if the prompt has opened the reasoning, and None if the model may still open it."""
    steering = recipe.steering
    if steering is not None:
        steering = attrs.evolve(
            steering,
            num_prompt_tokens=num_prompt_tokens,
            starts_thinking=bool(thinking),
            think_open=steering.think_open if thinking is None else (),
        )
    return attrs.evolve(recipe, max_length=max_length, steering=steering)


def _bit_mask(token_ids: Sequence[int], vocab_size: int) -> bytes:
    mask = np.zeros(vocab_size, np.bool_)
    mask[np.array(token_ids)] = True
    return np.packbits(mask, bitorder="little").tobytes()


def _first(asked: Value | None, default: Value | None, neutral: Value) -> Value:
    return asked if asked is not None else default if default is not None else neutral
