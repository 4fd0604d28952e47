"""Triton's attention on the caches that a store may hand it."""

import pytest
import torch

from creche.kernels.gpu import ops as gpu
from creche.kernels.gpu.tiles import Chip
from creche.kernels.ops import Attention
from support import ON_GPU
from support.paged import EIGHT_BITS, SCALES, SINKS, PagedCase, check_only_its_window_is_spoiled, check_rounding

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def _short_splits(monkeypatch):
    monkeypatch.setattr(gpu, "SPLIT", 64)  # so that a context short enough to interpret has several


def triton_ops(num_cores):
    """One core spreads few contexts, and fifty spread all."""
    return gpu.TritonOps(
        torch.device("cuda" if ON_GPU else "cpu"), torch.float32, 1100, Chip(num_cores, 99 << 10)
    )


def test_blocks_may_lie_among_other_layers_and_those_behind_the_window_may_hold_anything():
    case = PagedCase(length=70, heads=1, kv_heads=1, dtype=torch.float16, rule=Attention(window=20))
    whole = case.run(triton_ops(1), [])
    torch.testing.assert_close(whole, case.expected(), atol=1e-5, rtol=1e-5)
    assert torch.equal(case.run(triton_ops(50), [40, 69], gives_back=True), whole)


def test_a_block_may_be_longer_than_a_split():
    case = PagedCase(length=40, heads=2, kv_heads=2, block_size=1024)
    torch.testing.assert_close(case.run(triton_ops(1), []), case.expected(), atol=1e-5, rtol=1e-5)


def test_sinks_and_a_scaled_cache_of_8_bits_give_the_same_bits_however_the_row_is_chunked_and_split():
    case = PagedCase(length=70, dtype=EIGHT_BITS[0], rule=Attention(scale=0.4, sinks=SINKS, kv_scales=SCALES))
    whole = case.run(triton_ops(1), [])
    torch.testing.assert_close(whole, case.expected(), atol=1e-5, rtol=1e-5)
    assert torch.equal(case.run(triton_ops(50), [40, 69]), whole)


@pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)
def test_8_bits_round_as_torch_does_and_hide_nothing_that_is_not_finite(dtype):
    check_rounding(triton_ops(1), dtype)
    check_only_its_window_is_spoiled(triton_ops(1), dtype, 120, torch.inf)
