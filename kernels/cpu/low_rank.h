// A product with LoRA adapters; low_rank.py has the layout and the words. Rows that have the same adapter share a
// tile, so its weights are read once. A sum's order depends only on the matrix's width and the adapter's own rank.
#pragma once

#include <algorithm>
#include <vector>

#include "linear.h"

constexpr int kMaxParts = 3, kLowRankPanel = 32;

struct LowRank {
  const char *a, *b;
  const int32_t* ranks;
  const float* scales;
  const int32_t* slots;
  int64_t dtype, max_rank, widths[kMaxParts];
};

struct Adapted {
  Linear linear;
  LowRank low_rank;
};

// What one adapter adds to one part of the matrix, for some of the rows that have it.
template <class T>
struct Term {
  const T *a, *b;
  const int32_t* rows;
  int64_t num_rows, rank, width;
  float scale;
  float *shrunk, *deltas;  // this part's place in the first line of each
};

template <class T>
class Deltas {
 public:
  // For each row, its deltas, or null if its adapter leaves this matrix alone. They last until the next call.
  static const float* const* of(const Linear& op, const LowRank& low_rank) {
    Deltas deltas(op, low_rank);
    deltas.plan();
    deltas.compute();
    return deltas.lines_;
  }

 private:
  static constexpr int kGroupRows = 24, kShrinkRows = 3, kShrinkRanks = 4;
  static constexpr int kTaskColumns = 12 * kLowRankPanel, kSmallWork = 1 << 16;  // the last in multiply-adds

  Deltas(const Linear& op, const LowRank& low_rank) : op_(op), low_rank_(low_rank) {
    for (int64_t width : low_rank.widths) num_parts_ += width > 0, width_ += width, num_panels_ += ceil_div(width, kLowRankPanel);
    shrunk_stride_ = round_up(low_rank.max_rank, 16) * num_parts_;
    shrunk_ = scratch<float, LowRank>(op.num_rows * shrunk_stride_);
    deltas_ = scratch<float, Deltas>(op.num_rows * width_ + kPanelWidth);  // a product reads whole panels
    lines_ = scratch<const float*, Deltas>(op.num_rows);
    terms_.clear(), rows_.clear();
  }

  void plan() {
    const int32_t* slots = low_rank_.slots;
    for (int32_t row = 0; row < op_.num_rows; row++) {
      lines_[row] = nullptr;
      if (slots[row] >= 0) rows_.push_back(row);
    }
    std::sort(rows_.begin(), rows_.end(), [&](int32_t a, int32_t b) { return std::pair(slots[a], a) < std::pair(slots[b], b); });
    for (size_t first = 0, stop; first < rows_.size(); first = stop) {
      const int32_t slot = slots[rows_[first]];
      for (stop = first; stop < std::min(first + kGroupRows, rows_.size()) && slots[rows_[stop]] == slot;) stop++;
      add_terms(slot, &rows_[first], stop - first);
    }
  }

  void add_terms(int64_t slot, const int32_t* rows, int64_t count) {
    const int32_t* ranks = low_rank_.ranks + slot * num_parts_;
    if (*std::max_element(ranks, ranks + num_parts_) == 0) return;
    for (int64_t i = 0; i < count; i++) lines_[rows[i]] = deltas_ + rows[i] * width_;
    for (int64_t part = 0, panel = slot * num_panels_, column = 0; part < num_parts_; part++) {
      const int64_t index = slot * num_parts_ + part, width = low_rank_.widths[part];
      const T* a = reinterpret_cast<const T*>(low_rank_.a) + index * low_rank_.max_rank * op_.matrix.num_inputs;
      const T* b = reinterpret_cast<const T*>(low_rank_.b) + panel * low_rank_.max_rank * kLowRankPanel;
      float* shrunk = shrunk_ + shrunk_stride_ / num_parts_ * part;
      terms_.push_back({a, b, rows, count, ranks[part], width, low_rank_.scales[index], shrunk, deltas_ + column});
      panel += ceil_div(width, kLowRankPanel), column += width;
    }
  }

  // Threads cut terms up only if those are few and large, since they must then meet between the two products.
  void compute() {
    int64_t work = 0;
    for (const Term<T>& term : terms_) work = std::max(work, term.num_rows * term.rank * (op_.matrix.num_inputs + term.width));
    if (work <= kSmallWork || int(terms_.size()) >= 2 * Pool::get().size()) {
      return Pool::get().run(terms_.size(), [&](int64_t i) { compute_whole(terms_[i]); });
    }
    share_out([](const Term<T>& term) { return term.rank; }, kShrinkRanks, [&](auto& term, int64_t first) { shrink(term, first); });
    share_out([](const Term<T>& term) { return term.width; }, kTaskColumns, [&](auto& term, int64_t first) { expand(term, first); });
  }

  void compute_whole(const Term<T>& term) const {
    for (int64_t first = 0; first < term.rank; first += kShrinkRanks) shrink(term, first);
    for (int64_t first = 0; first < term.width; first += kTaskColumns) expand(term, first);
  }

  // Cuts each term's `size` into tasks of `step`.
  template <class Size, class Work>
  void share_out(Size size, int64_t step, Work work) {
    tasks_.clear();
    for (const Term<T>& term : terms_) {
      for (int64_t first = 0; first < size(term); first += step) tasks_.push_back({&term, first});
    }
    Pool::get().run(tasks_.size(), [&](int64_t i) { work(*tasks_[i].first, tasks_[i].second); });
  }

  // Each lane sums its own inputs in order, and then the lanes are folded.
  void shrink(const Term<T>& term, int64_t first) const {
    const int64_t depth = op_.matrix.num_inputs;
    const T* a[kShrinkRanks];
    for (int v = 0; v < kShrinkRanks; v++) a[v] = term.a + std::min(first + v, term.rank - 1) * depth;
    const T* const ahead = first + kShrinkRanks < term.rank ? a[0] + kShrinkRanks * depth : term.b;  // what is read next
    for (int64_t i = 0; i < term.num_rows; i += kShrinkRows) {
      with_rows<kShrinkRows>(term.num_rows - i, [&](auto rows) {
        constexpr int R = decltype(rows)::value;
        const float* x[R];
        UNROLL for (int r = 0; r < R; r++) x[r] = op_.x + term.rows[i + r] * depth;
        Vec sums[R][kShrinkRanks] = {};
        auto step = [&](int64_t k, int64_t count) LAMBDA {
          outer_product(
              sums, [&](int r) LAMBDA { return load(x[r] + k, count); }, [&](int v) LAMBDA { return load(a[v] + k, count); },
              [](Vec x, Vec a, Vec sum) LAMBDA { return madd_in_place(x, a, sum); });
        };
        int64_t k = 0;
        for (const T* next = ahead; k + kLanes <= depth; k += kLanes, next += kShrinkRanks * kLanes) {
          prefetch(next, kShrinkRanks * kLanes);
          step(k, kLanes);
        }
        if (k < depth) step(k, depth - k);
        UNROLL for (int r = 0; r < R; r++) {
          float* shrunk = term.shrunk + term.rows[i + r] * shrunk_stride_ + first;
          UNROLL for (int v = 0; v < kShrinkRanks; v++) shrunk[v] = sum_lanes(sums[r][v]) * term.scale;
        }
      });
    }
  }

  void expand(const Term<T>& term, int64_t first) const {
    const int64_t stop = std::min(first + kTaskColumns, term.width);
    for (int64_t i = 0; i < term.num_rows; i += kTileRows) {
      with_rows(term.num_rows - i, [&](auto rows) {
        constexpr int R = decltype(rows)::value, V = std::min(tile_vectors(R), kLowRankPanel / kLanes);
        const float* shrunk[R];
        UNROLL for (int r = 0; r < R; r++) shrunk[r] = term.shrunk + term.rows[i + r] * shrunk_stride_;
        for (int64_t column = first; column < stop; column += V * kLanes) {
          const int64_t panel_size = low_rank_.max_rank * kLowRankPanel;
          const T* b = term.b + column / kLowRankPanel * panel_size + column % kLowRankPanel;
          Vec sums[R][V] = {};
          for (int64_t k = 0; k < term.rank; k++, b += kLowRankPanel) {
            prefetch(b + 4 * panel_size, V * kLanes);
            accumulate(sums, [&](int r) LAMBDA { return shrunk[r][k]; }, [&](int v) LAMBDA { return load(b + v * kLanes); });
          }
          UNROLL for (int r = 0; r < R; r++) {
            float* line = term.deltas + term.rows[i + r] * width_ + column;
            UNROLL for (int v = 0; v < V; v++) store(line + v * kLanes, sums[r][v], stop - column - v * kLanes);
          }
        }
      });
    }
  }

  static INLINE void prefetch(const T* first, int count) {
    UNROLL for (int i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(first + i);
  }

  const Linear& op_;
  const LowRank& low_rank_;
  int64_t num_parts_ = 0, num_panels_ = 0, width_ = 0, shrunk_stride_;
  float *shrunk_, *deltas_;
  const float** lines_;
  // Kept from call to call, so that a step allocates nothing. The kernels have one caller at a time.
  static inline std::vector<int32_t> rows_;
  static inline std::vector<Term<T>> terms_;
  static inline std::vector<std::pair<const Term<T>*, int64_t>> tasks_;
};

// A long batch goes in slices, so that its deltas are still in the cache when the product adds them.
inline void adapted_linear(const Adapted& op) {
  constexpr int64_t kSliceRows = 256;
  const int64_t num_rows = op.linear.num_rows, num_slices = ceil_div(num_rows, kSliceRows);
  for (int64_t i = 0; i < num_slices; i++) {
    auto [slice, low_rank] = op;
    const int64_t first = num_rows * i / num_slices;
    slice.num_rows = num_rows * (i + 1) / num_slices - first;
    slice.out += first * slice.matrix.num_outputs, slice.x += first * slice.matrix.num_inputs, low_rank.slots += first;
    with_dtype(low_rank.dtype, [&slice = slice, &low_rank = low_rank](auto t) { slice.deltas = Deltas<decltype(t)>::of(slice, low_rank); });
    linear(slice);
  }
}
