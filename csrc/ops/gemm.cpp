#include "ops/gemm.h"

#include <numeric>

#include "gemm/formats.h"
#include "gemm/gemm.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

template <class Format>
class Linear final : public Gemm<Format> {
 public:
  explicit Linear(const LinearArgs& args) : Gemm<Format>(args.weight, args.bias), args_(args) {}

 private:
  void list_rows() override {
    const int live = args_.live.read();
    this->rows_.resize(live);
    for (int row = 0; row < live; ++row) this->rows_[row] = {args_.input[row], args_.out[row]};
    this->add_blocks(0, {0, live});
  }

  const LinearArgs args_;
};

template <class Format>
class GroupedGemm final : public Gemm<Format> {
 public:
  explicit GroupedGemm(const GroupedGemmArgs& args) : Gemm<Format>(args.weight, args.bias), args_(args) {}

 private:
  // A counting sort by matrix, so that each is read once, and only if some row chose it.
  void list_rows() override {
    const int live = args_.live.read(), choices = args_.chosen.columns, matrices = args_.weight.matrices;
    starts_.assign(matrices + 1, 0);
    for (int row = 0; row < live; ++row) {
      for (const int matrix : std::span(args_.chosen[row], choices)) {
        ++starts_[1 + checked("the chosen matrix", matrix, matrices)];
      }
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int matrix = 0; matrix < matrices; ++matrix) this->add_blocks(matrix, {starts_[matrix], starts_[matrix + 1]});
    this->rows_.resize(live * choices);
    for (int row = 0; row < live; ++row) {
      for (int i = 0; i < choices; ++i) {
        this->rows_[starts_[args_.chosen[row][i]]++] = {args_.input.at(row, i), args_.out.at(row, i)};
      }
    }
  }

  const GroupedGemmArgs args_;
  std::vector<int> starts_;
};

// Whether this instruction set is compiled with micro-kernels on that dot product. dispatch.cpp asks for no others.
constexpr bool serves([[maybe_unused]] Dot dot) {
#if defined(SUREFOOT_BF16_DOT)
  return dot == Dot::kBFloat16;
#elif defined(SUREFOOT_QUAD_DOT)
  return dot == Dot::kInteger;
#elif defined(SUREFOOT_INTEGERS)
  return true;
#else
  return dot != Dot::kInteger;
#endif
}

template <template <class> class Op, class Args>
KernelPtr make_gemm(const Args& args) {
  return with_format(args.weight.format, [&]<class Format>(Format) -> KernelPtr {
    if constexpr (serves(Format::kDot)) return std::make_unique<Op<Format>>(args);
    throw std::logic_error("this instruction set has no micro-kernel for the format");
  });
}

}  // namespace

KernelPtr make_linear(const LinearArgs& args) { return make_gemm<Linear>(args); }

KernelPtr make_grouped_gemm(const GroupedGemmArgs& args) { return make_gemm<GroupedGemm>(args); }

}  // namespace surefoot::SUREFOOT_ISA
