// RMS norm, of whole rows or of the first few heads in each; layer norm; and the soft cap on logits.
#pragma once

#include <cmath>

#include "threads.h"

struct Norm {
  float* out;
  const float *x, *weights;  // a weight for each value that is normed
  int64_t num_rows, stride, num_parts, width;
  double eps;
  int64_t adds;  // to `out`, instead of replacing it
};

inline void rms_norm(const Norm& op) {
  Pool::get().for_rows(op.num_rows, [&](int64_t row) {
    for (int64_t part = 0, at = row * op.stride; part < op.num_parts; part++, at += op.width) {
      const float *x = op.x + at, *weight = op.weights + part * op.width;
      Vec squares = {};
      for (int64_t i = 0; i < op.width; i += kLanes) {
        Vec v = load(x + i, op.width - i);
        squares = madd(v, v, squares);
      }
      const float scale = 1 / std::sqrt(sum_lanes(squares) / op.width + float(op.eps));
      for (int64_t i = 0, left = op.width; left > 0; i += kLanes, left -= kLanes) {
        const Vec normed = load(x + i, left) * scale * load(weight + i, left);
        store(op.out + at + i, op.adds ? load(op.out + at + i, left) + normed : normed, left);
      }
    }
  });
}

struct LayerNorm {
  float *out, *x;
  const float *weight, *bias;
  int64_t num_rows, width;
  double eps;
};

inline void layer_norm(const LayerNorm& op) {
  Pool::get().for_rows(op.num_rows, [&](int64_t row) {
    const int64_t width = op.width;
    float *x = op.x + row * width, *out = op.out + row * width;
    Vec sum = {}, squares = {};
    for (int64_t i = 0; i < width; i += kLanes) sum += load(x + i, width - i);
    const float mean = sum_lanes(sum) / width;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec centred = first_lanes(load(x + i, width - i) - mean, width - i, 0);
      squares = madd(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + float(op.eps));
    for (int64_t i = 0, left = width; left > 0; i += kLanes, left -= kLanes)
      store(x + i, madd((load(x + i, left) - mean) * scale, load(op.weight + i, left), load(op.bias + i, left)), left);
    std::copy_n(x, width, out);
  });
}

struct Cap {
  float* logits;
  int64_t num_rows, width;
  double cap;
};

inline void soft_cap(const Cap& op) {
  const float cap = op.cap;
  Pool::get().for_rows(op.num_rows, [&](int64_t row) {
    float* x = op.logits + row * op.width;
    for (int64_t i = 0, left = op.width; left > 0; i += kLanes, left -= kLanes)
      store(x + i, cap * tanh(load(x + i, left) / cap), left);
  });
}
