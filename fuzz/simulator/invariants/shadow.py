"""What the prefix cache should hold, worked out from the scenario's salts and the device's results.

A cache that never hits, or that hits across salts or a reset, still gives the right answers, so no
other check would notice.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from creche.engine.device.protocol import RowResult, Span
from creche.engine.options import Options
from creche.engine.scheduling.residency import Residency, Ticket


class ShadowCache:
    def __init__(self, options: Options, spans: Sequence[Span], salts: Mapping[str, str | None]) -> None:
        """`salts` has each request's cache salt, by request id."""
        self._size = options.block_size
        self._is_on = options.enable_prefix_caching
        self._spans = spans
        self._salts = salts
        self._block_by_key: dict[tuple[int, int], int] = {}  # by the table and the key
        self._key_by_block: dict[int, tuple[int, int]] = {}
        self._chains: dict[int, list[int]] = {}  # by residency: the keys of its blocks that are confirmed
        self._stale: set[int] = set()  # residencies whose KV is from before a reset
        self._stale_swaps: set[Ticket] = set()

    def check_admission(self, residency: Residency, num_cached: int, num_restored: int) -> str | None:
        """Say what is wrong with the cache hits that a residency was admitted with, if anything."""
        keys = list(self._keys(residency, [], residency.token_ids[: residency.num_reusable_tokens]))
        expected = next(n for n in range(len(keys), -1, -1) if self._can_start_after(keys[:n]))
        self._chains[residency.id] = keys[: num_cached // self._size]
        if num_restored and residency.ticket in self._stale_swaps:
            self._stale.add(residency.id)
        self._stale_swaps.discard(residency.ticket)
        if num_cached > expected * self._size:
            return "a prefix was shared across salts or a reset"
        # With the cache off, siblings share a block only for as long as one holds it.
        return (
            "a cached prefix was computed again" if num_cached < expected * self._size and self._is_on else None
        )

    def is_ahead(self, residency: Residency) -> bool:
        """Whether it has offered the cache a block that no result has confirmed."""
        return residency.id not in self._stale and residency.num_published > len(self._chains[residency.id])

    def confirm(self, residency: Residency, result: RowResult) -> None:
        """Publish the residency's full blocks that a result confirms, before the planner has applied it."""
        if residency.id not in self._stale:
            chain = self._chains[residency.id]
            token_ids = [*residency.token_ids, *result.token_ids][: result.position]
            for key in self._keys(residency, chain, token_ids):
                for number, table in enumerate(residency.lease.tables):
                    if (block := table[len(chain)]) is not None and (number, key) not in self._block_by_key:
                        self._block_by_key[number, key] = block
                        # With the cache off, only hits that should not happen are checked, so keys stay.
                        if self._is_on:
                            self._key_by_block[block] = number, key
                chain.append(key)

    def reuse(self, blocks: Iterable[int | None]) -> None:
        for block in blocks:
            if block is not None and (key := self._key_by_block.pop(block, None)) is not None:
                del self._block_by_key[key]

    def leave(self, residency: Residency) -> None:
        self._chains.pop(residency.id, None)
        if residency.id in self._stale:
            self._stale_swaps.add(residency.ticket)

    def reset(self, swapped: list[Ticket]) -> None:
        self._block_by_key.clear()
        self._key_by_block.clear()
        self._stale.update(self._chains)
        self._stale_swaps.update(swapped)

    def _can_start_after(self, keys: Sequence[int]) -> bool:
        """Whether each table has a block for every position that the next token looks at."""
        stop = len(keys) * self._size
        for number, span in enumerate(self._spans):
            start = 0 if span == "all" else max(stop - 1 if span == "state" else stop + 1 - span, 0)
            if not all((number, key) in self._block_by_key for key in reversed(keys[start // self._size :])):
                return False
        return True

    def _keys(self, residency: Residency, known: list[int], token_ids: Sequence[int]) -> Iterator[int]:
        """The keys of the full blocks that follow the `known` ones, among these tokens."""
        name, adapter = residency.ticket.request_id, residency.ticket.adapter
        key = (
            known[-1]
            if known
            else hash((self._salts[name] if self._is_on else name, adapter and adapter.digest))
        )
        for start in range(len(known) * self._size, len(token_ids) - self._size + 1, self._size):
            yield (key := hash((key, *token_ids[start : start + self._size])))
