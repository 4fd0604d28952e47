// Matrix products on packed weights.
//
// A matrix is a run of panels. A panel holds two vectors' worth of output columns, contiguous along the
// inputs, so a tile streams through it once. In bf16 the two vectors are interleaved: one 32-bit lane holds
// a column of each, and a shift and a mask widen them. In a gated matrix, the two are gate and up.
#pragma once

#include <algorithm>

#include "threads.h"
#include "tile.h"

constexpr int kPanelWidth = 2 * kLanes;

enum class Finish : int64_t { kStore, kAdd, kGate };

struct Linear {
  float* out;
  const float* x;
  const void* panels;
  int64_t dtype, num_rows, num_outputs, num_inputs;
  Finish finish;
};

struct Embed {
  float* out;
  const int32_t* token_ids;
  const void* panels;
  int64_t dtype, num_tokens, width;
};

template <class T>
INLINE void load_pair(const T* p, Vec* w) {
  if constexpr (std::is_same_v<T, Bf16>) {
    Bits both = read<Bits>(p);
    w[0] = (Vec)(both << 16), w[1] = (Vec)(both & 0xffff0000);
  } else {
    w[0] = load(p), w[1] = load(p + kLanes);
  }
}

// R rows by P panels.
template <class T, int R, int P>
__attribute__((noinline)) void linear_tile(const Linear& op, int64_t row, int64_t panel) {
  const int64_t panel_size = op.num_inputs * kPanelWidth;
  const T* weights = static_cast<const T*>(op.panels) + panel * panel_size;
  Vec sums[R][2 * P] = {};
  accumulate(sums, op.x + row * op.num_inputs, op.num_inputs, op.num_inputs, [&](int64_t k, Vec* w) LAMBDA {
    UNROLL for (int p = 0; p < P; p++) {
      const T* at = weights + p * panel_size + k * kPanelWidth;
      __builtin_prefetch(at + P * panel_size, 0, 2);  // the same place in the next tile's panels
      load_pair(at, w + 2 * p);
    }
  });

  Vec results[R][2 * P];  // a copy, so that the loop above keeps its sums in registers
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < 2 * P; v++) results[r][v] = sums[r][v];
  for (int r = 0; r < R; r++) {
    float* out = op.out + (row + r) * op.num_outputs;
    if (op.finish == Finish::kGate) {
      for (int64_t p = 0, at = panel * kLanes; p < P; p++, at += kLanes)
        store(out + at, silu(results[r][2 * p]) * results[r][2 * p + 1], op.num_outputs - at);
      continue;
    }
    for (int64_t v = 0, at = panel * kPanelWidth; v < 2 * P && at < op.num_outputs; v++, at += kLanes) {
      int64_t left = op.num_outputs - at;
      store(out + at, op.finish == Finish::kAdd ? load(out + at, left) + results[r][v] : results[r][v], left);
    }
  }
}

// Rows [row, stop) by `count` panels, which is one or two.
template <class T>
void linear_strip(const Linear& op, int64_t row, int64_t stop, int64_t panel, int64_t count) {
  // Tiles of even height: 7 rows are faster as 4 and 3 than as 6 and 1.
  for (int64_t tiles = ceil_div(stop - row, kTileRows), rows; tiles; tiles--, row += rows) {
    rows = ceil_div(stop - row, tiles);
    with_rows(rows, [&](auto R) {
      if constexpr (tile_vectors(R) == 4) {
        if (count == 2) return linear_tile<T, R, 2>(op, row, panel);
      }
      for (int p = 0; p < count; p++) linear_tile<T, R, 1>(op, row, panel + p);
    });
  }
}

template <class T>
void linear(const Linear& op) {
  constexpr int64_t kBandBytes = 256 << 10;  // a band of rows stays in L2 while the panels go by
  const int64_t num_panels = ceil_div(op.num_outputs, op.finish == Finish::kGate ? kLanes : kPanelWidth);
  const int64_t band_tiles = std::max<int64_t>(kBandBytes / (4 * op.num_inputs * kTileRows), 6);
  const int64_t num_tiles = ceil_div(op.num_rows, kTileRows), num_bands = ceil_div(num_tiles, band_tiles);
  const int64_t strip = tile_vectors(std::min<int64_t>(op.num_rows, kTileRows)) / 2;

  // Threads split the rows and the columns, never a sum. Longer runs of panels prefetch better, and
  // shorter ones even out the threads.
  Pool& pool = Pool::get();
  const int64_t num_strips = ceil_div(num_panels, strip);
  const int64_t wanted = pool.size() * (op.num_rows * num_panels * op.num_inputs < (1 << 20) ? 1 : 6);
  const int64_t num_runs = std::min(num_strips, ceil_div(wanted, num_bands));
  pool.run(num_bands * num_runs, [&](int64_t task) {
    int64_t band = task / num_runs, run = task % num_runs;
    int64_t row = num_tiles * band / num_bands * kTileRows;
    int64_t stop = std::min(num_tiles * (band + 1) / num_bands * kTileRows, op.num_rows);
    for (int64_t s = num_strips * run / num_runs; s < num_strips * (run + 1) / num_runs; s++)
      linear_strip<T>(op, row, stop, s * strip, std::min(strip, num_panels - s * strip));
  });
}

// Reads rows back out of a packed matrix, so that tied embeddings are kept once.
template <class T>
void embed(const Embed& op) {
  Pool::get().run(op.num_tokens, [&](int64_t token) {
    int64_t id = op.token_ids[token], column = id % kPanelWidth;
    const T* panel = static_cast<const T*>(op.panels) + (id - column) * op.width;
    for (int64_t k = 0; k < op.width; k++) {
      Vec w[2];
      load_pair(panel + k * kPanelWidth, w);
      op.out[token * op.width + k] = w[column / kLanes][column % kLanes];
    }
  });
}
