"""The one kernel behind every matrix product: dense or quantized, plain or grouped by expert.

The order of a sum depends on the weight alone: its tile's size along K, and the *parts* that K is cut into.
Each part is summed from zero, and the parts are added in order. One program may do all that, or each part may
go to a program and the rest to `finish`. That and a tile's other two sizes follow the batch, and change no bit.
"""

import triton
import triton.language as tl

STORE, ADD, GATE = 0, 1, 2
GATES = {"silu": GATE, "gelu_tanh": 7}
ACTIVATIONS = {"gelu": 3, "gelu_tanh": 4, "relu": 5, "tanh": 6}  # the other ways to finish


@triton.jit
def _nibbles(words, scales, column, k_start, K, GROUP: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """A tile of 4-bit weights, widened to fp32 [BN, BK]. Each scale's lowest byte holds its group's zero."""
    word = k_start // 8 + tl.arange(0, BK // 8)
    inside = word[None, :] < K // 8
    levels = tl.load(words + column[:, None] * (K // 8) + word[None, :], inside, 0)
    scales += column * tl.cdiv(K, GROUP)
    if GROUP % BK == 0:
        both = tl.load(scales + k_start // GROUP)[:, None, None]
    else:
        both = tl.load(scales[:, None] + word[None, :] // (GROUP // 8), inside, 0)[:, :, None]
    # Setting the bits of 2 ** 23 makes a float of a small integer, far faster than converting it.
    levels = ((levels[:, :, None] >> 4 * tl.arange(0, 8)[None, None, :]) & 15 | 0x4B000000).to(
        tl.float32, bitcast=True
    )
    zero = (both & 255 | 0x4B000000).to(tl.float32, bitcast=True)
    return tl.reshape((levels - zero) * (both & -256).to(tl.float32, bitcast=True), (BN, BK))


@triton.jit
def _minifloats(
    codes,
    scales,
    column,
    k_start,
    K,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """A tile of FP8 or MXFP4 weights, widened to fp32 [BN, BK].

    Only newer chips convert these types. But moved to the right place, a code is an fp16 that is too small by a
    power of two.
    """
    PER_BYTE: tl.constexpr = 8 // BITS
    at = k_start // PER_BYTE + tl.arange(0, BK // PER_BYTE)
    inside = at[None, :] < K // PER_BYTE
    code = tl.load(codes + column[:, None] * (K // PER_BYTE) + at[None, :], inside, 0).to(tl.uint16)
    scales += column * tl.cdiv(K, GROUP)
    if GROUP % BK == 0:
        scale = tl.load(scales + k_start // GROUP)[:, None]
    elif BK % GROUP == 0:  # each is loaded once, and not for every byte that it scales
        group = k_start // GROUP + tl.arange(0, BK // GROUP)[None, :, None]
        scale = tl.load(scales[:, None, None] + group, group * GROUP < K, 0)
        scale = tl.reshape(tl.broadcast_to(scale, (BN, BK // GROUP, GROUP // PER_BYTE)), (BN, BK // PER_BYTE))
    else:
        scale = tl.load(scales[:, None] + at[None, :] // (GROUP // PER_BYTE), inside, 0)
    if BITS == 8:
        weights = _half((code & 0x80) << 8 | (code & 0x7F) << 7) * (scale * 256.0)
    else:
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 16384.0
        first, second = (
            _half((code & 8) << 12 | (code & 7) << 9),
            _half((code & 0x80) << 8 | (code & 0x70) << 5),
        )
        weights = tl.reshape(tl.join(first * scale, second * scale), (BN, BK))
    return weights


@triton.jit
def _half(bits):
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _activated(x, FINISH: tl.constexpr):
    if FINISH == 3:
        x = 0.5 * x * (1.0 + tl.erf(x * 0.707106781))
    elif FINISH == 4:
        x *= tl.sigmoid(x * (1.595769122 + 0.0713548163 * x * x))
    elif FINISH == 5:
        x = tl.where(x < 0.0, 0.0, x)
    elif FINISH == 6:
        x = 2.0 * tl.sigmoid(2.0 * x) - 1.0
    return x


@triton.jit
def _store(
    out,
    sums,
    bias,
    deltas,
    row,
    live,
    block,
    N,
    FINISH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    LIMIT: tl.constexpr = None,
    ALPHA: tl.constexpr = None,
):
    """Add the bias and deltas to a tile of sums, and finish and store it. `block` numbers the tile along N."""
    n = block * BN + tl.arange(0, BN)
    if bias is not None:
        sums += tl.load(bias + n, n < N, 0.0)[None, :]
    if deltas is not None:
        sums += tl.load(deltas + row[:, None] * N + n[None, :], live[:, None] & (n < N)[None, :], 0.0)
    if FINISH == 2 or FINISH == 7:
        gate, up = tl.split(tl.reshape(sums, (BM, BN // 2, 2)))
        at = block * (BN // 2) + tl.arange(0, BN // 2)
        if LIMIT is not None:  # by comparisons, which leave NaN as it is
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1.0
            gate *= tl.sigmoid(ALPHA * gate)
        else:
            gate = gate * tl.sigmoid(gate) if FINISH == 2 else _activated(gate, 4)
        gated = (gate * up).to(out.dtype.element_ty)
        tl.store(out + row[:, None] * (N // 2) + at[None, :], gated, live[:, None] & (at < N // 2)[None, :])
    else:
        targets, inside = out + row[:, None] * N + n[None, :], live[:, None] & (n < N)[None, :]
        if FINISH == 1:
            sums += tl.load(targets, inside, 0.0)
        tl.store(targets, _activated(sums, FINISH).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["num_rows"])
def product(
    out,  # if SPREAD, fp32 [parts, num_rows, N]
    x,
    weights,  # [experts, N, K], with K packed if they are quantized; in a gated one, gate and up alternate
    scales,  # [experts, N, groups], if the weights are quantized
    bias,  # [experts, N]
    deltas,  # fp32 [num_rows, N], from adapters
    order,  # [experts, K]: the input that each k multiplies
    choices,  # [experts, num_rows]: each expert's rows of `out`, if there are experts
    counts,  # [experts]: how many of those it has
    num_rows,
    N,
    K,
    FINISH: tl.constexpr,
    LIMIT: tl.constexpr,  # these two are a `Clamp`'s, if the gate has one
    ALPHA: tl.constexpr,
    GROUP: tl.constexpr,
    FLOAT_BITS: tl.constexpr,  # of FP8 or MXFP4 weights, and else 0
    ROWS_PER_INPUT: tl.constexpr,  # rows of `out` that read the same row of `x`
    PART: tl.constexpr,  # the length of a part of K, a multiple of BK; 0 if K is whole
    SPREAD: tl.constexpr,  # the grid's last axis is parts, not experts
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    # Rows are the fastest axis, so that programs that run together share their weights in L2.
    first, expert = tl.program_id(0) * BM, tl.program_id(2).to(tl.int64)
    count, k_first, k_stop = num_rows, 0, K
    if SPREAD:
        out += expert * num_rows * N
        expert, k_first, k_stop = 0, tl.program_id(2) * PART, tl.minimum((tl.program_id(2) + 1) * PART, K)
    if choices is not None:
        count = tl.load(counts + expert)
    if first >= count:
        return
    row = first + tl.arange(0, BM)
    live = row < count
    if choices is not None:
        row = tl.load(choices + expert * num_rows + row, live, 0)
    row = row.to(tl.int64)
    column = expert * N + ((tl.program_id(1) * BN + tl.arange(0, BN)) % N).to(tl.int64)

    sums, earlier = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    inputs = x + (row // ROWS_PER_INPUT * K)[:, None]
    for k_start in range(k_first, k_stop, BK):
        k = k_start + tl.arange(0, BK)
        source = k
        if order is not None:
            source = tl.load(order + expert * K + k, k < K, 0)
        a = tl.load(inputs + source[None, :], live[:, None] & (k < K)[None, :], 0.0)
        if FLOAT_BITS:
            w = _minifloats(weights, scales, column, k_start, K, FLOAT_BITS, GROUP, BN, BK).to(a.dtype)
        elif scales is not None:
            w = _nibbles(weights, scales, column, k_start, K, GROUP, BN, BK).to(a.dtype)
        else:
            w = tl.load(weights + column[:, None] * K + k[None, :], (k < K)[None, :], 0.0)
        sums = tl.dot(a, tl.trans(w), sums, input_precision="ieee")
        if PART > 0 and not SPREAD:  # noqa: SIM102 (the outer test is made by the compiler)
            if (k_start + BK) % PART == 0:
                sums, earlier = tl.zeros((BM, BN), tl.float32), earlier + sums
    if PART > 0 and not SPREAD:
        sums += earlier
    if bias is not None and choices is not None:
        bias += expert * N
    _store(out, sums, bias, deltas, row, live, tl.program_id(1), N, FINISH, BM, BN, LIMIT, ALPHA)


@triton.jit
def finish(out, parts, bias, deltas, N, PARTS: tl.constexpr, FINISH: tl.constexpr, BLOCK: tl.constexpr):
    """What `product` does last, for the sums of a spread product or of cuBLAS. parts: [PARTS, rows, N]"""
    row, n = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((1, BLOCK), tl.float32)
    for part in tl.static_range(PARTS):
        at = (part * tl.num_programs(0) + row)[:, None] * N + n[None, :]
        sums += tl.load(parts + at, (n < N)[None, :], 0.0).to(tl.float32)
    _store(out, sums, bias, deltas, row, row >= 0, tl.program_id(1), N, FINISH, 1, BLOCK)
