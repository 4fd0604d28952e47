// RMS norm, of whole rows or of the first few heads in each.
#pragma once

#include <cmath>

#include "threads.h"

struct Norm {
  float* out;
  const float *x, *weights;  // a weight for each value that is normed
  int64_t num_rows, stride, num_parts, width;
  double eps;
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
      for (int64_t i = 0, left = op.width; left > 0; i += kLanes, left -= kLanes)
        store(op.out + at + i, load(x + i, left) * scale * load(weight + i, left), left);
    }
  });
}
