"""The simulated device's KV memory.

The next token depends on all that is read back through a row's block tables, so a block that is wrong, shared
or stale changes the answer.
"""

import math
from collections.abc import Sequence
from typing import Any

from creche.engine.device.protocol import Copy, Logprob, RowResult, Span
from creche.engine.pooler import Pooler
from creche.engine.worker.backlog import ReadyRow
from creche.engine.worker.steering import DeadEndError
from creche.fuzz.simulator import model


class PagedStore:
    """The first table that keeps every position holds the model's entries.

    Each other table holds them too, marked as its own, and spoils the answer unless it gives back those in its
    span. So the right answer is the same whatever the spans.
    """

    def __init__(
        self, num_blocks: int, num_host_blocks: int, block_size: int, spans: Sequence[Span] = ("all",)
    ) -> None:
        self._block_size = block_size
        self._spans = spans
        self._pool: list[list[Any]] = [[-1] * block_size for _ in range(num_blocks)]
        self._host: list[list[Any]] = [[-1] * block_size for _ in range(num_host_blocks)]

    def copy(self, copy: Copy) -> None:
        source, target = (self._pool, self._host) if copy.to_host else (self._host, self._pool)
        for source_block, target_block in zip(copy.sources, copy.targets, strict=True):
            target[target_block] = source[source_block].copy()

    def forward(self, row: ReadyRow, tuning: int = 0) -> list[int]:
        """Write the row's KV, and return all of the residency's."""
        size, count = self._block_size, len(self._spans)
        tables = [row.block_table[number::count] for number in range(count)]
        has_entries = self._spans[0] == "all"
        if has_entries:
            entries = self._read(tables[0], 0, row.start)
        else:
            entries = model.entries_of(row.known[: row.start], tuning)
        others = range(has_entries, count)
        if row.start and not all(self._recalls(number, tables[number], entries) for number in others):
            entries[-1] = -1
        for position, token_id in enumerate(row.token_ids, row.start):
            entries.append(model.entry(token_id, entries[-1] if entries else 0, tuning))
            if has_entries:
                self._block(tables[0], position)[position % size] = entries[-1]
        for number in others:
            self._remember(number, tables[number], row, entries)
        return entries

    def _block(self, table: Sequence[int | None], position: int) -> list[Any]:
        block = table[position // self._block_size]
        return [-1] * self._block_size if block is None else self._pool[block]

    def _read(self, table: Sequence[int | None], start: int, stop: int) -> list[Any]:
        cells: list[Any] = []
        first = start - start % self._block_size
        for block in table[first // self._block_size : -(-stop // self._block_size)]:
            cells += [-1] * self._block_size if block is None else self._pool[block]
        return cells[start - first : stop - first]

    def _recalls(self, number: int, table: Sequence[int | None], entries: list[int]) -> bool:
        span, stop = self._spans[number], len(entries)
        start = 0 if span == "all" else stop - 1 if span == "state" else max(stop + 1 - span, 0)
        return self._read(table, start, stop) == [(number, entry) for entry in entries[start:]]

    def _remember(self, number: int, table: Sequence[int | None], row: ReadyRow, entries: list[int]) -> None:
        size, is_state = self._block_size, self._spans[number] == "state"
        for position in range(row.start, row.stop):
            block, offset = self._block(table, position), position % size
            block[offset] = number, entries[position]
            # A state is overwritten. It can go back only over a draft, or to compute one token again.
            if is_state and (lost := offset - max(len(row.draft), 1)) > 0:
                block[:lost] = [-1] * lost

    def pool(self, row: ReadyRow, entries: list[int], pooler: Pooler) -> RowResult:
        readout = row.opening.recipe.readout
        assert readout is not None, "a pooling model was asked for a token"
        if not row.samples:
            return row.succeed(None, ())
        seen = entries[row.start :] if pooler.needs_whole_prompt else entries
        return row.pooled(model.vector_of(seen, readout.second_segment, pooler.width).tobytes())

    def sample(self, row: ReadyRow, entries: list[int]) -> RowResult:
        recipe = row.opening.recipe
        scores = tuple(
            model.score(
                entries[: position + 1], row.opening.token_ids[position + 1], recipe.prompt_logprobs or 0
            )
            for position in row.scored
        )
        if not row.samples:
            return row.succeed(None, scores)
        try:
            token_id = model.next_token(entries, recipe, row.steerer)
        except DeadEndError as error:
            return row.fail(error)
        if recipe.logprobs is None:
            return row.succeed(Logprob(token_id, math.nan, ()), scores)
        return row.succeed(model.score(entries, token_id, recipe.logprobs), scores)
