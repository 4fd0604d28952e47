// Widening the codes of FP8 and MXFP4 weights, exactly, for `Minifloats` in formats.h.
//
// `step` adds the products of kStep inputs to a tile's sums. The weights come out kShortfall times too small.
#pragma once

#include "dots.h"
#include "tile.h"

typedef int16_t Words __attribute__((vector_size(sizeof(Vec))));  // one for each column of a panel

// FP8, with scales in fp32. Moved to the right place, a code is an F16. Widening one of those takes no longer if it
// is subnormal, as multiplying an fp32 would.
struct Fp8Codes {
  static constexpr int kBits = 8, kStep = 8, kScaleBytes = 4, kRows = kTileRows;
  static constexpr float kShortfall = 256;  // from the two biases of the exponent

  template <int R, int V>
  static INLINE void step(Vec (&sums)[R][V], const float* x, int64_t stride, const char* const (&panels)[V / 2]) {
    Words halves[kStep][V / 2];  // through memory, which is quicker than parting a register in two
    UNROLL for (int i = 0; i < kStep; i++) UNROLL for (int p = 0; p < V / 2; p++) {
      const Bits pairs = read<Bits>(panels[p] + i / 2 * sizeof(Vec));
      halves[i][p] = (Words)(i % 2 ? pairs : pairs << 8) >> 1 & int16_t(0xbf80);
    }
    const F16* weights = opaque(reinterpret_cast<const F16*>(halves));
    UNROLL for (int i = 0; i < kStep; i++)
      accumulate(sums, x + i, stride, [&](int v) LAMBDA { return load(weights + (i * V + v) * kLanes); });
  }

  static INLINE Vec scales(const char* at, int half) { return read<Vec>(at + half * sizeof(Vec)); }
  static INLINE void sort_columns(Vec&, Vec&) {}
};

// MXFP4, with a byte for each scale's exponent. Two tables give the two bytes of a code's value in bf16. Zipping
// those deals a panel's columns to its two vectors in fours, which `sort_columns` undoes at the end.
struct Mxfp4Codes {
  static constexpr int kBits = 4, kStep = 8, kScaleBytes = 1;
  static constexpr int kRows = kRegisters == 32 ? kTileRows : 4;  // the tables take registers too
  static constexpr float kShortfall = 1;
  static constexpr uint8_t kLow[16] = {0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0, 0, 0, 0x80, 0xc0, 0, 0x40, 0x80, 0xc0};
  static constexpr uint8_t kHigh[16] = {0, 0x3f, 0x3f, 0x3f, 0x40, 0x40, 0x40, 0x40, 0, 0xbf, 0xbf, 0xbf, 0xc0, 0xc0, 0xc0, 0xc0};

  template <int R, int V>
  static INLINE void step(Vec (&sums)[R][V], const float* x, int64_t stride, const char* const (&panels)[V / 2]) {
    UNROLL for (int word = 0; word < kStep / 4; word++) UNROLL for (int nibble = 0; nibble < 2; nibble++) {
      Bits pairs[V];  // from the two bytes of each column's word
      UNROLL for (int v = 0; v < V; v++) {
        const Bytes codes = (Bytes)(read<Bits>(panels[v / 2] + word * sizeof(Vec)) >> 4 * nibble & 0x0f0f0f0f);
        pairs[v] = zip(look_up(kLow, codes), look_up(kHigh, codes), v % 2);
      }
      accumulate(sums, x + 4 * word + nibble, stride, [&](int v) LAMBDA { return (Vec)(pairs[v] << 16); });
      accumulate(sums, x + 4 * word + nibble + 2, stride, [&](int v) LAMBDA { return (Vec)(pairs[v] & 0xffff0000); });
    }
  }

  static INLINE Vec scales(const char* at, int half) {
    typedef uint8_t Exponents __attribute__((vector_size(2 * kLanes)));
    return (Vec)(zip((Bytes) __builtin_convertvector(read<Exponents>(at), Words), Bytes{}, half) << 23);
  }

  static INLINE void sort_columns(Vec& first, Vec& second) {
    const Vec dealt[2] = {first, second};
    float sorted[2 * kLanes];
    for (int c = 0; c < 2 * kLanes; c++) sorted[c] = dealt[c / 4 % 2][c / 8 * 4 + c % 4];
    first = load(sorted), second = load(sorted + kLanes);
  }
};
