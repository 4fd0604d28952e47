// A pool of threads that take tasks from a shared counter.
//
// Nothing waits for a thread, only for a task, so a thread that has lost its core to another process holds
// up no more than the task it was in. Which thread runs a task never affects what the task computes.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "simd.h"

class Pool {
 public:
  // The pool is never destroyed, and its threads end with the process.
  static Pool& get() {
    static Pool* pool = new Pool;
    return *pool;
  }

  int size() const { return size_; }

  void grow_to(int size) {
    for (; size_ < size; size_++) std::thread([this] { help(); }).detach();
  }

  // Calls task(0) to task(count - 1), and returns when all have finished. One caller at a time.
  template <class Task>
  void run(int64_t count, const Task& task) {
    if (count <= 1 || size_ == 1) {
      for (int64_t i = 0; i < count; i++) task(i);
      return;
    }
    task_ = &task;
    call_ = [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); };
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);
    if (sleepers_.load()) {
      std::lock_guard<std::mutex> lock(mutex_);
      wake_.notify_all();
    }
    work();
    for (int spins = 0; unfinished_.load(std::memory_order_acquire); spins++) wait(spins);
  }

 private:
  // Long enough to span the Python between two steps; an idle server's threads are asleep.
  static constexpr auto kSpinTime = std::chrono::microseconds(1000);

  // After a short spin, offer the core to whoever wants it, such as the thread that is being waited for.
  static void wait(int spins) { spins < 256 ? relax() : std::this_thread::yield(); }

  void work() {
    for (int64_t left = unclaimed_.load(); left > 0; left = unclaimed_.load()) {
      // The job cannot end while a claimed task is unfinished, so its description is safe to read.
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      call_(task_, count_ - left);
      unfinished_.fetch_sub(1, std::memory_order_release);
    }
  }

  void help() {
    for (;; work()) {
      auto give_up = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 0; unclaimed_.load(std::memory_order_relaxed) == 0; spins++) {
        wait(spins);
        if (spins < 256 || std::chrono::steady_clock::now() < give_up) continue;
        std::unique_lock<std::mutex> lock(mutex_);
        sleepers_++;
        wake_.wait(lock, [this] { return unclaimed_.load() > 0; });
        sleepers_--;
        break;
      }
    }
  }

  int size_ = 1;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};
