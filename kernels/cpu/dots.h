// Dot products within each 32-bit lane: of four bytes, or of two bf16. And two ways to move bytes.
//
// The integer ones are exact, so every instruction set gets the same sums.
#pragma once

#include "simd.h"

INLINE Bits splat_word(const void* from) { return read<uint32_t>(from) + Bits{}; }

// Dot<kBits> multiplies signed inputs `x` by the unsigned levels of a weight, each less kOffset. A word of four
// levels takes kSteps calls of `add`, each with a word of `x` and what `weights` made of the levels for that step.
// A `Sum` is good for eight words of levels.
struct OnBytes {
  using Input = int8_t;
  static constexpr int kSteps = 1;
  static constexpr int place(int k) { return k; }  // where input k lies
};

#if defined(__AVX512VNNI__)

template <int kBits>
struct Dot : OnBytes {
  using Sum = Ints;
  static constexpr int kOffset = 0;
  static INLINE Bits weights(Bits levels, int) { return levels; }
  static INLINE Sum add(Bits x, Bits w, Sum sum) { return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x); }
  static INLINE Ints total(Sum sum) { return sum; }
};

#elif defined(__AVX2__)

typedef uint16_t Halves __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512F__)
INLINE Halves byte_pairs(Bits u, Bits s) { return (Halves)_mm512_maddubs_epi16((__m512i)u, (__m512i)s); }
INLINE Ints half_pairs(Bits a, Bits b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
INLINE Halves byte_pairs(Bits u, Bits s) { return (Halves)_mm256_maddubs_epi16((__m256i)u, (__m256i)s); }
INLINE Ints half_pairs(Bits a, Bits b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif

template <int kBits>
struct Dot : OnBytes {  // 16 products of a nibble and a byte fit in 16 bits
  using Sum = Halves;
  static constexpr int kOffset = 0;
  static INLINE Bits weights(Bits levels, int) { return levels; }
  static INLINE Sum add(Bits x, Bits w, Sum sum) { return pinned(sum + byte_pairs(w, x)); }
  static INLINE Ints total(Sum sum) { return half_pairs((Bits)sum, 0x00010001 + Bits{}); }
};

// Two products of 255 and 127 would saturate, so both sides have 16 bits: the even levels, and then the odd.
template <>
struct Dot<8> {
  using Input = int16_t;
  using Sum = Ints;
  static constexpr int kSteps = 2, kOffset = 0;
  static constexpr int place(int k) { return k / 4 * 4 + k % 2 * 2 + k / 2 % 2; }
  static INLINE Bits weights(Bits levels, int step) { return step ? (Bits)((Halves)levels >> 8) : levels & 0x00ff00ff; }
  static INLINE Sum add(Bits x, Bits w, Sum sum) { return pinned(sum + half_pairs(w, x)); }
  static INLINE Ints total(Sum sum) { return sum; }
};

#else

template <int kBits>
struct Dot : OnBytes {
  using Sum = Ints;
  static constexpr int kOffset = kBits == 8 ? 128 : 0;
  static INLINE Bits weights(Bits levels, int) { return levels ^ kOffset * 0x01010101u; }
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

// Both of these work on each 16 bytes by themselves, as the instructions do.
typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

// table[index], for indices under 16.
INLINE Bytes look_up(const uint8_t (&table)[16], Bytes index) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)index);
#elif defined(__AVX2__)
  return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), (__m256i)index);
#elif defined(__aarch64__) && !defined(CRECHE_SHAPE_OF_AVX512)
  return (Bytes)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)index);
#else
  for (int i = 0; i < 4 * kLanes; i++) index[i] = table[index[i]];
  return index;
#endif
}

// A byte of `a` and then one of `b`, from the first eight of each or from the second.
INLINE Bits zip(Bytes a, Bytes b, int half) {
#if defined(__AVX512F__)
  return (Bits)(half ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b) : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
#elif defined(__AVX2__)
  return (Bits)(half ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
#elif defined(__aarch64__) && !defined(CRECHE_SHAPE_OF_AVX512)
  return (Bits)(half ? vzip2q_u8((uint8x16_t)a, (uint8x16_t)b) : vzip1q_u8((uint8x16_t)a, (uint8x16_t)b));
#else
  Bytes zipped;
  for (int i = 0; i < 4 * kLanes; i++) zipped[i] = (i % 2 ? b : a)[i / 16 * 16 + 8 * half + i % 16 / 2];
  return (Bits)zipped;
#endif
}
