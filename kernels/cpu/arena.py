"""Long-lived memory on huge pages. A step reads every weight once, and 4 KiB pages would slow that down."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

SLAB_BYTES = 64 << 20
ALIGNMENT_BYTES = 64


class Arena:
    """Hands out consecutive pieces of anonymous mappings. A mapping goes when its last tensor does."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(tuple(shape), dtype=dtype)
        if size > len(self._left):
            slab = mmap.mmap(-1, max(size, SLAB_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):  # not every system has huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._left = torch.frombuffer(slab, dtype=torch.uint8)
        piece = self._left[:size]
        self._left = self._left[size + -size % ALIGNMENT_BYTES :]
        return piece.view(dtype).view(tuple(shape))
