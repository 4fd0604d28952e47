// The CPU kernels' entry points. setup.py compiles this file once for each instruction set.
//
// Python describes calls as plain records, and `creche_run` runs a list of them, so a whole forward pass
// costs one trip through ctypes. ops.py packs the same fields in the same order, eight bytes each.

#include "attention.h"
#include "linear.h"
#include "sample.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Norm {
  float* out;
  const float *x, *weight;
  int64_t num_rows, width;
  double eps;
};

static void rms_norm(const Norm& op) {
  constexpr int64_t kRowsPerTask = 16;
  Pool::get().run(ceil_div(op.num_rows, kRowsPerTask), [&](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < std::min((task + 1) * kRowsPerTask, op.num_rows); row++) {
      const float* x = op.x + row * op.width;
      Vec squares = {};
      for (int64_t i = 0; i < op.width; i += kLanes) {
        Vec v = load(x + i, op.width - i);
        squares = madd(v, v, squares);
      }
      const float scale = 1 / std::sqrt(sum_lanes(squares) / op.width + float(op.eps));
      for (int64_t i = 0, left = op.width; left > 0; i += kLanes, left -= kLanes)
        store(op.out + row * op.width + i, load(x + i, left) * scale * load(op.weight + i, left), left);
    }
  });
}

struct Call {
  enum : int64_t { kEmbed, kNorm, kLinear, kRope, kAttend, kSample } kind;
  union {
    Embed embed;
    Norm norm;
    Linear linear;
    Paged paged;
    Sample sample;
    int64_t fields[15];
  };
};
static_assert(sizeof(Call) == 128);

template <class F>
static void with_dtype(int64_t dtype, F f) {
  dtype == 0 ? f(float{}) : dtype == 1 ? f(Bf16{}) : f(F16{});
}

EXPORT void creche_run(const char* records, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const Call call = read<Call>(records + i * sizeof(Call));
    switch (call.kind) {
      case Call::kEmbed: with_dtype(call.embed.dtype, [&](auto t) { embed<decltype(t)>(call.embed); }); break;
      case Call::kNorm: rms_norm(call.norm); break;
      case Call::kLinear: with_dtype(call.linear.dtype, [&](auto t) { linear<decltype(t)>(call.linear); }); break;
      case Call::kRope: with_dtype(call.paged.dtype, [&](auto t) { rope_and_store<decltype(t)>(call.paged); }); break;
      case Call::kAttend: with_dtype(call.paged.dtype, [&](auto t) { attend<decltype(t)>(call.paged); }); break;
      case Call::kSample: sample(call.sample); break;
    }
  }
}

EXPORT void creche_start_threads(int count) { Pool::get().grow_to(count); }

EXPORT int creche_lanes() { return kLanes; }

// 2 if this machine runs the AVX-512 build, 1 if the AVX2 build, else 0. Ask the portable build.
EXPORT int creche_machine_level() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return 0;
  return 1 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
#else
  return 0;
#endif
}
