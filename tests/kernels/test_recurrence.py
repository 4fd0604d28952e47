"""The gated delta rule on the CPU: against transformers, and against itself however its rows are cut."""

import random

import pytest
import torch

from creche.kernels.choice import MAX_REWIND
from creche.kernels.reference import ReferenceOps
from support.recurrence import Layer, Row, check_gates, check_sharing, check_walk, lines_for, shape_of

SHAPES = [
    shape_of(2, 6, 12, 37, 4),
    shape_of(1, 1, 128, 128, 4),
    shape_of(2, 2, 70, 3, 2),
    shape_of(1, 2, 8, 8, 1),
]
LENGTH = 100


@pytest.fixture(params=["native", "reference"])
def ops(request, native):
    return native if request.param == "native" else ReferenceOps()


def in_one_row(ops, shape):
    lines = lines_for(shape, LENGTH)
    return lines, Layer(ops, shape, block_size=128).step(Row(lines, 0, LENGTH, [1]))[0]


def random_spans(seed):
    """Chunks of a prompt, single tokens, rejected drafts, and rows that are run again."""
    draw, start = random.Random(seed), 0
    while start < LENGTH:
        true_stop = min(start + draw.choice([1, 1, 2, 5, 15, 16, 17, 35]), LENGTH)
        stop = true_stop + draw.choice([0, 0, 1, 7, MAX_REWIND])
        yield start, true_stop, stop
        start = draw.choice([true_stop, true_stop, max(start, stop - MAX_REWIND)])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_rule_matches_transformers(ops, shape):
    lines, out = in_one_row(ops, shape)
    torch.testing.assert_close(out, Layer(ops, shape).expected(lines), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_no_bit_depends_on_chunks_blocks_or_going_back(native, shape):
    lines, expected = in_one_row(native, shape)
    for seed in range(12):
        check_walk(Layer(native, shape, block_size=[16, 23, 48][seed % 3]), lines, expected, random_spans(seed))


def test_the_reference_goes_back_too():
    lines, expected = in_one_row(ops := ReferenceOps(), SHAPES[0])
    for seed in range(3):
        check_walk(Layer(ops, SHAPES[0]), lines, expected, random_spans(seed))


def test_rows_that_share_a_full_block_leave_it_as_it_is(ops):
    check_sharing(Layer(ops, SHAPES[0]), *in_one_row(ops, SHAPES[0]))


@pytest.mark.parametrize("junk", [torch.nan, -1e30, 1e30, 3.0])
def test_a_row_that_starts_from_a_block_of_junk_stays_within_its_blocks(ops, junk):
    layer = Layer(ops, SHAPES[0])
    layer.memory.fill_(junk)
    layer.step(Row(lines_for(SHAPES[0], LENGTH), 40, 50, [0, 1, 2, 3]))
    assert layer.cache[2:4, layer.shape.base_at].tolist() == [40, 48]


def test_gates_of_any_stride_scale_each_part(ops):
    check_gates(ops, 1e-5)
