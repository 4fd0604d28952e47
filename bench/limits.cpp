// The machine's limits: how fast its cores can read memory, and how fast they can multiply and add.
// Usage: limits THREADS BYTES. Prints bytes a second and operations a second, each the median of many trials.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int Ints __attribute__((vector_size(4 * kLanes)));

volatile float sink;

template <class Work>
double median_seconds(int num_threads, Work work) {
  std::vector<double> times;
  for (int trial = 0; trial < 9; trial++) {
    std::vector<std::thread> threads;
    const auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < num_threads; i++) threads.emplace_back(work, i);
    for (std::thread& thread : threads) thread.join();
    times.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

// Machines differ in how many streams they read best, so the best of a few is the limit.
double bytes_per_second(int num_threads, size_t bytes) {
  constexpr int kPasses = 4;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);
  double best = 0;
  for (int streams : {1, 2, 4}) {
    const size_t length = bytes / sizeof(Ints) / num_threads / streams / 4 * 4;
    const double seconds = median_seconds(num_threads, [&](int thread) {
      Ints sum = {};
      for (int pass = 0; pass < kPasses; pass++) {
        for (size_t i = 0; i < length; i += 4) {
          for (int stream = 0; stream < streams; stream++) {
            const Ints* at = static_cast<Ints*>(memory) + (thread * streams + stream) * length + i;
            sum += at[0] + at[1] + at[2] + at[3];
          }
        }
        sink = sum[0];
      }
    });
    best = std::max(best, kPasses * length * streams * num_threads * sizeof(Ints) / seconds);
  }
  return best;
}

// Independent fp32 multiply-adds in registers, and nothing else.
double operations_per_second(int num_threads) {
  constexpr int kChains = 12, kSteps = 10'000'000;
  const double seconds = median_seconds(num_threads, [](int) {
    const Vec a = sink * 0 + 0.5f + Vec{}, b = a + 1;
    Vec sums[kChains];
    for (int i = 0; i < kChains; i++) sums[i] = a * float(i);
    for (int step = 0; step < kSteps; step++) {
      _Pragma("GCC unroll 12") for (Vec& sum : sums) sum = sum * a + b;
    }
    _Pragma("GCC unroll 12") for (Vec sum : sums) sink = sum[0];
  });
  return 2.0 * kLanes * kChains * kSteps * num_threads / seconds;
}

int main(int, char** args) {
  const int num_threads = std::atoi(args[1]);
  std::printf("%g %g\n", bytes_per_second(num_threads, std::atoll(args[2])), operations_per_second(num_threads));
}
