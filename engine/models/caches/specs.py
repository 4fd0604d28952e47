"""What each layer of a model remembers of earlier tokens. Sizing the pool and allocating it both start here."""

import math

import attrs

from creche.engine.models.config import ModelConfig

MAX_BLOCK_SIZE = 1024
SNAPSHOT_SHARE = 8  # a block's recurrent states may take this many times what its keys and values do


@attrs.frozen
class KvSpec:
    """A layer that keeps keys and values for each position."""

    num_kv_heads: int
    head_dim: int
    dtype: str  # torch's name for it

    def shape(self, num_blocks: int, block_size: int) -> tuple[int, ...]:
        return 2, num_blocks, self.num_kv_heads, block_size, self.head_dim

    def block_bytes(self, block_size: int) -> int:
        return math.prod(self.shape(1, block_size)) * itemsize(self.dtype)


@attrs.frozen
class StateSpec:
    """A recurrent layer. A block holds its state as of the last position that was computed in that block."""

    num_floats: int
    dtype = "float32"

    def shape(self, num_blocks: int, block_size: int) -> tuple[int, ...]:
        return num_blocks, self.num_floats

    def block_bytes(self, block_size: int) -> int:
        return 4 * self.num_floats


CacheSpec = KvSpec | StateSpec


def cache_specs(config: ModelConfig, dtype: str) -> tuple[CacheSpec, ...]:
    """One for each layer. An encoder's are empty, since its prompts are whole in one step.

    So is that of a layer which reads another's.
    """
    return tuple(
        StateSpec(s.delta.num_floats)
        if s.delta
        else KvSpec(0 if config.encoding else s.num_own_kv_heads, s.head_dim, dtype)
        for s in config.shapes
    )


def fit_block_size(config: ModelConfig, block_size: int) -> int:
    """Each block has a snapshot of every recurrent state, so small blocks would fill the pool with those."""
    specs = cache_specs(config, "bfloat16")
    state_bytes = sum(spec.block_bytes(1) for spec in specs if isinstance(spec, StateSpec))
    token_bytes = sum(spec.block_bytes(1) for spec in specs if isinstance(spec, KvSpec))
    while state_bytes > SNAPSHOT_SHARE * token_bytes * block_size and 2 * block_size <= MAX_BLOCK_SIZE:
        block_size *= 2
    return block_size


def itemsize(dtype: str) -> int:
    return 4 if dtype == "float32" else 1 if dtype.startswith("float8") else 2
