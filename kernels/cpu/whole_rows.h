// Ops on rows that are whole in one step: attention in both directions, and pooling. Neither has a cache.
// A row begins wherever the position is 0.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "threads.h"

struct Mutual {
  float* out;
  const float* qkv;
  const int32_t* positions;
  int64_t num_tokens, num_heads, head_dim;
};

struct Pooling {
  float* out;
  const float* x;
  const int32_t* positions;
  int64_t num_tokens, width, takes_max;
};

struct Span {
  int64_t start, length;  // in tokens
};

inline std::vector<Span> find_rows(const int32_t* positions, int64_t num_tokens) {
  std::vector<Span> rows;
  for (int64_t token = 0; token < num_tokens; token++) {
    if (token == 0 || positions[token] == 0) rows.push_back({token, 0});
    rows.back().length++;
  }
  return rows;
}

// Calls f(first, R) for tiles of even height that cover `count` rows, with R as a constant.
template <class F>
INLINE void for_tiles(int32_t count, F f) {
  for (int32_t tiles = ceil_div(count, kTileRows), first = 0, rows; tiles; tiles--, first += rows) {
    rows = (count - first + tiles - 1) / tiles;
    with_rows(rows, [&](auto R) LAMBDA { f(first, R); });
  }
}

// One head of one row. Each query has a lane to itself. So a softmax never looks across a vector, the keys need no
// transposing, and a query's bits do not depend on which others share its tile.
class MutualAttention {
 public:
  MutualAttention(const Mutual& op, Span row, int64_t head)
      : dims_(op.head_dim), length_(row.length), width_(op.num_heads * dims_),
        qkv_(op.qkv + row.start * 3 * width_ + head * dims_), out_(op.out + row.start * width_ + head * dims_) {
    // In `qkv` one head's keys lie far apart, and would fall into a few sets of the caches.
    keys_ = scratch<float, Mutual>(2 * length_ * dims_), values_ = keys_ + length_ * dims_;
    for (int64_t p = 0; p < length_; p++) {
      const float* key = qkv_ + (3 * p + 1) * width_;
      for (int64_t d = 0; d < dims_; d += 16) UNROLL for (int part = -1; part < 2; part++) __builtin_prefetch(key + (3 * kAhead + part) * width_ + d, 0, 2);
      for (int64_t d = 0, left = dims_; left > 0; d += kLanes, left -= kLanes) {
        store(keys_ + p * dims_ + d, load(key + d, left), left);
        store(values_ + p * dims_ + d, load(key + width_ + d, left), left);
      }
    }
  }

  void run(int64_t query, int64_t stop) {
    for (; stop - query > kLanes; query += 2 * kLanes) attend<2>(query, std::min<int64_t>(stop - query, 2 * kLanes));
    if (query < stop) attend<1>(query, stop - query);
  }

 private:
  static constexpr int kAhead = 8;  // tokens
  static constexpr float kLeastPower = -60;  // keeps subnormal numbers, and their slowness, out of the products

  // `count` queries, in V vectors.
  template <int V>
  __attribute__((noinline)) void attend(int64_t first, int64_t count) {
    using Lanes = Vec[V];
    Lanes* const by_dim = reinterpret_cast<Lanes*>(scratch<Vec, Mutual>((dims_ + length_) * V));
    Lanes* const scores = by_dim + dims_;  // by key
    float* const lanes = reinterpret_cast<float*>(by_dim);
    const float scale = 1.44269504f / std::sqrt(float(dims_));  // so that a weight is a power of 2, not of e
    for (int64_t q = 0; q < V * kLanes; q++) {
      const float* query = qkv_ + (first + std::min(q, count - 1)) * 3 * width_;
      for (int64_t d = 0; d < dims_; d++) lanes[d * V * kLanes + q] = query[d] * scale;
    }
    multiply<V>(scores, length_, keys_, dims_, 1, by_dim, dims_);
    Lanes totals;
    soften<V>(scores, totals);
    multiply<V>(by_dim, dims_, values_, 1, dims_, scores, length_);
    for (int64_t d = 0; d < dims_; d++) UNROLL for (int v = 0; v < V; v++) by_dim[d][v] /= totals[v];
    for (int64_t q = 0; q < count; q++) {
      for (int64_t d = 0; d < dims_; d++) out_[(first + q) * width_ + d] = lanes[d * V * kLanes + q];
    }
  }

  // out[i] = the sum over k of x[i * stride + k * step] * w[k]
  template <int V>
  static INLINE void multiply(Vec (*out)[V], int64_t count, const float* x, int64_t stride, int64_t step, const Vec (*w)[V], int64_t depth) {
    for_tiles(count, [&](int64_t i, auto height) LAMBDA {
      constexpr int R = height;
      Vec sums[R][V] = {};
      const float* at = x + i * stride;
      _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; k++, at += step) accumulate(sums, at, stride, [&](int v) LAMBDA { return w[k][v]; });
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) out[i + r][v] = sums[r][v];
    });
  }

  // Turns the scores into weights, which are yet to be divided by their totals.
  template <int V>
  INLINE void soften(Vec (*scores)[V], Vec (&totals)[V]) const {
    Vec tops[V];
    UNROLL for (int v = 0; v < V; v++) tops[v] = splat(-INFINITY), totals[v] = Vec{};
    for (int64_t p = 0; p < length_; p++) UNROLL for (int v = 0; v < V; v++) tops[v] = larger(scores[p][v], tops[v]);
    auto weigh = [&](int64_t p, auto keys) LAMBDA {
      constexpr int N = keys * V;
      Vec weights[N];
      UNROLL for (int i = 0; i < N; i++) weights[i] = larger(splat(kLeastPower), scores[p + i / V][i % V] - tops[i % V]);
      power_of_two(weights);
      UNROLL for (int i = 0; i < N; i++) totals[i % V] += scores[p + i / V][i % V] = weights[i];
    };
    for (int64_t p = 0; p + 1 < length_; p += 2) weigh(p, std::integral_constant<int, 2>{});
    if (length_ % 2) weigh(length_ - 1, std::integral_constant<int, 1>{});
  }

  const int64_t dims_, length_, width_;
  const float* const qkv_;
  float *const out_, *keys_, *values_;
};

inline void attend_mutually(const Mutual& op) {
  constexpr int64_t kQueries = 256;  // in a task, so that threads can share one long row
  struct Part {
    Span row;
    int64_t first;
  };
  std::vector<Part> parts;
  for (const Span row : find_rows(op.positions, op.num_tokens)) {
    for (int64_t first = 0; first < row.length; first += kQueries) parts.push_back({row, first});
  }
  Pool::get().run(parts.size() * op.num_heads, [&](int64_t task) {
    const auto [row, first] = parts[task / op.num_heads];
    MutualAttention(op, row, task % op.num_heads).run(first, std::min(first + kQueries, row.length));
  });
}

// Each row's mean or maximum goes to its first line of `out`.
inline void pool_rows(const Pooling& op) {
  const std::vector<Span> rows = find_rows(op.positions, op.num_tokens);
  Pool::get().run(rows.size(), [&](int64_t i) {
    const auto [start, length] = rows[i];
    float* out = op.out + start * op.width;
    for (int64_t p = 0; p < length; p++) {
      for (int64_t d = 0, left = op.width; left > 0; d += kLanes, left -= kLanes) {
        const Vec next = load(op.x + (start + p) * op.width + d, left), sofar = load(out + d, left);
        store(out + d, p == 0 ? next : !op.takes_max ? sofar + next : next != next ? next : larger(next, sofar), left);
      }
    }
    for (int64_t d = 0; !op.takes_max && d < op.width; d++) out[d] /= length;
  });
}
