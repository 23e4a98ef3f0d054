#include "bindings/operands.h"

namespace surefoot {
namespace {

FormatTraits integer_traits(Operands& op, const char* name, const FormatTraits& codes, const Operand& format) {
  const auto scales = op.choice("scales", format.attr("scales"), ScaleLayout::kKScalesAndMins);
  const std::string dtype = format.attr("scale_dtype").as_text();
  const bool wide = dtype == "torch.float32", half = dtype == "torch.float16";
  op.require(half || dtype == "torch.bfloat16" || (wide && scales != ScaleLayout::kScaleAndZero), name,
             "must have scales of a dtype that their layout can hold");
  op.require(codes.group_inputs == 32 || scales == ScaleLayout::kKScales, name, "must have K scales for groups of 16");
  return codes.with_scales(scales, wide ? Dtype::kFloat32 : half ? Dtype::kFloat16 : Dtype::kBFloat16);
}

}  // namespace

PackedWeight packed_weight(Operands& op, const char* name, const Operand& weight, bool stacked) {
  const int outputs = weight.attr("outputs").as_int(), inputs = weight.attr("inputs").as_int();
  op.require(outputs > 0 && inputs > 0, name, "must not be empty");
  const Operand format = weight.attr("format");
  const int id = format.attr("id").as_int();
  op.require(0 <= id && id < std::ssize(kFormatTraits), name, "must have a format that the kernels know");
  const Tensor data = op.tensor(name, weight.attr("data"));
  PackedWeight view = {data.data, static_cast<WeightFormat>(id), outputs, inputs};
  view.bfloat16_activations = view.is_block_scaled() && format.attr("activation_dtype").as_text() == "torch.bfloat16";
  if (view.traits.dot == Dot::kInteger) view.traits = integer_traits(op, name, view.traits, format);
  const Dtype dtype = view.traits.dtype;
  op.require(data.dtype == dtype, name, "must have the dtype of its format");
  const int line = kLineBytes / (dtype == Dtype::kUInt8 ? 1 : dtype == Dtype::kFloat32 ? 4 : 2), lines = view.lines();
  const int64_t panels = view.panels(), panel_size = int64_t{lines} * line;
  if (stacked) {
    op.check_shape(name, data, {kAny, panels, lines, line});
    op.check_strides(name, data, {panels * panel_size, panel_size, line, 1});
    view.matrices = data.size(0);
  } else {
    op.check_shape(name, data, {panels, lines, line});
    op.check_strides(name, data, {panel_size, line, 1});
  }
  return view;
}

PackArgs bind_pack(Operands& op) {
  const auto [source, stack, matrix, gguf_type] = op.arguments<4>(/*optional=*/1);
  const PackedWeight weight = packed_weight(op, "stack", stack, /*stacked=*/true);
  const Tensor tensor = op.tensor("matrix", source);
  const int index = checked("the matrix", matrix.as_int(), weight.matrices);
  if (!gguf_type.is_none()) {
    op.require(tensor.dtype == Dtype::kUInt8 && gguf_type.as_int() > 0, "matrix", "must be bytes of a type of GGUF");
    op.check_shape("matrix", tensor, {weight.outputs, kAny});
    op.check_strides("matrix", tensor, {tensor.size(1), 1});
    return {tensor.data, tensor.dtype, weight, index, static_cast<GgufType>(gguf_type.as_int()), tensor.size(1)};
  }
  const bool rounds = (weight.format == WeightFormat::kInt8 || weight.format == WeightFormat::kInt4) &&
                      weight.traits.scales == ScaleLayout::kScales && weight.traits.scale_dtype == Dtype::kBFloat16;
  op.require(rounds || !weight.is_quantized(), "stack", "must be packed as words if nothing is rounded to its format");
  op.check_shape("matrix", tensor, {weight.outputs, weight.inputs});
  op.check_strides("matrix", tensor, {weight.inputs, 1});
  const Dtype dtype = op.float_dtype("matrix", tensor);
  op.require(weight.is_quantized() || dtype == weight.traits.dtype, "matrix", "must have the dtype of the weight");
  return {tensor.data, dtype, weight, index};
}

LinearArgs bind_linear(Operands& op) {
  const auto [input, weight, bias, out, live] = op.arguments<5>();
  LinearArgs args;
  args.weight = packed_weight(op, "weight", weight);
  args.input = op.matrix<float>("inputs", input, kAny, args.weight.inputs);
  args.bias = bias.is_none() ? nullptr : op.vector("bias", bias, args.weight.outputs);
  args.out = op.matrix<float>("out", out, args.input.rows, args.weight.outputs);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

GroupedGemmArgs bind_grouped_gemm(Operands& op) {
  const auto [input, stack, chosen, out, live, bias] = op.arguments<6>(/*optional=*/1);
  GroupedGemmArgs args;
  args.weight = packed_weight(op, "stack", stack, /*stacked=*/true);
  args.chosen = op.matrix<int32_t>("chosen", chosen);
  args.input = op.slices("inputs", input, args.chosen.rows, args.chosen.columns, args.weight.inputs);
  args.out = op.slices("out", out, args.chosen.rows, args.chosen.columns, args.weight.outputs);
  if (!bias.is_none()) {
    const Matrix<float> rows = op.matrix<float>("bias", bias, args.weight.matrices, args.weight.outputs);
    op.require(rows.rows == 1 || rows.stride == rows.columns, "bias", "must be contiguous");
    args.bias = rows.data;
  }
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

}  // namespace surefoot
