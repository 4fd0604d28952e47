// The CPU kernels' entry points. setup.py compiles this file once for each instruction set.
//
// Python describes calls as plain records, and `creche_run` runs a list of them, so a whole forward pass
// costs one trip through ctypes. ops.py packs the same fields in the same order, eight bytes each.

#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "low_rank.h"
#include "norm.h"
#include "recurrence.h"
#include "sample.h"
#include "whole_rows.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Call {
  enum : int64_t { kEmbed, kNorm, kLinear, kRope, kAttend, kSample, kExperts, kLookup, kLayerNorm, kMutual, kPool, kAdapted, kCap, kDelta, kGating } kind;
  union {
    Embed embed;
    Norm norm;
    Linear linear;
    Paged paged;
    Sample sample;
    Mixture mixture;
    Lookup lookup;
    LayerNorm layer_norm;
    Mutual mutual;
    Pooling pooling;
    Adapted adapted;
    Cap cap;
    Delta delta;
    Gating gating;
    int64_t fields[23];
  };
};
static_assert(sizeof(Call) == 192);

EXPORT void creche_run(const char* records, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const Call call = read<Call>(records + i * sizeof(Call));
    switch (call.kind) {
      case Call::kEmbed: embed(call.embed); break;
      case Call::kNorm: rms_norm(call.norm); break;
      case Call::kLinear: linear(call.linear); break;
      case Call::kRope: with_cache_type(call.paged.dtype, [&](auto t) { rope_and_store<decltype(t)>(call.paged); }); break;
      case Call::kAttend: with_cache_type(call.paged.dtype, [&](auto t) { attend<decltype(t)>(call.paged); }); break;
      case Call::kSample: sample(call.sample); break;
      case Call::kExperts: add_experts(call.mixture); break;
      case Call::kLookup: add_lookup(call.lookup); break;
      case Call::kLayerNorm: layer_norm(call.layer_norm); break;
      case Call::kMutual: attend_mutually(call.mutual); break;
      case Call::kPool: pool_rows(call.pooling); break;
      case Call::kAdapted: adapted_linear(call.adapted); break;
      case Call::kCap: soft_cap(call.cap); break;
      case Call::kDelta: delta_rule(call.delta); break;
      case Call::kGating: apply_gates(call.gating); break;
    }
  }
}

EXPORT void creche_start_threads(int count) { Pool::get().grow_to(count); }

EXPORT int creche_lanes() { return kLanes; }

EXPORT int creche_has_bf16_dot() { return kHasBf16Dot; }
