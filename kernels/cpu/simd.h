// Vectors of floats, as wide as the target has. Only this file and dots.h know the instruction set.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#if defined(CRECHE_SHAPE_OF_AVX512)
#define UNROLL  // it would only take longer to compile
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(CRECHE_SHAPE_OF_AVX512)  // AVX-512's tiles in any instructions, to test them on any machine
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

struct Bf16 { uint16_t bits; };
struct F16 { uint16_t bits; };

template <class To>
INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Keeps the compiler from regrouping a chain of integer sums, which takes more registers than there are.
template <class V>
INLINE V pinned(V v) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(v));
#endif
  return v;
}

// Keeps the compiler from deriving more pointers from this one, each of which would cost an addition in a loop.
template <class T>
INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

INLINE Vec madd(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && !defined(CRECHE_SHAPE_OF_AVX512)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// madd, in the register of `sum`. Left to choose, GCC moves a full tile's sums about and spills some.
INLINE Vec madd_in_place(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return madd(a, b, sum);
#endif
}

INLINE Vec load(const float* p) { return read<Vec>(p); }

INLINE Vec load(const Bf16* p) {
#if defined(__AVX512F__)
  return (Vec)((Bits)_mm512_cvtepu16_epi32(read<__m256i>(p)) << 16);
#elif defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32(read<__m128i>(p)) << 16);
#else
  return (Vec)(__builtin_convertvector(read<Shorts>(p), Bits) << 16);
#endif
}

INLINE Vec load(const F16* p) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(p));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(p));
#elif defined(__aarch64__) && !defined(CRECHE_SHAPE_OF_AVX512)
  return vcvt_f32_f16(read<float16x4_t>(p));
#else
  Bits half = __builtin_convertvector(read<Shorts>(p), Bits), size = half & 0x7fff;
  Bits normal = (size << 13) + (112 << 23), subnormal = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
  Bits wide = size < 0x400 ? subnormal : size < 0x7c00 ? normal : normal | 0x7f800000;
  return (Vec)(wide | (half & 0x8000) << 16);
#endif
}

// The first `count` lanes; the others are zero. A count above kLanes means all of them.
template <class T>
INLINE Vec load(const T* p, int64_t count) {
  if (count >= kLanes) return load(p);
  T some[kLanes] = {};
  std::memcpy(some, p, count * sizeof(T));
  return load(some);
}

INLINE void store(float* p, Vec v, int64_t count = kLanes) {
  if (count >= kLanes) {
    std::memcpy(p, &v, sizeof v);
  } else if (count > 0) {
    std::memcpy(p, &v, count * sizeof(float));
  }
}

// `v` in the first `count` lanes, and `other` in the rest.
INLINE Vec first_lanes(Vec v, int64_t count, float other) {
  if (count >= kLanes) return v;
  Ints lane;
  UNROLL for (int i = 0; i < kLanes; i++) lane[i] = i;
  return lane < int32_t(count) ? v : splat(other);
}

// Both round to the nearest, and to even on a tie.
INLINE void narrow(float x, float* to) { *to = x; }

INLINE void narrow(float x, Bf16* to) {
  uint32_t bits = read<uint32_t>(&x);
  to->bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE void narrow(float x, F16* to) {
  uint32_t bits = read<uint32_t>(&x), size = bits & 0x7fffffff;
  float shifted = __builtin_fabsf(x) + 0.5f;  // leaves a subnormal's digits at the bottom of the word
  uint32_t half = size > 0x7f800000    ? 0x7e00
                  : size >= 0x477ff000 ? 0x7c00
                  : size < 0x38800000  ? read<uint32_t>(&shifted) - 0x3f000000
                                       : (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  to->bits = half | (bits >> 16 & 0x8000);
}

// Folds the upper half of the lanes onto the lower, until the first has them all.
template <class F>
INLINE float fold_lanes(Vec v, F f) {
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    Vec other;
    UNROLL for (int i = 0; i < kLanes; i++) other[i] = v[i ^ half];
    v = f(v, other);
  }
  return v[0];
}

INLINE float sum_lanes(Vec v) { return fold_lanes(v, [](Vec a, Vec b) LAMBDA { return a + b; }); }

INLINE float max_lanes(Vec v) { return fold_lanes(v, [](Vec a, Vec b) LAMBDA { return larger(a, b); }); }

INLINE bool any_lane(Ints mask) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_movemask_ps((Vec)mask);
#else
  return max_lanes(mask ? splat(1) : Vec{}) > 0;
#endif
}

constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, left in the low bits

// e^x for x <= 0, to within a few units in the last place. Below -60 it is 0, which keeps subnormal
// numbers, and their slowness, out of whatever it multiplies. NaN stays NaN.
INLINE Vec exp_negative(Vec x) {
  Vec shifted = madd(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  Vec r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), x));  // x - n ln 2, in two parts
  Vec series = splat(1.f / 720);
  series = madd(series, r, splat(1.f / 120));
  series = madd(series, r, splat(1.f / 24));
  series = madd(series, r, splat(1.f / 6));
  series = madd(series, r, splat(0.5f));
  series = madd(series, r, splat(1.f));
  series = madd(series, r, splat(1.f));
  return x < -60.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE Vec silu(Vec x) {
  Vec e = exp_negative(x < 0.f ? x : -x);
  return (x < 0.f ? x * e : x) / (1.f + e);
}

INLINE Vec tanh(Vec x) {
  const Vec size = larger(-x, x), e = exp_negative(-2.f * size), square = size * size;
  const Vec near_zero = size * (1.f + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
  const Vec result = size < 0.15f ? near_zero : (1.f - e) / (1.f + e);
  return x < 0.f ? -result : result;
}

// The next three work on N vectors in step, since each is one long chain of operations that wait for each other.

// `coefficients` run from the highest power down.
template <int N, int M>
INLINE void polynomial(Vec (&out)[N], const Vec (&x)[N], const float (&coefficients)[M]) {
  UNROLL for (int i = 0; i < N; i++) out[i] = splat(coefficients[0]);
  UNROLL for (int k = 1; k < M; k++) UNROLL for (int i = 0; i < N; i++) out[i] = madd(out[i], x[i], splat(coefficients[k]));
}

// 2^x in place, for x in [-100, 0]. NaN stays NaN.
template <int N>
INLINE void power_of_two(Vec (&x)[N]) {
  Vec shifted[N], fraction[N];
  UNROLL for (int i = 0; i < N; i++) shifted[i] = x[i] + (kRounder + 127), fraction[i] = x[i] - (shifted[i] - (kRounder + 127));
  polynomial(x, fraction, {0.00132186978f, 0.00967174403f, 0.0555089347f, 0.240222373f, 0.693146855f, 1.f});
  UNROLL for (int i = 0; i < N; i++) x[i] *= (Vec)((Bits)shifted[i] << 23);
}

// x times the normal distribution at x, in place. The polynomial is a fit, to within 1e-7 of the result, of the
// logarithm of the distribution's tail. Past 6 the tail is too small to matter.
template <int N>
INLINE void gelu(Vec (&x)[N]) {
  Vec size[N], tail[N];
  UNROLL for (int i = 0; i < N; i++) size[i] = (Vec)((Bits)x[i] & 0x7fffffff), size[i] = size[i] < splat(6) ? size[i] : splat(6);
  polynomial(tail, size, {2.90409021e-05f, -0.000732309644f, 0.00795374208f, -0.0532050441f, -0.458934871f, -1.15114493f, -0.999999098f});
  power_of_two(tail);
  UNROLL for (int i = 0; i < N; i++) x[i] = madd(-size[i], tail[i], larger(Vec{}, x[i]));
}

INLINE Vec gelu_tanh(Vec x) { return 0.5f * x * (1.f + tanh(x * (0.797884561f + 0.0356774081f * x * x))); }

INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}
