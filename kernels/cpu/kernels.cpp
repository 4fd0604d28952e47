// The CPU kernels' entry points. setup.py compiles this file once for each instruction set.
//
// Python describes calls as plain records, and `creche_run` runs a list of them, so a whole forward pass
// costs one trip through ctypes. ops.py packs the same fields in the same order, eight bytes each.

#include "attention.h"
#include "linear.h"
#include "sample.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Norm {
  float* out;
  const float *x, *weight;
  int64_t num_rows, width;
  double eps;
};

static void rms_norm(const Norm& op) {
  Pool::get().for_rows(op.num_rows, [&](int64_t row) {
    const float* x = op.x + row * op.width;
    Vec squares = {};
    for (int64_t i = 0; i < op.width; i += kLanes) {
      Vec v = load(x + i, op.width - i);
      squares = madd(v, v, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / op.width + float(op.eps));
    for (int64_t i = 0, left = op.width; left > 0; i += kLanes, left -= kLanes)
      store(op.out + row * op.width + i, load(x + i, left) * scale * load(op.weight + i, left), left);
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
    int64_t fields[23];
  };
};
static_assert(sizeof(Call) == 192);

enum Format : int64_t { kFloat, kBf16, kF16, kPaired, kInt8, kInt4 };

template <class F>
static void with_dtype(int64_t dtype, F f) {
  dtype == kFloat ? f(float{}) : dtype == kBf16 ? f(Bf16{}) : f(F16{});
}

template <class F>
static void with_float_format(const Matrix& m, F f) {
  if constexpr (kHasBf16Dot) {
    if (m.format == kPaired) return f(Paired{});
  }
  with_dtype(m.format, [&](auto t) { f(Plain<decltype(t)>{}); });
}

static void multiply(const Linear& op) {
  auto run = [&](auto format) { linear<decltype(format)>(op); };
  switch (op.matrix.format) {
    case kInt8: return run(Integer<8>{});
    case kInt4: return run(Integer<4>{});
    default: return with_float_format(op.matrix, run);
  }
}

EXPORT void creche_run(const char* records, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    const Call call = read<Call>(records + i * sizeof(Call));
    switch (call.kind) {
      case Call::kEmbed: with_float_format(call.embed.table, [&](auto f) { embed<decltype(f)>(call.embed); }); break;
      case Call::kNorm: rms_norm(call.norm); break;
      case Call::kLinear: multiply(call.linear); break;
      case Call::kRope: with_dtype(call.paged.dtype, [&](auto t) { rope_and_store<decltype(t)>(call.paged); }); break;
      case Call::kAttend: with_dtype(call.paged.dtype, [&](auto t) { attend<decltype(t)>(call.paged); }); break;
      case Call::kSample: sample(call.sample); break;
    }
  }
}

EXPORT void creche_start_threads(int count) { Pool::get().grow_to(count); }

EXPORT int creche_lanes() { return kLanes; }

EXPORT int creche_has_bf16_dot() { return kHasBf16Dot; }

// The last of library.py's LEVELS that this machine runs. Ask the portable build.
EXPORT int creche_machine_level() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  const bool bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 5;
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return 0;
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")))
    return 1;
  return !__builtin_cpu_supports("avx512vnni") ? 2 : !bf16 ? 3 : 4;
#elif defined(__aarch64__) && defined(__linux__)
  return bool(getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#else
  return 0;
#endif
}
