"""The gated delta rule in Triton: against transformers, and against itself however its rows are cut."""

import pytest
import torch

from creche.kernels.gpu.ops import TritonOps
from support import ON_GPU
from support.recurrence import Layer, Row, check_gates, check_sharing, check_walk, lines_for, shape_of

pytestmark = pytest.mark.triton

SMALLEST = shape_of(1, 1, 6, 5, 3)  # the interpreter takes its time over each head


def triton_ops(dtype):
    return TritonOps(torch.device("cuda" if ON_GPU else "cpu"), dtype, max_length=200)


@pytest.fixture(scope="module")
def in_one_row():
    lines = lines_for(SMALLEST, 35)
    return lines, Layer(triton_ops(torch.float32), SMALLEST, block_size=64).step(Row(lines, 0, 35, [1]))[0]


@pytest.mark.parametrize(
    "shape, dtype, tolerance",
    [(shape_of(2, 4, 12, 9, 4), torch.float32, 1e-5), (shape_of(1, 1, 20, 40, 2), torch.float16, 1e-3)],
)
def test_the_rule_matches_transformers(shape, dtype, tolerance):
    layer, lines = Layer(triton_ops(dtype), shape), lines_for(shape, 6)
    out = torch.cat([layer.step(Row(lines, start, stop, [4]))[0] for start, stop in [(0, 2), (2, 6)]])
    torch.testing.assert_close(out, layer.expected(lines), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "block_size, spans",
    [
        (16, [(0, 14, 14), (14, 15, 18), (14, 16, 16), (16, 17, 17), (17, 18, 34), (18, 33, 33), (33, 35, 35)]),
        (30, [(0, 4, 20), (4, 31, 31), (30, 32, 32)]),
    ],
)
def test_no_bit_depends_on_chunks_blocks_or_going_back(in_one_row, block_size, spans):
    check_walk(Layer(triton_ops(torch.float32), SMALLEST, block_size), *in_one_row, spans)


def test_rows_that_share_a_full_block_leave_it_as_it_is(in_one_row):
    check_sharing(Layer(triton_ops(torch.float32), SMALLEST), *in_one_row)


def test_gates_of_any_stride_scale_each_part():
    check_gates(triton_ops(torch.float16), 2e-3)
