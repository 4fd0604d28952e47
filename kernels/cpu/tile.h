// The one register tile behind every product, in the matrices and in attention.
//
// Each sum takes one multiply-add for each k, in order, whatever the tile's shape. That is the whole of
// batch invariance: a row gets the same bits in a tile of one as in a tile of six.
#pragma once

#include "simd.h"

constexpr int kTileRows = 6;

// A few rows need more vectors side by side, or each multiply-add would wait for the one before it.
constexpr int tile_vectors(int rows) { return kRegisters == 32 || rows <= 2 ? 4 : 2; }

// sums[r][v] += x[r * stride + k] * w[v], for each k below depth, where fetch(k, w) supplies w.
template <int R, int V, class Fetch>
INLINE void accumulate(Vec (&sums)[R][V], const float* x, int64_t stride, int64_t depth, Fetch fetch) {
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; k++) {
    Vec w[V];
    fetch(k, w);
    UNROLL for (int r = 0; r < R; r++) {
      Vec value = splat(x[r * stride + k]);
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = madd(value, w[v], sums[r][v]);
    }
  }
}

// Calls f with `rows` as a constant.
template <int R = kTileRows, class F>
INLINE void with_rows(int64_t rows, F f) {
  if constexpr (R > 1) {
    if (rows < R) return with_rows<R - 1>(rows, f);
  }
  f(std::integral_constant<int, R>{});
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
