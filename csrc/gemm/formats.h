// The class of each WeightFormat.
#pragma once

#include "gemm/formats/block_scaled.h"
#include "gemm/formats/float.h"
#include "gemm/formats/integer.h"

namespace surefoot::SUREFOOT_ISA {

// Calls `function` with a value of the class.
template <class Function>
auto with_format(WeightFormat format, Function function) {
  switch (format) {
    case WeightFormat::kFloat32:
      return function(FloatFormat<float>{});
    case WeightFormat::kFloat16:
      return function(FloatFormat<Float16>{});
    case WeightFormat::kBFloat16:
      return function(FloatFormat<BFloat16>{});
    case WeightFormat::kInt8:
      return function(IntegerFormat<Codes8>{});
    case WeightFormat::kInt4:
      return function(IntegerFormat<Codes4<32>>{});
    case WeightFormat::kInt4Group16:
      return function(IntegerFormat<Codes4<16>>{});
    case WeightFormat::kInt4Table:
      return function(IntegerFormat<TableCodes>{});
    case WeightFormat::kInt5:
      return function(IntegerFormat<Codes5>{});
    case WeightFormat::kInt6Group16:
      return function(IntegerFormat<Codes6>{});
    case WeightFormat::kFp8Group32:
    case WeightFormat::kFp8Group64:
    case WeightFormat::kFp8Group128:
      return function(BlockScaledFormat<8>{});
    case WeightFormat::kMxfp4:
      return function(BlockScaledFormat<4>{});
  }
  throw std::logic_error("the weight has no format");
}

// Writes the weights of one output as floats.
inline void read_row(const PackedWeight& weight, int output, float* row) {
  with_format(weight.format, [&]<class Format>(Format) {
    if constexpr (requires { &Format::read; }) {
      Format::read(weight, weight.panel(output / kPanelWidth), output % kPanelWidth, row);
    } else {
      throw std::logic_error("only the GEMMs read this format");
    }
  });
}

}  // namespace surefoot::SUREFOOT_ISA
