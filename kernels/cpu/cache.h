// The paged cache, rope, and the KV write.
//
// Within a block and a head, values lie as [position][dim]. Keys lie as [position / 16][dim][position % 16],
// so that scores run across positions and both halves of attention are the same tile as a matrix product.
#pragma once

#include <algorithm>

#include "eight_bits.h"
#include "threads.h"

constexpr int kKeyStrip = 16;  // positions; a block is a whole number of strips

struct Paged {
  float* out;  // for attention
  float* qkv;
  const float* rotations;  // for rope, unless the model has applied its own
  int64_t rotary_dim;  // how much of each head they turn
  void *keys, *values;
  const int32_t *positions, *table_starts, *tables;
  int64_t dtype, num_tokens, num_heads, num_kv_heads, head_dim, block_size;
  int64_t stride;  // of the lines of `qkv`
  int64_t window;  // these three are for attention; a window or a cap of 0 is none
  double scale, soft_cap;
  int64_t block_stride;  // other layers' blocks may lie between this one's
  const float* sinks;  // for attention, if the model has them
  const float* kv_scales;  // what each head's keys, and then each head's values, are divided by in the cache, if anything

  float key_scale(int64_t kv_head) const { return kv_scales ? kv_scales[kv_head] : 1; }
  float value_scale(int64_t kv_head) const { return kv_scales ? kv_scales[num_kv_heads + kv_head] : 1; }

  int32_t group() const { return int32_t(num_heads) / int32_t(num_kv_heads); }

  // The first position that a token sees.
  int32_t horizon(int64_t token) const { return window ? std::max<int64_t>(positions[token] + 1 - window, 0) : 0; }

  float* head(int64_t token, int64_t index) const {
    return qkv + token * stride + index * head_dim;
  }

  // Where the strip that holds a position of the token's row begins, among the keys or the values.
  int64_t strip(int64_t token, int64_t kv_head, int32_t position) const {
    int32_t size = block_size;
    int64_t block = tables[table_starts[token] + position / size];
    return block * block_stride + (kv_head * size + position % size / kKeyStrip * kKeyStrip) * head_dim;
  }
};

// In the order of CACHE_DTYPES in ops.py.
template <class F>
void with_cache_type(int64_t dtype, F f) {
  switch (dtype) {
    case 0: return f(float{});
    case 1: return f(Bf16{});
    case 2: return f(F16{});
    case 3: return f(E4m3{});
    case 4: return f(E5m2{});
  }
}

template <class T>
void write_head(const Paged& op, int64_t token, int64_t kv_head) {
  const int64_t dims = op.head_dim, position = op.positions[token], offset = position % kKeyStrip;
  T* keys = static_cast<T*>(op.keys) + op.strip(token, kv_head, position) + offset;
  T* values = static_cast<T*>(op.values) + op.strip(token, kv_head, position) + offset * dims;
  const float *key = op.head(token, op.num_heads + kv_head), *value = key + op.num_kv_heads * dims;
  const float key_scale = op.key_scale(kv_head), value_scale = op.value_scale(kv_head);
  if (op.kv_scales) {
    for (int64_t d = 0; d < dims; d++) narrow(key[d] / key_scale, keys + d * kKeyStrip);
    for (int64_t d = 0; d < dims; d++) narrow(value[d] / value_scale, values + d);
  } else {  // dividing by 1 would double the time
    for (int64_t d = 0; d < dims; d++) narrow(key[d], keys + d * kKeyStrip);
    for (int64_t d = 0; d < dims; d++) narrow(value[d], values + d);
  }
  if constexpr (std::is_same_v<T, E4m3>) {  // attention looks for its NaN only at the start of a key
    for (int64_t d = 0; d < dims; d++) {
      if (keys[d * kKeyStrip].bits == kNan8 || values[d].bits == kNan8) keys->bits = kNan8;
    }
  }
}

template <class T>
void rope_and_store(const Paged& op) {
  const int64_t half = op.rotary_dim / 2;
  Pool::get().run(ceil_div(op.num_tokens, kKeyStrip), [&](int64_t task) {
    for (int64_t token = task * kKeyStrip; token < std::min((task + 1) * kKeyStrip, op.num_tokens); token++) {
      const float* rotation = op.rotations + op.positions[token] * op.rotary_dim;
      for (int64_t h = 0; op.rotations && h < op.num_heads + op.num_kv_heads; h++) {
        float* x = op.head(token, h);
        for (int64_t d = 0; d < half; d += kLanes) {
          Vec cos = load(rotation + d, half - d), sin = load(rotation + half + d, half - d);
          Vec low = load(x + d, half - d), high = load(x + half + d, half - d);
          store(x + d, low * cos - high * sin, half - d);
          store(x + half + d, high * cos + low * sin, half - d);
        }
      }
      for (int64_t h = 0; h < op.num_kv_heads; h++) write_head<T>(op, token, h);
    }
  });
}
