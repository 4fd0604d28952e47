"""The sizes of a gated delta rule, and what it keeps in a block. The engine's process uses it, so no torch.

A block holds a layer's state as of the last position computed in it. A row starts from the block of the
position before its first, and writes only to the blocks of its own positions, so a full block can be shared.

The next row may start up to `MAX_REWIND` positions before this one's end, and a matrix cannot be run backwards.
So for the part [start, stop) of a row that lies in a block, the block is left with:

1. each value head's *matrix* as it was before the *base*, which is max(start, stop - MAX_REWIND);
2. a *ring* of the inputs from there to `stop`, with the few before that the convolution reaches;
3. the base.

A row first *replays* the ring from the base to its own start. Every token goes through the same arithmetic, one
at a time, so no bit depends on where rows begin and end.
"""

import attrs

from creche.kernels.choice import MAX_REWIND, round_up

COLUMNS = 64  # a matrix has room for a multiple of this many, which every CPU's strips divide
L2_EPS = 1e-6  # of the norm on queries and keys


@attrs.frozen(kw_only=True)
class DeltaShape:
    num_key_heads: int  # each has a query too, and serves as many adjacent value heads as any other
    num_value_heads: int
    key_dim: int
    value_dim: int
    num_taps: int  # of the convolution: a token's own position, and those just before

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def qkv_size(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.value_size

    @property
    def ring_start(self) -> int:
        """In a block's floats. The matrices come before it, and the base just after its end."""
        return self.num_value_heads * self.key_dim * round_up(self.value_dim, COLUMNS)

    @property
    def ring_shape(self) -> tuple[int, int]:
        """Position p has line p modulo their number, which holds its qkv and then its gates."""
        return MAX_REWIND + self.num_taps - 1, self.qkv_size + 2 * self.num_value_heads

    @property
    def base_at(self) -> int:
        num_lines, width = self.ring_shape
        return self.ring_start + num_lines * width

    @property
    def num_floats(self) -> int:
        return round_up(self.base_at + 1, COLUMNS)
