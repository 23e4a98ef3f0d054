
#include "bindings/operands.h"

namespace surefoot {

PackedWeight packed_weight(Operands& op, const Operand& weight, bool stacked) {
  const int outputs = weight.attr("outputs").as_int(), inputs = weight.attr("inputs").as_int();
  op.require(outputs > 0 && inputs > 0, "weight", "must not be empty");
  const Tensor data = op.tensor("weight", weight.attr("data"));
  PackedWeight view = {data.data, Dtype::kFloat32, outputs, inputs};
  if (const Operand scaled = weight.attr("scaled"); !scaled.is_none()) {
    view.bits = scaled.attr("bits").as_int();
    const int group = view.scaled_group = scaled.attr("group").as_int();
    const bool known = view.bits == 8 ? group == 32 || group == 64 || group == 128 : view.bits == 4 && group == 32;
    op.require(known && data.dtype == Dtype::kUInt8, "weight", "must be FP8 or MXFP4, in bytes");
    if (weight.attr("input_dtype").as_text() == "torch.bfloat16") view.dtype = Dtype::kBFloat16;
  } else if (weight.attr("bits").is_none()) {
    view.dtype = op.float_dtype("weight", data);
  } else {
    view.bits = weight.attr("bits").as_int();
    op.require((view.bits == 8 || view.bits == 4) && data.dtype == Dtype::kUInt8, "weight",
               "must be quantized to 8 or 4 bits, in bytes");
  }
  const int line = kLineBytes / (data.dtype == Dtype::kUInt8     ? 1
                                 : data.dtype == Dtype::kFloat32 ? 4
                                                                 : 2),
            lines = view.lines();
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
  op.require(!weight.scaled_group, "weight", "must be packed as words if it is FP8 or MXFP4");
  const Tensor tensor = op.tensor("matrix", source);
  op.check_shape("matrix", tensor, {weight.outputs, weight.inputs});
  op.check_strides("matrix", tensor, {weight.inputs, 1});
  const Dtype dtype = op.float_dtype("matrix", tensor);
  op.require(weight.bits || dtype == weight.dtype, "matrix", "must have the dtype of the weight");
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
