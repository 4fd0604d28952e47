"""Which blocks a residency needs, when its layers remember different spans of it.

A residency has a block table for each group of layers that share a span. A full attention layer needs every
block. A sliding window needs the last few. So does a recurrent layer, whose block holds its state as of the
last position computed there: a full block is a snapshot at its edge, and is shared and swapped like any other.
"""

from bisect import bisect_right

import attrs

from creche.engine.device.protocol import Span
from creche.engine.options import Options


@attrs.frozen
class Paging:
    block_size: int
    lead: int  # how far past the confirmed positions a table runs, unless it keeps every block
    spans: tuple[Span, ...] = ("all",)  # one for each table

    @classmethod
    def of(cls, options: Options, spans: tuple[Span, ...]) -> "Paging":
        """A prompt has room for two steps, so that its next chunk can be queued while one is computed."""
        return cls(options.block_size, min(options.depth, 2) * options.max_num_batched_tokens, spans)

    @property
    def num_tables(self) -> int:
        return len(self.spans)

    @property
    def has_state(self) -> bool:
        return "state" in self.spans

    @property
    def forgets(self) -> bool:
        return self.spans.count("all") < len(self.spans)

    def num_blocks(self, num_tokens: int) -> int:
        """In one table."""
        return -(-num_tokens // self.block_size)

    def resumable(self, position: int) -> int:
        """The last position, up to this one, whose cache no later step has overwritten."""
        return position - position % self.block_size if self.has_state else position

    def first_needed(self, position: int) -> list[int]:
        """For each table, the first block that computing from `position` reads."""
        return [
            0 if span == "all" else max(position - _num_earlier(span), 0) // self.block_size
            for span in self.spans
        ]

    def first_kept(self, computed: int) -> list[int]:
        """The same for the last block edge before `computed`, where a sibling or a restart would begin."""
        return self.first_needed(max(computed - 1, 0) // self.block_size * self.block_size)

    def lengths(self, computed: int, stop: int) -> list[int]:
        """How long each table should be, on the way from `computed` to `stop`."""
        near = self.num_blocks(min(stop, computed + self.lead))
        return [self.num_blocks(stop) if span == "all" else near for span in self.spans]

    def most_blocks(self, length: int) -> int:
        """The most that a choice of this length ever holds, in all its tables."""
        every, ahead = self.num_blocks(length), 1 + self.num_blocks(self.lead)
        return sum(
            every if span == "all" else min(every, self.num_blocks(_num_earlier(span)) + ahead)
            for span in self.spans
        )

    def longest(self, num_blocks: int, limit: int) -> int:
        """The longest choice, up to `limit`, that can finish alone in a pool of this size."""
        return bisect_right(range(1, limit + 1), num_blocks, key=self.most_blocks)


def _num_earlier(span: Span) -> int:
    """How many earlier positions a token looks at. A state stands at the one just before it."""
    return span - 1 if isinstance(span, int) else 1
