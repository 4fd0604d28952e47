"""Which layers share a block table.

Layers that remember different spans give their blocks back at different times, so they need different tables.
All tables draw on one pool, whose blocks are of one size. So the layers are put in groups that about fill one.
"""

from collections.abc import Sequence
from itertools import accumulate

import attrs

from creche.engine.device.protocol import Span
from creche.engine.models.caches.specs import CacheSpec, StateSpec
from creche.engine.models.config import ModelConfig

ALIGNMENT_BYTES = 64
TOLERATED_WASTE = 1.125  # up to this, fewer tables are worth more than fuller blocks


@attrs.frozen
class CacheGroups:
    spans: tuple[Span, ...]  # of each table
    tables: tuple[int, ...]  # of each layer

    def offsets(self, specs: Sequence[CacheSpec], block_size: int) -> tuple[list[int], int]:
        """Where each layer's cache lies in a block of its table, and the size of a block, in bytes."""
        offsets, used = [], [0] * len(self.spans)
        for table, spec in zip(self.tables, specs, strict=True):
            offsets.append(used[table])
            used[table] += spec.block_bytes(block_size) if len(used) == 1 else _aligned(spec, block_size)
        return offsets, max(used)


def group_caches(
    config: ModelConfig, specs: Sequence[CacheSpec], block_size: int, max_length: int
) -> CacheGroups:
    sizes = [_aligned(spec, block_size) for spec in specs]
    kinds: dict[Span, list[int]] = {}
    for layer, span in enumerate(_spans(config, specs, max_length)):
        if sizes[layer]:
            kinds.setdefault(span, []).append(layer)
    if len(kinds) <= 1:
        return CacheGroups(spans=(next(iter(kinds), "all"),), tables=(0,) * len(specs))

    def badness(capacity: int) -> tuple[float, int]:
        counts = [len(_pack(layers, sizes, capacity)) for layers in kinds.values()]
        totals = [sum(sizes[layer] for layer in layers) for layers in kinds.values()]
        wastes = (count * capacity / total for count, total in zip(counts, totals, strict=True))
        return max(*wastes, TOLERATED_WASTE), sum(counts)

    sums = {size for layers in kinds.values() for size in accumulate(sizes[layer] for layer in layers)}
    capacity = min(sorted(size for size in sums if size >= max(sizes)), key=badness)
    # Those that keep every position go first, since their hits bound the search for a cached prefix.
    groups = [
        (span, group)
        for span in sorted(kinds, key=lambda span: span != "all")
        for group in _pack(kinds[span], sizes, capacity)
    ]
    own = {layer: table for table, (_, group) in enumerate(groups) for layer in group}
    return CacheGroups(tuple(span for span, _ in groups), tuple(own[owner] for owner in config.cache_owners))


def _spans(config: ModelConfig, specs: Sequence[CacheSpec], max_length: int) -> list[Span]:
    """A cache must reach as far back as the furthest that any layer looks in it."""
    windows, reaches = config.windows or (0,) * len(specs), [0] * len(specs)
    for owner, window in zip(config.cache_owners, windows, strict=True):
        reaches[owner] = max(reaches[owner], max_length if config.foreign else window or max_length)
    return [
        "state" if isinstance(spec, StateSpec) else "all" if reach >= max_length else reach
        for spec, reach in zip(specs, reaches, strict=True)
    ]


def _pack(layers: Sequence[int], sizes: Sequence[int], capacity: int) -> list[list[int]]:
    groups: list[list[int]] = []
    room = 0
    for layer in layers:
        if sizes[layer] > room:
            groups.append([])
            room = capacity
        groups[-1].append(layer)
        room -= sizes[layer]
    return groups


def _aligned(spec: CacheSpec, block_size: int) -> int:
    return spec.block_bytes(block_size) + -spec.block_bytes(block_size) % ALIGNMENT_BYTES
