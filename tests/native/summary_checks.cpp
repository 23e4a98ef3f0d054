// The kernels of attention over a window and summaries, on one request whose last tokens are in the step.
#include <cmath>

#include "harness.h"

namespace surefoot::check {
namespace {

constexpr int kTokens = 43, kFresh = 5, kFirst = kTokens - kFresh, kBlockSize = 16, kBlocks = 3;

// Rows for every position, and the ring and the step that a kernel finds them in.
struct Past {
  Floats all, fresh, ring;
  std::vector<int32_t> request_rows{0}, query_starts{0, kFresh}, positions = consecutive(kFirst, kFresh);

  Past(int width, int reach)
      : all(random_floats(kTokens, width)), fresh(all.pick(consecutive(kFirst, kFresh))), ring(1, reach * width, kNan) {
    for (int at = kFirst - reach; at < kFirst; ++at) std::copy_n(all[at], width, ring[0] + at % reach * width);
  }

  RingBuffer history() { return {fresh.view(), ring.slices(1)}; }
  RaggedBatch step() { return {column(request_rows), column(query_starts), column(positions)}; }
};

struct Shelf {
  Dtype dtype;
  int width, ratio, each = ceil_div(kBlockSize, ratio);
  Floats contents = random_floats(kTokens / ratio, width, 1, dtype);
  Elements cells{dtype, size_t{1} * kBlocks * each * round_up(width, kPanelWidth), kNan};
  std::vector<int32_t> blocks = random_permutation(kBlocks);

  size_t cell(int summary, int i) const {
    const int last = (summary + 1) * ratio - 1;
    return (blocks[last / kBlockSize] * each + last % kBlockSize / ratio) * round_up(width, kPanelWidth) + i;
  }
  CompressedKV filled() {
    for (int i = 0; i < contents.rows * width; ++i) cells.set(cell(i / width, i % width), contents.cells[i]);
    return {{cells.data(), dtype, kBlocks, each, width}, ratio, kBlockSize, {blocks.data(), 1, kBlocks, kBlocks}};
  }
};

double dot(const float* first, const float* second, int width) {
  double sum = 0;
  for (int i = 0; i < width; ++i) sum += double{first[i]} * second[i];
  return sum;
}

}  // namespace

void check_summarize(const KernelSet& kernels) {
  constexpr int kWidth = 22, kRatio = 4, kGroup = 9;  // The one that ends in the step.
  Past past(4 * kWidth, 2 * kRatio - 1);
  Shelf shelf{Dtype::kFloat32, kWidth, kRatio};
  Floats bias = random_floats(kRatio, 2 * kWidth), ones(1, kWidth, 1), angles = random_floats(kTokens, 6),
         plain(1, kWidth);
  for (int i = 0; i < kWidth; ++i) {
    double total = 0, sum = 0;
    for (int at = (kGroup - 1) * kRatio; at < (kGroup + 1) * kRatio; ++at) {
      const int column = at < kGroup * kRatio ? i : kWidth + i;
      const double weight = std::exp(past.all[at][2 * kWidth + column] + bias[at % kRatio][column]);
      total += weight;
      sum += weight * past.all[at][column];
    }
    plain[0][i] = static_cast<float>(sum / total);
  }
  const double norm = std::sqrt(dot(plain[0], plain[0], kWidth) / kWidth);
  rotate(plain[0] + kWidth - 6, angles[kGroup * kRatio], 3, true);
  run(kernels.compress_kv({past.history(), bias.view(), ones[0], 0, angles.view(), shelf.filled(), past.step()}), 2);
  for (int i = 0; i < kWidth; ++i) {
    expect(std::abs(shelf.cells.get(shelf.cell(kGroup, i)) - plain[0][i] / norm) < 1e-5, "the summary");
  }
  run(kernels.cache_window({past.history(), past.step(), past.fresh.all_live()}), 2);
  const int last = kTokens - 1, width = past.all.columns;
  expect(std::equal(past.all[last], past.all[last] + width, past.ring[0] + last % 7 * width), "the ring");
}

void check_sparse_attention(const KernelSet& kernels) {
  constexpr int kWidth = 21, kHeads = 18, kWindow = 19, kRatio = 2, kPicks = 17;
  for (Dtype dtype : kDtypes) {
    Past past(kWidth, kWindow - 1);
    Shelf shelf{dtype, kWidth, kRatio};
    Floats queries = random_floats(kFresh, kHeads * kWidth), weights = random_floats(kFresh, kHeads);
    Floats sinks = random_floats(1, kHeads), out(kFresh, kHeads * kWidth, kNan);
    Table<int32_t> picks(kFresh, kPicks), picks_in_parts(kFresh, kPicks);
    run(kernels.indexer_topk({queries.slices(kHeads), weights.view(), shelf.filled(), past.step(), picks.view()}), 1);
    run(kernels.indexer_topk(
            {queries.slices(kHeads), weights.view(), shelf.filled(), past.step(), picks_in_parts.view()}),
        6);
    expect(picks.cells == picks_in_parts.cells, "the picks of several threads");
    run(kernels.sparse_attention({queries.slices(kHeads), past.history(), kWindow, true, shelf.filled(), picks.view(),
                                  sinks[0], 1, past.step(), out.slices(kHeads)}),
        2);

    Table<double> expected(kFresh, kHeads * kWidth);
    for (int token = 0; token < kFresh; ++token) {
      std::vector<const float*> keys;
      for (int back = 0; back < kWindow; ++back) keys.push_back(past.all[kFirst + token - back]);
      for (int i = 0; i < kPicks; ++i) keys.push_back(shelf.contents[picks[token][i]]);
      for (int head = 0; head < kHeads; ++head) {
        const auto weight = [&](const float* key) {
          return std::exp(dot(queries[token] + head * kWidth, key, kWidth));
        };
        double total = std::exp(sinks[0][head]);
        for (const float* key : keys) total += weight(key);
        for (const float* key : keys) {
          const double share = weight(key) / total;
          for (int i = 0; i < kWidth; ++i) expected[token][head * kWidth + i] += share * key[i];
        }
      }
    }
    expect_close(out, expected, 5e-6, describe(dtype, {kWidth}));
  }
}

}  // namespace surefoot::check
