"""The memory that holds the KV: the pool's blocks on the device, and the swap space's on the host."""

import math
import mmap
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from creche.engine.device.protocol import Copy
from creche.engine.models.caches.groups import CacheGroups
from creche.engine.models.caches.specs import CacheSpec, KvSpec

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]


def shared_with_forks(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory that stays when a fork which wrote to it dies. It costs nothing until it is touched."""
    if not (num_bytes := math.prod(shape) * dtype.itemsize):
        return torch.empty(tuple(shape), dtype=dtype)
    pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # few systems have huge pages for shared memory
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape))


class KvStore:
    def __init__(
        self,
        specs: Sequence[CacheSpec],
        groups: CacheGroups,
        block_size: int,
        num_blocks: int,
        num_host_blocks: int,
        on_device: Allocate,
        on_host: Allocate,
    ) -> None:
        self.padding_block = num_blocks  # lies beyond the pool, and takes the KV of padding and warm-up
        if len(groups.spans) == 1:
            self._pools, self.layers = _by_layer(specs, block_size, num_blocks + 1, on_device)
        else:
            self._pools, self.layers = _by_block(specs, groups, block_size, num_blocks + 1, on_device)
        self._swap_spaces = [on_host((num_host_blocks, *pool.shape[1:]), pool.dtype) for pool in self._pools]

    def pairs(self, copy: Copy) -> list[tuple[Tensor, Tensor]]:
        """The source and target tensors of each block in `copy`."""
        pairs = []
        for pool, swap_space in zip(self._pools, self._swap_spaces, strict=True):
            source, target = (pool, swap_space) if copy.to_host else (swap_space, pool)
            pairs += [(source[a], target[b]) for a, b in zip(copy.sources, copy.targets, strict=True)]
        return pairs


# Each of these returns tensors that hold all of a block between them, blocks first; and each layer's cache.


def _by_layer(
    specs: Sequence[CacheSpec], block_size: int, num_blocks: int, allocate: Allocate
) -> tuple[list[Tensor], list[Tensor]]:
    """A layer's blocks lie together, so its attention touches few pages. Like layers share a tensor."""
    pools, layers_by_spec = [], {}
    for spec, num_layers in Counter(specs).items():
        layers = allocate((num_layers, *spec.shape(num_blocks, block_size)), getattr(torch, spec.dtype))
        pools.append(layers.movedim(1 + _block_axis(spec), 0))
        layers_by_spec[spec] = iter(layers)
    return pools, [next(layers_by_spec[spec]) for spec in specs]


def _by_block(
    specs: Sequence[CacheSpec], groups: CacheGroups, block_size: int, num_blocks: int, allocate: Allocate
) -> tuple[list[Tensor], list[Tensor]]:
    """A block is a run of bytes, which the layers of whichever table holds it divide between them."""
    offsets, block_bytes = groups.offsets(specs, block_size)
    pool, layers = allocate((num_blocks, block_bytes), torch.uint8), []
    for spec, offset in zip(specs, offsets, strict=True):
        own = pool[:, offset : offset + spec.block_bytes(block_size)].view(getattr(torch, spec.dtype))
        shape = list(spec.shape(1, block_size))
        del shape[_block_axis(spec)]
        layers.append(own.view(num_blocks, *shape).movedim(0, _block_axis(spec)))
    return [pool], layers


def _block_axis(spec: CacheSpec) -> int:
    return 1 if isinstance(spec, KvSpec) else 0
