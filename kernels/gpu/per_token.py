"""Kernels that take a token at a time: the embedding, norms, the cap on logits, and rope with the KV write."""

import triton
import triton.language as tl

from creche.kernels.gpu.eight_bits import narrowed, widened


@triton.jit
def embed(out, table, token_ids, width, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(table + tl.load(token_ids + token).to(tl.int64) * width + at, at < width)
    tl.store(out + token * width + at, row.to(tl.float32), at < width)


@triton.jit
def add_lookup(out, table, indices, width, BLOCK: tl.constexpr):
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(table + tl.load(indices + token).to(tl.int64) * width + at, at < width)
    tl.store(out + token * width + at, tl.load(out + token * width + at, at < width) + row, at < width)


@triton.jit
def layer_norm(out, x, weight, bias, width, eps, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * width + at, at < width
    values = tl.load(x + offsets, inside, 0.0)
    values = tl.where(inside, values - tl.sum(values, 0) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    values = values * tl.load(weight + at, inside) + tl.load(bias + at, inside)
    tl.debug_barrier()  # the stores overwrite the line, which other threads may still be loading
    tl.store(x + offsets, values, inside)
    tl.store(out + offsets, values.to(out.dtype.element_ty), inside)


@triton.jit
def rms_norm(out, x, weights, stride, width, eps, ADDS: tl.constexpr, BLOCK: tl.constexpr):
    """Normalizes one token's line, or one head of it. The product before has already added the residual."""
    at, part = tl.arange(0, BLOCK), tl.program_id(1) * width
    offsets = tl.program_id(0).to(tl.int64) * stride + part + at
    values = tl.load(x + offsets, at < width, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    values *= tl.load(weights + part + at, at < width)
    if ADDS:
        values += tl.load(out + offsets, at < width)
    tl.store(out + offsets, values.to(out.dtype.element_ty), at < width)


@triton.jit
def soft_cap(logits, width, cap, BLOCK: tl.constexpr):
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    line = logits + tl.program_id(0).to(tl.int64) * width + at
    tl.store(line, cap * (2.0 * tl.sigmoid(2.0 * tl.load(line, at < width, 0.0) / cap) - 1.0), at < width)


@triton.jit
def cache_offset(tables, position, wanted, kv_head, block_stride, BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr):
    """Where a position's key or value starts. In 64 bits: a layer's pool can hold over 2 ** 31 values."""
    block = tl.load(tables + position // BLOCK_SIZE, wanted).to(tl.int64)
    return block * block_stride + (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * DIM


@triton.jit
def _rotated(x, gap, inside, cos, sin):
    low, high = tl.load(x, inside, 0.0).to(tl.float32), tl.load(x + gap, inside, 0.0).to(tl.float32)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _is_finite(stored, dtype: tl.constexpr, FP8: tl.constexpr):
    """Whether all of it is, once attention has read it as `dtype`."""
    return tl.sum(widened(stored, dtype, FP8).to(tl.float32) * 0.0) == 0.0


@triton.jit
def rope_and_store(
    qkv,
    rotations,
    scales,
    keys,
    values,
    block_stride,
    positions,
    table_starts,
    tables,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,  # how much of each head turns
    FP8: tl.constexpr,
):
    """Each program takes one token and one KV head with its queries, or with no KV heads, all the queries."""
    HALF: tl.constexpr = DIM // 2
    GROUP: tl.constexpr = HEADS // KV_HEADS if KV_HEADS else HEADS
    token, kv_head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, HALF_BLOCK)[None, :]
    position = tl.load(positions + token)
    # Pair `d` is the values at `place` and `gap` further on. Those that do not turn pair up among themselves.
    turns, place, gap = d < ROTARY // 2, d, HALF
    if ROTARY < DIM:
        place, gap = tl.where(turns, d, d + ROTARY // 2), tl.where(turns, ROTARY // 2, HALF - ROTARY // 2)
    cos, sin = 1.0, 0.0
    if rotations is not None:
        cos = tl.load(rotations + position * ROTARY + d, turns, 1.0)
        sin = tl.load(rotations + position * ROTARY + ROTARY // 2 + d, turns, 0.0)
    heads = qkv + token * (HEADS + 2 * KV_HEADS) * DIM + place

    member = tl.arange(0, GROUP_BLOCK)[:, None]
    queries, inside = heads + (kv_head * GROUP + member) * DIM, (member < GROUP) & (d < HALF)
    low, high = _rotated(queries, gap, inside, cos, sin)
    tl.debug_barrier()  # the stores overwrite the queries, which other threads may still be loading
    tl.store(queries, low.to(qkv.dtype.element_ty), inside)
    tl.store(queries + gap, high.to(qkv.dtype.element_ty), inside)

    if KV_HEADS:
        stored = keys.dtype.element_ty
        low, high = _rotated(heads + (HEADS + kv_head) * DIM, gap, d < HALF, cos, sin)
        value = heads + (HEADS + KV_HEADS + kv_head) * DIM
        first, second = tl.load(value, d < HALF, 0.0), tl.load(value + gap, d < HALF, 0.0)
        first, second = first.to(tl.float32), second.to(tl.float32)
        if scales is not None:
            key_scale, value_scale = tl.load(scales + kv_head), tl.load(scales + KV_HEADS + kv_head)
            low, high, first, second = (
                low / key_scale,
                high / key_scale,
                first / value_scale,
                second / value_scale,
            )
        first, second = narrowed(first, stored, FP8), narrowed(second, stored, FP8)
        # Attention gives weight zero to what a token cannot see, and zero times NaN is NaN. So a value that is
        # not finite is stored as zeros under a key of NaN, which spoils exactly the tokens that see it.
        finite = _is_finite(first, qkv.dtype.element_ty, FP8) & _is_finite(second, qkv.dtype.element_ty, FP8)
        table = tables + tl.load(table_starts + token)
        at = cache_offset(table, position, True, kv_head, block_stride, BLOCK_SIZE, DIM) + place
        tl.store(keys + at, narrowed(tl.where(finite, low, float("nan")), stored, FP8), d < HALF)
        tl.store(keys + at + gap, narrowed(high, stored, FP8), d < HALF)
        tl.store(values + at, tl.where(finite, first, 0), d < HALF)
        tl.store(values + at + gap, tl.where(finite, second, 0), d < HALF)
