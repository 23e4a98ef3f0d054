#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/kernel.h"
#include "runtime/signal.h"

namespace surefoot {

// Shares a kernel's tasks between the calling thread and persistent helpers.
// There is no barrier: a helper that the system has put aside delays nobody unless it holds a task.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // Returns once every task is done, and rethrows the first exception of any. One caller at a time.
  void run(Kernel& kernel);

 private:
  void run_phase(const Kernel& kernel, int tasks);
  void help();
  void work(Scratch& scratch);
  void stop();

  const int threads_;
  const Kernel* kernel_ = nullptr;
  int tasks_ = 0;
  Scratch caller_scratch_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::atomic<bool> stopping_ = false;
  Signal published_;
  Signal finished_;
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::vector<std::thread> helpers_;
};

}  // namespace surefoot
