// Sampling and log-sum-exp. One thread takes each line of logits, and nothing is sorted.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "threads.h"
#include "tile.h"

struct Draw {
  double temperature, top_k, top_p, min_p, uniform;
};

struct Sample {
  double* out;  // for each line: its token, or its log-sum-exp if there are no draws; NaN if it has none
  const float* logits;
  const Draw* draws;
  int64_t num_lines, width;
};

class Line {
 public:
  Line(const float* logits, int64_t width) : logits_(logits), width_(width) {
    Vec largest = splat(-INFINITY);
    Ints invalid = {};
    for (int64_t i = 0; i < width_; i += kLanes) {
      Vec logit = at(i);
      largest = logit > largest ? logit : largest;
      invalid |= logit != logit;
    }
    top_ = sum_lanes(invalid ? splat(1) : Vec{}) > 0 ? NAN : max_lanes(largest);
  }

  bool is_valid() const { return std::isfinite(top_); }

  double log_sum_exp() const {
    return top_ + std::log(sum([&](int64_t i) { return exp_negative(at(i) - top_); }));
  }

  int64_t pick(const Draw& draw) const {
    if (draw.temperature == 0) return std::find(logits_, logits_ + width_, top_) - logits_;
    thread_local std::vector<float> buffer;
    buffer.resize(ceil_div(width_, kLanes) * kLanes);
    float* weights = buffer.data();
    const float coldness = std::max(1 / draw.temperature, 1e-30);  // never 0, since -inf * 0 is NaN
    for (int64_t i = 0; i < width_; i += kLanes) store(weights + i, exp_negative((at(i) - top_) * coldness));

    auto count = [&](float floor) { return sum([&](int64_t i) { return at(i) >= floor ? splat(1) : Vec{}; }); };
    auto mass = [&](float floor) { return sum([&](int64_t i) { return at(i) >= floor ? load(weights + i) : Vec{}; }); };
    float floor = -INFINITY;
    if (draw.top_k > 0) floor = highest_floor(floor, count, draw.top_k);
    if (draw.top_p < 1) floor = highest_floor(floor, mass, draw.top_p * mass(floor));

    const float min_p = draw.min_p;
    auto kept = [&](int64_t i) { return (at(i) >= floor) & (load(weights + i) >= min_p) ? load(weights + i) : Vec{}; };
    double left = draw.uniform * sum(kept);
    int64_t last = 0;  // the last vector with any weight, in case rounding leaves a little over
    for (int64_t i = 0; i < width_ && left >= 0; i += kLanes) {
      if (float weight = sum_lanes(kept(i)); weight > 0) last = i, left -= weight;
    }
    Vec weight = kept(last);
    int lane = kLanes - 1;
    for (int i = kLanes - 1; i >= 0; i--) {  // walk back to where `left` went negative
      if (weight[i] == 0) continue;
      lane = i;
      if ((left += weight[i]) >= 0) break;
    }
    return last + lane;
  }

 private:
  INLINE Vec at(int64_t i) const { return first_lanes(load(logits_ + i, width_ - i), width_ - i, -INFINITY); }

  // Short runs in floats, and their total in a double.
  template <class Term>
  INLINE double sum(Term term) const {
    double total = 0;
    for (int64_t start = 0; start < width_; start += 32 * kLanes) {
      Vec some = {};
      for (int64_t i = start; i < std::min(start + 32 * kLanes, width_); i += kLanes) some += term(i);
      total += sum_lanes(some);
    }
    return total;
  }

  // The highest floor, from `lowest` up, at which `measure` still reaches `goal`. It bisects the floats'
  // bit patterns, so it lands exactly on a logit.
  template <class Measure>
  float highest_floor(float lowest, Measure measure, double goal) const {
    auto flip = [](int32_t bits) { return bits < 0 ? INT32_MIN - bits : bits; };  // to and from signed order
    auto as_float = [&](int64_t key) { int32_t bits = flip(key); return read<float>(&bits); };
    int64_t low = flip(read<int32_t>(&lowest)), high = flip(read<int32_t>(&top_));
    while (low < high) {
      int64_t middle = low + (high - low + 1) / 2;
      measure(as_float(middle)) >= goal ? low = middle : high = middle - 1;
    }
    return as_float(low);
  }

  const float* logits_;
  int64_t width_;
  float top_;
};

inline void sample(const Sample& op) {
  Pool::get().run(op.num_lines, [&](int64_t i) {
    Line line(op.logits + i * op.width, op.width);
    op.out[i] = !line.is_valid() ? NAN : op.draws ? double(line.pick(op.draws[i])) : line.log_sum_exp();
  });
}
