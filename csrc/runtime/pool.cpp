#include "runtime/pool.h"

#include <cfenv>
#include <utility>

namespace surefoot {

Pool::Pool(int threads) : threads_(threads) {
  try {
    for (int i = 1; i < threads; ++i) helpers_.emplace_back([this] { help(); });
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

void Pool::run(Kernel& kernel) {
  for (int tasks = kernel.plan(threads_); tasks > 0; tasks = kernel.plan_next(threads_)) run_phase(kernel, tasks);
}

void Pool::run_phase(const Kernel& kernel, int tasks) {
  if (tasks == 1) {
    caller_scratch_.release();
    kernel.run(0, caller_scratch_);
    return;
  }
  kernel_ = &kernel;
  tasks_ = tasks;
  unfinished_ = tasks;
  unclaimed_ = tasks;
  published_.notify();
  work(caller_scratch_);
  finished_.wait_until([this] { return unfinished_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::help() {
  // A thread inherits its creator's rounding and flush-to-zero modes, which would change the bits.
  std::fesetenv(FE_DFL_ENV);
  Scratch scratch;
  while (!stopping_) {
    published_.wait_until([this] { return unclaimed_ > 0 || stopping_; });
    work(scratch);
  }
}

void Pool::work(Scratch& scratch) {
  // A claim keeps the kernel from finishing, so `kernel_` and `tasks_` hold still once one is made.
  for (int left = unclaimed_--; left > 0; left = unclaimed_--) {
    try {
      scratch.release();
      kernel_->run(tasks_ - left, scratch);
    } catch (...) {
      std::lock_guard lock(failure_mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    if (--unfinished_ == 0) finished_.notify();
  }
}

}  // namespace surefoot
