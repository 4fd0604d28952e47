"""What a caller may ask of a generation."""

from collections.abc import Mapping, Sequence

import attrs

from creche.engine import checks
from creche.engine.errors import InvalidRequestError
from creche.engine.grammars.structured import Structured
from creche.engine.options import MAX_LOGPROBS
from creche.engine.text.reasoning import THINK_TAGS

MAX_N = 128
MAX_LOGIT_BIASES = 4096
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


def _strings(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value) if isinstance(value, list) else value  # type: ignore[return-value]


def _integers(value: Sequence[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, list | range) else value  # type: ignore[return-value]


def _pairs(value: Mapping[int, float] | tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    return tuple(value.items()) if isinstance(value, Mapping) else value


def _is_bias(pair: object) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and BIAS_VALUE.accepts(pair[1])


BIAS_VALUE = checks.number(-100, 100)
BIAS = checks.Check("a token id with a number from -100 to 100", _is_bias)
TRUNCATION = checks.Check("-1 or a positive integer", lambda x: type(x) is int and (x > 0 or x == -1))
TAGS = checks.Check(
    "a tuple of two short texts", lambda x: checks.several(checks.text(40), 2).accepts(x) and len(x) == 2
)


class RequestPart:
    """A base that makes the validators in `checks` raise `InvalidRequestError`."""

    @staticmethod
    def refusal(name: str, problem: str) -> Exception:
        return InvalidRequestError(f"{name} {problem}", name)


@attrs.frozen(kw_only=True)
class Sampling(RequestPart):
    """How to generate. A value out of range raises `InvalidRequestError` here, before any engine sees it.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` default to the model's
    generation_config.json, and failing that to no effect.
    `max_tokens` defaults to that file's `max_new_tokens`, and failing that to the rest of the context.
    """

    max_tokens: int | None = attrs.field(default=None, validator=checks.integer(0))
    temperature: float | None = attrs.field(default=None, validator=checks.number(0))
    top_k: int | None = attrs.field(default=None, validator=checks.integer(-1))  # 0 and -1 are off
    top_p: float | None = attrs.field(default=None, validator=checks.number(0, 1))  # 0 is greedy
    min_p: float | None = attrs.field(default=None, validator=checks.number(0, 1))
    seed: int | None = attrs.field(default=None, validator=checks.integer(-(2**63), 2**64 - 1))
    n: int = attrs.field(default=1, validator=checks.integer(1, MAX_N))
    stop: tuple[str, ...] = attrs.field(
        default=(), converter=_strings, validator=checks.several(checks.text(MAX_STOP_LENGTH), MAX_STOPS)
    )
    stop_token_ids: tuple[int, ...] = attrs.field(
        default=(), converter=_integers, validator=checks.token_ids(1024)
    )
    min_tokens: int = attrs.field(default=0, validator=checks.integer(0))
    presence_penalty: float = attrs.field(default=0.0, validator=checks.number(-2, 2))
    frequency_penalty: float = attrs.field(default=0.0, validator=checks.number(-2, 2))
    repetition_penalty: float | None = attrs.field(default=None, validator=checks.number(0.01, 100))
    logit_bias: tuple[tuple[int, float], ...] = attrs.field(
        default=(), converter=_pairs, validator=checks.several(BIAS, MAX_LOGIT_BIASES)
    )
    allowed_token_ids: tuple[int, ...] | None = attrs.field(
        default=None,
        converter=attrs.converters.optional(_integers),
        validator=checks.token_ids(2**18),
    )
    bad_words: tuple[str, ...] = attrs.field(
        default=(), converter=_strings, validator=checks.several(checks.text(128), 256)
    )
    structured: Structured | None = attrs.field(
        default=None, validator=checks.Check("a creche.Structured", lambda x: isinstance(x, Structured))
    )
    # The model may reason inside `reasoning_tags`, and `structured` applies to what follows them.
    reasoning: bool = attrs.field(default=False, validator=checks.BOOLEAN)
    # Keep only this many of the prompt's tokens. -1 keeps what leaves room for `max_tokens`.
    truncate_prompt_tokens: int | None = attrs.field(default=None, validator=TRUNCATION)
    ignore_eos: bool = attrs.field(default=False, validator=checks.BOOLEAN)
    include_stop_str_in_output: bool = attrs.field(default=False, validator=checks.BOOLEAN)
    skip_special_tokens: bool = attrs.field(default=True, validator=checks.BOOLEAN)
    # Each of these asks for the tokens' own logprobs, and for that many of the likeliest alternatives.
    # The engine's `max_logprobs` limits them further.
    logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, MAX_LOGPROBS))
    prompt_logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, MAX_LOGPROBS))
    # The end of the prompt that `truncate_prompt_tokens` cuts off.
    truncation_side: str = attrs.field(default="left", validator=checks.one_of("left", "right"))
    reasoning_tags: tuple[str, str] = attrs.field(default=THINK_TAGS, validator=TAGS)
    # With `reasoning`: after this many tokens of it, the model is made to close it.
    thinking_token_budget: int | None = attrs.field(default=None, validator=checks.integer(0))
    # Special tokens that stay in the text despite `skip_special_tokens`.
    kept_special_tokens: tuple[str, ...] = attrs.field(
        default=(), converter=_strings, validator=checks.several(checks.text(128), 64)
    )
    # If the context has no room for `max_tokens`, the answer ends where it is full, and is not refused.
    clamp_max_tokens: bool = attrs.field(default=False, validator=checks.BOOLEAN)

    def __attrs_post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise self.refusal("min_tokens", "must not be more than max_tokens")
        if self.thinking_token_budget is not None and not self.reasoning:
            raise self.refusal("thinking_token_budget", "needs reasoning to be on")
        if self.allowed_token_ids == ():
            raise self.refusal("allowed_token_ids", "must not be empty")


def one_for_each(sampling: Sampling | Sequence[Sampling] | None, num_prompts: int) -> Sequence[Sampling]:
    if sampling is None or isinstance(sampling, Sampling):
        return [sampling or Sampling()] * num_prompts
    if not isinstance(sampling, list | tuple) or not all(isinstance(own, Sampling) for own in sampling):
        raise Sampling.refusal("sampling", "must be a creche.Sampling, or a list of them")
    if len(sampling) != num_prompts:
        raise Sampling.refusal(
            "sampling", f"must have one item for each of {num_prompts} prompts, not {len(sampling)}"
        )
    return sampling
