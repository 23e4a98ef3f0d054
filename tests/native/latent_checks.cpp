// The kernels of latent attention.
#include <cmath>
#include <numeric>

#include "harness.h"

namespace surefoot::check {
namespace {

struct Shape {
  int heads;
  int rank;
  int rotary;
  int tokens;

  int width() const { return rank + rotary; }
  std::string describe(Dtype dtype) const { return check::describe(dtype, {heads, rank, rotary, tokens}); }
};

// Heads end on both sides of a vector's lanes, and contexts on both sides of a page of 16 keys.
constexpr Shape kShapes[] = {{1, 1, 2, 1}, {3, 21, 6, 49}, {16, 32, 38, 16}, {20, 512, 64, 17}};

// Holds one request, in blocks at random places. What has not been written is NaN.
class Cache {
 public:
  Cache(const Shape& shape, Dtype dtype, int block_size)
      : block_table(1, ceil_div(shape.tokens, block_size)),
        view{nullptr, dtype, block_table.columns, block_size, shape.width()},
        elements_(dtype, view.blocks * block_size * view.stride(), kNan) {
    block_table.cells = random_permutation(view.blocks);
    view.entries = elements_.data();
  }

  int slot(int position) const {
    return block_table[0][position / view.block_size] * view.block_size + position % view.block_size;
  }
  float get(int position, int i) const { return elements_.get(slot(position) * view.stride() + i); }
  void write(int position, const float* entry) {
    for (int i = 0; i < view.width; ++i) elements_.set(slot(position) * view.stride() + i, entry[i]);
  }

  Table<int32_t> block_table;
  LatentCache view;

 private:
  Elements elements_;
};

struct Request {
  Shape shape;
  Dtype dtype;
  Floats folded = random_floats(shape.tokens, shape.heads* shape.rank, 4);
  Floats rotated = random_floats(shape.tokens, shape.heads* shape.rotary, 4);
  Floats entries = random_floats(shape.tokens, shape.width(), 1, dtype);
  float scale = 1 / std::sqrt(static_cast<float>(shape.width()));
};

Table<double> attend_plainly(const Request& request) {
  const auto [heads, rank, rotary, tokens] = request.shape;
  Table<double> out(tokens, heads * rank);
  for (int token = 0; token < tokens; ++token) {
    for (int head = 0; head < heads; ++head) {
      std::vector<double> query(request.folded[token] + head * rank, request.folded[token] + (head + 1) * rank);
      std::copy_n(request.rotated[token] + head * rotary, rotary, std::back_inserter(query));
      std::vector<double> weights(token + 1);
      for (int seen = 0; seen <= token; ++seen) {
        weights[seen] =
            std::exp(request.scale * std::inner_product(query.begin(), query.end(), request.entries[seen], 0.0));
      }
      const double total = std::reduce(weights.begin(), weights.end());
      for (int seen = 0; seen <= token; ++seen) {
        for (int i = 0; i < rank; ++i) out[token][head * rank + i] += weights[seen] / total * request.entries[seen][i];
      }
    }
  }
  return out;
}

Floats attend(const KernelSet& kernels, const Request& request, int block_size, int chunk, int threads) {
  const int heads = request.shape.heads;
  Cache cache(request.shape, request.dtype, block_size);
  Floats whole(request.shape.tokens, request.folded.columns);
  for (int done = 0; done < whole.rows; done += chunk) {
    std::vector<int32_t> positions = consecutive(done, std::min(chunk, whole.rows - done));
    for (int position : positions) cache.write(position, request.entries[position]);
    Floats folded = request.folded.pick(positions), rotated = request.rotated.pick(positions);
    Floats out(folded.rows, folded.columns, kNan);
    std::vector<int32_t> request_rows = {0}, starts = {0, out.rows};
    run(kernels.mla_attention({folded.slices(heads), rotated.slices(heads), cache.view, column(request_rows),
                               column(starts), column(positions), cache.block_table.view(), request.scale,
                               out.slices(heads)}),
        threads);
    std::copy(out.cells.begin(), out.cells.end(), whole[done]);
  }
  return whole;
}

}  // namespace

void check_rope_latent(const KernelSet& kernels) {
  for (Dtype dtype : kDtypes) {
    for (const Shape& shape : kShapes) {
      for (bool pairs : {false, true}) {
        const Request given{shape, Dtype::kFloat32};
        Floats queries = given.rotated, entries = given.entries, table = random_floats(shape.tokens, shape.rotary);
        Cache cache(shape, dtype, 16);
        std::vector<int32_t> positions = random_permutation(shape.tokens), slots;
        for (int position : positions) slots.push_back(cache.slot(position));
        run(kernels.mla_rope_cache({queries.slices(shape.heads), entries.view(), table.view(), pairs, column(positions),
                                    column(slots), cache.view, entries.all_live()}),
            2);
        Request expected = given;
        for (int row = 0; row < shape.tokens; ++row) {
          const float* angles = table[positions[row]];
          for (int head = 0; head < shape.heads; ++head) {
            rotate(expected.rotated[row] + head * shape.rotary, angles, shape.rotary / 2, pairs);
          }
          rotate(expected.entries[row] + shape.rank, angles, shape.rotary / 2, pairs);
          bool cached = true;
          for (int i = 0; i < shape.width(); ++i) {
            cached &= cache.get(positions[row], i) == rounded(expected.entries[row][i], dtype);
          }
          expect(cached, shape.describe(dtype) + ": the cache differs");
        }
        expect_same_bits(queries, expected.rotated, shape.describe(dtype));
        expect_same_bits(entries, expected.entries, shape.describe(dtype));
      }
    }
  }
}

void check_latent_attention(const KernelSet& kernels) {
  for (Dtype dtype : kDtypes) {
    for (const Shape& shape : kShapes) {
      const Request request{shape, dtype};
      const Floats whole = attend(kernels, request, 16, shape.tokens, 1);
      expect_close(whole, attend_plainly(request), 4e-6, shape.describe(dtype));
      expect_same_bits(attend(kernels, request, 48, 1, 2), whole, shape.describe(dtype));
      expect_same_bits(attend(kernels, request, 32, 7, 5), whole, shape.describe(dtype));
    }
  }
}

}  // namespace surefoot::check
