"""What each layer of a model remembers of earlier tokens. Sizing the pool and allocating it both start here."""

import math

import attrs

from creche.engine.models.config import ModelConfig


@attrs.frozen
class CacheSpec:
    """A layer that keeps keys and values for every position, in blocks."""

    num_kv_heads: int
    head_dim: int
    dtype: str  # torch's name for it

    def shape(self, num_blocks: int, block_size: int) -> tuple[int, ...]:
        return 2, num_blocks, self.num_kv_heads, block_size, self.head_dim

    def block_bytes(self, block_size: int) -> int:
        return math.prod(self.shape(1, block_size)) * itemsize(self.dtype)


def cache_specs(config: ModelConfig, dtype: str) -> tuple[CacheSpec, ...]:
    """One for each layer. An encoder's are empty, since its prompts are whole in one step.

    So is that of a layer which reads another's.
    """
    return tuple(
        CacheSpec(0 if config.encoding else s.num_own_kv_heads, s.head_dim, dtype) for s in config.shapes
    )


def itemsize(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
