"""Leases: the only way to hold blocks.

A lease has one owner, who closes it, and is borrowed by each step or copy that touches its blocks. Closing
never waits; the blocks go back when the owner and the last borrower have both let go.
"""

from collections.abc import Sequence
from itertools import zip_longest

from creche.engine.memory.pool import BlockPool

Table = list[int | None]  # None stands for a block that lies behind a window


class Lease:
    __slots__ = ("_num_borrowers", "_pool", "closed", "firsts", "length", "tables")

    def __init__(self, pool: BlockPool, num_tables: int = 1) -> None:
        self._pool = pool
        self._num_borrowers = 0
        self.tables: list[Table] = [[] for _ in range(num_tables)]  # empty once the blocks are back in the pool
        self.firsts = [0] * num_tables  # where each table's blocks begin
        self.length = 0  # of the shortest table
        self.closed = False

    @property
    def blocks(self) -> list[int]:
        """All that it holds, in order of position."""
        return [block for column in zip_longest(*self.tables) for block in column if block is not None]

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self.tables)) - sum(self.firsts)

    def between(self, firsts: Sequence[int], stop: int) -> list[int]:
        """Each table's blocks from its own first up to `stop`, one table after another."""
        parts = (table[first:stop] for table, first in zip(self.tables, firsts, strict=True))
        return [block for part in parts for block in part if block is not None]

    def begin(self, firsts: Sequence[int], shared: Sequence[Sequence[int]] = ()) -> None:
        """Start each table at its first index, with any blocks that it shares with others."""
        assert not self.closed and not self.num_blocks
        self.firsts, self.tables = list(firsts), [[None] * first for first in firsts]
        for table, blocks in zip(self.tables, shared, strict=False):
            for block in blocks:
                self._pool.share(block)
            table += blocks

    def shortfall(self, lengths: Sequence[int]) -> int:
        """How many blocks `extend` would take."""
        return sum([max(length - len(table), 0) for table, length in zip(self.tables, lengths, strict=True)])

    def extend(self, lengths: Sequence[int]) -> None:
        """Make each table at least this long. The caller has checked that the pool has enough."""
        assert not self.closed
        for table, length in zip(self.tables, lengths, strict=True):
            table += [self._pool.allocate() for _ in range(length - len(table))]
        self.length = min(map(len, self.tables))

    def trim(self, firsts: Sequence[int]) -> None:
        """Give back each table's blocks before its new first. No step in flight may need them."""
        for number, (table, first) in enumerate(zip(self.tables, firsts, strict=True)):
            for index in range(self.firsts[number], first):
                block, table[index] = table[index], None
                assert block is not None
                self._pool.release(block)
                self.firsts[number] += 1

    def borrow(self) -> None:
        assert not self.closed
        self._num_borrowers += 1

    def give_back(self) -> None:
        assert self._num_borrowers > 0
        self._num_borrowers -= 1
        if self.closed:
            self._release_if_unused()

    def close(self) -> None:
        assert not self.closed
        self.closed = True
        self._release_if_unused()

    def _release_if_unused(self) -> None:
        if self._num_borrowers == 0:
            # Last block first: the cache then evicts the tail of a prefix before its head.
            for block in reversed(self.blocks):
                self._pool.release(block)
            self.tables, self.firsts, self.length = [], [], 0
