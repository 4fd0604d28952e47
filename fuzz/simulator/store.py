"""The simulated device's KV memory.

The next token depends on all that is read back through a row's block table, so a block that is wrong, shared or
stale changes the answer.
"""

import math

from creche.engine.device.protocol import Copy, Logprob, RowResult
from creche.engine.pooler import Pooler
from creche.engine.worker.backlog import ReadyRow
from creche.engine.worker.steering import DeadEndError
from creche.fuzz.simulator import model


class PagedStore:
    def __init__(self, num_blocks: int, num_host_blocks: int, block_size: int) -> None:
        self._block_size = block_size
        self._pool = [[-1] * block_size for _ in range(num_blocks)]
        self._host = [[-1] * block_size for _ in range(num_host_blocks)]

    def copy(self, copy: Copy) -> None:
        source, target = (self._pool, self._host) if copy.to_host else (self._host, self._pool)
        for source_block, target_block in zip(copy.sources, copy.targets, strict=True):
            target[target_block] = source[source_block].copy()

    def forward(self, row: ReadyRow, tuning: int = 0) -> list[int]:
        """Write the row's KV, and return all of the residency's."""
        table = row.block_table
        entries: list[int] = []
        for block in table[: -(-row.start // self._block_size)]:
            entries += self._pool[block]
        del entries[row.start :]
        for position, token_id in enumerate(row.token_ids, row.start):
            entries.append(model.entry(token_id, entries[-1] if entries else 0, tuning))
            self._pool[table[position // self._block_size]][position % self._block_size] = entries[-1]
        return entries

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
