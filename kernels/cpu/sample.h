// Sampling and log-sum-exp. One thread takes each line of logits.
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
    Vec largest = splat(-INFINITY), least = splat(INFINITY);
    Ints invalid = {};
    each([&](int64_t, Vec logit) LAMBDA {
      largest = larger(logit, largest);
      least = (logit < least) & (logit > -INFINITY) ? logit : least;
      invalid |= logit != logit;
    });
    top_ = any_lane(invalid) ? NAN : max_lanes(largest), bottom_ = -max_lanes(-least);
  }

  bool is_valid() const { return std::isfinite(top_); }

  double log_sum_exp() const {
    return top_ + std::log(sum([&](int64_t, Vec logit) LAMBDA { return exp_negative(logit - top_); }));
  }

  int64_t pick(const Draw& draw) const {
    if (draw.temperature == 0) return first_of_the_largest();
    float* weights = scratch<float, Line>(round_up(width_, kLanes));
    const float coldness = std::max(1 / draw.temperature, 1e-30);  // never 0, since -inf * 0 is NaN
    each([&](int64_t i, Vec logit) LAMBDA { store(weights + i, exp_negative((logit - top_) * coldness)); });

    auto one = [](int64_t) LAMBDA { return splat(1); };
    auto weight = [&](int64_t i) LAMBDA { return load(weights + i); };
    float floor = bottom_;
    if (draw.top_k > 0) floor = highest_floor(floor, one, draw.top_k);
    if (draw.top_p < 1) floor = highest_floor(floor, weight, draw.top_p * sum_from(floor, weight));

    const float min_p = draw.min_p;
    const double total = sum([&](int64_t i, Vec logit) LAMBDA {
      const Vec kept = (logit >= floor) & (weight(i) >= min_p) ? weight(i) : Vec{};
      store(weights + i, kept);
      return kept;
    });
    return find_point(weights, draw.uniform * total);
  }

 private:
  // f(i, logits) for each vector in [start, stop). The last is filled up with -inf.
  template <class F>
  INLINE void each(F f, int64_t start = 0, int64_t stop = INT64_MAX) const {
    int64_t i = start;
    for (stop = std::min(stop, width_); i + kLanes <= stop; i += kLanes) f(i, load(logits_ + i));
    if (i < stop) f(i, first_lanes(load(logits_ + i, stop - i), stop - i, -INFINITY));
  }

  // Short runs in floats, and their total in a double.
  template <class Term>
  INLINE double sum(Term term) const {
    double total = 0;
    for (int64_t start = 0; start < width_; start += 32 * kLanes) {
      Vec some = {};
      each([&](int64_t i, Vec logit) LAMBDA { some += term(i, logit); }, start, start + 32 * kLanes);
      total += sum_lanes(some);
    }
    return total;
  }

  template <class Measure>
  double sum_from(float floor, Measure measure) const {
    return sum([&](int64_t i, Vec logit) LAMBDA { return logit >= floor ? measure(i) : Vec{}; });
  }

  int64_t first_of_the_largest() const {
    int64_t i = 0;
    while (i + kLanes <= width_ && !any_lane(load(logits_ + i) == top_)) i += kLanes;
    return std::find(logits_ + i, logits_ + width_, top_) - logits_;
  }

  // The highest logit, from `low` up, at which the measure of those at or above it still reaches `goal`.
  // Bisection narrows it down to a few, and only those are sorted.
  template <class Measure>
  float highest_floor(float low, Measure measure, double goal) const {
    float high = INFINITY;
    double above = 0;  // the measure from `high` up, which falls short
    for (int round = 0; round < 8; round++) {
      const float middle = std::max(low, low / 2 + std::min(high, top_) / 2);
      if (const double found = sum_from(middle, measure); found >= goal) {
        low = middle;
      } else {
        high = middle, above = found;
      }
    }
    std::vector<std::pair<float, float>> few;
    each([&](int64_t i, Vec logit) LAMBDA {
      const Ints inside = (logit >= low) & (logit < high);
      if (!any_lane(inside)) return;
      for (int lane = 0; lane < kLanes; lane++) {
        if (inside[lane]) few.emplace_back(logit[lane], measure(i)[lane]);
      }
    });
    std::sort(few.rbegin(), few.rend());
    for (auto [logit, share] : few) {
      if ((above += share) >= goal) return logit;
    }
    return low;
  }

  // The token whose weight covers `point`, or the last with any weight if rounding leaves a little over.
  int64_t find_point(const float* weights, double point) const {
    int64_t last = 0;
    for (int64_t i = 0; i < width_ && point >= 0; i += kLanes) {
      if (const float weight = sum_lanes(load(weights + i)); weight > 0) last = i, point -= weight;
    }
    int64_t token = last;
    for (int64_t i = last + kLanes - 1; i >= last; i--) {  // walk back to where `point` went negative
      if (weights[i] == 0) continue;
      token = i;
      if ((point += weights[i]) >= 0) break;
    }
    return token;
  }

  const float* logits_;
  int64_t width_;
  float top_, bottom_;  // the largest logit, and the least that is finite
};

inline void sample(const Sample& op) {
  Pool::get().run(op.num_lines, [&](int64_t i) {
    Line line(op.logits + i * op.width, op.width);
    op.out[i] = !line.is_valid() ? NAN : op.draws ? double(line.pick(op.draws[i])) : line.log_sum_exp();
  });
}
