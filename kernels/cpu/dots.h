// Dot products within each 32-bit lane: of four bytes, or of two bf16.
//
// The integer ones are exact, so every instruction set gets the same sums.
#pragma once

#include "simd.h"

INLINE Bits splat_word(const void* from) { return read<uint32_t>(from) + Bits{}; }

// Dot<kBits> multiplies signed bytes `x` by the unsigned levels of a weight, each less kOffset. `add` takes what
// `weights` made of the levels, and a `Sum` is good for eight of them.
#if defined(__AVX512VNNI__)

template <int kBits>
struct Dot {
  using Sum = Ints;
  static constexpr int kOffset = 0;
  static INLINE Bits weights(Bits levels) { return levels; }
  static INLINE Sum add(Bits x, Bits w, Sum sum) { return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
  static INLINE Ints total(Sum sum) { return sum; }
};

#elif defined(__AVX2__)

typedef int16_t Halves __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)
INLINE Halves byte_pairs(Bits u, Bits s) { return (Halves)_mm512_maddubs_epi16((__m512i)u, (__m512i)s); }
INLINE Ints add_pairs(Halves h) { return (Ints)_mm512_madd_epi16((__m512i)h, _mm512_set1_epi16(1)); }
INLINE Bits with_signs(Bits x, Bits of) {
  return (Bits)_mm512_mask_sub_epi8((__m512i)x, _mm512_movepi8_mask((__m512i)of), __m512i{}, (__m512i)x);
}
#else
INLINE Halves byte_pairs(Bits u, Bits s) { return (Halves)_mm256_maddubs_epi16((__m256i)u, (__m256i)s); }
INLINE Ints add_pairs(Halves h) { return (Ints)_mm256_madd_epi16((__m256i)h, _mm256_set1_epi16(1)); }
INLINE Bits with_signs(Bits x, Bits of) { return (Bits)_mm256_sign_epi8((__m256i)x, (__m256i)of); }
#endif

template <int kBits>
struct Dot {  // 16 products of a nibble and a byte fit in 16 bits
  using Sum = Halves;
  static constexpr int kOffset = 0;
  static INLINE Bits weights(Bits levels) { return levels; }
  static INLINE Sum add(Bits x, Bits w, Sum sum) { return pinned(sum + byte_pairs(w, x)); }
  static INLINE Ints total(Sum sum) { return add_pairs(sum); }
};

template <>
struct Dot<8> {  // two products of 255 and 127 would saturate, so levels are centred and x takes their signs
  using Sum = Ints;
  static constexpr int kOffset = 128;
  struct Signed { Bits value, size; };
  static INLINE Signed weights(Bits levels) { return {levels ^ 0x80808080, with_signs(levels ^ 0x80808080, levels ^ 0x80808080)}; }
  static INLINE Sum add(Bits x, Signed w, Sum sum) { return pinned(sum + add_pairs(byte_pairs(w.size, with_signs(x, w.value)))); }
  static INLINE Ints total(Sum sum) { return sum; }
};

#else

template <int kBits>
struct Dot {
  using Sum = Ints;
  static constexpr int kOffset = kBits == 8 ? 128 : 0;
  static INLINE Bits weights(Bits levels) { return levels ^ kOffset * 0x01010101u; }
  static INLINE Sum add(Bits x, Bits w, Sum sum) {
#if defined(__ARM_FEATURE_DOTPROD) && !defined(CRECHE_SHAPE_OF_AVX512)
    return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
#else
    UNROLL for (int shift = 0; shift < 32; shift += 8) sum += ((Ints)(x << shift) >> 24) * ((Ints)(w << shift) >> 24);
    return sum;
#endif
  }
  static INLINE Ints total(Sum sum) { return sum; }
};

#endif

#if defined(__AVX512BF16__)
constexpr bool kHasBf16Dot = true;
INLINE Vec dot_bf16(Bits x, Bits w, Vec sum) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)w); }
#else
#if defined(CRECHE_SHAPE_OF_AVX512)
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
#endif
INLINE Vec dot_bf16(Bits x, Bits w, Vec sum) {
  return madd((Vec)(x << 16), (Vec)(w << 16), madd((Vec)(x & 0xffff0000), (Vec)(w & 0xffff0000), sum));
}
#endif
