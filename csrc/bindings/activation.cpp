// The ops that go row by row.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;

FusedAddNormArgs norm_args(Operands& op, handle hidden, handle residual, handle weight, float epsilon, handle out,
                           handle live) {
  FusedAddNormArgs args;
  args.residual = op.activations("residual", residual);
  const int rows = args.residual.rows, width = args.residual.columns;
  if (!hidden.is_none()) args.hidden = op.matrix<float>("hidden", hidden, rows, width);
  args.weight = op.vector("weight", weight, width);
  args.epsilon = epsilon;
  args.out = op.matrix<float>("out", out, rows, width);
  args.live = op.live_rows(live, args.out.rows);
  return args;
}

Graph fused_add_rms_norm(const KernelSet& kernels, handle hidden, handle residual, handle weight, float epsilon,
                         handle out, handle live) {
  Operands op("add_norm");
  return op.finish(kernels.fused_add_rms_norm(norm_args(op, hidden, residual, weight, epsilon, out, live)));
}

Graph fused_add_layer_norm(const KernelSet& kernels, handle hidden, handle residual, handle weight, handle bias,
                           float epsilon, handle out, handle live) {
  Operands op("add_layer_norm");
  FusedAddNormArgs args = norm_args(op, hidden, residual, weight, epsilon, out, live);
  args.bias = op.vector("bias", bias, args.out.columns);
  return op.finish(kernels.fused_add_rms_norm(args));
}

Graph head_rms_norm(const KernelSet& kernels, handle heads, handle weight, float epsilon, handle live) {
  Operands op("head_norm");
  HeadRmsNormArgs args;
  args.heads = op.activations("heads", heads);
  args.head_dim = op.column<float>("weight", weight).size;
  op.require(args.head_dim > 0 && args.heads.columns % args.head_dim == 0, "heads", "must hold whole heads");
  args.weight = op.vector("weight", weight, args.head_dim);
  args.epsilon = epsilon;
  args.live = op.live_rows(live, args.heads.rows);
  return op.finish(kernels.head_rms_norm(args));
}

Graph add(const KernelSet& kernels, handle first, handle second, float scale, handle out, handle live) {
  Operands op("add");
  AddArgs args;
  args.out = op.activations("out", out);
  if (!first.is_none()) args.first = op.matrix<float>("first", first, args.out.rows, args.out.columns);
  args.second = op.matrix<float>("second", second, args.out.rows, args.out.columns);
  args.scale = scale;
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.add(args));
}

Graph silu_and_mul(const KernelSet& kernels, handle gate_up, handle bounds, handle out, handle live) {
  Operands op("gated_silu");
  SiluAndMulArgs args;
  args.out = op.activations("out", out);
  args.gate_up = op.matrix<float>("gate_up", gate_up, args.out.rows, 2 * args.out.columns);
  if (!bounds.is_none()) {
    args.bounds = {nb::cast<bool>(bounds.attr("soft")) ? Bounds::kSoft : Bounds::kClamp,
                   nb::cast<float>(bounds.attr("gate")), nb::cast<float>(bounds.attr("up"))};
  }
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.silu_and_mul(args));
}

Graph gate(const KernelSet& kernels, handle values, handle gates, bool silu, handle live) {
  Operands op("gate");
  GateArgs args;
  args.values = op.activations("values", values);
  args.gates = op.matrix<float>("gates", gates, args.values.rows);
  op.require(args.gates.columns == 1 || args.gates.columns == args.values.columns, "gates",
             "must have one column, or one for each value");
  args.kind = silu ? GateArgs::kSilu : GateArgs::kSigmoid;
  args.live = op.live_rows(live, args.values.rows);
  return op.finish(kernels.gate(args));
}

Graph gelu(const KernelSet& kernels, handle values, handle live) {
  Operands op("gelu");
  const Matrix<float> rows = op.activations("values", values);
  return op.finish(kernels.gate({rows, rows, GateArgs::kNormal, op.live_rows(live, rows.rows)}));
}

Graph gather(const KernelSet& kernels, handle source, handle indices, handle out, handle live) {
  Operands op("gather");
  GatherArgs args;
  args.source = op.activations("source", source);
  args.indices = op.column<int32_t>("indices", indices);
  args.out = op.matrix<float>("out", out, args.indices.size, args.source.columns);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.gather(args));
}

}  // namespace

void bind_rowwise_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("add_norm", fused_add_rms_norm, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("add_layer_norm", fused_add_layer_norm)
      .def("head_norm", head_rms_norm)
      .def("add", add, nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg())
      .def("gated_silu", silu_and_mul, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("gate", gate)
      .def("gelu", gelu)
      .def("gather", gather);
}

}  // namespace surefoot
