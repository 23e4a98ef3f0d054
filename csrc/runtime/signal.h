#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace surefoot {

// Waits for a condition on atomics by spinning briefly, then sleeping: the server shares these cores.
class Signal {
 public:
  template <class Condition>
  void wait_until(Condition ready) {
    if (spin_until(ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  // Call after a sequentially consistent write that makes the condition true.
  void notify() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  static constexpr std::chrono::microseconds kSpinTime{200};
  static constexpr int kPausesPerYield = 128;

  template <class Condition>
  static bool spin_until(Condition ready) {
    if (ready()) return true;
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      for (int i = 0; i < kPausesPerYield; ++i) {
        if (ready()) return true;
        pause();
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
  }

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace surefoot
