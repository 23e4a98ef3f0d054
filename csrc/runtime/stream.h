#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "runtime/pool.h"
#include "runtime/profiler.h"

namespace surefoot {

// A recorded list of kernel calls. It keeps alive the memory that they address.
struct Graph {
  std::vector<std::shared_ptr<Kernel>> kernels;
};

// An in-order queue of graphs, run by a thread of its own so that the host can plan ahead.
class Stream {
 public:
  using Ticket = uint64_t;

  explicit Stream(int threads);
  ~Stream();

  Ticket submit(std::shared_ptr<const Graph> graph);
  bool finished(Ticket ticket) const { return finished_ >= ticket; }
  // False if the time ran out. Throws if this graph or an earlier one failed.
  bool wait(Ticket ticket, std::chrono::milliseconds limit);
  // Makes the running graph fail before its next kernel.
  void cancel() { cancelled_ = true; }
  // After a failure every graph is skipped, until this is called on the drained stream.
  void clear_failure();
  // Drops what is queued, lets the running kernel end, and stops the threads.
  void close();

  // Lets one of the pool's threads run only on these CPUs. False if the system refuses.
  bool confine(int thread, const std::vector<int>& cpus);
  std::vector<Pool::TaskCounts> task_counts() const { return open_pool().task_counts(); }

  bool on_own_thread() const { return std::this_thread::get_id() == driver_.get_id(); }
  // For a kernel that is itself running on the stream and issues others.
  void run_nested(const Graph& graph);
  double busy_seconds() const { return busy_seconds_; }
  Profiler& profiler() { return profiler_; }

 private:
  static constexpr Ticket kNever = UINT64_MAX;

  Pool& open_pool() const;
  void drive();
  void run_next();
  void release_finished();

  std::unique_ptr<Pool> pool_;
  Profiler profiler_;
  std::mutex mutex_;
  // Finished graphs stay at the front until the host drops them, as freeing a tensor may need Python.
  std::deque<std::shared_ptr<const Graph>> graphs_;
  Ticket released_ = 0;
  Ticket awaited_ = kNever;
  Ticket failed_at_ = kNever;
  std::string failure_;
  std::condition_variable awaited_finished_;
  std::atomic<Ticket> submitted_ = 0;
  std::atomic<Ticket> finished_ = 0;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<double> busy_seconds_ = 0;
  Signal work_arrived_;
  std::thread driver_;
};

}  // namespace surefoot
