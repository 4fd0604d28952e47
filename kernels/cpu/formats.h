// The formats that a matrix's weights can have. packing.py writes them.
//
// A matrix is a run of panels. A panel holds two vectors' worth of output columns, contiguous along the inputs,
// so a tile streams through it once. In a gated matrix, the two are gate and up.
//
// A format may `prepare` each row of the input, once, as a line of `line_bytes`. Then `multiply` sums R lines by
// V / 2 panels. Nothing in either looks at another row.
#pragma once

#include <algorithm>
#include <numeric>

#include "dots.h"
#include "minifloats.h"
#include "tile.h"

constexpr int kPanelWidth = 2 * kLanes, kVectorBytes = sizeof(Vec);

struct Matrix {
  const char* panels;
  const float* bias;     // for each column of each panel, if there is any
  const int32_t* order;  // the input that each k multiplies, if they are not in order
  int64_t format, num_outputs, num_inputs, panel_bytes, group_size;
};

// A tile's place in each of its panels. It prefetches its own next lines into L1, and its share of the next strip
// into L2.
template <int V>
struct Cursor {
  const char *at[V / 2], *ahead;
  int64_t gap;   // from one of its panels to the other
  int64_t pace;  // how far `ahead` moves for every 64 bytes of `at`

  INLINE Cursor(const char* first, int64_t gap, int64_t lead, int64_t pace) : ahead(first + lead), gap(gap), pace(pace) {
    UNROLL for (int p = 0; p < V / 2; p++) at[p] = first + p * gap;
  }

  INLINE const char* panel(int v) const { return at[v / 2]; }
  INLINE Bits word(int v, int index = 0) const { return read<Bits>(panel(v) + (2 * index + v % 2) * kVectorBytes); }

  INLINE void advance(int bytes) {
    constexpr int kNear = 1024, kFarStep = 256;
    UNROLL for (int p = 0; p < V / 2; p++) {
      UNROLL for (int line = 0; line < bytes; line += 64) __builtin_prefetch(at[p] + kNear + line);
      at[p] = opaque(at[p] + bytes);
    }
    UNROLL for (int done = 0; done < bytes; done += kFarStep) {
      UNROLL for (int p = 0; p < V / 2; p++) __builtin_prefetch(ahead + p * gap, 0, 2);
      ahead += pace * std::min(bytes - done, kFarStep) / 64;
    }
  }
};

// Floats, widened as they are used. In bf16 a lane holds a column of each vector: a shift and a mask part them.
template <class T>
struct Plain {
  static constexpr int kRows = kTileRows;
  static int64_t line_bytes(const Matrix&) { return 0; }
  static void prepare(const Matrix&, const float*, char*) {}

  static INLINE Vec weights(const char* at, int half) {
    if constexpr (std::is_same_v<T, Bf16>) return (Vec)(half ? read<Bits>(at) & 0xffff0000 : read<Bits>(at) << 16);
    return load(reinterpret_cast<const T*>(at) + half * kLanes);
  }

  static float weight(const char* panel, int64_t k, int64_t column) {
    return weights(panel + k * kPanelWidth * sizeof(T), column / kLanes)[column % kLanes];
  }

  template <int R, int V>
  static INLINE void multiply(Vec (&sums)[R][V], const Matrix& m, const char* lines, int64_t, Cursor<V> w) {
    constexpr int kStep = kPanelWidth * sizeof(T);
    const float* x[R];
    UNROLL for (int r = 0; r < R; r++) x[r] = opaque(reinterpret_cast<const float*>(lines) + r * m.num_inputs);
    auto steps = [&](int64_t k, int count) LAMBDA {
      UNROLL for (int i = 0; i < count; i++) {
        accumulate(
            sums, [&](int r) LAMBDA { return x[r][k + i]; }, [&](int v) LAMBDA { return weights(w.panel(v) + i * kStep, v % 2); });
      }
      w.advance(count * kStep);
    };
    int64_t k = 0;
    for (; k < m.num_inputs % 4; k++) steps(k, 1);
    for (; k < m.num_inputs; k = opaque(k + 4)) steps(k, 4);
  }
};

// bf16 for the CPU's dot instruction: a lane holds two inputs of one column, and the input is rounded to bf16.
struct Paired {
  static constexpr int kRows = kTileRows;
  static int64_t line_bytes(const Matrix& m) { return round_up(2 * m.num_inputs, 4); }

  static void prepare(const Matrix& m, const float* x, char* line) {
    Bf16* rounded = reinterpret_cast<Bf16*>(line);
    for (int64_t k = 0; k < m.num_inputs; k++) narrow(x[k], rounded + k);
    if (m.num_inputs % 2) rounded[m.num_inputs] = {};
  }

  static float weight(const char* panel, int64_t k, int64_t column) {
    return load(reinterpret_cast<const Bf16*>(panel) + (k / 2 * kPanelWidth + column) * 2 + k % 2, 1)[0];
  }

  template <int R, int V>
  static INLINE void multiply(Vec (&sums)[R][V], const Matrix& m, const char* lines, int64_t stride, Cursor<V> w) {
    for (int64_t k = 0; k < m.num_inputs; k += 2, w.advance(2 * kVectorBytes)) {
      outer_product(
          sums, [&](int r) LAMBDA { return splat_word(lines + r * stride + 2 * k); },
          [&](int v) LAMBDA { return w.word(v); }, [](Bits a, Bits b, Vec c) LAMBDA { return dot_bf16(a, b, c); });
    }
  }
};

// Quantized weights are (level - zero) * scale. Each group of inputs has a word of levels for every four inputs
// in 8 bits, or for every eight in 4 bits, with the first four in the low nibbles. Its last word is the scale,
// in fp32 with the zero for its lowest byte.
INLINE Vec scale_of(Bits word) { return (Vec)(word & 0xffffff00); }
INLINE Vec zero_of(Bits word) { return __builtin_convertvector((Ints)(word & 0xff), Vec); }

// Quantized weights on integer dot products. The input is rounded to 8 bits in the same groups, of 32.
template <int kBits>
struct Integer {
  using D = Dot<kBits>;
  static constexpr int kRows = kRegisters == 32 ? kTileRows : 4, kGroup = 32;
  struct Group {
    typename D::Input levels[kGroup];
    float scale, sum;
  };

  static int64_t line_bytes(const Matrix& m) { return ceil_div(m.num_inputs, kGroup) * sizeof(Group); }

  static void prepare(const Matrix& m, const float* x, char* line) {
    Group* group = reinterpret_cast<Group*>(line);
    for (int64_t k = 0; k < m.num_inputs; k += kGroup, group++) {
      Vec values[kGroup / kLanes], largest = {}, spoiled = {}, sum = {};
      UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
        values[v] = load(x + k + v * kLanes, std::max<int64_t>(m.num_inputs - k - v * kLanes, 0));
        largest = larger(largest, larger(values[v], -values[v]));
        spoiled += values[v] * 0.f;  // NaN and infinity have no level, so they go into the scale
      }
      const float scale = std::max(max_lanes(largest) / 127, 1e-30f), inverse = 1 / scale;
      UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
        const Vec shifted = values[v] * inverse + kRounder;
        UNROLL for (int i = 0; i < kLanes; i++) group->levels[v * kLanes + D::place(i)] = ((Bits)shifted)[i];
        sum += shifted - kRounder;
      }
      group->scale = scale + sum_lanes(spoiled), group->sum = sum_lanes(sum);
    }
  }

  template <int R, int V>
  static INLINE void multiply(Vec (&sums)[R][V], const Matrix& m, const char* lines, int64_t stride, Cursor<V> w) {
    for (int64_t k = 0; k < m.num_inputs; k += kGroup, lines += sizeof(Group)) {
      auto x = [&](int r) LAMBDA { return reinterpret_cast<const Group*>(lines + r * stride); };
      typename D::Sum dots[R][V] = {};
      UNROLL for (int i = 0; i < kGroup / 4; i++) {
        auto levels = [&](int v) LAMBDA { return kBits == 8 ? w.word(v, i % 2) : w.word(v, i / 2 % 2) >> i % 2 * 4 & 0x0f0f0f0f; };
        UNROLL for (int step = 0; step < D::kSteps; step++) {
          outer_product(
              dots, [&](int r) LAMBDA { return splat_word(x(r)->levels + 4 * i + 2 * step); },
              [&](int v) LAMBDA { return D::weights(levels(v), step); },
              [](Bits a, Bits b, auto c) LAMBDA { return D::add(a, b, c); });
        }
        if ((i + 1) % (16 / kBits) == 0) w.advance(4 * kVectorBytes);
      }
      UNROLL for (int v = 0; v < V; v++) {
        const Vec scale = scale_of(w.word(v)), shift = float(D::kOffset) - zero_of(w.word(v));
        UNROLL for (int r = 0; r < R; r++) {
          const Vec exact = madd(shift, splat(x(r)->sum), __builtin_convertvector(D::total(dots[r][v]), Vec));
          sums[r][v] = madd(exact, scale * x(r)->scale, sums[r][v]);
        }
      }
      w.advance(2 * kVectorBytes);
    }
  }
};

// 4-bit weights on an input that is not rounded. A group sums level * x, and then takes off zero * the sum of x.
// A level is masked where it lies in its half of the word, and its x is scaled down to match.
struct Nibbles {
  static constexpr int kRows = kRegisters == 32 ? kTileRows : 4;
  static constexpr int shift_of(int k) { return k % 4 * 8 + k / 4 * 4; }

  // Each group's inputs, and then their sum.
  static int64_t line_bytes(const Matrix& m) { return ceil_div(m.num_inputs, m.group_size) * (m.group_size + 1) * 4; }

  static void prepare(const Matrix& m, const float* x, char* line) {
    float* out = reinterpret_cast<float*>(line);
    for (int64_t k = 0; k < m.num_inputs;) {
      float sums[8] = {};
      for (const int64_t stop = k + m.group_size; k < stop; k += 8) {
        UNROLL for (int i = 0; i < 8; i++) {
          const float value = k >= m.num_inputs ? 0 : x[m.order ? m.order[k + i] : k + i];
          sums[i] += value;
          *out++ = value / (1 << shift_of(i) % 16);
        }
      }
      *out++ = std::accumulate(sums, sums + 8, 0.f);
    }
  }

  template <int R, int V>
  static INLINE void multiply(Vec (&sums)[R][V], const Matrix& m, const char* lines, int64_t stride, Cursor<V> w) {
    const float* x = reinterpret_cast<const float*>(lines);
    for (int64_t k = 0; k < m.num_inputs; k += m.group_size, x++) {
      Vec group[R][V] = {};
      for (const float* stop = x + m.group_size; x < stop; x += 8, w.advance(2 * kVectorBytes)) {
        UNROLL for (int i = 0; i < 8; i++) {
          accumulate(group, x + i, stride / 4, [&](int v) LAMBDA {
            const Bits half = w.word(v) >> shift_of(i) / 16 * 16;
            return __builtin_convertvector((Ints)(half & 15 << shift_of(i) % 16), Vec);
          });
        }
      }
      UNROLL for (int v = 0; v < V; v++) {
        const Vec scale = scale_of(w.word(v)), zero = zero_of(w.word(v));
        UNROLL for (int r = 0; r < R; r++)
          sums[r][v] = madd(madd(-zero, splat(x[r * stride / 4]), group[r][v]), scale, sums[r][v]);
      }
      w.advance(2 * kVectorBytes);
    }
  }
};

// Floats of 8 or 4 bits, with a scale for each group of inputs. The input is not rounded.
//
// Each group is padded to whole steps, holds 16 bits of each column at a time, and ends with its scales.
template <class Codes>
struct Minifloats {
  static constexpr int kRows = Codes::kRows, kStep = Codes::kStep;

  static int64_t line_bytes(const Matrix& m) { return ceil_div(m.num_inputs, m.group_size) * round_up(m.group_size, kStep) * 4; }

  static void prepare(const Matrix& m, const float* x, char* line) {
    const int64_t padded = round_up(m.group_size, kStep);
    float* out = reinterpret_cast<float*>(line);
    for (int64_t k = 0; k < m.num_inputs; k += m.group_size, out += padded) {
      const int64_t count = std::min(m.group_size, m.num_inputs - k);
      for (int64_t i = 0; i < count; i++) out[i] = x[k + i] * Codes::kShortfall;
      std::fill(out + count, out + padded, 0.f);
    }
  }

  template <int R, int V>
  static INLINE void multiply(Vec (&sums)[R][V], const Matrix& m, const char* lines, int64_t stride, Cursor<V> w) {
    const float* x = reinterpret_cast<const float*>(lines);
    for (int64_t k = 0; k < m.num_inputs; k += m.group_size) {
      Vec group[R][V] = {};
      for (const float* stop = x + m.group_size; x < stop; x += kStep, w.advance(kPanelWidth * kStep * Codes::kBits / 8))
        Codes::step(group, x, stride / 4, w.at);
      UNROLL for (int v = 0; v < V; v++) {
        const Vec scale = Codes::scales(w.panel(v), v % 2);
        UNROLL for (int r = 0; r < R; r++) sums[r][v] = madd(group[r][v], scale, sums[r][v]);
      }
      w.advance(kPanelWidth * Codes::kScaleBytes);
    }
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v += 2) Codes::sort_columns(sums[r][v], sums[r][v + 1]);
  }
};

enum FormatId : int64_t { kFloat, kBf16, kF16, kPaired, kInt8, kInt4, kNibbles, kFp8, kMxfp4 };

template <class F>
void with_dtype(int64_t dtype, F f) {
  dtype == kFloat ? f(float{}) : dtype == kBf16 ? f(Bf16{}) : f(F16{});
}

template <class F>
void with_float_format(int64_t format, F f) {
  if constexpr (kHasBf16Dot) {
    if (format == kPaired) return f(Paired{});
  }
  with_dtype(format, [&](auto t) { f(Plain<decltype(t)>{}); });
}

template <class F>
void with_format(int64_t format, F f) {
  switch (format) {
    case kInt8: return f(Integer<8>{});
    case kInt4: return f(Integer<4>{});
    case kNibbles: return f(Nibbles{});
    case kFp8: return f(Minifloats<Fp8Codes>{});
    case kMxfp4: return f(Minifloats<Mxfp4Codes>{});
    default: return with_float_format(format, f);
  }
}
