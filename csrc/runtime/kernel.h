#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

namespace surefoot {

// One thread's working memory. A kernel asks for it as it runs, so no graph holds its address.
class Scratch {
 public:
  // Uninitialised, aligned to a cache line, and valid until the task ends.
  template <class T>
  T* take(size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }
  void release() { taken_ = 0; }

 private:
  struct Slab {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};
    size_t bytes = 0;
  };
  void* take_bytes(size_t bytes);

  std::vector<Slab> slabs_;
  size_t taken_ = 0;
};

// A kernel call with its addresses and scalars frozen.
class Kernel {
 public:
  virtual ~Kernel();
  // Reads the live sizes from their buffers, and returns how many independent tasks the work has.
  virtual int plan(int /*threads*/) { return 1; }
  virtual void run(int task, Scratch& scratch) const = 0;
  // Once all the tasks are done: the number of tasks in a further phase, or 0 at the end.
  virtual int plan_next(int /*threads*/) { return 0; }

  std::string op;  // Its name in a profile.
};

using KernelPtr = std::unique_ptr<Kernel>;

// A kernel that calls `Function(args)`, for work too small to share between threads.
template <auto Function, class Args>
KernelPtr single_task(const Args& args) {
  struct SingleTask final : Kernel {
    explicit SingleTask(const Args& args) : args(args) {}
    void run(int, Scratch&) const override { Function(args); }
    const Args args;
  };
  return std::make_unique<SingleTask>(args);
}

}  // namespace surefoot
