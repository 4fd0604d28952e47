"""About how much memory the engine holds for a request, apart from its KV. These are CPython's sizes."""

import attrs

from creche.engine.requests.request import Request

MAX_UNREAD_TOKENS = 256  # for each choice
MAX_UNREAD_IN_ALL = 16384
PROMPT_TOKEN_BYTES = 16
CHOICE_BYTES = 4096
TOKEN_BYTES = 224  # for each output token that has not been read yet


@attrs.frozen
class Holdings:
    queued_bytes: int  # held from the moment that the request passes the door
    running_bytes: int  # the most that running adds, in this process and in the worker


def max_unread_tokens(request: Request) -> int:
    return min(MAX_UNREAD_TOKENS * len(request.choices), MAX_UNREAD_IN_ALL)


def holdings_of(request: Request, num_slots: int) -> Holdings:
    """It takes the first choice's recipe for all of theirs, as it is in a request over HTTP."""
    choices, recipe = request.choices, request.choices[0].recipe
    num_unread = min(sum(c.recipe.max_length - len(c.prompt) for c in choices), max_unread_tokens(request))
    steering = recipe.steering
    steering_bytes = 2 * steering.num_bytes + 96 * len(steering.logit_bias) if steering else 0
    return Holdings(
        queued_bytes=PROMPT_TOKEN_BYTES * request.num_prompt_tokens + CHOICE_BYTES * len(choices),
        running_bytes=sum(choice.grammar_bytes for choice in choices)
        + steering_bytes * min(len(choices), num_slots)
        + (TOKEN_BYTES + _logprob_bytes(recipe.logprobs)) * num_unread
        + _logprob_bytes(recipe.prompt_logprobs) * sum(len(choice.prompt) for choice in choices),
    )


def _logprob_bytes(num_top: int | None) -> int:
    return 0 if num_top is None else 176 + 128 * num_top
