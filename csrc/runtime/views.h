// Non-owning views of tensors. An index that was read from a buffer goes through `at`, which checks it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace surefoot {

// The floats in a vector, on every instruction set. Weights and caches are laid out in multiples of it.
constexpr int kLanes = 16;
constexpr int kLineBytes = 64;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int multiple) { return ceil_div(a, multiple) * multiple; }

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_out_of_range(const char* what, int64_t index, int64_t size) {
  throw std::out_of_range(std::string(what) + " " + std::to_string(index) + " is outside 0.." +
                          std::to_string(size - 1));
}

inline int checked(const char* what, int64_t index, int64_t size) {
  if (index < 0 || index >= size) throw_out_of_range(what, index, size);
  return static_cast<int>(index);
}

template <class T>
struct Column {
  T* data = nullptr;
  int size = 0;
  ptrdiff_t stride = 1;

  T& operator[](int index) const { return data[index * stride]; }
  T& at(const char* what, int index) const { return (*this)[checked(what, index, size)]; }
};

// Each row is contiguous.
template <class T>
struct Matrix {
  T* data = nullptr;
  int rows = 0;
  int columns = 0;
  ptrdiff_t stride = 0;

  T* operator[](int row) const { return data + row * stride; }
  T* at(const char* what, int row) const { return (*this)[checked(what, row, rows)]; }
};

// Each row is cut into `count` slices, and each slice is contiguous.
template <class T>
struct Slices {
  T* data = nullptr;
  int rows = 0;
  int count = 0;
  int columns = 0;
  ptrdiff_t row_stride = 0;
  ptrdiff_t slice_stride = 0;

  T* at(int row, int slice) const { return data + row * row_stride + slice * slice_stride; }
};

// How many of a kernel's rows hold real work. It is read at every run, which makes padding free.
struct LiveRows {
  const int32_t* count = nullptr;
  int capacity = 0;

  int read() const { return checked("the live row count", *count, capacity + 1); }
};

struct Range {
  int begin;
  int end;

  int size() const { return end - begin; }
};

// One of `parts` nearly equal shares of 0..total.
constexpr Range share(int total, int parts, int index) {
  return {static_cast<int>(int64_t{total} * index / parts), static_cast<int>(int64_t{total} * (index + 1) / parts)};
}

}  // namespace surefoot
