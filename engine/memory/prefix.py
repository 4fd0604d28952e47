"""The keys of the prefix cache: a chain of hashes, each covering the request's salt and every token so far."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from creche.engine.memory.paging import Paging
from creche.engine.memory.pool import BlockPool


class PrefixKeys:
    """The keys of the full blocks of a token list that only grows, computed as they are asked for."""

    def __init__(self, token_ids: Sequence[int], block_size: int, root: bytes) -> None:
        """`root` starts the chain, so lists with different roots share no key."""
        self._token_ids = token_ids
        self._block_size = block_size
        self._chain = [sha256(b"root" + root).digest()]

    def __getitem__(self, index: int) -> bytes:
        while len(self._chain) <= index + 1:
            start = (len(self._chain) - 1) * self._block_size
            tokens = self._token_ids[start : start + self._block_size]
            assert len(tokens) == self._block_size, "only a full block has a key"
            self._chain.append(sha256(b"next" + self._chain[-1] + array("q", tokens).tobytes()).digest())
        return self._chain[index + 1]

    def in_table(self, table: int, index: int) -> bytes:
        """The key that the pool knows a block by. Every table has a block for the same tokens."""
        return b"%s%d" % (self[index], table)

    def find(self, pool: BlockPool, table: int, first: int, stop: int) -> list[int]:
        """A table's cached blocks from `first` on, up to `stop` or the first that is missing."""
        return pool.find(self.in_table(table, index) for index in range(first, stop))

    def num_cached(self, pool: BlockPool, paging: Paging, num_tokens: int) -> int:
        """The last block edge within `num_tokens`, in blocks, at which every table has all that it needs."""
        count = num_tokens // self._block_size
        # A gap in a table rules out every later edge that needs the block, so go back until none has one.
        table = num_sound = 0
        while num_sound < paging.num_tables:
            first = paging.first_needed(count * self._block_size)[table]
            reached = first + len(self.find(pool, table, first, count))
            if reached < count:
                count, num_sound = reached, 0
            else:
                table, num_sound = (table + 1) % paging.num_tables, num_sound + 1
        return count
