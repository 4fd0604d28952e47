// A pool of threads that share out numbered tasks.
//
// Each thread has a share of consecutive tasks, so that it can prefetch from one into the next. One that runs out
// takes from the far end of another's. Nothing waits for a thread, only for a task, so a thread that has lost its
// core holds up no more than the task it was in. Which thread runs a task never affects what the task computes.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "tile.h"

// At least `count` values that belong to this thread and to `Use`, and last until the next call.
template <class T, class Use>
T* scratch(size_t count) {
  thread_local std::vector<T> buffer;
  if (buffer.size() < count) buffer.resize(count);
  return buffer.data();
}

class Pool {
 public:
  // The pool is never destroyed, and its threads end with the process.
  static Pool& get() {
    static Pool* pool = new Pool;
    return *pool;
  }

  int size() const { return size_; }

  void grow_to(int size) {
    for (; size_ < std::min(size, kMaxSize); size_++) std::thread([this, self = size_.load()] { help(self); }).detach();
  }

  // Calls task(0) to task(count - 1), and returns when all have finished. One caller at a time.
  template <class Task>
  void run(int64_t count, const Task& task) {
    const int size = size_;
    if (count <= 1 || size == 1) {
      for (int64_t i = 0; i < count; i++) task(i);
      return;
    }
    task_ = &task;
    call_ = [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); };
    unfinished_.store(count, std::memory_order_relaxed);
    for (int i = 0; i < size; i++)
      shares_[i].range.store({uint32_t(count * i / size), uint32_t(count * (i + 1) / size)}, std::memory_order_release);
    job_++;
    if (sleepers_.load()) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    work(0);
    for (int spins = 0; unfinished_.load(std::memory_order_acquire); spins++) wait(spins);
  }

  // For work that is too light to be worth a task for each row.
  template <class Task>
  void for_rows(int64_t count, const Task& task) {
    constexpr int64_t kRows = 8;
    run(ceil_div(count, kRows), [&](int64_t i) {
      for (int64_t row = i * kRows; row < std::min((i + 1) * kRows, count); row++) task(row);
    });
  }

 private:
  static constexpr int kMaxSize = 1024;
  // Long enough to span the Python between two steps; an idle server's threads are asleep.
  static constexpr auto kSpinTime = std::chrono::microseconds(1000);

  struct alignas(8) Range {
    uint32_t first, stop;
  };
  struct alignas(128) Share {
    std::atomic<Range> range{Range{}};
  };

  // After a short spin, offer the core to whoever wants it, such as the thread that is being waited for.
  static void wait(int spins) { spins < 256 ? relax() : std::this_thread::yield(); }

  void work(int self) {
    int64_t finished = 0;
    for (int i = 0, size = std::max<int>(size_, self + 1); i < size; i++) {
      std::atomic<Range>& share = shares_[(self + i) % size].range;
      for (Range left = share.load(); left.first < left.stop; left = share.load()) {
        const Range rest = i == 0 ? Range{left.first + 1, left.stop} : Range{left.first, left.stop - 1};
        // The job cannot end while a claimed task is unfinished, so its description is safe to read.
        if (!share.compare_exchange_weak(left, rest)) continue;
        call_(task_, i == 0 ? left.first : rest.stop);
        finished++;
      }
    }
    if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
  }

  void help(int self) {
    for (uint64_t seen = 0;; seen = job_.load(), work(self)) {
      auto give_up = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 0; job_.load(std::memory_order_relaxed) == seen; spins++) {
        wait(spins);
        if (spins < 256 || std::chrono::steady_clock::now() < give_up) continue;
        std::unique_lock<std::mutex> lock(mutex_);
        sleepers_++;
        wake_.wait(lock, [&] { return job_.load() != seen; });
        sleepers_--;
      }
    }
  }

  std::atomic<int> size_{1};
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  std::atomic<uint64_t> job_{0};
  alignas(128) std::atomic<int64_t> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  Share shares_[kMaxSize];
};
