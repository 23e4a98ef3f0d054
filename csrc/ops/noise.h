// The sampler's counter-based noise: SplitMix64, keyed by seed and position and counted by token id.
#pragma once

#include <cstdint>

namespace surefoot {

class Noise {
 public:
  Noise(uint64_t seed, int position) : key_(draw(draw(seed, 0), position)) {}

  // In (0, 1), and finest near 0, where a draw lets an unlikely token win.
  double uniform(int token) const { return (static_cast<double>(draw(key_, token) >> 32) + 0.5) * 0x1p-32; }
  static constexpr double kSmallestUniform = 0x1p-33;

 private:
  static uint64_t draw(uint64_t key, int counter) {
    uint64_t z = key + (static_cast<uint64_t>(counter) + 1) * 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
  }

  uint64_t key_;
};

}  // namespace surefoot
