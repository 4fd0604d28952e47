// A mixture of experts. Each expert multiplies only the rows that chose it, and one that nobody chose is not
// read. They add to a row in the order of their numbers, whatever else is in the batch.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "linear.h"

struct Expert {
  Matrix gate_up, down;
};

struct Mixture {
  float* out;
  const float *x, *scores;
  const Expert* experts;
  int64_t num_rows, num_experts, num_active, normalize;
  double limit, alpha;  // of a clamped gate, or 0
};

struct Choice {
  int64_t row;
  float weight;
};

// For each expert, the rows that chose it.
inline std::vector<std::vector<Choice>> route(const Mixture& op) {
  std::vector<std::vector<Choice>> choices(op.num_experts);
  std::vector<int64_t> ranked(op.num_experts);
  for (int64_t row = 0; row < op.num_rows; row++) {
    const float* scores = op.scores + row * op.num_experts;
    auto key = [&](int64_t e) { return std::pair(std::isnan(scores[e]) ? -INFINITY : -scores[e], e); };
    std::iota(ranked.begin(), ranked.end(), 0);
    std::partial_sort(ranked.begin(), ranked.begin() + op.num_active, ranked.end(), [&](auto a, auto b) { return key(a) < key(b); });

    auto weight = [&](int64_t e) { return exp_negative(splat(scores[e] - scores[ranked[0]]))[0]; };
    float total = 0;
    for (int64_t i = 0; i < (op.normalize ? op.num_active : op.num_experts); i++) total += weight(op.normalize ? ranked[i] : i);
    for (int64_t i = 0; i < op.num_active; i++) choices[ranked[i]].push_back({row, weight(ranked[i]) / total});
  }
  return choices;
}

// gpt-oss's gate. The product stores its panels' sums as they lie, gate beside up, and this finishes them.
inline void clamped_linear(const Mixture& op, float* out, const float* x, int64_t num_rows, Matrix matrix) {
  const int64_t width = matrix.num_outputs;
  matrix.num_outputs = 2 * round_up(width, kLanes);
  float* sums = scratch<float, Mixture>(num_rows * matrix.num_outputs);
  linear({sums, x, num_rows, Finish::kStore, matrix});
  const Vec limit = splat(op.limit), alpha = splat(op.alpha);
  Pool::get().for_rows(num_rows, [&](int64_t row) {
    for (int64_t at = 0; at < width; at += kLanes) {
      const float* pair = sums + row * matrix.num_outputs + 2 * at;
      const Vec gate = -larger(-limit, -load(pair)), up = larger(-limit, -larger(-limit, -load(pair + kLanes)));
      store(out + row * width + at, silu(alpha * gate) / alpha * (up + 1.f), width - at);
    }
  });
}

inline void add_experts(const Mixture& op) {
  const std::vector<std::vector<Choice>> choices = route(op);
  for (int64_t e = 0; e < op.num_experts; e++) {
    const Expert& expert = op.experts[e];
    const int64_t count = choices[e].size(), width = expert.down.num_outputs;
    if (count == 0) continue;
    float *rows = scratch<float, Expert>(count * (width + expert.down.num_inputs)), *gated = rows + count * width;
    Pool::get().for_rows(count, [&](int64_t i) { std::copy_n(op.x + choices[e][i].row * width, width, rows + i * width); });
    if (op.limit) {
      clamped_linear(op, gated, rows, count, expert.gate_up);
    } else {
      linear({gated, rows, count, Finish::kGate, expert.gate_up});
    }
    linear({rows, gated, count, Finish::kStore, expert.down});
    Pool::get().for_rows(count, [&](int64_t i) {
      const auto [row, weight] = choices[e][i];
      for (int64_t k = 0; k < width; k++) op.out[row * width + k] += weight * rows[i * width + k];
    });
  }
}
