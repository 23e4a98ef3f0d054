#pragma once

#include <atomic>
#include <vector>

#include "runtime/views.h"

namespace surefoot {

// Shares small units of work between tasks. Each task goes in order through a range of its own, so that what it
// prefetches is what it needs next, and then helps its neighbours with theirs.
class WorkRanges {
 public:
  void reset(int units, int tasks) {
    if (static_cast<int>(cursors_.size()) < tasks) cursors_ = std::vector<Cursor>(tasks);
    tasks_ = tasks;
    for (int task = 0; task < tasks; ++task) {
      const Range own = share(units, tasks, task);
      cursors_[task].next.store(own.begin, std::memory_order_relaxed);
      cursors_[task].end = own.end;
    }
  }

  // Once every task has called this, `work(unit)` has been called once for each unit.
  template <class Work>
  void for_each(int task, Work work) {
    for (int i = 0; i < std::min(tasks_, 1 + kNeighbours); ++i) {
      Cursor& cursor = cursors_[(task + i) % tasks_];
      for (int unit; (unit = cursor.next.fetch_add(1, std::memory_order_relaxed)) < cursor.end;) work(unit);
    }
  }

 private:
  static constexpr int kNeighbours = 3;  // A look at each costs a cache miss.

  struct alignas(64) Cursor {
    std::atomic<int> next;
    int end;
  };

  std::vector<Cursor> cursors_;
  int tasks_ = 0;
};

}  // namespace surefoot
