// The kernels that write and read the paged cache.
#include <cmath>
#include <numeric>

#include "harness.h"

namespace surefoot::check {
namespace {

struct Shape {
  int heads;
  int group;
  int head_dim;
  int tokens;

  int cached_width() const { return heads * head_dim; }
  int query_width() const { return group * cached_width(); }
  std::string describe(Dtype dtype) const { return check::describe(dtype, {heads, group, head_dim, tokens}); }
};

// The contexts end on both sides of a page of 16 keys, and of a segment of 256.
constexpr Shape kShapes[] = {{1, 1, 8, 1},   {2, 1, 8, 530},  {2, 3, 24, 257},
                             {1, 8, 64, 48}, {1, 64, 80, 17}, {1, 1, 128, 256}};

// Holds one request, in blocks at random places. What has not been written is NaN.
class Cache {
 public:
  Cache(const Shape& shape, Dtype dtype, int block_size)
      : block_table_(1, ceil_div(shape.tokens, block_size)),
        keys_(dtype, block_table_.columns * block_size * shape.cached_width(), kNan),
        values_(dtype, block_table_.columns * block_size * shape.heads * round_up(shape.head_dim, kPanelWidth), kNan),
        view_{keys_.data(), values_.data(), dtype, block_table_.columns, block_size, shape.heads, shape.head_dim} {
    block_table_.cells = random_permutation(block_table_.columns);
  }

  const KVCache& view() const { return view_; }
  Matrix<int32_t> block_table() { return block_table_.view(); }
  int slot(int position) const { return block(position) * view_.block_size + position % view_.block_size; }

  void write(int position, const float* key, const float* value) {
    for (int i = 0; i < view_.heads * view_.head_dim; ++i) {
      keys_.set(key_index(position, i), key[i]);
      values_.set(value_index(position, i), value[i]);
    }
  }

  float key(int position, int i) const { return keys_.get(key_index(position, i)); }
  float value(int position, int i) const { return values_.get(value_index(position, i)); }

 private:
  int block(int position) const { return block_table_[0][position / view_.block_size]; }
  size_t key_index(int position, int i) const {
    return view_.key_offset(block(position), i / view_.head_dim, position % view_.block_size) +
           i % view_.head_dim * view_.block_size;
  }
  size_t value_index(int position, int i) const {
    return view_.value_offset(block(position), i / view_.head_dim, position % view_.block_size) + i % view_.head_dim;
  }

  Table<int32_t> block_table_;
  Elements keys_;
  Elements values_;
  const KVCache view_;
};

struct Request {
  Shape shape;
  Dtype dtype;
  Floats queries = random_floats(shape.tokens, shape.query_width(), 4);
  Floats keys = random_floats(shape.tokens, shape.cached_width(), 1, dtype);
  Floats values = random_floats(shape.tokens, shape.cached_width(), 1, dtype);
  float scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
  int window = 0;
  Floats states{shape.tokens, 0};
  Floats profiles{0, 0};
  float log_floor = 20;
  float log_alpha = 0;

  void add_bias(int rank, int extent) {
    states = random_floats(shape.tokens, shape.heads * shape.group * rank);
    profiles = random_floats(rank, extent);
    log_alpha = 0.1f;
  }

  double bias(int token, int head, int seen) const {
    const int column = profiles.columns - 1 - (token - seen);
    double sum = 0;
    for (int i = 0; i < profiles.rows && column >= 0; ++i) {
      sum += double{states[token][head * profiles.rows + i]} * profiles[i][column];
    }
    return sum;
  }
};

Table<double> attend_plainly(const Request& request) {
  const Shape& shape = request.shape;
  Table<double> out(shape.tokens, shape.query_width());
  for (int token = 0; token < shape.tokens; ++token) {
    for (int head = 0; head < shape.heads * shape.group; ++head) {
      const int cached = head / shape.group * shape.head_dim;
      const float* query = request.queries[token] + head * shape.head_dim;
      double* sums = out[token] + head * shape.head_dim;
      double total = 0;
      const double gain = 1 + request.log_alpha * std::log(std::max(1.0, (token + 1.0) / request.log_floor));
      for (int seen = request.window ? std::max(0, token - request.window + 1) : 0; seen <= token; ++seen) {
        const float *key = request.keys[seen] + cached, *value = request.values[seen] + cached;
        const double score = request.scale * std::inner_product(query, query + shape.head_dim, key, 0.0);
        const double weight = std::exp(gain * (score + request.bias(token, head, seen)));
        for (int i = 0; i < shape.head_dim; ++i) sums[i] += weight * value[i];
        total += weight;
      }
      for (int i = 0; i < shape.head_dim; ++i) sums[i] /= total;
    }
  }
  return out;
}

// Each step takes a chunk of at most `longest_chunk` tokens, laid out as two requests that share the cache.
Floats attend(const KernelSet& kernels, const Request& request, int block_size, int longest_chunk, int threads) {
  Cache cache(request.shape, request.dtype, block_size);
  Floats whole(request.shape.tokens, request.shape.query_width());
  for (int done = 0; done < whole.rows;) {
    const int count = std::min(whole.rows - done, 1 + random_below(longest_chunk));
    std::vector<int32_t> request_rows = {0, 0}, starts = {0, random_below(count), count}, positions(count);
    std::iota(positions.begin(), positions.end(), done);
    for (int position : positions) cache.write(position, request.keys[position], request.values[position]);
    Floats queries = request.queries.pick(positions), out(count, whole.columns, kNan);
    Floats states = request.states.pick(positions), profiles = request.profiles;
    const RelativeBias bias = {states.view(), profiles.view(), request.log_floor, request.log_alpha};
    run(kernels.paged_attention({queries.view(), cache.view(), column(request_rows), column(starts), column(positions),
                                 cache.block_table(), request.scale, true, request.window, out.view(), bias}),
        threads);
    std::copy(out.cells.begin(), out.cells.end(), whole[done]);
    done += count;
  }
  return whole;
}

}  // namespace

void check_rope_cache(const KernelSet& kernels) {
  for (Dtype dtype : kDtypes) {
    for (const Shape& shape : kShapes) {
      for (int threads : kThreadCounts) {
        const int first_key = shape.query_width(), first_value = first_key + shape.cached_width();
        Cache cache(shape, dtype, 16 * (1 + random_below(3)));
        // With two threads, only a quarter of each head is rotated.
        Floats table = random_floats(shape.tokens, shape.head_dim / (threads == 2 ? 4 : 1));
        Floats qkv = random_floats(shape.tokens, first_value + shape.cached_width()), expected = qkv;
        std::vector<int32_t> positions = random_permutation(shape.tokens), slots(shape.tokens);
        for (int row = 0; row < shape.tokens; ++row) slots[row] = cache.slot(positions[row]);
        run(kernels.rope_cache(
                {qkv.view(), table.view(), column(positions), column(slots), cache.view(), qkv.all_live()}),
            threads);

        bool cached = true;
        for (int row = 0; row < shape.tokens; ++row) {
          for (int head = 0; head < first_value; head += shape.head_dim) {
            rotate(expected[row] + head, table[positions[row]], table.columns / 2, false);
          }
          for (int i = 0; i < shape.cached_width(); ++i) {
            cached &= cache.key(positions[row], i) == rounded(expected[row][first_key + i], dtype);
            cached &= cache.value(positions[row], i) == rounded(expected[row][first_value + i], dtype);
          }
        }
        expect_same_bits(qkv, expected, shape.describe(dtype));
        expect(cached, shape.describe(dtype) + ": the cache differs");
      }
    }
  }
}

void check_attention(const KernelSet& kernels) {
  for (Dtype dtype : kDtypes) {
    for (const Shape& shape : kShapes) {
      const Request request{shape, dtype};
      const Floats whole = attend(kernels, request, 16, 1 << 20, 1);
      expect_close(whole, attend_plainly(request), 2e-6, shape.describe(dtype));
      expect_same_bits(attend(kernels, request, 32, 1, 1), whole, shape.describe(dtype) + ", token by token");
      expect_same_bits(attend(kernels, request, 48, 13, 2), whole, shape.describe(dtype) + ", in short chunks");
      expect_same_bits(attend(kernels, request, 16, 200, 5), whole, shape.describe(dtype) + ", in long chunks");
    }
  }
  for (int window : {0, 37}) {
    Request request{{1, 3, 24, 290}, kDtypes[1]};
    request.window = window;
    request.add_bias(5, window ? window : 70);
    const std::string name = "with a bias and a window of " + std::to_string(window);
    const Floats whole = attend(kernels, request, 16, 1 << 20, 1);
    expect_close(whole, attend_plainly(request), 3e-6, name);
    expect_same_bits(attend(kernels, request, 48, 13, 2), whole, name + ", in short chunks");
  }
}

}  // namespace surefoot::check
