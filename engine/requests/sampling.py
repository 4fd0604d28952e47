"""What a caller may ask of a generation."""

from collections.abc import Sequence

import attrs

from creche.engine import checks
from creche.engine.errors import InvalidRequestError

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


def _strings(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value) if isinstance(value, list) else value  # type: ignore[return-value]


def _integers(value: Sequence[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, list | range) else value  # type: ignore[return-value]


class RequestPart:
    @staticmethod
    def refusal(name: str, problem: str) -> Exception:
        return InvalidRequestError(f"{name} {problem}", name)


@attrs.frozen(kw_only=True)
class Sampling(RequestPart):
    """How to generate. A value out of range raises `InvalidRequestError` here, before any engine sees it.

    `temperature`, `top_k`, `top_p` and `min_p` default to the model's generation_config.json, and failing
    that to no effect. `max_tokens` defaults to the rest of the context.
    """

    max_tokens: int | None = attrs.field(default=None, validator=checks.integer(0))
    temperature: float | None = attrs.field(default=None, validator=checks.number(0))
    top_k: int | None = attrs.field(default=None, validator=checks.integer(-1))  # 0 and -1 are off
    top_p: float | None = attrs.field(default=None, validator=checks.number(0, 1, above=True))
    min_p: float | None = attrs.field(default=None, validator=checks.number(0, 1))
    seed: int | None = attrs.field(default=None, validator=checks.integer(-(2**63), 2**64 - 1))
    n: int = attrs.field(default=1, validator=checks.integer(1, MAX_N))
    stop: tuple[str, ...] = attrs.field(
        default=(), converter=_strings, validator=checks.several(checks.text(MAX_STOP_LENGTH), MAX_STOPS)
    )
    stop_token_ids: tuple[int, ...] = attrs.field(
        default=(), converter=_integers, validator=checks.several(checks.integer(0), 1024)
    )
    ignore_eos: bool = attrs.field(default=False, validator=checks.BOOLEAN)
    include_stop_str_in_output: bool = attrs.field(default=False, validator=checks.BOOLEAN)
    skip_special_tokens: bool = attrs.field(default=True, validator=checks.BOOLEAN)
    # Each of these asks for the tokens' own logprobs, and for that many of the likeliest alternatives.
    logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, MAX_LOGPROBS))
    prompt_logprobs: int | None = attrs.field(default=None, validator=checks.integer(0, MAX_LOGPROBS))
