// Rope, the KV write, and paged attention.
//
// Within a block and a head, values lie as [position][dim]. Keys lie as [position / 16][dim][position % 16],
// so that scores run across positions and both halves of attention are the same tile as a matrix product.
// A prompt and a single token take the same path and read the same cache, so they get the same bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "threads.h"
#include "tile.h"

constexpr int kKeyStrip = 16;  // positions; a block is a whole number of strips

struct Paged {
  float* out;  // for attention
  float* qkv;
  const float* rotations;  // for rope
  void *keys, *values;
  const int32_t *positions, *table_starts, *tables;
  int64_t dtype, num_tokens, num_heads, num_kv_heads, head_dim, block_size;

  float* head(int64_t token, int64_t index) const {
    return qkv + (token * (num_heads + 2 * num_kv_heads) + index) * head_dim;
  }

  // Where the strip that holds a position of the token's row begins, among the keys or the values.
  int64_t strip(int64_t token, int64_t kv_head, int32_t position) const {
    int32_t size = block_size;
    int64_t block = tables[table_starts[token] + position / size];
    return ((block * num_kv_heads + kv_head) * size + position % size / kKeyStrip * kKeyStrip) * head_dim;
  }
};

template <class T>
void rope_and_store(const Paged& op) {
  const int64_t half = op.head_dim / 2;
  Pool::get().run(ceil_div(op.num_tokens, kKeyStrip), [&](int64_t task) {
    for (int64_t token = task * kKeyStrip; token < std::min((task + 1) * kKeyStrip, op.num_tokens); token++) {
      const int32_t position = op.positions[token], offset = position % kKeyStrip;
      const float* rotation = op.rotations + position * op.head_dim;
      for (int64_t h = 0; h < op.num_heads + op.num_kv_heads; h++) {
        float* x = op.head(token, h);
        for (int64_t d = 0; d < half; d += kLanes) {
          Vec cos = load(rotation + d, half - d), sin = load(rotation + half + d, half - d);
          Vec low = load(x + d, half - d), high = load(x + half + d, half - d);
          store(x + d, low * cos - high * sin, half - d);
          store(x + half + d, high * cos + low * sin, half - d);
        }
      }
      for (int64_t h = 0; h < op.num_kv_heads; h++) {
        const float *key = op.head(token, op.num_heads + h), *value = key + op.num_kv_heads * op.head_dim;
        T* keys = static_cast<T*>(op.keys) + op.strip(token, h, position) + offset;
        T* values = static_cast<T*>(op.values) + op.strip(token, h, position) + offset * op.head_dim;
        for (int64_t d = 0; d < op.head_dim; d++) narrow(key[d], keys + d * kKeyStrip);
        for (int64_t d = 0; d < op.head_dim; d++) narrow(value[d], values + d);
      }
    }
  });
}

// Up to kTileRows queries of one row that share a KV head, so that its cache is read once for them all.
// Queries are numbered token * group + head within the group.
struct QueryTile {
  int64_t kv_head, first, count;
};

// Turns the first `count` scores into weights, and returns their sum.
// What a recycled block holds beyond the row's end is replaced, never multiplied, since it may be NaN.
INLINE float soften(float* scores, int64_t count) {
  Vec largest = splat(-INFINITY), total = {};
  for (int64_t p = 0; p < count; p += kLanes) {
    Vec score = first_lanes(load(scores + p), count - p, -INFINITY);
    largest = score > largest ? score : largest;
  }
  const float top = max_lanes(largest);
  for (int64_t p = 0; p < count; p += kLanes) {
    Vec weight = first_lanes(exp_negative(load(scores + p) - top), count - p, 0.f);
    store(scores + p, weight);
    total += weight;
  }
  return sum_lanes(total);
}

// Columns [dim, dim + width) of the weighted sum of the values, where width fits in V vectors.
template <class T, int R, int V>
INLINE void weigh_values(const Paged& op, const int64_t* strips, const float* weights, int64_t stride,
                         const int64_t* contexts, int64_t dim, int64_t width, float* const* outs,
                         const float* totals) {
  Vec sums[R][V] = {};
  const T* all = static_cast<const T*>(op.values) + dim;
  const int64_t context = contexts[0], lanes = V > 1 ? kLanes : width;
  for (int64_t p = 0; p < context; p += kKeyStrip) {
    const T *values = all + strips[p / kKeyStrip], *next = all + strips[p / kKeyStrip + 1];
    accumulate(sums, weights + p, stride, std::min<int64_t>(kKeyStrip, context - p), [&](int64_t k, Vec* w) LAMBDA {
      __builtin_prefetch(next + k * op.head_dim);
      UNROLL for (int v = 0; v < V; v++) w[v] = load(values + k * op.head_dim + v * kLanes, lanes);
    });
  }
  // The positions that only the tile's later tokens see. Giving them weight zero in the earlier ones would
  // not do: zero times NaN is NaN, and would spoil a prefix that other requests go on to share.
  UNROLL for (int r = 1; r < R; r++) {
    for (int64_t p = context; p < contexts[r]; p++) {
      const T* values = all + strips[p / kKeyStrip] + p % kKeyStrip * op.head_dim;
      UNROLL for (int v = 0; v < V; v++)
        sums[r][v] = madd(splat(weights[r * stride + p]), load(values + v * kLanes, lanes), sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < R; r++) {
    UNROLL for (int v = 0; v < V; v++) store(outs[r] + dim + v * kLanes, sums[r][v] / totals[r], lanes);
  }
}

template <class T, int R>
void attend_tile(const Paged& op, const QueryTile& tile) {
  constexpr int V = tile_vectors(R);
  const int64_t group = op.num_heads / op.num_kv_heads, dims = op.head_dim;
  const int64_t last = (tile.first + R - 1) / group, context = op.positions[last] + 1;
  const int64_t stride = ceil_div(context, 64) * 64 + 16;  // not a power of two, which L1 would alias

  thread_local std::vector<float> scratch;
  thread_local std::vector<int64_t> offsets;
  scratch.resize(std::max<size_t>(scratch.size(), R * (stride + dims)));
  offsets.resize(std::max<size_t>(offsets.size(), stride / kKeyStrip + 4));
  float *scores = scratch.data(), *queries = scores + R * stride, *outs[R], totals[R];
  int64_t* strips = offsets.data();  // past the row's end, its last strip again
  for (int64_t s = 0; s < stride / kKeyStrip + 4; s++)
    strips[s] = op.strip(last, tile.kv_head, std::min(s * kKeyStrip, context - 1));

  const float scale = 1 / std::sqrt(float(dims));
  for (int r = 0; r < R; r++) {
    int64_t token = (tile.first + r) / group, head = tile.kv_head * group + (tile.first + r) % group;
    const float* query = op.head(token, head);
    for (int64_t d = 0; d < dims; d++) queries[r * dims + d] = query[d] * scale;
    outs[r] = op.out + (token * op.num_heads + head) * dims;
  }

  for (int64_t p = 0; p < context; p += V * kLanes) {
    const T *all = static_cast<const T*>(op.keys), *keys[V];
    UNROLL for (int v = 0; v < V; v++) keys[v] = all + strips[(p + v * kLanes) / kKeyStrip] + (p + v * kLanes) % kKeyStrip;
    const T* next = all + strips[(p + V * kLanes) / kKeyStrip];
    Vec sums[R][V] = {};
    accumulate(sums, queries, dims, dims, [&](int64_t d, Vec* w) LAMBDA {
      __builtin_prefetch(next + d * kKeyStrip);
      UNROLL for (int v = 0; v < V; v++) w[v] = load(keys[v] + d * kKeyStrip);
    });
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) store(scores + r * stride + p + v * kLanes, sums[r][v]);
  }

  int64_t contexts[R];
  for (int r = 0; r < R; r++) {
    contexts[r] = op.positions[(tile.first + r) / group] + 1;
    totals[r] = soften(scores + r * stride, contexts[r]);
  }

  int64_t dim = 0;
  for (; dim + V * kLanes <= dims; dim += V * kLanes)
    weigh_values<T, R, V>(op, strips, scores, stride, contexts, dim, V * kLanes, outs, totals);
  for (; dim < dims; dim += kLanes)
    weigh_values<T, R, 1>(op, strips, scores, stride, contexts, dim, dims - dim, outs, totals);
}

template <class T>
void attend(const Paged& op) {
  const int64_t group = op.num_heads / op.num_kv_heads;
  std::vector<QueryTile> tiles;
  for (int64_t start = 0, stop = 0; start < op.num_tokens; start = stop) {
    while (stop < op.num_tokens && op.table_starts[stop] == op.table_starts[start]) stop++;
    for (int64_t kv_head = 0; kv_head < op.num_kv_heads; kv_head++) {
      for (int64_t first = start * group; first < stop * group; first += kTileRows)
        tiles.push_back({kv_head, first, std::min<int64_t>(kTileRows, stop * group - first)});
    }
  }
  Pool::get().run(tiles.size(), [&](int64_t i) {
    with_rows(tiles[i].count, [&](auto R) { attend_tile<T, R>(op, tiles[i]); });
  });
}
