"""Kernels on rows that are whole in one step: attention in both directions, and pooling. Neither has a cache.

A row begins wherever the position is 0. There is a program for every token, so that a recorded step can be
replayed on any rows, and those that lead no tile return at once. Tiles count from their row's start, so its
company changes no sum.
"""

import triton
import triton.language as tl


@triton.jit
def _in_row(positions, start, p, num_tokens):
    """Which of the positions `p` the row that begins at `start` has. A later row's are all smaller."""
    return tl.load(positions + start + p, start + p < num_tokens, -1) == p


@triton.jit
def _row_length(positions, start, num_tokens):
    length, seen = 0, 0
    while length == seen:
        length += tl.sum(_in_row(positions, start, seen + tl.arange(0, 512), num_tokens).to(tl.int32))
        seen += 512
    return length


@triton.jit(do_not_specialize=["num_tokens"])
def attend_mutually(
    out,
    qkv,
    positions,
    num_tokens,
    scale,
    WIDTH: tl.constexpr,  # of all the heads
    DIM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
):
    first = tl.load(positions + tl.program_id(0))
    if first % BM != 0:
        return
    start = (tl.program_id(0) - first).to(tl.int64)
    length, d = _row_length(positions, start, num_tokens), tl.arange(0, BD)[None, :]
    head, own = qkv + start * 3 * WIDTH + tl.program_id(1) * DIM + d, (first + tl.arange(0, BM))[:, None]
    live = (own < length) & (d < DIM)
    queries = tl.load(head + own * 3 * WIDTH, live, 0.0)

    top, total = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    sums = tl.zeros((BM, BD), tl.float32)
    for tile in range(0, length, BN):
        p = tile + tl.arange(0, BN)
        keys, known = head + (3 * p[:, None] + 1) * WIDTH, (p < length)[:, None] & (d < DIM)
        scores = tl.dot(queries, tl.trans(tl.load(keys, known, 0.0)), input_precision="ieee") * scale
        scores = tl.where((p < length)[None, :], scores, float("-inf"))
        values = tl.load(keys + WIDTH, known, 0.0)
        higher = tl.maximum(top, tl.max(scores, 1))
        kept, weights = tl.exp(top - higher), tl.exp(scores - higher[:, None])
        top, total = higher, total * kept + tl.sum(weights, 1)
        sums = tl.dot(weights.to(values.dtype), values, sums * kept[:, None], input_precision="ieee")
    target = out + (start + own) * WIDTH + tl.program_id(1) * DIM + d
    tl.store(target, (sums / total[:, None]).to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["num_tokens"])
def pool(out, x, positions, num_tokens, width, TAKES_MAX: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64)
    if tl.load(positions + start) != 0:
        return
    length, d = _row_length(positions, start, num_tokens), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pooled = tl.load(x + start * width + d, d < width, 0.0).to(tl.float32)
    for p in tl.range(1, length, loop_unroll_factor=8):
        line = tl.load(x + (start + p) * width + d, d < width, 0.0).to(tl.float32)
        pooled = tl.maximum(pooled, line, tl.PropagateNan.ALL) if TAKES_MAX else pooled + line
    tl.store(out + start * width + d, pooled if TAKES_MAX else pooled / length, d < width)
