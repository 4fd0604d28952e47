// Paged attention.
//
// A context is cut into segments at fixed positions. Each segment gets a softmax of its own, and they are merged
// in order. So threads can share one long context, and a prompt and a single token do the same arithmetic on the
// same cache and get the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "cache.h"

constexpr int kSegment = 256, kScoreStride = kSegment + 16;  // not a power of two, which L1 would alias

// Up to kTileRows queries of one row that share a KV head, so that its cache is read once for them all.
// Queries are numbered token * group + head within the group.
struct QueryTile {
  int32_t kv_head, first, count;
  int32_t first_segment, num_segments;  // that any of them sees
};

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
};

struct Partials {
  float* data;
  int64_t dims;

  Partial& operator[](int64_t i) const { return *reinterpret_cast<Partial*>(data + i * Partial::size(dims)); }
  Partials from(int64_t i) const { return {data + i * Partial::size(dims), dims}; }
};

// Turns the scores in [start, count) into weights.
// What a recycled block holds beyond the row's end is replaced, never multiplied, since it may be NaN.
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

// A tile's part of one segment.
struct Piece {
  const QueryTile& tile;
  int32_t segment;

  // Where each of the segment's strips lies. Past the row's end, its last strip again.
  template <int kCount>
  void find_strips(const Paged& op, int64_t (&strips)[kCount]) const {
    const int32_t token = (tile.first + tile.count - 1) / op.group(), last = op.positions[token];
    for (int s = 0, at = segment * kSegment; s < kCount; s++, at += kKeyStrip)
      strips[s] = s == 0 || at <= last ? op.strip(token, tile.kv_head, at) : strips[s - 1];
  }
};

// Positions count from the segment's start. Scoring prefetches the values, and weighing the next piece's keys.
template <class T, int R>
class SegmentAttention {
 public:
  SegmentAttention(const Paged& op, const Piece& piece, const Piece& next) : op_(op), dims_(op.head_dim) {
    const QueryTile& tile = piece.tile;
    const int32_t group = op.group(), start = piece.segment * kSegment;
    const float scale = op.scale;
    queries_ = scratch<float, QueryTile>(R * dims_);
    for (int r = 0; r < R; r++) {
      const int32_t token = (tile.first + r) / group;
      const float* query = op.head(token, tile.kv_head * group + (tile.first + r) % group);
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
      Vec sums[R][V] = {};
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

// The nth segment that tile i sees.
template <class T>
__attribute__((noinline)) void attend_segment(const Paged& op, const std::vector<QueryTile>& tiles, size_t i, int32_t n, Partials out) {
  const QueryTile &tile = tiles[i], &after = tiles[i + 1 < tiles.size() ? i + 1 : i];
  const Piece piece{tile, tile.first_segment + n};
  const Piece next = n + 1 < tile.num_segments ? Piece{tile, piece.segment + 1} : Piece{after, after.first_segment};
  with_rows(tile.count, [&](auto R) { SegmentAttention<T, R>(op, piece, next).run(out); });
}

// Writes the tile's output, given a function that supplies its nth segment.
template <class Supply>
void merge_segments(const Paged& op, const QueryTile& tile, Supply supply) {
  const int32_t group = op.group();
  const Partials whole = supply(0);
  for (int32_t n = 1; n < tile.num_segments; n++) {
    const Partials next = supply(n);
    for (int r = 0; r < tile.count; r++) {
      const int32_t token = (tile.first + r) / group, start = (tile.first_segment + n) * kSegment;
      if (op.horizon(token) >= start) {
        std::copy_n(next.from(r).data, Partial::size(op.head_dim), whole.from(r).data);
      } else if (op.positions[token] >= start) {
        whole[r].merge(next[r], op.head_dim);
      }
    }
  }
  for (int r = 0, query = tile.first; r < tile.count; r++, query++) {
    float* out = op.out + (query / group * op.num_heads + tile.kv_head * group + query % group) * op.head_dim;
    for (int64_t d = 0; d < op.head_dim; d += kLanes) store(out + d, load(whole[r].sums() + d) / whole[r].total, op.head_dim - d);
  }
}

inline std::vector<QueryTile> query_tiles(const Paged& op) {
  const int32_t group = op.group();
  std::vector<QueryTile> tiles;
  for (int32_t start = 0, stop = 0; start < op.num_tokens; start = stop) {
    while (stop < op.num_tokens && op.table_starts[stop] == op.table_starts[start]) stop++;
    for (int32_t kv_head = 0; kv_head < op.num_kv_heads; kv_head++) {
      for (int32_t first = start * group; first < stop * group; first += kTileRows) {
        const int32_t count = std::min(kTileRows, stop * group - first), segment = op.horizon(first / group) / kSegment;
        tiles.push_back({kv_head, first, count, segment, op.positions[(first + count - 1) / group] / kSegment + 1 - segment});
      }
    }
  }
  return tiles;
}

template <class T>
void attend(const Paged& op) {
  Pool& pool = Pool::get();
  const std::vector<QueryTile> tiles = query_tiles(op);
  const int64_t tile_size = kTileRows * Partial::size(op.head_dim);
  if (int64_t(tiles.size()) >= 16 * pool.size()) {
    return pool.run(tiles.size(), [&](int64_t i) {
      const Partials both{scratch<float, Partial>(2 * tile_size), op.head_dim};
      merge_segments(op, tiles[i], [&](int32_t n) {
        const Partials out = both.from(n ? kTileRows : 0);
        attend_segment<T>(op, tiles, i, n, out);
        return out;
      });
    });
  }

  // Too few tiles to keep the threads even, so each segment is a task.
  std::vector<int64_t> firsts = {0};
  for (const QueryTile& tile : tiles) firsts.push_back(firsts.back() + tile.num_segments);
  const Partials all{scratch<float, Partials>(firsts.back() * tile_size), op.head_dim};
  pool.run(firsts.back(), [&](int64_t task) {
    const int64_t i = std::upper_bound(firsts.begin(), firsts.end(), task) - firsts.begin() - 1;
    attend_segment<T>(op, tiles, i, task - firsts[i], all.from(task * kTileRows));
  });
  pool.for_rows(tiles.size(), [&](int64_t i) {
    merge_segments(op, tiles[i], [&](int32_t n) { return all.from((firsts[i] + n) * kTileRows); });
  });
}
