// The floats of 8 bits that a cache may hold. With its bits moved up, each is a half, which is quick to widen.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

struct E4m3 { uint8_t bits; };
struct E5m2 { uint8_t bits; };

constexpr uint8_t kNan8 = 0x7f;  // in both

// What `load` gives must be multiplied by this. An E4m3 is read with a half's bias, which is larger by 8.
template <class T>
constexpr float kLoadFactor = std::is_same_v<T, E4m3> ? 256 : 1;

INLINE Shorts sign_extended(const void* bytes) {
#if defined(__AVX512F__)
  return (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(bytes));
#elif defined(__AVX2__)
  return (Shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(bytes)));
#else
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(bytes), Shorts);
#endif
}

INLINE Vec widen_halves(Shorts halves) { return load(reinterpret_cast<const F16*>(&halves)); }

INLINE Vec load(const E5m2* p) { return widen_halves(sign_extended(p) << 8); }

// NaN comes out as a number, since telling it apart would slow every load. See `hidden_nans`.
INLINE Vec load(const E4m3* p) { return widen_halves(sign_extended(p) << 7 & 0xbfff); }

// NaN in the lanes where `load` hides one, and zero in the others.
template <class T>
INLINE Vec hidden_nans(const T* p) {
  if constexpr (std::is_same_v<T, E4m3>) return load(p) > 448 / kLoadFactor<T> ? splat(NAN) : Vec{};
  return Vec{};
}

// To the nearest, and to even on a tie. What is too large becomes the largest, unless it is not finite.
template <int kMantissa, int kBias>
INLINE uint8_t eight_bits(float x, float largest) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr float kShift = 1 << (kDropped + 1 - kBias);  // leaves a subnormal's digits at the bottom of the word
  const float size = std::min(std::abs(x), largest), shifted = size + kShift;
  const uint32_t bits = read<uint32_t>(&size);
  const uint32_t normal = (bits - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const uint8_t code = bits < (128 - kBias) << 23 ? read<uint32_t>(&shifted) : normal;
  return std::isfinite(x) ? code | std::signbit(x) << 7 : kNan8;
}

INLINE void narrow(float x, E4m3* to) { to->bits = eight_bits<3, 7>(x, 448); }

INLINE void narrow(float x, E5m2* to) { to->bits = eight_bits<2, 15>(x, 57344); }
