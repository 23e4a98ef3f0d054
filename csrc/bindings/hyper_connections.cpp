// The ops of a residual that is several streams.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;

Slices<float> hyper_residuals(Operands& op, handle tensor) {
  const Slices<float> residuals = op.slices("streams", tensor);
  op.require(residuals.count <= kMostResiduals, "streams", "must be at most 8");
  return residuals;
}

Graph weigh_residuals(const KernelSet& kernels, handle residuals, handle probe, float epsilon, handle weights,
                      handle live) {
  Operands op("weigh_streams");
  WeighResidualsArgs args;
  args.residuals = op.slices("streams", residuals);
  args.probe = op.vector("probe", probe, args.residuals.columns);
  args.epsilon = epsilon;
  args.weights = op.matrix<float>("weights", weights, args.residuals.rows, args.residuals.count);
  args.live = op.live_rows(live, args.residuals.rows);
  return op.finish(kernels.weigh_residuals(args));
}

Graph hyper_gates(const KernelSet& kernels, handle residuals, handle gates, handle logits, handle live) {
  Operands op("hyper_gates");
  HyperGatesArgs args;
  args.residuals = hyper_residuals(op, residuals);
  args.logits = op.matrix<float>("logits", logits, args.residuals.rows);
  const int count = args.residuals.count, width = args.logits.columns;
  op.require(width == count || width == count * (2 + count), "logits", "must have the reads alone, or all the weights");
  args.scales = op.vector("scales", gates.attr("scales"), width);
  args.biases = op.vector("biases", gates.attr("biases"), width);
  args.norm_epsilon = nb::cast<float>(gates.attr("norm_epsilon"));
  args.epsilon = nb::cast<float>(gates.attr("epsilon"));
  args.rounds = nb::cast<int>(gates.attr("rounds"));
  args.live = op.live_rows(live, args.residuals.rows);
  return op.finish(kernels.hyper_gates(args));
}

Graph hyper_write(const KernelSet& kernels, handle hidden, handle weights, handle residuals, handle live) {
  Operands op("hyper_write");
  HyperWriteArgs args;
  args.residuals = hyper_residuals(op, residuals);
  const int rows = args.residuals.rows, count = args.residuals.count;
  args.hidden = op.matrix<float>("hidden", hidden, rows, args.residuals.columns);
  args.weights = op.matrix<float>("weights", weights, rows, count * (2 + count));
  args.live = op.live_rows(live, rows);
  return op.finish(kernels.hyper_write(args));
}

}  // namespace

void bind_stream_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("weigh_streams", weigh_residuals).def("hyper_gates", hyper_gates).def("hyper_write", hyper_write);
}

}  // namespace surefoot
