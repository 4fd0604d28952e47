"""What a caller gets back. A whole answer is its stream's deltas, merged by `fold`."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Self

import attrs

from creche.engine.device.protocol import Logprob


@attrs.frozen
class Delta:
    """The next part of one choice's answer. In a `Result`, it is the whole answer."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if they were asked for
    # If asked for, these come with the first delta. The first entry is None: nothing predicts that token.
    prompt_logprobs: tuple[Logprob | None, ...] = ()
    finish_reason: str | None = None  # "stop" or "length", on the last delta
    stop_reason: str | int | None = None  # the item of `stop` or `stop_token_ids` that ended the answer


@attrs.frozen
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompt, found in the prefix cache


@attrs.frozen
class Result:
    """Every choice, in order. The properties are those of the first."""

    choices: tuple[Delta, ...]
    usage: Usage
    # For each prompt, its number of choices and its part of the usage.
    _parts: tuple[tuple[int, Usage], ...] = attrs.field(default=(), repr=False, eq=False)
    system_fingerprint: str | None = attrs.field(default=None, eq=False)

    def by_prompt(self) -> list[Self]:
        """A result for each prompt, as if it had been sent alone."""
        choices = iter(self.choices)
        return [
            type(self)(
                choices=tuple(attrs.evolve(c, index=i) for i, c in enumerate(islice(choices, count))),
                usage=usage,
                system_fingerprint=self.system_fingerprint,
            )
            for count, usage in self._parts
        ] or [self]

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> tuple[Logprob, ...]:
        return self.choices[0].logprobs

    @property
    def prompt_logprobs(self) -> tuple[Logprob | None, ...]:
        return self.choices[0].prompt_logprobs

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason


def fold(deltas: Iterable[Delta]) -> list[Delta]:
    """Merge the deltas into one for each choice, in the order that the choices first appear."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [_join(parts) for parts in by_choice.values()]


def _join(deltas: Sequence[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        index=deltas[0].index,
        text="".join(delta.text for delta in deltas),
        token_ids=tuple(chain.from_iterable(delta.token_ids for delta in deltas)),
        logprobs=tuple(chain.from_iterable(delta.logprobs for delta in deltas)),
        prompt_logprobs=deltas[0].prompt_logprobs,
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
    )
