"""The reader's end of a request."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

import trio

from creche.engine.requests.holdings import Holdings
from creche.engine.requests.life import Life
from creche.engine.requests.results import Delta, Result, Usage, fold


class Stream:
    """Iterates over deltas. A reader that is behind gets each choice's pending tokens merged into one."""

    def __init__(self, life: Life, holdings: Holdings) -> None:
        self.holdings = holdings  # for a caller that keeps a budget of memory
        self._life = life
        self._pending: deque[Delta] = deque()
        self._num_read_tokens = 0

    @property
    def id(self) -> str:
        return self._life.request.id

    @property
    def prompts(self) -> list[tuple[int, ...]]:
        """The token ids of each choice's prompt, by the choice's index."""
        return [choice.prompt for choice in self._life.request.choices]

    @property
    def system_fingerprint(self) -> str | None:
        """Names all that decides the answer's bits. It is known by the first delta."""
        return self._life.system_fingerprint

    def starts_thinking(self, index: int) -> bool:
        """With `Sampling.reasoning`: whether this choice's prompt has already opened the reasoning."""
        return self._life.request.choices[index].starts_thinking

    @property
    def usage(self) -> Usage:
        """The token counts for what has been read so far. A prompt counts once, however many choices it has."""
        return Usage(
            prompt_tokens=self._life.request.num_prompt_tokens,
            completion_tokens=self._num_read_tokens,
            cached_tokens=self._life.num_cached_tokens,
        )

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Delta:
        if self._pending:
            await trio.lowlevel.checkpoint()
        else:
            self._pending.extend(await self._life.outbox.take())
        if not self._pending:
            raise StopAsyncIteration
        delta = self._pending.popleft()
        self._num_read_tokens += len(delta.token_ids)
        return delta

    async def result(self) -> Result:
        """Read to the end, and merge each choice's remaining deltas into one."""
        choices = fold([delta async for delta in self])
        choices.sort(key=lambda choice: choice.index)
        return Result(tuple(choices), self.usage, tuple(self._parts(choices)), self.system_fingerprint)

    def _parts(self, deltas: Sequence[Delta]) -> Iterator[tuple[int, Usage]]:
        choices = self._life.request.choices
        for _, group in groupby(deltas, key=lambda delta: choices[delta.index].prompt_index):
            own = list(group)
            first = own[0].index - choices[own[0].index].recipe.choice
            num_tokens = sum(len(delta.token_ids) for delta in own)
            yield len(own), Usage(len(choices[first].prompt), num_tokens, self._life.cached_by_choice[first])
