// What a request keeps of its latest tokens only: a convolution's inputs, or the keys of a sliding window.
#pragma once

#include "ops/input_batch.h"

namespace surefoot {

// A row for each position of a request: this step's are in `rows`, and older ones in the request's ring.
struct RingBuffer {
  Matrix<float> rows;
  Slices<float> rings;  // [requests][1][size * columns], indexed by position.

  int size() const { return rings.columns / rows.columns; }

  const float* at(const Sequence& sequence, int position) const {
    return position < sequence.position ? slot(sequence, position)
                                        : rows[sequence.tokens.begin + position - sequence.position];
  }

  // Copies these columns of the sequence's last rows into its ring. It overwrites older rows, so it comes after `at`.
  void save(const Sequence& sequence, Range columns) const {
    for (int position = std::max(sequence.position, sequence.end() - size()); position < sequence.end(); ++position) {
      std::copy_n(at(sequence, position) + columns.begin, columns.size(), slot(sequence, position) + columns.begin);
    }
  }

 private:
  float* slot(const Sequence& sequence, int position) const {
    return rings.at(sequence.row, 0) + ptrdiff_t{position % size()} * rows.columns;
  }
};

}  // namespace surefoot
