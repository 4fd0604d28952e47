"""What a caller gets back. A whole answer is the fold of its stream."""

from collections.abc import Iterable, Sequence
from itertools import chain

import attrs

from creche.engine.device.protocol import Logprob


@attrs.frozen
class Delta:
    """A piece of one choice, or, once folded, all of it."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[Logprob, ...] = ()  # one for each token, if they were asked for
    # If asked for, these come with the first piece. The first is None: nothing predicts that token.
    prompt_logprobs: tuple[Logprob | None, ...] = ()
    finish_reason: str | None = None  # "stop" or "length", on the last piece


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
    """One delta for each choice among them, in the order that they first appear."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [_join(pieces) for pieces in by_choice.values()]


def _join(pieces: Sequence[Delta]) -> Delta:
    if len(pieces) == 1:
        return pieces[0]
    return Delta(
        pieces[0].index,
        "".join(piece.text for piece in pieces),
        tuple(chain.from_iterable(piece.token_ids for piece in pieces)),
        tuple(chain.from_iterable(piece.logprobs for piece in pieces)),
        pieces[0].prompt_logprobs,
        pieces[-1].finish_reason,
    )
