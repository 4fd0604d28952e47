"""The deltas that LoRA adapters add to a product. kernels/low_rank.py has the layout and the words.

Lines go in tiles, and a tile is multiplied once for each adapter in it, with the other lines masked. The order
of a sum depends only on the matrix's inputs and the adapter's own rank.
"""

import triton
import triton.language as tl

LINES, RANKS, COLUMNS = 16, 16, 128  # a tile's sizes
MAX_SPANS, MIN_SPAN = 8, 512  # a shrink has few outputs, so its inputs are cut into spans to fill the GPU


def span_of(num_inputs: int, bk: int) -> int:
    count = max(min(num_inputs // MIN_SPAN, MAX_SPANS), 1)
    return -(-num_inputs // (count * bk)) * bk


@triton.jit(do_not_specialize=["num_lines"])
def shrink(
    shrunk,  # fp32 [spans, num_lines, PARTS, max_rank]
    x,
    a,
    ranks,
    slots,
    num_lines,
    max_rank,
    K,
    PARTS: tl.constexpr,
    SPAN: tl.constexpr,
    BM: tl.constexpr,
    BR: tl.constexpr,
    BK: tl.constexpr,
):
    """There is a program for each line. A tile's first line with an adapter works for all that have it."""
    own, part, span = tl.program_id(0), tl.program_id(1) % PARTS, tl.program_id(2)
    slot = tl.load(slots + own).to(tl.int64)
    line = own // BM * BM + tl.arange(0, BM)
    live = tl.load(slots + line, line < num_lines, -1) == slot
    if slot < 0 or tl.min(tl.where(live, line, own)) < own:
        return
    first, rank = tl.program_id(1) // PARTS * BR, tl.load(ranks + slot * PARTS + part)
    if first >= rank:
        return
    r, line = first + tl.arange(0, BR), line.to(tl.int64)
    a += ((slot * PARTS + part) * max_rank + r)[:, None] * K
    sums = tl.zeros((BM, BR), tl.float32)
    for k_start in range(span * SPAN, tl.minimum((span + 1) * SPAN, K), BK):
        k = k_start + tl.arange(0, BK)[None, :]
        inputs = tl.load(x + line[:, None] * K + k, live[:, None] & (k < K), 0.0)
        weights = tl.load(a + k, (r < rank)[:, None] & (k < K), 0.0)
        sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
    at = ((span * num_lines + line) * PARTS + part)[:, None] * max_rank + r[None, :]
    tl.store(shrunk + at, sums, live[:, None] & (r < rank)[None, :])


@triton.jit(do_not_specialize=["num_lines", "num_spans"])
def expand(
    deltas,  # fp32 [num_lines, the product's columns]
    shrunk,
    b,
    ranks,
    scales,
    slots,
    num_lines,
    num_spans,
    max_rank,
    num_panels,
    W0,  # the parts' widths
    W1,
    W2,
    PARTS: tl.constexpr,
    GATED: tl.constexpr,  # the two parts' columns alternate
    PANEL: tl.constexpr,
    BM: tl.constexpr,
    BR: tl.constexpr,
    BN: tl.constexpr,
):
    part = tl.program_id(2)
    width = tl.where(part == 0, W0, tl.where(part == 1, W1, W2))
    if tl.program_id(1) * BN >= width:
        return
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    panel = (part > 0) * tl.cdiv(W0, PANEL) + (part > 1) * tl.cdiv(W1, PANEL) + n // PANEL
    line = (tl.program_id(0) * BM + tl.arange(0, BM)).to(tl.int64)
    own = tl.load(slots + line, line < num_lines, -1).to(tl.int64)

    result = tl.full((BM, BN), -(2**31), tl.int32).to(tl.float32, bitcast=True)  # adding -0.0 changes no bit
    slot = tl.max(own)
    while slot >= 0:
        live, rank = own == slot, tl.load(ranks + slot * PARTS + part)
        scale = tl.load(scales + slot * PARTS + part)
        sums = tl.zeros((BM, BN), tl.float32)
        for first in range(0, rank, BR):
            r = first + tl.arange(0, BR)
            inputs = tl.zeros((BM, BR), tl.float32)
            for span in range(num_spans):
                at = ((span * num_lines + line) * PARTS + part)[:, None] * max_rank + r[None, :]
                inputs += tl.load(shrunk + at, live[:, None] & (r < rank)[None, :], 0.0)
            at = ((slot * num_panels + panel)[None, :] * max_rank + r[:, None]) * PANEL + (n % PANEL)[None, :]
            weights = tl.load(b + at, (r < rank)[:, None] & (n < width)[None, :], 0.0).to(tl.float32)
            sums = tl.dot(inputs * scale, weights, sums, input_precision="ieee")
        result = tl.where(live[:, None], sums, result)
        slot = tl.max(tl.where(own < slot, own, -1))

    column = 2 * n + part if GATED else (part > 0) * W0 + (part > 1) * W1 + n
    inside = (line < num_lines)[:, None] & (n < width)[None, :]
    tl.store(deltas + line[:, None] * (W0 + W1 + W2) + column[None, :], result, inside)
