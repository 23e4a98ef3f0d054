// Unfinished softmaxes: for each row, the weighted sum of some values, and the peak and the total of the weights.
#pragma once

#include "simd/vec.h"

namespace surefoot::SUREFOOT_ISA {

struct PartialSoftmax {
  float* data;
  int rows;
  int width;  // A multiple of the lanes.

  size_t size() const { return size_t{1} * rows * (width + kLanes); }
  float* acc(int row) const { return data + row * (width + kLanes); }
  float& peak(int row) const { return acc(row)[width]; }
  float& total(int row) const { return acc(row)[width + 1]; }

  // A row that saw none of one side's keys keeps the other's bits.
  void merge(const PartialSoftmax& later) const {
    for (int row = 0; row < rows; ++row) {
      if (total(row) == 0) {
        std::copy_n(later.acc(row), width + 2, acc(row));
      } else if (later.total(row) != 0) {
        merge_row(row, later);
      }
    }
  }

 private:
  void merge_row(int row, const PartialSoftmax& later) const {
    const float highest = std::max(peak(row), later.peak(row));
    const Vec decay = exp(splat(peak(row) - highest)), later_decay = exp(splat(later.peak(row) - highest));
    for (int i = 0; i < width; i += kLanes) {
      store(acc(row) + i, fma(load(acc(row) + i), decay, load(later.acc(row) + i) * later_decay));
    }
    store(&total(row), fma(splat(total(row)), decay, splat(later.total(row)) * later_decay), 1);
    peak(row) = highest;
  }
};

}  // namespace surefoot::SUREFOOT_ISA
