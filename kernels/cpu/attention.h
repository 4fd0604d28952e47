// Paged attention.
//
// A context is cut into segments at fixed positions. Each segment gets a softmax of its own, and they are merged
// in order. So threads can share one long context, and a prompt and a single token do the same arithmetic on the
// same cache and get the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "query_tiles.h"

constexpr int kScoreStride = kSegment + 16;  // not a power of two, which L1 would alias

// One query's attention over some positions: the weighted sum of their values, not yet divided by `total`.
struct Partial {
  float top, total;  // the largest score, and the sum of the weights, each e^(score - top)

  static int64_t size(int64_t dims) { return 2 + round_up(dims, kLanes); }  // in floats
  float* sums() { return &total + 1; }

  void merge(Partial& next, int64_t dims) {
    const float both = std::max(top, next.top);
    const Vec ours = exp_negative(splat(top - both)), theirs = exp_negative(splat(next.top - both));
    for (int64_t d = 0; d < dims; d += kLanes) store(sums() + d, load(sums() + d) * ours + load(next.sums() + d) * theirs);
    top = both, total = total * ours[0] + next.total * theirs[0];
  }

  // A sink has a weight and no value. If it dwarfs every score, the total is infinite and the output rightly zero.
  void add_sink(float sink) {
    const float ratio = exp_negative(splat(-std::abs(sink - top)))[0];
    total += sink < top ? ratio : 1 / ratio;
  }
};

struct Partials {
  float* data;
  int64_t dims;

  Partial& operator[](int64_t i) const { return *reinterpret_cast<Partial*>(data + i * Partial::size(dims)); }
  Partials from(int64_t i) const { return {data + i * Partial::size(dims), dims}; }
};

// Turns the scores in [start, count) into weights.
// What lies before the window or beyond the row's end is replaced, never multiplied, since it may be NaN.
INLINE void soften(float* scores, int start, int count, float cap, Partial& partial) {
  for (int p = start; cap && p < count; p += kLanes) store(scores + p, cap * tanh(load(scores + p, count - p) / cap));
  std::fill_n(scores, start, -INFINITY);
  store(scores + count, splat(-INFINITY));
  Vec largest = splat(-INFINITY), total = {};
  for (int64_t p = 0; p < count; p += kLanes) largest = larger(load(scores + p), largest);
  const float top = max_lanes(largest);
  for (int64_t p = 0; p < count; p += kLanes) {
    const Vec weight = exp_negative(load(scores + p) - top);
    store(scores + p, weight);
    total += weight;
  }
  partial.top = top, partial.total = sum_lanes(total);
}

// Positions count from the segment's start. Scoring prefetches the values, and weighing the next piece's keys.
template <class T, int R>
class SegmentAttention {
 public:
  SegmentAttention(const Paged& op, const Piece& piece, const Piece& next) : op_(op), dims_(op.head_dim) {
    const int32_t start = piece.segment * kSegment;
    const float scale = float(op.scale) * op.key_scale(piece.queries->head / op.group()) * kLoadFactor<T>;
    queries_ = scratch<float, Query>(R * dims_);
    for (int r = 0; r < R; r++) {
      const auto [token, head] = piece.queries[r];
      const float* query = op.head(token, head);
      for (int64_t d = 0; d < dims_; d++) queries_[d * R + r] = query[d] * scale;
      starts_[r] = std::clamp(op.horizon(token) - start, 0, kSegment);
      stops_[r] = std::clamp(op.positions[token] + 1 - start, 0, kSegment);
    }
    piece.find_strips(op, strips_);
    next.find_strips(op, next_strips_);
  }

  void run(Partials out) {
    score();
    for (int r = 0; r < R; r++) soften(scores_[r], starts_[r], stops_[r], op_.soft_cap, out[r]);
    int64_t dim = 0;
    for (; dim + kSpan <= dims_; dim += kSpan) weigh<V>(dim, kLanes, out);
    for (; dim < dims_; dim += kLanes) weigh<1>(dim, dims_ - dim, out);
  }

 private:
  static constexpr int V = tile_vectors(R), kSpan = V * kLanes, kSpanStrips = ceil_div(kSpan, kKeyStrip);

  INLINE void score() {
    const T *keys = static_cast<const T*>(op_.keys), *values = static_cast<const T*>(op_.values);
    for (int p = starts_[0] / kSpan * kSpan; p < stops_[R - 1]; p += kSpan) {
      const int64_t* strips = strips_ + p / kKeyStrip;
      const T* at[V];
      UNROLL for (int v = 0; v < V; v++) at[v] = keys + strips[v * kLanes / kKeyStrip] + (kSpan < kKeyStrip ? p % kKeyStrip : 0) + v * kLanes % kKeyStrip;
      Vec sums[R][V];
      UNROLL for (int v = 0; v < V; v++) UNROLL for (int r = 0; r < R; r++) sums[r][v] = hidden_nans(at[v]);
      for (int64_t d = 0; d < dims_; d += 2) {
        UNROLL for (int s = 0; s < kSpanStrips; s++) __builtin_prefetch(values + strips[s] + d * kKeyStrip, 0, 2);
        UNROLL for (int i = 0; i < 2; i++)
          accumulate(sums, queries_ + (d + i) * R, 1, [&](int v) LAMBDA { return load(at[v] + (d + i) * kKeyStrip); });
      }
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) store(scores_[r] + p + v * kLanes, sums[r][v]);
    }
  }

  // W vectors of the weighted sum of the values, from `dim` on, with `lanes` in each.
  template <int W>
  INLINE void weigh(int64_t dim, int64_t lanes, Partials out) {
    const T* values = static_cast<const T*>(op_.values) + dim;
    Vec sums[R][W] = {};
    // For the positions that only some of the tile's tokens see. Giving them weight zero in the others would not
    // do: zero times NaN is NaN, and would spoil a prefix that other requests go on to share.
    auto alone = [&](int r, int start, int stop) LAMBDA {
      for (int p = start; p < stop; p++) {
        const T* at = values + strips_[p / kKeyStrip] + p % kKeyStrip * dims_;
        UNROLL for (int v = 0; v < W; v++) sums[r][v] = madd(splat(scores_[r][p]), load(at + v * kLanes, lanes), sums[r][v]);
      }
    };
    UNROLL for (int r = 0; r < R - 1; r++) alone(r, starts_[r], std::min(starts_[R - 1], stops_[r]));
    for (int p = starts_[R - 1]; p < stops_[0];) {
      const int strip = p / kKeyStrip, stop = std::min((strip + 1) * kKeyStrip, stops_[0]);
      const T* at = values + strips_[strip] + p % kKeyStrip * dims_;
      const T* ahead = static_cast<const T*>(op_.keys) + dim + next_strips_[strip];
      for (; p < stop; p++, at += dims_, ahead += dims_) {
        UNROLL for (int i = 0; i < W * kLanes; i += 64 / sizeof(T)) __builtin_prefetch(ahead + i, 0, 2);
        accumulate(sums, scores_[0] + p, kScoreStride, [&](int v) LAMBDA { return load(at + v * kLanes, lanes); });
      }
    }
    UNROLL for (int r = 0; r < R; r++) {
      if (r > 0) alone(r, std::max(starts_[R - 1], stops_[0]), stops_[r]);
      UNROLL for (int v = 0; v < W; v++) store(out[r].sums() + dim + v * kLanes, sums[r][v]);
    }
  }

  const Paged& op_;
  const int64_t dims_;
  float* queries_;  // [dim][query]
  int starts_[R], stops_[R];  // the positions that each query sees
  int64_t strips_[kSegment / kKeyStrip], next_strips_[kSegment / kKeyStrip];
  alignas(64) float scores_[R][kScoreStride];
};

template <class T>
__attribute__((noinline)) void attend_piece(const Paged& op, const Tiling& tiling, int32_t i, Partials out) {
  const Piece &piece = tiling.pieces[i], &next = tiling.pieces[std::min<size_t>(i + 1, tiling.pieces.size() - 1)];
  with_rows(piece.count, [&](auto R) { SegmentAttention<T, R>(op, piece, next).run(out); });
}

// Writes the tile's output, given a function that supplies each of its pieces' partials.
template <class T, class Supply>
void merge_pieces(const Paged& op, const Tiling& tiling, const QueryTile& tile, Supply supply) {
  const int64_t dims = op.head_dim;
  const Partials whole{scratch<float, QueryTile>(kTileRows * Partial::size(dims)), dims};
  for (int32_t i = tile.first_piece; i < tile.stop_piece; i++) {
    const Piece& piece = tiling.pieces[i];
    const Partials ours = whole.from(piece.queries - tile.queries), next = supply(i);
    for (int32_t r = 0, start = piece.segment * kSegment; r < piece.count; r++) {
      const int32_t token = piece.queries[r].token;
      if (op.horizon(token) >= start) {
        std::copy_n(next.from(r).data, Partial::size(dims), ours.from(r).data);
      } else if (op.positions[token] >= start) {
        ours[r].merge(next[r], dims);
      }
    }
  }
  const float scale = op.value_scale(tile.queries->head / op.group()) * kLoadFactor<T>;
  for (int r = 0; r < tile.count; r++) {
    const auto [token, head] = tile.queries[r];
    if (op.sinks) whole[r].add_sink(op.sinks[head]);
    float* out = op.out + (token * op.num_heads + head) * dims;
    for (int64_t d = 0; d < dims; d += kLanes) store(out + d, load(whole[r].sums() + d) / whole[r].total * scale, dims - d);
  }
}

template <class T>
void attend(const Paged& op) {
  Pool& pool = Pool::get();
  const Tiling tiling(op);
  const int64_t tile_size = kTileRows * Partial::size(op.head_dim);
  if (int64_t(tiling.tiles.size()) >= 16 * pool.size()) {
    return pool.run(tiling.tiles.size(), [&](int64_t t) {
      const Partials out{scratch<float, Partial>(tile_size), op.head_dim};
      merge_pieces<T>(op, tiling, tiling.tiles[t], [&](int32_t i) {
        attend_piece<T>(op, tiling, i, out);
        return out;
      });
    });
  }

  // Too few tiles to keep the threads even, so each piece is a task.
  const Partials all{scratch<float, Partials>(tiling.pieces.size() * tile_size), op.head_dim};
  pool.run(tiling.pieces.size(), [&](int64_t i) { attend_piece<T>(op, tiling, i, all.from(i * kTileRows)); });
  pool.for_rows(tiling.tiles.size(), [&](int64_t t) {
    merge_pieces<T>(op, tiling, tiling.tiles[t], [&](int32_t i) { return all.from(i * kTileRows); });
  });
}
