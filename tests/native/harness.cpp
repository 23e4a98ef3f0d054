#include "harness.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "runtime/stream.h"

namespace surefoot::check {

Elements::Elements(Dtype dtype, size_t count, float value)
    : dtype_(dtype), bytes_(count * with_element_type(dtype, [](auto element) { return sizeof(element); })) {
  for (size_t i = 0; i < count; ++i) set(i, value);
}

void Elements::set(size_t index, float value) {
  with_element_type(dtype_, [&]<class T>(T) { reinterpret_cast<T*>(bytes_.data())[index] = narrow<T>(value); });
}

float Elements::get(size_t index) const {
  return with_element_type(dtype_, [&]<class T>(T) { return widen(reinterpret_cast<const T*>(bytes_.data())[index]); });
}

float rounded(float value, Dtype dtype) {
  return with_element_type(dtype, [&]<class T>(T) { return widen(narrow<T>(value)); });
}

std::string describe(Dtype dtype, std::initializer_list<int> sizes) {
  std::string text = dtype == Dtype::kFloat32 ? "float32" : dtype == Dtype::kBFloat16 ? "bfloat16" : "float16";
  for (int size : sizes) text.append(" ").append(std::to_string(size));
  return text;
}

std::vector<int32_t> consecutive(int first, int count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

void rotate(float* head, const float* angles, int half, bool pairs) {
  for (int i = 0; i < half; ++i) {
    float &left = head[pairs ? 2 * i : i], &right = head[pairs ? 2 * i + 1 : half + i];
    const float first = left, second = right, cosine = angles[i], sine = angles[half + i];
    left = first * cosine - second * sine;
    right = second * cosine + first * sine;
  }
}

int random_below(int limit) {
  static std::mt19937 generator;
  return static_cast<int>(generator() % limit);
}

std::vector<int32_t> random_indices(int count, int limit) {
  std::vector<int32_t> indices(count);
  for (int32_t& index : indices) index = random_below(limit);
  return indices;
}

std::vector<int32_t> random_permutation(int count) {
  std::vector<int32_t> order = consecutive(0, count);
  for (int i = 1; i < count; ++i) std::swap(order[i], order[random_below(i + 1)]);
  return order;
}

Floats random_floats(int rows, int columns, float scale, Dtype dtype) {
  Floats floats(rows, columns);
  for (float& cell : floats.cells) cell = rounded((random_below(1 << 24) + 0.5 - 0x1p23) * 0x1p-23 * scale, dtype);
  return floats;
}

void run(KernelPtr kernel, int threads) {
  Stream stream(threads);
  const Stream::Ticket ticket = stream.submit(std::make_shared<Graph>(Graph{{std::move(kernel)}}));
  expect(stream.wait(ticket, std::chrono::minutes(5)), "the kernel never finished");
}

void expect(bool holds, const std::string& what) {
  if (!holds) throw std::runtime_error(what);
}

void expect_same_bits(const Floats& actual, const Floats& expected, const std::string& what) {
  expect(actual.cells.size() == expected.cells.size() &&
             std::memcmp(actual[0], expected[0], actual.cells.size() * sizeof(float)) == 0,
         what + ": the bits differ");
}

void expect_close(const Floats& actual, const Table<double>& expected, double tolerance, const std::string& what) {
  for (size_t i = 0; i < expected.cells.size(); ++i) {
    const double error = std::abs(actual.cells[i] - expected.cells[i]) / std::max(1.0, std::abs(expected.cells[i]));
    if (error <= tolerance) continue;
    expect(false, what + ": element " + std::to_string(i) + " is off by " + std::to_string(error / tolerance) +
                      " times the tolerance");
  }
}

void expect_row_invariant(const std::function<Floats(Floats, int)>& compute, const Floats& inputs, const Floats& whole,
                          const std::string& what) {
  for (int threads : kThreadCounts) {
    for (int rows : {1, 2, 3, 4, 5, 6, 7, 13, 101}) {
      const std::vector<int32_t> picks = random_indices(rows, inputs.rows);
      expect_same_bits(compute(inputs.pick(picks), threads), whole.pick(picks),
                       what + ", " + std::to_string(rows) + " rows on " + std::to_string(threads) + " threads");
    }
  }
}

}  // namespace surefoot::check
