"""Where a waiting residency would start, given the prefix cache and the swap space, and with which blocks."""

import attrs

from creche.engine.memory.paging import Paging
from creche.engine.memory.pool import BlockPool
from creche.engine.scheduling.residency import Residency
from creche.engine.scheduling.swap import SwapSpace


@attrs.frozen(kw_only=True)
class Start:
    position: int
    num_cached: int  # the cache supplies the positions before this, and the swap space any up to `position`
    # The rest have an item for each table, which has its hits from its first index on, and then new blocks.
    firsts: list[int]
    hits: list[list[int]]
    lengths: list[int]

    @property
    def all_hits(self) -> list[int]:
        return [block for blocks in self.hits for block in blocks]

    @property
    def num_new_blocks(self) -> int:
        return sum(self.lengths) - sum(self.firsts) - sum(map(len, self.hits))


def start_of(waiter: Residency, pool: BlockPool, paging: Paging, swap: SwapSpace) -> Start:
    keys = waiter.keys
    count = keys.num_cached(pool, paging, waiter.num_reusable_tokens) if keys else 0
    position = max(count * paging.block_size, swap.restorable(waiter))
    firsts = paging.first_needed(position)
    return Start(
        position=position,
        num_cached=count * paging.block_size,
        firsts=firsts,
        hits=[keys.find(pool, table, first, count) if keys else [] for table, first in enumerate(firsts)],
        lengths=paging.lengths(position, waiter.prefill_stop),
    )
