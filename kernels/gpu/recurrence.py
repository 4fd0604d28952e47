"""The gated delta rule, and gates on activations. ../recurrence.py says what a block holds, and why.

1. `convolve` takes all of a step's tokens at once.
2. `recur` keeps some columns of one head's matrix in registers while it walks a row.
3. `remember` writes the ring and the base, which every program of `recur` has had to read.

The last two have programs for every token, so that a recorded step can be replayed on any rows. Those that do
not lead a row return at once.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from creche.kernels.choice import MAX_REWIND
from creche.kernels.gpu.tiles import padded
from creche.kernels.ops import Batch, DeltaRule
from creche.kernels.recurrence import L2_EPS

COLUMNS = 16  # of a matrix, for each program of `recur`
LINE_BLOCK = 1024


def delta_rule(
    launch: Callable[..., None],
    out: Tensor,
    qkv: Tensor,
    gates: Tensor,
    cache: Tensor,
    batch: Batch,
    rule: DeltaRule,
) -> None:
    shape, num_tokens = rule.shape, len(out)
    rows = qkv, gates, cache, batch.positions, batch.table_starts, batch.tables, num_tokens, cache.stride(0)
    sizes = {
        "BLOCK_SIZE": batch.block_size,
        "REWIND": MAX_REWIND,
        "WIDTH": shape.qkv_size,
        "HEADS": shape.num_value_heads,
        "TAPS": shape.num_taps,
        "RING_START": shape.ring_start,
    }
    mixed = qkv.new_empty(qkv.shape, dtype=cache.dtype)
    grid = num_tokens, triton.cdiv(shape.ring_shape[1], LINE_BLOCK)
    launch(convolve, grid, mixed, rule.taps, *rows, **sizes, BLOCK=LINE_BLOCK, enable_fp_fusion=False)
    launch(
        recur,
        (num_tokens, shape.num_value_heads, triton.cdiv(shape.value_dim, COLUMNS)),
        *(out, mixed, rule.taps, rule.rates, rule.biases, *rows),
        **sizes,
        KEY_HEADS=shape.num_key_heads,
        KEY_DIM=shape.key_dim,
        VALUE_DIM=shape.value_dim,
        EPS=L2_EPS,
        BK=padded(shape.key_dim),
        BV=COLUMNS,
        num_warps=1,  # so that its sums need no shared memory, and no barrier for each token
        enable_fp_fusion=False,
        maxnreg=255,
    )
    launch(remember, grid, *rows, **sizes, BLOCK=LINE_BLOCK, maxnreg=128)  # or ptxas spills on an H100


@triton.jit
def gate(x, gates, size, width, row_stride, part_stride, stride, SILU: tl.constexpr, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = gates + token * row_stride + at // width * part_stride + at % width * stride
    scores, line = tl.load(own, at < size, 0.0).to(tl.float32), x + token * size + at
    factors = tl.sigmoid(scores) * scores if SILU else tl.sigmoid(scores)
    tl.store(line, (tl.load(line, at < size, 0.0).to(tl.float32) * factors).to(x.dtype.element_ty), at < size)


@triton.jit
def _follows(positions, table_starts, token, num_tokens):
    """Whether `token` is in the same row as the one before it."""
    inside = (token > 0) & (token < num_tokens)
    same = tl.load(table_starts + token, inside, 0) == tl.load(table_starts + token - 1, inside, 0)
    return same & (tl.load(positions + token, inside, 0) == tl.load(positions + token - 1, inside, 0) + 1)


@triton.jit
def _row_length(positions, table_starts, token, num_tokens):
    length, seen = 1, 1
    while length == seen:
        ahead = tl.arange(0, 128)
        length += tl.min(
            tl.where(_follows(positions, table_starts, token + seen + ahead, num_tokens), 128, ahead)
        )
        seen += 128
    return length


@triton.jit
def _block_of(cache, block_stride, table, position, BLOCK_SIZE: tl.constexpr):
    return cache + tl.load(table + tl.maximum(position, 0) // BLOCK_SIZE).to(tl.int64) * block_stride


@triton.jit
def _part(position, start, stop, BLOCK_SIZE: tl.constexpr, REWIND: tl.constexpr):
    """The base and the stop of the part of the row that shares a block with `position`."""
    edge = position // BLOCK_SIZE * BLOCK_SIZE
    part_stop = tl.minimum(edge + BLOCK_SIZE, stop)
    return tl.maximum(tl.maximum(start, edge), part_stop - REWIND), part_stop


@triton.jit
def _input(lines, width, ring, position, start, inside, RING: tl.constexpr, LINE: tl.constexpr):
    """From the row's own `lines`, or before its start from the ring. Before position 0 there are zeros."""
    new = tl.load(lines + (position - start) * width, inside & (position >= start), 0.0).to(tl.float32)
    old = tl.load(ring + position % RING * LINE, inside & (position >= 0) & (position < start), 0.0)
    return tl.where(position >= start, new, old)


@triton.jit
def _convolved(
    lines,
    ring,
    taps,
    channels,
    inside,
    position,
    start,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    RING: tl.constexpr,
    LINE: tl.constexpr,
):
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        x = _input(
            lines + channels, WIDTH, ring + channels, position + tap + 1 - TAPS, start, inside, RING, LINE
        )
        total += x * tl.load(taps + tap * WIDTH + channels, inside, 0.0)
    return total * tl.sigmoid(total)


@triton.jit(do_not_specialize=["num_tokens"])
def convolve(
    mixed,
    taps,
    qkv,
    gates,
    cache,
    positions,
    table_starts,
    tables,
    num_tokens,
    block_stride,
    BLOCK_SIZE: tl.constexpr,
    REWIND: tl.constexpr,
    WIDTH: tl.constexpr,  # of `qkv`
    HEADS: tl.constexpr,
    TAPS: tl.constexpr,
    RING_START: tl.constexpr,
    BLOCK: tl.constexpr,
):
    RING: tl.constexpr = REWIND + TAPS - 1
    LINE: tl.constexpr = WIDTH + 2 * HEADS
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    behind = 0  # how much of its row lies before it, as far as the taps reach
    for _ in tl.static_range(TAPS - 1):
        behind += _follows(positions, table_starts, token - behind, num_tokens).to(tl.int32)
    position, table = tl.load(positions + token), tables + tl.load(table_starts + token)
    start, lines = position - behind, qkv + (token - behind) * WIDTH
    ring = _block_of(cache, block_stride, table, start - 1, BLOCK_SIZE) + RING_START
    line = _convolved(lines, ring, taps, at, at < WIDTH, position, start, WIDTH, TAPS, RING, LINE)
    tl.store(mixed + token * WIDTH + at, line, at < WIDTH)


@triton.jit
def _softplus(x):
    """Heads with a long memory have a tiny one, which log(1 + e) would round badly."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(
        e < 0.03, e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * 0.25))), tl.log(1.0 + e)
    )


@triton.jit(do_not_specialize=["num_tokens"])
def recur(
    out,
    mixed,
    taps,
    rates,
    biases,
    qkv,
    gates,
    cache,
    positions,
    table_starts,
    tables,
    num_tokens,
    block_stride,
    BLOCK_SIZE: tl.constexpr,
    REWIND: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TAPS: tl.constexpr,
    RING_START: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EPS: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
):
    RING: tl.constexpr = REWIND + TAPS - 1
    LINE: tl.constexpr = WIDTH + 2 * HEADS
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if _follows(positions, table_starts, token, num_tokens):
        return
    start, table = tl.load(positions + token), tables + tl.load(table_starts + token)
    stop = start + _row_length(positions, table_starts, token, num_tokens)
    k, v = tl.arange(0, BK)[None, :], tl.program_id(2) * BV + tl.arange(0, BV)[:, None]
    cells, inside = (head * VALUE_DIM + v) * KEY_DIM + k, (v < VALUE_DIM) & (k < KEY_DIM)
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + k
    key_at, value_at = query_at + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + v

    source = _block_of(cache, block_stride, table, start - 1, BLOCK_SIZE)
    matrix, ring = tl.load(source + cells, inside & (start > 0), 0.0), source + RING_START
    first = tl.load(ring + RING * LINE, start > 0, 0.0).to(tl.int32)
    earliest = tl.maximum(start - REWIND, 0)
    first = tl.minimum(tl.maximum(first, earliest), start)  # a warm-up's blocks hold anything
    lines, own_gates = qkv + token * WIDTH, gates + token * 2 * HEADS + head
    rate, bias = tl.load(rates + head), tl.load(biases + head)
    tl.debug_barrier()  # a store may overwrite the matrix, which other threads may still be loading

    for p in range(first, stop):
        base, _ = _part(p, start, stop, BLOCK_SIZE, REWIND)
        if p == base:
            tl.store(_block_of(cache, block_stride, table, p, BLOCK_SIZE) + cells, matrix, inside)
        # The two ways give the same bits, since a convolution sums nothing across threads.
        if p < start:
            query = tl.zeros((1, BK), tl.float32)
            key = _convolved(lines, ring, taps, key_at, k < KEY_DIM, p, start, WIDTH, TAPS, RING, LINE)
            value = _convolved(lines, ring, taps, value_at, v < VALUE_DIM, p, start, WIDTH, TAPS, RING, LINE)
        else:
            line = mixed + (token + p - start) * WIDTH
            query, key = tl.load(line + query_at, k < KEY_DIM, 0.0), tl.load(line + key_at, k < KEY_DIM, 0.0)
            value = tl.load(line + value_at, v < VALUE_DIM, 0.0)
        write = _input(own_gates, 2 * HEADS, ring + WIDTH + head, p, start, True, RING, LINE)
        forget = _input(own_gates + HEADS, 2 * HEADS, ring + WIDTH + HEADS + head, p, start, True, RING, LINE)
        query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + EPS) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + EPS)

        matrix *= tl.exp(-rate * _softplus(forget + bias))
        matrix += (value - tl.sum(matrix * key, 1, keep_dims=True)) * tl.sigmoid(write) * key
        answer = tl.sum(matrix * query, 1, keep_dims=True).to(out.dtype.element_ty)
        tl.store(
            out + ((token + p - start) * HEADS + head) * VALUE_DIM + v, answer, (v < VALUE_DIM) & (p >= start)
        )


@triton.jit(do_not_specialize=["num_tokens"])
def remember(
    qkv,
    gates,
    cache,
    positions,
    table_starts,
    tables,
    num_tokens,
    block_stride,
    BLOCK_SIZE: tl.constexpr,
    REWIND: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    TAPS: tl.constexpr,
    RING_START: tl.constexpr,
    BLOCK: tl.constexpr,
):
    RING: tl.constexpr = REWIND + TAPS - 1
    LINE: tl.constexpr = WIDTH + 2 * HEADS
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if _follows(positions, table_starts, token, num_tokens):
        return
    start, table = tl.load(positions + token), tables + tl.load(table_starts + token)
    stop = start + _row_length(positions, table_starts, token, num_tokens)
    source = _block_of(cache, block_stride, table, start - 1, BLOCK_SIZE) + RING_START + at
    lines, own_gates = qkv + token * WIDTH + at, gates + token * 2 * HEADS + at - WIDTH

    for edge in range(start // BLOCK_SIZE * BLOCK_SIZE, stop, BLOCK_SIZE):
        base, part_stop = _part(edge, start, stop, BLOCK_SIZE, REWIND)
        ring = _block_of(cache, block_stride, table, edge, BLOCK_SIZE) + RING_START
        if tl.program_id(1) == 0:
            tl.store(ring + RING * LINE, base.to(tl.float32))
        # The block that the row continues has the earlier lines already.
        for p in range(tl.maximum(tl.where(edge < start, start, 0), base + 1 - TAPS), part_stop):
            line = _input(lines, WIDTH, source, p, start, at < WIDTH, RING, LINE)
            rest = _input(own_gates, 2 * HEADS, source, p, start, (at >= WIDTH) & (at < LINE), RING, LINE)
            tl.store(ring + p % RING * LINE + at, tl.where(at < WIDTH, line, rest), at < LINE)
