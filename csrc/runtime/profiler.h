#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "runtime/pool.h"

namespace surefoot {

struct OpTime {
  int64_t calls = 0;
  int64_t phases = 0;
  double seconds = 0;       // From start to end, less the kernels that it issued itself.
  double task_seconds = 0;  // In its tasks, summed over the threads.
};

// Adds up the time of kernels by their op. It wraps each kernel, so the pool has no timing code to pay for.
class Profiler {
 public:
  bool on() const { return on_.load(std::memory_order_relaxed); }
  void start() { on_ = true; }

  std::map<std::string, OpTime> stop() {
    on_ = false;
    std::lock_guard lock(mutex_);
    return std::exchange(times_, {});
  }

  // Only on the stream's thread. A callback comes back here with the kernels that it issues.
  void run(Pool& pool, Kernel& kernel) {
    Timed timed(kernel);
    const Clock::duration counted_before = counted_;
    const Clock::time_point began = Clock::now();
    pool.run(timed);
    const Clock::duration whole = Clock::now() - began, nested = counted_ - counted_before;
    counted_ = counted_before + whole;

    std::lock_guard lock(mutex_);
    OpTime& time = times_[kernel.op];
    ++time.calls;
    time.phases += timed.phases;
    time.seconds += Seconds(whole - nested).count();
    time.task_seconds += Seconds(timed.in_tasks() - nested).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  class Timed final : public Kernel {
   public:
    explicit Timed(Kernel& kernel) : kernel_(kernel) {}

    int plan(int threads) override { return kernel_.plan(threads); }
    int plan_next(int threads) override {
      ++phases;
      return kernel_.plan_next(threads);
    }
    void run(int task, Scratch& scratch) const override {
      const Clock::time_point began = Clock::now();
      kernel_.run(task, scratch);
      ticks_.fetch_add((Clock::now() - began).count(), std::memory_order_relaxed);
    }
    Clock::duration in_tasks() const { return Clock::duration(ticks_); }

    int phases = 0;  // Those that have ended.

   private:
    Kernel& kernel_;
    alignas(64) mutable std::atomic<Clock::rep> ticks_ = 0;
  };

  std::atomic<bool> on_ = false;
  Clock::duration counted_{};
  std::mutex mutex_;
  std::map<std::string, OpTime> times_;
};

}  // namespace surefoot
