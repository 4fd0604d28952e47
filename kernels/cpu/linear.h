// Matrix products: cutting one into tiles, sharing them out, and finishing each. formats.h does the sums.
#pragma once

#include <algorithm>
#include <vector>

#include "formats.h"
#include "threads.h"

enum class Finish : int64_t { kStore, kAdd, kGate, kGelu, kGeluTanh, kRelu, kTanh, kGeluGate };

INLINE bool is_gate(Finish finish) { return finish == Finish::kGate || finish == Finish::kGeluGate; }

struct Linear {
  float* out;
  const float* x;
  int64_t num_rows;
  Finish finish;
  Matrix matrix;
  const float* const* deltas;  // if not null, what each row adds to its sums, or null; gate's come before up's
};

struct Embed {
  float* out;
  const int32_t* token_ids;
  int64_t num_tokens;
  Matrix table;
};

struct Lookup {
  float* out;
  const float* table;
  const int32_t* indices;
  int64_t num_tokens, width;
};

// The input, as its format wants it.
struct Lines {
  const char* data;
  int64_t stride;
};

// Applies the activation, if `finish` is one, to an even `count` of sums.
INLINE void activate(Finish finish, Vec* sums, int count) {
  int i = 0;
  switch (finish) {
    case Finish::kGelu:
      for (; i + 4 <= count; i += 4) gelu(*reinterpret_cast<Vec(*)[4]>(sums + i));
      if (i < count) gelu(*reinterpret_cast<Vec(*)[2]>(sums + i));
      break;
    case Finish::kGeluTanh: for (; i < count; i++) sums[i] = gelu_tanh(sums[i]); break;
    case Finish::kRelu: for (; i < count; i++) sums[i] = larger(Vec{}, sums[i]); break;
    case Finish::kTanh: for (; i < count; i++) sums[i] = tanh(sums[i]); break;
    default: break;
  }
}

// The sums of one row and one panel.
INLINE void store_sums(Finish finish, float* line, int64_t width, int64_t panel, Vec first, Vec second) {
  if (finish == Finish::kGate) return store(line + panel * kLanes, silu(first) * second, width - panel * kLanes);
  if (finish == Finish::kGeluGate) return store(line + panel * kLanes, gelu_tanh(first) * second, width - panel * kLanes);
  int64_t at = panel * kPanelWidth;
  for (Vec sum : {first, second}) {
    if (at < width) store(line + at, finish == Finish::kAdd ? load(line + at, width - at) + sum : sum, width - at);
    at += kLanes;
  }
}

// sums: [rows][panels][2]. Out of line, so that every shape of tile shares it.
__attribute__((noinline)) inline void finish_tile(const Linear& op, int64_t row, int rows, int64_t panel, int panels, int64_t gap, Vec* sums) {
  const Finish finish = op.finish;
  const int64_t width = op.matrix.num_outputs;
  float* const lines = op.out + row * width;
  for (int p = 0; op.matrix.bias && p < panels; p++) {
    const float* bias = op.matrix.bias + (panel + p * gap) * kPanelWidth;
    const Vec first = load(bias), second = load(bias + kLanes);
    for (int r = 0; r < rows; r++) sums[2 * (r * panels + p)] += first, sums[2 * (r * panels + p) + 1] += second;
  }
  activate(finish, sums, 2 * rows * panels);
  for (int r = 0; r < rows; r++) {
    for (int p = 0; p < panels; p++, sums += 2) store_sums(finish, lines + r * width, width, panel + p * gap, sums[0], sums[1]);
  }
}

// sums: [rows][panels][2]
__attribute__((noinline)) inline void add_deltas(const Linear& op, int64_t row, int rows, int64_t panel, int panels, int64_t gap, Vec* sums) {
  const bool is_gated = is_gate(op.finish);
  const int64_t step = is_gated ? kLanes : kPanelWidth, second = is_gated ? op.matrix.num_outputs : kLanes;
  for (int r = 0; r < rows; r++, sums += 2 * panels) {
    for (int p = 0; op.deltas[row + r] && p < panels; p++) {
      const float* deltas = op.deltas[row + r] + (panel + p * gap) * step;
      sums[2 * p] += load(deltas), sums[2 * p + 1] += load(deltas + second);
    }
  }
}

// One or two panels, which the tiles of a band of rows read in turn. The two lie half the matrix apart, so
// that from one strip to the next a thread reads two long streams.
struct Strip {
  int64_t panel, count, gap;  // in panels
  int64_t lead = 0, pace = 0;  // in bytes: where a tile starts to prefetch, and how fast
};

// R rows by P panels.
template <class Format, int R, int P>
__attribute__((noinline)) void linear_tile(const Linear& op, Lines x, int64_t row, int64_t panel, const Strip& strip) {
  const Matrix m = op.matrix;
  const char* at = m.panels + panel * m.panel_bytes;
  Vec sums[R][2 * P] = {};
  Format::multiply(sums, m, x.data + row * x.stride, x.stride, Cursor<2 * P>(at, strip.gap * m.panel_bytes, strip.lead, strip.pace));

  Vec results[R][2 * P];  // a copy, so that the sums stay in registers until here
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2 * P; v++) results[r][v] = sums[r][v];
  if (op.deltas) add_deltas(op, row, R, panel, P, strip.gap, results[0]);
  finish_tile(op, row, R, panel, P, strip.gap, results[0]);
}

template <class Format>
constexpr int tile_panels(int rows) { return kRegisters == 32 || 3 * rows <= Format::kRows ? 2 : 1; }

template <class Format>
void linear_strip(const Linear& op, Lines x, int64_t row, int64_t stop, Strip strip) {
  // A lone tile waits for memory, and prefetches only its own lines. Several each fetch a part of the next strip.
  int32_t tiles = ceil_div(stop - row, Format::kRows);
  if (tiles > 1) strip.lead = op.matrix.panel_bytes, strip.pace = (63 + tiles) / tiles;
  // Tiles of even height: 7 rows are faster as 4 and 3 than as 6 and 1.
  for (int32_t rows; tiles; tiles--, row += rows) {
    rows = int32_t(stop - row + tiles - 1) / tiles;
    with_rows<Format::kRows>(rows, [&](auto R) {
      if constexpr (tile_panels<Format>(R) == 2) {
        if (strip.count == 2) return linear_tile<Format, R, 2>(op, x, row, strip.panel, strip);
      }
      for (int p = 0; p < strip.count; p++) linear_tile<Format, R, 1>(op, x, row, strip.panel + p * strip.gap, strip);
    });
    strip.lead = std::min(strip.lead + op.matrix.panel_bytes * strip.pace / 64, 2 * op.matrix.panel_bytes);
  }
}

template <class Format>
Lines prepare(const Linear& op) {
  const int64_t width = op.matrix.num_inputs, stride = Format::line_bytes(op.matrix);
  if (!stride) return {reinterpret_cast<const char*>(op.x), 4 * width};
  char* lines = scratch<char, Lines>(op.num_rows * stride);
  Pool::get().for_rows(op.num_rows, [&](int64_t row) { Format::prepare(op.matrix, op.x + row * width, lines + row * stride); });
  return {lines, stride};
}

template <class Format>
void linear_in(const Linear& op) {
  constexpr int64_t kBandBytes = 256 << 10, kRows = Format::kRows;  // a band stays in L2 while the panels go by
  const Lines x = prepare<Format>(op);
  const int64_t num_panels = ceil_div(op.matrix.num_outputs, is_gate(op.finish) ? kLanes : kPanelWidth);
  const int64_t band_tiles = std::max<int64_t>(kBandBytes / (x.stride * kRows), 6);
  const int64_t num_tiles = ceil_div(op.num_rows, kRows), num_bands = ceil_div(num_tiles, band_tiles);
  const int64_t num_strips = ceil_div(num_panels, tile_panels<Format>(std::min(op.num_rows, kRows)));

  // Threads split the rows and the columns, never a sum.
  Pool::get().run(num_bands * num_strips, [&](int64_t task) {
    const int64_t band = task / num_strips, panel = task % num_strips;
    const int64_t row = num_tiles * band / num_bands * kRows;
    const int64_t stop = std::min(num_tiles * (band + 1) / num_bands * kRows, op.num_rows);
    linear_strip<Format>(op, x, row, stop, {panel, panel + num_strips < num_panels ? 2 : 1, num_strips});
  });
}

inline void linear(const Linear& op) {
  with_format(op.matrix.format, [&](auto format) { linear_in<decltype(format)>(op); });
}

// Reads rows back out of a packed matrix, so that tied embeddings are kept once.
inline void embed(const Embed& op) {
  with_float_format(op.table.format, [&](auto format) {
    Pool::get().run(op.num_tokens, [&](int64_t token) {
      const int64_t id = op.token_ids[token], width = op.table.num_inputs;
      const char* panel = op.table.panels + id / kPanelWidth * op.table.panel_bytes;
      for (int64_t k = 0; k < width; k++) op.out[token * width + k] = format.weight(panel, k, id % kPanelWidth);
    });
  });
}

inline void add_lookup(const Lookup& op) {
  Pool::get().for_rows(op.num_tokens, [&](int64_t token) {
    for (int64_t k = 0; k < op.width; k++) op.out[token * op.width + k] += op.table[op.indices[token] * op.width + k];
  });
}
