"""Writing and reading a cache, which may hold floats of 8 bits.

Such a cache reaches a kernel as bytes, with FP8 naming their format, since Triton refuses a pointer to e4m3 on
chips before sm_89.
"""

import torch
import triton
import triton.language as tl

FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
NAN = tl.constexpr(0x7F)  # in both


@triton.jit
def narrowed(x, dtype: tl.constexpr, FP8: tl.constexpr):
    """From fp32 to the cache's `dtype`."""
    if FP8 == "e4m3":
        stored = _rounded(x, 3, 7, 448.0)
    elif FP8 == "e5m2":
        stored = _rounded(x, 2, 15, 57344.0)
    else:
        stored = x.to(dtype)
    return stored


@triton.jit
def widened(stored, dtype: tl.constexpr, FP8: tl.constexpr):
    if FP8 == "e4m3":
        if tl.target_info.cuda_capability_geq(8, 9):
            stored = stored.to(tl.float8e4nv, bitcast=True)
        else:
            # Moved up, the bits are a half with too large a bias, and a second sign above the exponent. Only
            # for NaN does the addition carry into that, so it becomes one for NaN and zero for the rest.
            bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7
            stored = (bits ^ ((bits + 0x80) & 0x4000)).to(tl.float16, bitcast=True) * 256
    elif FP8 == "e5m2":
        stored = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    return stored.to(dtype)


@triton.jit
def _rounded(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """To the nearest, and to even on a tie. What is too large becomes the largest, unless it is not finite."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    size = tl.minimum(tl.abs(x), LARGEST)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + ((bits >> DROPPED) & 1)) >> DROPPED
    # The addition leaves a subnormal's digits at the bottom of the word.
    subnormal = (size + (1 << (DROPPED + 1 - BIAS))).to(tl.int32, bitcast=True)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    code = tl.where(bits < (128 - BIAS) << 23, subnormal, normal) | sign
    return tl.where(x * 0.0 == 0.0, code, NAN).to(tl.uint8)
