#include "runtime/stream.h"

#include <pthread.h>

#include <algorithm>
#include <cfenv>
#include <optional>
#include <stdexcept>

namespace surefoot {

Stream::Stream(int threads) : pool_(std::make_unique<Pool>(threads)), driver_([this] { drive(); }) {}

Stream::~Stream() { close(); }

Stream::Ticket Stream::submit(std::shared_ptr<const Graph> graph) {
  release_finished();
  Ticket ticket;
  {
    std::lock_guard lock(mutex_);
    if (closed_) throw std::runtime_error("the stream is closed");
    graphs_.push_back(std::move(graph));
    ticket = ++submitted_;
  }
  work_arrived_.notify();
  return ticket;
}

bool Stream::wait(Ticket ticket, std::chrono::milliseconds limit) {
  {
    std::unique_lock lock(mutex_);
    const bool over = awaited_finished_.wait_for(lock, limit, [&] {
      if (finished(ticket) || closed_) return true;
      awaited_ = std::min(awaited_, ticket);
      return false;
    });
    if (!over) return false;
    if (failed_at_ <= ticket) throw std::runtime_error(failure_);
    if (!finished(ticket)) throw std::runtime_error("the stream is closed");
  }
  release_finished();
  return true;
}

void Stream::clear_failure() {
  std::lock_guard lock(mutex_);
  failed_at_ = kNever;
  cancelled_ = false;
}

void Stream::close() {
  {
    std::lock_guard lock(mutex_);
    if (closed_.exchange(true)) return;
  }
  work_arrived_.notify();
  awaited_finished_.notify_all();
  driver_.join();
  pool_.reset();
  std::deque<std::shared_ptr<const Graph>> dropped;
  std::lock_guard lock(mutex_);
  dropped.swap(graphs_);
}

bool Stream::confine([[maybe_unused]] int thread, [[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  Pool& pool = open_pool();
  std::vector<cpu_set_t> mask(1 + (cpus.empty() ? 0 : std::ranges::max(cpus)) / CPU_SETSIZE);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, mask.data());
  return pthread_setaffinity_np((thread ? pool.helper(thread) : driver_).native_handle(), bytes, mask.data()) == 0;
#else
  return false;
#endif
}

Pool& Stream::open_pool() const {
  if (closed_) throw std::runtime_error("the stream is closed");
  return *pool_;
}

void Stream::run_nested(const Graph& graph) {
  for (const auto& kernel : graph.kernels) {
    if (closed_ || cancelled_) throw std::runtime_error("the work was cancelled");
    if (profiler_.on()) {
      profiler_.run(*pool_, *kernel);
    } else {
      pool_->run(*kernel);
    }
  }
}

void Stream::drive() {
  std::fesetenv(FE_DFL_ENV);
  for (;;) {
    work_arrived_.wait_until([this] { return submitted_ > finished_ || closed_; });
    if (closed_) return;
    run_next();
  }
}

void Stream::run_next() {
  std::unique_lock lock(mutex_);
  const Graph& graph = *graphs_[finished_ - released_];
  if (failed_at_ == kNever) {
    lock.unlock();
    std::optional<std::string> failure;
    const auto began = std::chrono::steady_clock::now();
    try {
      run_nested(graph);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    busy_seconds_ = busy_seconds_ + std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    lock.lock();
    if (failure) {
      failure_ = *failure;
      failed_at_ = finished_ + 1;
    }
  }
  // Waking the host for any other graph would take a core from the workers for nothing.
  if (++finished_ < awaited_) return;
  awaited_ = kNever;
  lock.unlock();
  awaited_finished_.notify_all();
}

void Stream::release_finished() {
  std::vector<std::shared_ptr<const Graph>> dropped;  // Declared first, so that they are freed after the unlock.
  std::lock_guard lock(mutex_);
  for (; released_ < finished_ && !closed_; ++released_) {
    dropped.push_back(std::move(graphs_.front()));
    graphs_.pop_front();
  }
}

}  // namespace surefoot
