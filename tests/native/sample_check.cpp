#include <cmath>
#include <numeric>

#include "harness.h"
#include "ops/noise.h"

namespace surefoot::check {
namespace {

constexpr int kRequests = 60;
constexpr int kHistory = 12;
constexpr int kAlternatives = 3;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// A row for each request, with a random mix of every option.
class Requests {
 public:
  explicit Requests(int vocab)
      : tokens_(random_ids(kHistory, vocab)),
        bias_ids_(random_ids(2, vocab)),
        stop_ids_(random_ids(2, vocab)),
        masks_(kRequests, ceil_div(vocab, 32)) {
    for (int32_t& word : masks_.cells) word = random_below(1 << 16) << 16 | random_below(1 << 16);
    table_.tokens = tokens_.view();
    table_.bias_ids = bias_ids_.view();
    table_.bias_values = bias_values_.view();
    table_.stop_ids = stop_ids_.view();
    table_.masks = masks_.view();
    table_.bad_words = stop_ids_.view();
    table_.bad_words_len = choose(integers_, {0});
    table_.num_tokens = choose(integers_, {kHistory});
    table_.prompt_len = choose(integers_, {1, 6, kHistory});
    table_.min_len = choose(integers_, {kHistory, kHistory + 1});
    table_.top_k = choose(integers_, {0, 0, 1, 4, 40});
    table_.num_logprobs = choose(integers_, {kAlternatives});
    table_.seed_low = choose(integers_, {0, 1, 2, 3, 4, 5, 6, 7});
    table_.seed_high = choose(integers_, {0, 1, 2, 3, 4, 5, 6, 7});
    table_.num_biases = choose(integers_, {0, 2});
    table_.num_stops = choose(integers_, {0, 2});
    table_.masked = choose(integers_, {0, 0, 1});
    table_.temperature = choose(floats_, {0.0f, 0.5f, 1.0f, 3.0f});
    table_.top_p = choose(floats_, {1.0f, 0.31f, 0.93f});
    table_.min_p = choose(floats_, {0.0f, 0.1f});
    table_.repetition_penalty = choose(floats_, {1.0f, 2.0f});
    table_.frequency_penalty = choose(floats_, {0.0f, -1.5f});
    table_.presence_penalty = choose(floats_, {0.0f, 0.5f});
  }

  const RequestTable& table() const { return table_; }

 private:
  static Table<int32_t> random_ids(int columns, int vocab) {
    Table<int32_t> ids(kRequests, columns);
    ids.cells = random_indices(kRequests * columns, vocab);
    return ids;
  }

  template <class T>
  static Column<T> choose(std::vector<std::vector<T>>& owner, std::initializer_list<T> choices) {
    std::vector<T>& values = owner.emplace_back(kRequests);
    for (T& value : values) value = choices.begin()[random_below(static_cast<int>(choices.size()))];
    return column(values);
  }

  Table<int32_t> tokens_, bias_ids_, stop_ids_, masks_;
  Floats bias_values_ = random_floats(kRequests, 2, 10);
  std::vector<std::vector<int32_t>> integers_;
  std::vector<std::vector<float>> floats_;
  RequestTable table_;
};

std::vector<int> ranking(const std::vector<float>& scores) {
  std::vector<int> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return scores[a] > scores[b]; });
  return order;
}

std::vector<float> adjusted(std::vector<float> scores, const RequestTable& table, int row) {
  for (int i = 0; i < table.num_biases[row]; ++i) scores[table.bias_ids[row][i]] += table.bias_values[row][i];
  const int32_t *history = table.tokens[row], *stops = table.stop_ids[row];
  for (int token = 0; token < static_cast<int>(scores.size()); ++token) {
    float& score = scores[token];
    if (table.masked[row] && !(table.masks[row][token / 32] >> token % 32 & 1)) score = kMinusInfinity;
    if (kHistory < table.min_len[row] && std::count(stops, stops + table.num_stops[row], token)) score = kMinusInfinity;
    if (std::count(history, history + kHistory, token)) {
      score = score > 0 ? score / table.repetition_penalty[row] : score * table.repetition_penalty[row];
    }
    if (const float uses = std::count(history + table.prompt_len[row], history + kHistory, token)) {
      score = score - table.frequency_penalty[row] * uses - table.presence_penalty[row];
    }
  }
  return scores;
}

// By sorting and plain Gumbel-max.
int choose_plainly(const std::vector<float>& scores, const RequestTable& table, int row) {
  const std::vector<int> order = ranking(scores);
  if (scores[order[0]] == kMinusInfinity) return kNoToken;
  if (table.temperature[row] == 0) return order[0];
  std::vector<double> weights;
  for (int token : order) {
    const double weight = std::exp((double{scores[token]} - scores[order[0]]) / table.temperature[row]);
    if (weight < table.min_p[row]) break;
    weights.push_back(weight);
    if (std::ssize(weights) == table.top_k[row]) break;
  }
  const Noise noise(static_cast<uint64_t>(table.seed_high[row]) << 32 | table.seed_low[row], kHistory);
  double left = table.top_p[row] * std::accumulate(weights.begin(), weights.end(), 0.0), best = kMinusInfinity;
  int winner = kNoToken;
  for (size_t rank = 0; rank < weights.size() && left > 0; left -= weights[rank++]) {
    const double key = std::log(weights[rank]) - std::log(-std::log1p(-noise.uniform(order[rank])));
    if (key <= best) continue;
    best = key;
    winner = order[rank];
  }
  return winner;
}

struct Samples {
  int rows;
  std::vector<int32_t> token_ids = std::vector<int32_t>(rows);
  Floats logprobs{rows, 1 + kAlternatives};
  Table<int32_t> logprob_ids{rows, 1 + kAlternatives};
};

Samples sample(const KernelSet& kernels, const Floats& logits, const RequestTable& table, std::vector<int32_t> rows,
               int threads) {
  Floats picked = logits.pick(rows);
  Samples samples{picked.rows};
  std::vector<int32_t> positions(picked.rows, kHistory);
  run(kernels.sample({picked.view(), table, column(rows), column(positions), column(samples.token_ids),
                      samples.logprobs.view(), samples.logprob_ids.view(), picked.all_live()}),
      threads);
  return samples;
}

void expect_plain_samples(const Samples& samples, const Floats& logits, const RequestTable& table, int row) {
  const std::string what = describe(Dtype::kFloat32, {logits.columns}) + ", request " + std::to_string(row);
  const std::vector<float> raw = logits.pick({row}).cells;
  const double total =
      std::accumulate(raw.begin(), raw.end(), 0.0, [](double sum, double x) { return sum + std::exp(x); });
  const int token = std::isnan(total) ? kNoToken : choose_plainly(adjusted(raw, table, row), table, row);
  expect(samples.token_ids[0] == token, what + ": the token differs");
  if (token == kNoToken) return;

  const std::vector<int> order = ranking(raw);
  std::vector<int32_t> ids = {1 + static_cast<int>(std::find(order.begin(), order.end(), token) - order.begin())};
  ids.insert(ids.end(), order.begin(), order.begin() + kAlternatives);
  expect(samples.logprob_ids.cells == ids, what + ": the rank or the alternatives differ");
  Table<double> logprobs(1, 1 + kAlternatives);
  for (int i = 0; i < logprobs.columns; ++i) logprobs[0][i] = raw[i == 0 ? token : ids[i]] - std::log(total);
  expect_close(samples.logprobs, logprobs, 5e-7, what);
}

}  // namespace

void check_sample(const KernelSet& kernels) {
  for (int vocab : {3, 16, 33, 1001}) {
    const Requests requests(vocab);
    // Coarse, so that there are ties.
    Floats logits = random_floats(kRequests, vocab, 6, Dtype::kBFloat16);
    logits[0][vocab - 1] = kNan;
    std::vector<Samples> alone;
    for (int row = 0; row < kRequests; ++row) {
      alone.push_back(sample(kernels, logits, requests.table(), {row}, 1));
      expect_plain_samples(alone[row], logits, requests.table(), row);
    }
    for (int threads : kThreadCounts) {
      const std::vector<int32_t> rows = random_permutation(kRequests);
      const Samples batch = sample(kernels, logits, requests.table(), rows, threads);
      for (int place = 0; place < kRequests; ++place) {
        const Samples& expected = alone[rows[place]];
        expect(batch.token_ids[place] == expected.token_ids[0], "a token differs in a batch");
        expect_same_bits(batch.logprobs.pick({place}), expected.logprobs, "logprobs in a batch");
      }
    }
  }
}

}  // namespace surefoot::check
