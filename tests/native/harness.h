// What the checks share. Each buffer is a heap block of exactly its size, so that a sanitizer sees any overrun.
#pragma once

#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "dispatch.h"

namespace surefoot::check {

constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16};
constexpr int kThreadCounts[] = {1, 2, 5};
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

template <class T>
struct Table {
  int rows;
  int columns;
  std::vector<T> cells;

  Table(int rows, int columns, T value = {}) : rows(rows), columns(columns), cells(rows * columns, value) {}

  Matrix<T> view() { return {cells.data(), rows, columns, columns}; }
  Slices<T> slices(int count) { return {cells.data(), rows, count, columns / count, columns, columns / count}; }
  LiveRows all_live() const { return {&rows, rows}; }
  T* operator[](int row) { return cells.data() + row * columns; }
  const T* operator[](int row) const { return cells.data() + row * columns; }

  Table pick(const std::vector<int32_t>& indices) const {
    Table picked(static_cast<int>(indices.size()), columns);
    for (int row = 0; row < picked.rows; ++row) std::copy_n((*this)[indices[row]], columns, picked[row]);
    return picked;
  }
};

using Floats = Table<float>;

template <class T>
Column<T> column(std::vector<T>& values) {
  return {values.data(), static_cast<int>(values.size())};
}

// Numbers stored in a dtype.
class Elements {
 public:
  Elements(Dtype dtype, size_t count, float value);

  void set(size_t index, float value);
  float get(size_t index) const;
  void* data() { return bytes_.data(); }

 private:
  Dtype dtype_;
  std::vector<std::byte> bytes_;
};

float rounded(float value, Dtype dtype);
std::string describe(Dtype dtype, std::initializer_list<int> sizes);
std::vector<int32_t> consecutive(int first, int count);
double sigmoid(double value);
// Rotates adjacent pairs, or else the two halves.
void rotate(float* head, const float* angles, int half, bool pairs);

// Seeded, and the same with every standard library.
int random_below(int limit);
std::vector<int32_t> random_indices(int count, int limit);
std::vector<int32_t> random_permutation(int count);
// Uniform from -scale to scale, and exact in `dtype`.
Floats random_floats(int rows, int columns, float scale = 1, Dtype dtype = Dtype::kFloat32);

// On a new stream, whose scratch is then no larger than this kernel asks for.
void run(KernelPtr kernel, int threads);

// These throw, naming `what`.
void expect(bool holds, const std::string& what);
void expect_same_bits(const Floats& actual, const Floats& expected, const std::string& what);
void expect_close(const Floats& actual, const Table<double>& expected, double tolerance, const std::string& what);
// `compute(rows, threads)` must give each row of `inputs` the bits that it has in `whole`, in batches of many sizes.
void expect_row_invariant(const std::function<Floats(Floats, int)>& compute, const Floats& inputs, const Floats& whole,
                          const std::string& what);

void check_linear(const KernelSet& kernels);
void check_embed(const KernelSet& kernels);
void check_add_norm(const KernelSet& kernels);
void check_gated_silu(const KernelSet& kernels);
void check_gather(const KernelSet& kernels);
void check_rope_cache(const KernelSet& kernels);
void check_attention(const KernelSet& kernels);
void check_sample(const KernelSet& kernels);
void check_head_norm(const KernelSet& kernels);
void check_block_conv(const KernelSet& kernels);
void check_soft_cap(const KernelSet& kernels);
void check_gate(const KernelSet& kernels);
void check_route(const KernelSet& kernels);
void check_grouped_linear(const KernelSet& kernels);
void check_mix(const KernelSet& kernels);
void check_rope_latent(const KernelSet& kernels);
void check_latent_attention(const KernelSet& kernels);
void check_causal_conv(const KernelSet& kernels);
void check_delta_rule(const KernelSet& kernels);
void check_weigh_streams(const KernelSet& kernels);
void check_hyper_connection(const KernelSet& kernels);
void check_summarize(const KernelSet& kernels);
void check_sparse_attention(const KernelSet& kernels);

}  // namespace surefoot::check
