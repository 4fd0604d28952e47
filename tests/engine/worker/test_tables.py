from itertools import count
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from creche.engine.worker.tables import PADDING_START, BlockTables

MAX_ROWS, MAX_LENGTH = 3, 4
CHANGES = st.sampled_from(["none", "grows", "is opened again"])


@given(st.lists(st.dictionaries(st.integers(0, 5), CHANGES, max_size=MAX_ROWS), max_size=30))
def test_each_row_finds_its_own_table_in_the_buffer_however_residencies_come_and_go(steps):
    placer, blocks, tables = BlockTables(MAX_ROWS, MAX_LENGTH), count(), {}
    buffer = ["padding"] + [None] * (placer.buffer_length - 1)
    for step in steps:
        for residency_id, change in step.items():
            if residency_id not in tables or change == "is opened again":
                tables[residency_id] = [next(blocks)]
            elif change == "grows" and len(tables[residency_id]) < MAX_LENGTH:
                tables[residency_id].append(next(blocks))
        rows = [SimpleNamespace(residency_id=i, block_table=tables[i]) for i in step]
        placement = placer.place(rows)
        for index, block in zip(placement.indices, placement.blocks, strict=True):
            buffer[index] = block
        for row, start in zip(rows, placement.starts, strict=True):
            assert buffer[start : start + len(row.block_table)] == row.block_table
        assert buffer[PADDING_START] == "padding"


def test_only_new_blocks_are_written():
    placer, row = BlockTables(MAX_ROWS, MAX_LENGTH), SimpleNamespace(residency_id=0, block_table=[7, 8])
    assert [placer.place([row]).blocks, placer.place([row]).blocks] == [[7, 8], []]
    row.block_table.append(9)
    assert placer.place([row]).blocks == [9]


def test_each_of_several_tables_has_its_own_plane_and_a_missing_block_is_the_first():
    placer = BlockTables(MAX_ROWS, MAX_LENGTH, num_tables=2)
    row, buffer = SimpleNamespace(residency_id=0, block_table=[]), {}
    for blocks in [1, None, 2, 5], [3, 6]:
        row.block_table += blocks
        placement = placer.place([row])
        buffer.update(zip(placement.indices, placement.blocks, strict=True))
    tables = [[buffer[plane + placement.starts[0] + i] for i in range(3)] for plane in placer.planes]
    assert tables == [[1, 2, 3], [0, 5, 6]]
