// The part of attention's scores that depends on the query's position and on its distance from each key.
#pragma once

#include <cmath>

#include "gemm/microkernel.h"
#include "ops/paged_attention.h"

namespace surefoot::SUREFOOT_ISA {

inline float score_gain(const RelativeBias& bias, int position) {
  if (bias.log_alpha == 0) return 1;
  return 1 + bias.log_alpha * std::log(std::max(1.0f, static_cast<float>(position + 1) / bias.log_floor));
}

// Some heads of one token, whose scores for the keys from `first_key` on are in `scores`.
struct BiasedHeads {
  const RelativeBias& bias;
  const float* states;  // Times the gain.
  Matrix<float> scores;
  int position;

  // It may add to the 15 floats after a row of scores too.
  void add(int first_key) const {
    const int shift = bias.extent() - 1 - position + first_key;  // From a score's column to its profiles'.
    const int end = std::min(scores.columns, bias.extent() - shift);
    const Tiling tiling{scores.rows};
    for (int tile = 0; tile < tiling.count; ++tile) {
      for (int key = std::max(0, -shift); key < end;) {
        with_tile_shape(tiling.height(tile), ceil_div(end - key, kLanes), [&]<int Rows, int Width> {
          add_tile<Rows, Width>(tiling.first_row(tile), key, key + shift);
          key += Width * kLanes;
        });
      }
    }
  }

 private:
  template <int Rows, int Width>
  [[gnu::noinline]] void add_tile(int row, int key, int column) const {
    const int rank = bias.rank(), left = bias.extent() - column;
    MicroKernel<Rows, Width> tile(scores[row] + key, scores.stride);
    for (int line = 0; line < rank; ++line) {
      const float* profile = bias.profiles[line] + column;
      tile.add(states + row * rank + line, rank, [&](int i) { return load(profile + i * kLanes, left - i * kLanes); });
    }
    tile.save(scores[row] + key, scores.stride);
  }
};

}  // namespace surefoot::SUREFOOT_ISA
