// The gated delta rule, and gates on activations. ../recurrence.py says what a block holds, and why.
//
// A task takes one value head through one row, so the head's matrix stays in its core's cache. The matrix is kept
// in strips of columns, which do not depend on each other: a token reads a strip, and updates it while it is in L1.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "threads.h"

INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(x < 0.f ? x : -x);
  return (x < 0.f ? e : splat(1)) / (1.f + e);
}

struct Gating {
  float* x;
  const float* gates;
  int64_t num_rows, num_parts, width;
  int64_t row_stride, part_stride, stride;  // of the gates. The last is 1, or 0 where a part has one gate
  int64_t is_silu;
};

inline void apply_gates(const Gating& op) {
  Pool::get().for_rows(op.num_rows, [&](int64_t row) {
    for (int64_t part = 0; part < op.num_parts; part++) {
      float* x = op.x + (row * op.num_parts + part) * op.width;
      const float* gates = op.gates + row * op.row_stride + part * op.part_stride;
      for (int64_t i = 0, left = op.width; left > 0; i += kLanes, left -= kLanes) {
        const Vec gate = op.stride ? load(gates + i, left) : splat(*gates);
        store(x + i, load(x + i, left) * (op.is_silu ? silu(gate) : sigmoid(gate)), left);
      }
    }
  });
}

struct Delta {
  float *out, *cache;
  const float *qkv, *gates, *taps, *rates, *biases;
  const int32_t *positions, *table_starts, *tables;
  int64_t num_tokens, block_size, block_stride;
  int64_t num_key_heads, num_value_heads, key_dim, value_dim, num_taps;
  int64_t max_rewind, ring_start;
  double eps;

  int64_t key_size() const { return num_key_heads * key_dim; }
  int64_t qkv_size() const { return 2 * key_size() + num_value_heads * value_dim; }
  int64_t matrix_size() const { return ring_start / num_value_heads; }
  int64_t line_size() const { return qkv_size() + 2 * num_value_heads; }
  int64_t ring_length() const { return max_rewind + num_taps - 1; }
  int64_t reach(int64_t position) const { return std::max<int64_t>(position - num_taps + 1, 0); }
  float* line_in(float* block, int64_t position) const { return block + ring_start + position % ring_length() * line_size(); }
  float& base_in(float* block) const { return block[ring_start + ring_length() * line_size()]; }
};

// The positions [start, stop), which are the step's tokens from `token` on.
struct DeltaRow {
  const Delta& op;
  int64_t token, start, stop;

  float* block_of(int64_t position) const {
    return op.cache + op.tables[op.table_starts[token] + position / op.block_size] * op.block_stride;
  }

  // Where the part of the row that shares a block with `position` stops, and the base that it leaves there.
  int64_t stop_near(int64_t position) const { return std::min(round_up(position + 1, op.block_size), stop); }
  int64_t base_near(int64_t position) const {
    return std::max({start, position - position % op.block_size, stop_near(position) - op.max_rewind});
  }

  // Where replaying begins. A warm-up's blocks hold anything, and must not send it astray.
  int64_t first() const {
    if (start == 0) return 0;
    const int64_t earliest = std::max<int64_t>(start - op.max_rewind, 0);
    const float base = op.base_in(block_of(start - 1));
    return base >= earliest && base <= start ? int64_t(base) : earliest;
  }

  const float* qkv(int64_t position) const {
    return position < start ? op.line_in(block_of(start - 1), position) : op.qkv + (token + position - start) * op.qkv_size();
  }

  const float* gates(int64_t position) const {
    return position < start ? qkv(position) + op.qkv_size() : op.gates + (token + position - start) * 2 * op.num_value_heads;
  }
};

inline std::vector<DeltaRow> delta_rows(const Delta& op) {
  std::vector<DeltaRow> rows;
  for (int64_t i = 0; i < op.num_tokens; i++) {
    const int64_t position = op.positions[i];
    if (i && op.table_starts[i] == op.table_starts[i - 1] && position == rows.back().stop) {
      rows.back().stop++;
    } else {
      rows.push_back({op, i, position, position + 1});
    }
  }
  return rows;
}

constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;

// What one token brings to one value head. The vectors are padded with zeros to whole strips.
struct DeltaToken {
  float *query, *key, *value;
  float decay, strength, overlap;  // the last is the product of the query and the key

  void read(const DeltaRow& row, int64_t position, int64_t head) {
    const Delta& op = row.op;
    const int64_t own = head / (op.num_value_heads / op.num_key_heads) * op.key_dim;
    convolve(query, row, position, own, op.key_dim);
    convolve(key, row, position, op.key_size() + own, op.key_dim);
    convolve(value, row, position, 2 * op.key_size() + head * op.value_dim, op.value_dim);
    scale(query, 1 / std::sqrt((dot(query, query, op.key_dim) + float(op.eps)) * op.key_dim), op.key_dim);
    scale(key, 1 / std::sqrt(dot(key, key, op.key_dim) + float(op.eps)), op.key_dim);
    overlap = dot(query, key, op.key_dim);

    const float *gates = row.gates(position), forget = gates[op.num_value_heads + head] + op.biases[head];
    const float softplus = std::max(forget, 0.f) + std::log1p(std::exp(-std::abs(forget)));
    decay = exp_negative(splat(-op.rates[head] * softplus))[0];
    strength = sigmoid(splat(gates[head]))[0];
  }

 private:
  static void convolve(float* out, const DeltaRow& row, int64_t position, int64_t channel, int64_t count) {
    const Delta& op = row.op;
    std::fill_n(out, round_up(count, kStripColumns), 0.f);
    for (int64_t p = op.reach(position); p <= position; p++) {
      const float *x = row.qkv(p) + channel, *tap = op.taps + (op.num_taps - 1 - position + p) * op.qkv_size() + channel;
      for (int64_t i = 0; i < count; i += kLanes) store(out + i, madd(load(x + i, count - i), load(tap + i, count - i), load(out + i)));
    }
    for (int64_t i = 0; i < count; i += kLanes) store(out + i, silu(load(out + i)));
  }

  static float dot(const float* a, const float* b, int64_t count) {
    Vec sum = {};
    for (int64_t i = 0; i < count; i += kLanes) sum = madd(load(a + i), load(b + i), sum);
    return sum_lanes(sum);
  }

  static void scale(float* x, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) store(x + i, load(x + i) * factor);
  }
};

// Takes the matrix at `from` past one token. The new matrix, `to`, and the output are each left out if null.
inline void delta_step(const Delta& op, const DeltaToken token, const float* from, float* to, float* out) {
  const int64_t key_dim = op.key_dim;
  for (int64_t column = 0; column < op.value_dim; column += kStripColumns) {
    const float* strip = from + column * key_dim;
    Vec recalled[kStripVectors] = {}, answer[kStripVectors] = {}, change[kStripVectors];
    for (int64_t k = 0; k < key_dim; k++) {
      const Vec key = splat(token.key[k]), query = splat(token.query[k]);
      UNROLL for (int i = 0; i < kStripVectors; i++) {
        const Vec old = load(strip + k * kStripColumns + i * kLanes);
        recalled[i] = madd(old, key, recalled[i]), answer[i] = madd(old, query, answer[i]);
      }
    }
    UNROLL for (int i = 0; i < kStripVectors; i++) {
      const int64_t at = column + i * kLanes;
      change[i] = (load(token.value + at) - recalled[i] * token.decay) * token.strength;
      // The query times the new matrix, worked out from the old.
      if (out) store(out + at, madd(change[i], splat(token.overlap), answer[i] * token.decay), op.value_dim - at);
    }
    for (int64_t k = 0; to && k < key_dim; k++) {
      const Vec key = splat(token.key[k]);
      UNROLL for (int i = 0; i < kStripVectors; i++) {
        const int64_t at = k * kStripColumns + i * kLanes;
        store(to + column * key_dim + at, madd(change[i], key, load(strip + at) * token.decay));
      }
    }
  }
}

inline void run_head(const DeltaRow& row, int64_t head) {
  const Delta& op = row.op;
  const int64_t size = op.matrix_size(), room = round_up(std::max(op.key_dim, op.value_dim), kStripColumns);
  float* spare = scratch<float, Delta>(size + 3 * room + kLanes);
  spare += -(uintptr_t(spare) / sizeof(float)) % kLanes;  // so that no vector straddles two cache lines
  DeltaToken token{spare + size, spare + size + room, spare + size + 2 * room};

  // Where the matrix lies before `position`. One that a block is to keep is computed straight into it.
  auto home = [&](int64_t position) {
    return position == row.base_near(position) ? row.block_of(position) + head * size : spare;
  };
  float* matrix = row.start ? row.block_of(row.start - 1) + head * size : home(0);
  if (row.start == 0) std::fill_n(matrix, size, 0.f);
  for (int64_t position = row.first(); position < row.stop; position++) {
    float* next = position + 1 < row.stop ? home(position + 1) : nullptr;
    const int64_t at = ((row.token + position - row.start) * op.num_value_heads + head) * op.value_dim;
    token.read(row, position, head);
    delta_step(op, token, matrix, next, position < row.start ? nullptr : op.out + at);
    matrix = next;
  }
}

inline void write_rings(const DeltaRow& row) {
  const Delta& op = row.op;
  for (int64_t part = row.start; part < row.stop; part = row.stop_near(part)) {
    float* block = row.block_of(part);
    op.base_in(block) = row.base_near(part);
    for (int64_t position = op.reach(row.base_near(part)); position < row.stop_near(part); position++) {
      float* line = op.line_in(block, position);
      if (line == row.qkv(position)) continue;
      std::copy_n(row.qkv(position), op.qkv_size(), line);
      std::copy_n(row.gates(position), 2 * op.num_value_heads, line + op.qkv_size());
    }
  }
}

inline void delta_rule(const Delta& op) {
  const std::vector<DeltaRow> rows = delta_rows(op);
  const int64_t heads = op.num_value_heads;
  Pool::get().run(rows.size() * heads, [&](int64_t i) { run_head(rows[i / heads], i % heads); });
  // Only now, since every head of a row reads the ring and the base that these replace.
  Pool::get().run(rows.size(), [&](int64_t i) { write_rings(rows[i]); });
}
