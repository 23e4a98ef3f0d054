#include "runtime/pool.h"

#include <algorithm>
#include <cfenv>
#include <utility>

#include "runtime/views.h"

namespace surefoot {

Pool::Pool(int threads) : threads_(threads), lanes_(threads), groups_(ceil_div(threads, kGroupThreads)) {
  try {
    for (int i = 1; i < threads; ++i) helpers_.emplace_back([this, i] { help(i); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  published_.notify();
  for (std::thread& helper : helpers_) helper.join();
}

std::vector<Pool::TaskCounts> Pool::task_counts() const {
  std::vector<TaskCounts> counts;
  for (const Lane& lane : lanes_) counts.push_back({lane.own, lane.taken});
  return counts;
}

void Pool::run(Kernel& kernel) {
  for (int tasks = kernel.plan(threads_); tasks > 0; tasks = kernel.plan_next(threads_)) run_phase(kernel, tasks);
}

void Pool::run_phase(const Kernel& kernel, int tasks) {
  if (tasks == 1) {
    caller_scratch_.release();
    kernel.run(0, caller_scratch_);
    return;
  }
  const Phase phase = {end_, end_ + tasks};
  unfinished_groups_.store(ceil_div(std::min(tasks, threads_), kGroupThreads), std::memory_order_relaxed);
  kernel_ = &kernel;
  begin_.store(phase.begin, std::memory_order_relaxed);
  end_ = phase.end;
  published_.notify();
  work(0, phase, caller_scratch_);
  finished_.wait_until([this] { return unfinished_groups_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::help(int thread) {
  // A thread inherits its creator's rounding and flush-to-zero modes, which would change the bits.
  std::fesetenv(FE_DFL_ENV);
  Scratch scratch;
  for (int64_t end = 0; !stopping_;) {
    published_.wait_until([&] { return end_ != end || stopping_; });
    // In this order: a `begin_` that is already a later phase's then leaves no tasks.
    end = end_;
    const Phase phase = {begin_, end};
    // With no task of its own, it would only take one from under its owner's hands.
    if (phase.begin + thread < phase.end) work(thread, phase, scratch);
  }
}

void Pool::work(int thread, Phase phase, Scratch& scratch) {
  const int tasks = static_cast<int>(phase.end - phase.begin), owners = std::min(tasks, threads_);
  // A look at each owner costs a cache miss. With one task each, there is rarely any to take.
  const bool looks_at_all = thread == 0 || tasks > threads_;
  const int first = looks_at_all ? 0 : thread / kGroupThreads * kGroupThreads;
  const int count = looks_at_all ? owners : std::min(kGroupThreads, owners - first);
  for (int i = 0; i < count; ++i) {
    const int owner = first + (thread - first + i) % count;
    if (const int done = run_tasks_of(owner, phase, scratch)) {
      std::atomic<int64_t>& counter = owner == thread ? lanes_[thread].own : lanes_[thread].taken;
      counter.store(counter.load(std::memory_order_relaxed) + done, std::memory_order_relaxed);
      count_finished(owner, done, tasks);
    }
  }
}

// A claim keeps the phase from ending, so `kernel_` holds still once one is made.
int Pool::run_tasks_of(int owner, Phase phase, Scratch& scratch) {
  std::atomic<int64_t>& claimed = lanes_[owner].claimed;
  for (int done = 0;;) {
    int64_t last = claimed;
    const int64_t next = last <= phase.begin ? phase.begin + owner : last - 1 + threads_;
    if (next >= phase.end) return done;
    if (!claimed.compare_exchange_strong(last, next + 1)) continue;
    try {
      scratch.release();
      kernel_->run(static_cast<int>(next - phase.begin), scratch);
    } catch (...) {
      std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    ++done;
  }
}

void Pool::count_finished(int owner, int count, int tasks) {
  const int first = owner / kGroupThreads * kGroupThreads, size = std::min(kGroupThreads, threads_ - first);
  const int group_tasks = tasks / threads_ * size + std::clamp(tasks % threads_ - first, 0, size);
  std::atomic<int>& finished = groups_[owner / kGroupThreads].finished;
  if ((finished += count) < group_tasks) return;
  finished.store(0, std::memory_order_relaxed);
  if (--unfinished_groups_ == 0) finished_.notify();
}

}  // namespace surefoot
