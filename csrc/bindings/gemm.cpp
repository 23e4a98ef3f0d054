// The ops that pack and read weights.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

Graph pack(const KernelSet& kernels, handle source, handle stack, int matrix) {
  Operands op("pack");
  return op.finish(kernels.pack(op.packing(source, stack, matrix)));
}

Graph embed(const KernelSet& kernels, handle token_ids, handle table, handle out, handle live) {
  Operands op("embed");
  EmbedArgs args;
  args.token_ids = op.column<int32_t>("token_ids", token_ids);
  args.table = op.weight(table);
  op.require(!args.table.scaled_group, "table", "must not be FP8 or MXFP4");
  args.out = op.matrix<float>("out", out, args.token_ids.size, args.table.inputs);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.embed(args));
}

Graph linear(const KernelSet& kernels, handle input, handle weight, handle bias, handle out, handle live) {
  Operands op("linear");
  LinearArgs args;
  args.weight = op.weight(weight);
  args.input = op.matrix<float>("input", input, kAny, args.weight.inputs);
  args.bias = bias.is_none() ? nullptr : op.vector("bias", bias, args.weight.outputs);
  args.out = op.matrix<float>("out", out, args.input.rows, args.weight.outputs);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.linear(args));
}

Graph grouped_gemm(const KernelSet& kernels, handle input, handle stack, handle chosen, handle out, handle live) {
  Operands op("grouped_linear");
  GroupedGemmArgs args;
  args.stack = op.stack(stack);
  args.chosen = op.matrix<int32_t>("chosen", chosen);
  args.input = op.slices("input", input, args.chosen.rows, args.chosen.columns, args.stack.inputs);
  args.out = op.slices("out", out, args.chosen.rows, args.chosen.columns, args.stack.outputs);
  op.require(args.out.data != args.input.data, "out", "must not be the input");
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.grouped_gemm(args));
}

}  // namespace

void bind_matmul_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("pack", pack)
      .def("embed", embed)
      .def("linear", linear, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("grouped_linear", grouped_gemm);
}

}  // namespace surefoot
