// Multi-query attention of one token, under both MLA and sparse attention: its heads all share each key, and a value is
// the first part of its key.
//
// The lanes of a score are heads, so a cache needs only the one layout. Keys come a page at a time.
#pragma once

#include <initializer_list>

#include "gemm/microkernel.h"
#include "runtime/kernel.h"
#include "runtime/views.h"

namespace surefoot::SUREFOOT_ISA {

constexpr int kPageKeys = 16;

// Up to 16 heads, as [width][16].
inline const float* pack_queries(std::initializer_list<Slices<float>> parts, int token, Range heads, float scale,
                                 Scratch& scratch) {
  int width = 0;
  for (const Slices<float>& part : parts) width += part.columns;
  float* packed = scratch.take<float>(width * kLanes);
  std::fill_n(packed, width * kLanes, 0.0f);
  for (int lane = 0; lane < heads.size(); ++lane) {
    float* to = packed + lane;
    for (const Slices<float>& part : parts) {
      const float* query = part.at(token, heads.begin + lane);
      for (int i = 0; i < part.columns; ++i, to += kLanes) *to = query[i] * scale;
    }
  }
  return packed;
}

// Keys as floats.
class KeyPage {
 public:
  KeyPage(int width, Scratch& scratch)
      : width_(width), stride_(round_up(width, kLanes)), keys_(scratch.take<float>(stride_ * kPageKeys)) {}

  int count() const { return count_; }
  const float* key(ptrdiff_t index) const { return keys_ + index * stride_; }

  // `key_at(index)` points to floats, or to a cache's entry, which is padded to whole vectors.
  template <class KeyAt>
  void fill(int count, KeyAt key_at) {
    fill_by_reader(count, [&](int index) {
      return [this, from = key_at(index)](int column) { return piece(from + column, width_ - column); };
    });
  }

  // `reader_of(index)` is a function from a column of that key to its vector.
  template <class ReaderOf>
  void fill_by_reader(int count, ReaderOf reader_of) {
    count_ = count;
    for (int index = 0; index < count; ++index) {
      const auto read = reader_of(index);
      for (int i = 0; i < stride_; i += kLanes) store(keys_ + index * stride_ + i, read(i));
    }
    std::fill(keys_ + count * stride_, keys_ + round_up(count, kKeyRows) * stride_, 0.0f);
  }

  // Memory to fetch meanwhile: a whole page of entries.
  template <class Element>
  void expect(const Element* entries) {
    upcoming_ = reinterpret_cast<const char*>(entries);
    upcoming_bytes_ = sizeof(Element);
  }

  // As [kPageKeys][16 heads].
  [[gnu::noinline]] void score(const float* queries, float* scores) const {
    for (int first = 0; first < count_; first += kKeyRows) {
      MicroKernel<kKeyRows, 1> tile(nullptr, 0);
      const char* upcoming = upcoming_ + first * stride_ * upcoming_bytes_;
      for (ptrdiff_t i = 0; i < width_; ++i) {
        __builtin_prefetch(upcoming + i * kKeyRows * upcoming_bytes_);
        tile.add(key(first) + i, stride_, [&](int) { return load(queries + i * kLanes); });
      }
      tile.save(scores + first * kLanes, kLanes);
    }
  }

 private:
  static constexpr int kKeyRows = kTileVecs >= 8 ? 8 : 4;

  template <class Element>
  SUREFOOT_INLINE static Vec piece(const Element* from, int count) {
    if constexpr (std::is_same_v<Element, float>) {
      return load(from, count);
    } else {
      return load(from);
    }
  }

  const int width_;
  const int stride_;
  float* const keys_;
  int count_ = 0;
  const char* upcoming_ = reinterpret_cast<const char*>(keys_);
  int upcoming_bytes_ = 0;
};

// A softmax over pages, for up to 16 heads.
class OnlineSoftmax {
 public:
  // `sinks`, unless it is null, has a logit for each of the heads, with no value.
  OnlineSoftmax(const float* queries, int heads, int value_width, const float* sinks, Scratch& scratch)
      : queries_(queries),
        heads_(heads),
        acc_width_(round_up(value_width, kLanes)),
        acc_(scratch.take<float>(acc_width_ * kLanes)),
        peaks_(sinks ? load(sinks, heads) : splat(kMinusInfinity)),
        totals_(splat(sinks != nullptr)) {
    std::fill_n(acc_, acc_width_ * heads, 0.0f);
  }

  void attend(const KeyPage& page) {
    page.score(queries_, scores_);
    weigh_scores(page.count());
    add_values(page);
  }

  void write_out(const Slices<float>& out, int token, int first_head) const {
    float totals[kLanes];
    store(totals, totals_);
    for (int lane = 0; lane < heads_; ++lane) {
      float* to = out.at(token, first_head + lane);
      for (int i = 0; i < out.columns; i += kLanes) {
        store(to + i, load(acc_ + lane * acc_width_ + i) / splat(totals[lane]), out.columns - i);
      }
    }
  }

 private:
  // Turns the scores into weights against each head's running peak, and rescales what has been summed so far.
  void weigh_scores(int count) {
    Vec peaks = peaks_;
    for (int key = 0; key < count; ++key) peaks = max(peaks, load(scores_ + key * kLanes));
    float decays[kLanes];
    store(decays, exp(peaks_ - peaks));
    peaks_ = peaks;
    totals_ = totals_ * load(decays);
    for (int key = 0; key < count; ++key) {
      const Vec weights = exp(load(scores_ + key * kLanes) - peaks);
      store(scores_ + key * kLanes, weights);
      totals_ = totals_ + weights;
    }
    for (int lane = 0; lane < heads_; ++lane) {
      if (decays[lane] == 1) continue;
      float* acc = acc_ + lane * acc_width_;
      for (int i = 0; i < acc_width_; i += kLanes) store(acc + i, load(acc + i) * splat(decays[lane]));
    }
  }

  void add_values(const KeyPage& page) const {
    const Tiling tiling{heads_};
    for (int tile = 0; tile < tiling.count; ++tile) {
      for (int column = 0; column < acc_width_;) {
        with_tile_shape(tiling.height(tile), (acc_width_ - column) / kLanes, [&]<int Rows, int Width> {
          value_tile<Rows, Width>(tiling.first_row(tile), column, page);
          column += Width * kLanes;
        });
      }
    }
  }

  template <int Rows, int Width>
  [[gnu::noinline]] void value_tile(int lane, int column, const KeyPage& page) const {
    float* acc = acc_ + lane * acc_width_ + column;
    MicroKernel<Rows, Width> tile(acc, acc_width_);
    for (ptrdiff_t key = 0; key < page.count(); ++key) {
      const float* value = page.key(key) + column;
      tile.add(scores_ + key * kLanes + lane, 1, [&](int i) { return load(value + i * kLanes); });
    }
    tile.save(acc, acc_width_);
  }

  const float* const queries_;
  const int heads_;
  const int acc_width_;
  float* const acc_;
  Vec peaks_;
  Vec totals_;
  float scores_[kPageKeys * kLanes];
};

}  // namespace surefoot::SUREFOOT_ISA
