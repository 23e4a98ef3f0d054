// The kernels that carry state from token to token.
#include <cmath>

#include "harness.h"

namespace surefoot::check {
namespace {

constexpr int kTokens = 14, kDrafts = 3;

// One step of a request, which is in row 0.
struct Turn {
  std::vector<int32_t> positions;
  std::vector<int32_t> held, settled;
  int right;  // The tokens after this many are drafts that will be rejected.
  std::vector<int32_t> request_rows = {0}, starts = {0, static_cast<int>(positions.size())};

  RaggedBatch step() { return {column(request_rows), column(starts), column(positions)}; }

  Floats rows_of(const Floats& all) const {
    Floats rows = random_floats(starts[1], all.columns);
    std::copy_n(all[positions[0]], right * all.columns, rows[0]);
    return rows;
  }
};

// Each step has `chunk` sure tokens and then `drafts`, of which a random number are accepted.
Floats play(const std::function<Floats(Turn&)>& compute, int columns, int chunk, int drafts) {
  Floats whole(kTokens, columns);
  for (int done = 0, held = 0; done < kTokens;) {
    const int sure = std::min(chunk, kTokens - done), right = std::min(sure + random_below(drafts + 1), kTokens - done);
    Turn turn{consecutive(done, sure + drafts), {held}, {done + sure}, right};
    std::copy_n(compute(turn)[0], right * columns, whole[done]);
    held = done + sure;
    done += right;
  }
  return whole;
}

// `compute` must begin afresh at position 0.
void check_every_way(const std::function<Floats(Turn&, int)>& compute, const Table<double>& expected,
                     const std::string& what) {
  const auto play_on = [&](int threads, int chunk, int drafts) {
    return play([&](Turn& turn) { return compute(turn, threads); }, expected.columns, chunk, drafts);
  };
  const Floats by_token = play_on(1, 1, 0);
  expect_close(by_token, expected, 1e-6, what);
  expect_same_bits(play_on(2, kTokens, 0), by_token, what + ", at once");
  expect_same_bits(play_on(5, 1, kDrafts), by_token, what + ", with drafts");
  expect_same_bits(play_on(2, 5, kDrafts), by_token, what + ", in chunks with drafts");
}

struct DeltaShape {
  int key_heads;
  int heads;
  int key_dim;
  int value_dim;
  int decays;
  std::optional<float> bound = {};
};

// Values end on both sides of a vector and of a strip.
constexpr DeltaShape kDeltaShapes[] = {
    {1, 1, 1, 1, 1}, {2, 4, 19, 83, 1}, {1, 2, 5, 17, 5}, {1, 2, 19, 3, 19, -5}, {1, 1, 128, 128, 128}};

struct DeltaRequest {
  DeltaShape shape;
  int keys = shape.key_heads * shape.key_dim, values = shape.heads * shape.value_dim;
  Floats qkv = random_floats(kTokens, 2 * keys + values), betas = random_floats(kTokens, shape.heads, 3);
  Floats decay_logits = random_floats(kTokens, shape.heads* shape.decays, 30);
  Floats bias = random_floats(1, decay_logits.columns), rates = Floats(1, shape.heads, 0.05f);
};

std::vector<double> unit_vector(const float* values, int size) {
  double squares = 1e-6;
  for (int i = 0; i < size; ++i) squares += std::pow(values[i], 2);
  std::vector<double> unit(values, values + size);
  for (double& value : unit) value /= std::sqrt(squares);
  return unit;
}

void recur_plainly(const DeltaRequest& request, int head, Table<double>& out) {
  const auto [key_heads, heads, key_dim, value_dim, decays, bound] = request.shape;
  Table<double> matrix(key_dim, value_dim);
  for (int token = 0; token < kTokens; ++token) {
    const float* row = request.qkv[token] + head / (heads / key_heads) * key_dim;
    const std::vector<double> query = unit_vector(row, key_dim), key = unit_vector(row + request.keys, key_dim);
    for (int i = 0; i < key_dim; ++i) {
      const int channel = head * decays + i % decays;
      const double logit = double{request.decay_logits[token][channel]} + request.bias[0][channel];
      const double rate = request.rates[0][head];
      const double decay = std::exp(bound ? *bound * sigmoid(rate * logit) : -rate * std::log1p(std::exp(logit)));
      for (int column = 0; column < value_dim; ++column) matrix[i][column] *= decay;
    }
    for (int column = 0; column < value_dim; ++column) {
      double error = request.qkv[token][2 * request.keys + head * value_dim + column];
      for (int i = 0; i < key_dim; ++i) error -= key[i] * matrix[i][column];
      error *= sigmoid(request.betas[token][head]);
      for (int i = 0; i < key_dim; ++i) {
        matrix[i][column] += key[i] * error;
        out[token][head * value_dim + column] += query[i] * matrix[i][column] / std::sqrt(key_dim);
      }
    }
  }
}

}  // namespace

void check_causal_conv(const KernelSet& kernels) {
  for (const auto& [taps, channels] : {std::pair{2, 1}, {4, 33}, {3, 1030}}) {
    Floats inputs = random_floats(kTokens, channels), weights = random_floats(taps, channels);
    Floats state(1, (taps + kDrafts) * channels, kNan);
    const bool silu = taps != 3;
    Table<double> expected(kTokens, channels);
    for (int token = 0; token < kTokens; ++token) {
      for (int i = 0; i < channels; ++i) {
        double sum = 0;
        for (int back = 0; back < taps && back <= token; ++back) {
          sum += weights[taps - 1 - back][i] * inputs[token - back][i];
        }
        expected[token][i] = silu ? sum * sigmoid(sum) : sum;
      }
    }
    const auto convolve = [&](Turn& turn, int threads) {
      Floats rows = turn.rows_of(inputs), out(rows.rows, rows.columns, kNan);
      run(kernels.causal_conv1d({rows.view(), weights.view(), silu, state.slices(1), turn.step(), out.view()}),
          threads);
      return out;
    };
    check_every_way(convolve, expected, describe(Dtype::kFloat32, {taps, channels}));
  }
}

void check_delta_rule(const KernelSet& kernels) {
  for (const DeltaShape& shape : kDeltaShapes) {
    const DeltaRequest request{shape};
    const int update = shape.key_dim + shape.value_dim + shape.decays + 1;
    Floats state(1, shape.heads * (shape.key_dim * shape.value_dim + kDrafts * update), kNan);
    Table<double> expected(kTokens, request.values);
    for (int head = 0; head < shape.heads; ++head) recur_plainly(request, head, expected);
    const auto recur = [&](Turn& turn, int threads) {
      Floats qkv = turn.rows_of(request.qkv), betas = turn.rows_of(request.betas);
      Floats logits = turn.rows_of(request.decay_logits), out(qkv.rows, request.values, kNan);
      const StateMarks marks{column(turn.held), column(turn.settled)};
      run(kernels.gated_delta_rule({qkv.view(), betas.view(), logits.view(), request.rates[0], request.bias[0],
                                    shape.bound, shape.key_dim, state.slices(shape.heads), marks, turn.step(),
                                    out.view()}),
          threads);
      return out;
    };
    check_every_way(recur, expected, describe(Dtype::kFloat32, {shape.key_dim, shape.value_dim, shape.decays}));
  }
}

}  // namespace surefoot::check
