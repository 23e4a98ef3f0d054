
#include "bindings/operands.h"

namespace surefoot {
namespace {

// Python says it in three fields.
WeightFormat weight_format(Operands& op, const Operand& weight, const Tensor& data) {
  const bool bytes = data.dtype == Dtype::kUInt8;
  if (const Operand scaled = weight.attr("scaled"); !scaled.is_none()) {
    const int bits = scaled.attr("bits").as_int(), group = scaled.attr("group").as_int();
    const bool known = bits == 8 ? group == 32 || group == 64 || group == 128 : bits == 4 && group == 32;
    op.require(known && bytes, "weight", "must be FP8 or MXFP4, in bytes");
    if (bits == 4) return WeightFormat::kMxfp4;
    return group == 32   ? WeightFormat::kFp8Group32
           : group == 64 ? WeightFormat::kFp8Group64
                         : WeightFormat::kFp8Group128;
  }
  if (const Operand bits = weight.attr("bits"); !bits.is_none()) {
    op.require((bits.as_int() == 8 || bits.as_int() == 4) && bytes, "weight",
               "must be quantized to 8 or 4 bits, in bytes");
    return bits.as_int() == 8 ? WeightFormat::kInt8 : WeightFormat::kInt4;
  }
  const Dtype dtype = op.float_dtype("weight", data);
  if (dtype == Dtype::kFloat32) return WeightFormat::kFloat32;
  return dtype == Dtype::kFloat16 ? WeightFormat::kFloat16 : WeightFormat::kBFloat16;
}

}  // namespace

PackedWeight packed_weight(Operands& op, const Operand& weight, bool stacked) {
  const int outputs = weight.attr("outputs").as_int(), inputs = weight.attr("inputs").as_int();
  op.require(outputs > 0 && inputs > 0, "weight", "must not be empty");
  const Tensor data = op.tensor("weight", weight.attr("data"));
  PackedWeight view = {data.data, weight_format(op, weight, data), outputs, inputs};
  view.bfloat16_activations = view.is_block_scaled() && weight.attr("input_dtype").as_text() == "torch.bfloat16";
  const Dtype dtype = view.traits().dtype;
  const int line = kLineBytes / (dtype == Dtype::kUInt8 ? 1 : dtype == Dtype::kFloat32 ? 4 : 2), lines = view.lines();
  const int64_t panels = view.panels(), panel_size = int64_t{lines} * line;
  if (stacked) {
    op.check_shape("weight", data, {kAny, panels, lines, line});
    op.check_strides("weight", data, {panels * panel_size, panel_size, line, 1});
    view.matrices = data.size(0);
  } else {
    op.check_shape("weight", data, {panels, lines, line});
    op.check_strides("weight", data, {panel_size, line, 1});
  }
  return view;
}

PackArgs bind_pack(Operands& op) {
  const auto [source, stack, matrix] = op.arguments<3>();
  const PackedWeight weight = packed_weight(op, stack, /*stacked=*/true);
  op.require(!weight.is_block_scaled(), "weight", "must be packed as words if it is FP8 or MXFP4");
  const Tensor tensor = op.tensor("matrix", source);
  op.check_shape("matrix", tensor, {weight.outputs, weight.inputs});
  op.check_strides("matrix", tensor, {weight.inputs, 1});
  const Dtype dtype = op.float_dtype("matrix", tensor);
  op.require(weight.is_quantized() || dtype == weight.traits().dtype, "matrix", "must have the dtype of the weight");
  return {tensor.data, dtype, weight, checked("the matrix", matrix.as_int(), weight.matrices)};
}

LinearArgs bind_linear(Operands& op) {
  const auto [input, weight, bias, out, live] = op.arguments<5>();
  LinearArgs args;
  args.weight = packed_weight(op, weight);
  args.input = op.matrix<float>("input", input, kAny, args.weight.inputs);
  args.bias = bias.is_none() ? nullptr : op.vector("bias", bias, args.weight.outputs);
  args.out = op.matrix<float>("out", out, args.input.rows, args.weight.outputs);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

GroupedGemmArgs bind_grouped_gemm(Operands& op) {
  const auto [input, stack, chosen, out, live] = op.arguments<5>();
  GroupedGemmArgs args;
  args.weight = packed_weight(op, stack, /*stacked=*/true);
  args.chosen = op.matrix<int32_t>("chosen", chosen);
  args.input = op.slices("input", input, args.chosen.rows, args.chosen.columns, args.weight.inputs);
  args.out = op.slices("out", out, args.chosen.rows, args.chosen.columns, args.weight.outputs);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

}  // namespace surefoot
