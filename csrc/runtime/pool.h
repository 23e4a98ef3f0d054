#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/kernel.h"
#include "runtime/signal.h"

namespace surefoot {

// Shares a kernel's tasks between the calling thread, which is thread 0, and persistent helpers.
//
// Task i belongs to thread i modulo their number, so a thread meets the same weights in every step. A thread that is
// done with its own takes those that others have not begun. There is no barrier: a helper that the system has put aside
// delays nobody unless it holds a task. No counter is written by more than a few threads.
class Pool {
 public:
  struct TaskCounts {
    int64_t own, taken;  // The second are other threads'.
  };

  explicit Pool(int threads);
  ~Pool();

  // Returns once every task is done, and rethrows the first exception of any. One caller at a time.
  void run(Kernel& kernel);

  std::thread& helper(int thread) { return helpers_.at(thread - 1); }
  // By thread, of the phases that had several tasks.
  std::vector<TaskCounts> task_counts() const;

 private:
  static constexpr int kGroupThreads = 8;

  // The tasks of all phases are numbered in one series, so nothing has to be reset between two.
  struct Phase {
    int64_t begin, end;
  };

  struct Lane {
    alignas(64) std::atomic<int64_t> claimed = 0;  // One past the number of its thread's last task that was begun.
    alignas(64) std::atomic<int64_t> own = 0;
    std::atomic<int64_t> taken = 0;
  };

  struct alignas(64) Group {
    std::atomic<int> finished = 0;
  };

  void run_phase(const Kernel& kernel, int tasks);
  void help(int thread);
  void work(int thread, Phase phase, Scratch& scratch);
  int run_tasks_of(int owner, Phase phase, Scratch& scratch);
  void count_finished(int owner, int count, int tasks);
  void stop();

  const int threads_;
  std::vector<Lane> lanes_;
  std::vector<Group> groups_;
  std::vector<std::thread> helpers_;
  alignas(64) const Kernel* kernel_ = nullptr;
  std::atomic<int64_t> begin_ = 0;
  std::atomic<int64_t> end_ = 0;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> unfinished_groups_ = 0;
  alignas(64) Scratch caller_scratch_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  alignas(64) Signal published_;
  Signal finished_;
};

}  // namespace surefoot
