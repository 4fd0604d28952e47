"""Where each residency's block table lies in the one buffer that the kernels read them from.

A table stays in its part of the buffer from step to step, and only its new blocks are written. So preparing a
step costs the same however long its rows' contexts are.

A residency may have several tables. The buffer then has a *plane* for each, and its part lies alike in all.
"""

from collections import OrderedDict
from collections.abc import Sequence

import attrs

from creche.engine.worker.backlog import ReadyRow

PADDING_START = 0  # where the one-block table of a step's padding tokens lies
ALIGNMENT = 16  # of a plane, in entries; Triton compiles a kernel anew for a pointer that is not aligned


@attrs.define
class _Part:
    start: int
    table: Sequence[int | None] = ()  # the block table that was last written to this part of the buffer
    num_written: int = 0


@attrs.frozen
class Placement:
    starts: list[int]  # where each row's table begins in the buffer
    indices: list[int]  # the entries of the buffer that must be written before the step
    blocks: list[int]  # the values to write there


class BlockTables:
    def __init__(self, max_rows: int, max_table_length: int, num_tables: int = 1) -> None:
        starts = range(1, 1 + max_rows * max_table_length, max_table_length)
        plane_length = starts.stop + -starts.stop % ALIGNMENT
        self.buffer_length = num_tables * plane_length
        self.planes = range(0, self.buffer_length, plane_length)  # where each begins
        self._max_length = num_tables * max_table_length
        self._unused = [_Part(start) for start in reversed(starts)]
        self._parts: OrderedDict[int, _Part] = OrderedDict()  # by residency, least recently used first

    def place(self, rows: Sequence[ReadyRow]) -> Placement:
        """Give each row a part of the buffer. None is freed: a new residency takes the least recently used."""
        for row in rows:
            if row.residency_id in self._parts:
                self._parts.move_to_end(row.residency_id)
        placement = Placement(starts=[], indices=[], blocks=[])
        for row in rows:
            part, table = self._part_for(row.residency_id), row.block_table
            if part.table is not table:
                part.table, part.num_written = table, 0
            if part.num_written < len(table):
                self._write(part, placement)
            placement.starts.append(part.start)
        return placement

    def _write(self, part: _Part, placement: Placement) -> None:
        assert len(part.table) <= self._max_length, "the table would run into its neighbour"
        for plane_number, plane in enumerate(self.planes):
            first = plane + part.start + part.num_written // len(self.planes)
            blocks = part.table[part.num_written + plane_number :: len(self.planes)]
            placement.indices.extend(range(first, first + len(blocks)))
            # Kernels may read a block behind a window, and use nothing from it. Every rank has a block 0.
            placement.blocks.extend([block or 0 for block in blocks])
        part.num_written = len(part.table)

    def _part_for(self, residency_id: int) -> _Part:
        if residency_id not in self._parts:
            part = self._unused.pop() if self._unused else self._parts.popitem(last=False)[1]
            self._parts[residency_id] = part
        return self._parts[residency_id]
