// The ops of a residual that is several streams.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;

Slices<float> hyper_streams(Operands& op, handle tensor) {
  const Slices<float> streams = op.slices("streams", tensor);
  op.require(streams.count <= kMostHyperStreams, "streams", "must be at most 8");
  return streams;
}

Graph weigh_streams(const KernelSet& kernels, handle streams, handle probe, float epsilon, handle weights,
                    handle live) {
  Operands op("weigh_streams");
  WeighStreamsArgs args;
  args.streams = op.slices("streams", streams);
  args.probe = op.vector("probe", probe, args.streams.columns);
  args.epsilon = epsilon;
  args.weights = op.matrix<float>("weights", weights, args.streams.rows, args.streams.count);
  args.live = op.live_rows(live, args.streams.rows);
  return op.finish(kernels.weigh_streams(args));
}

Graph hyper_gates(const KernelSet& kernels, handle streams, handle gates, handle logits, handle live) {
  Operands op("hyper_gates");
  HyperGatesArgs args;
  args.streams = hyper_streams(op, streams);
  args.logits = op.matrix<float>("logits", logits, args.streams.rows);
  const int count = args.streams.count, width = args.logits.columns;
  op.require(width == count || width == count * (2 + count), "logits", "must have the reads alone, or all the weights");
  args.scales = op.vector("scales", gates.attr("scales"), width);
  args.biases = op.vector("biases", gates.attr("biases"), width);
  args.norm_epsilon = nb::cast<float>(gates.attr("norm_epsilon"));
  args.epsilon = nb::cast<float>(gates.attr("epsilon"));
  args.rounds = nb::cast<int>(gates.attr("rounds"));
  args.live = op.live_rows(live, args.streams.rows);
  return op.finish(kernels.hyper_gates(args));
}

Graph hyper_write(const KernelSet& kernels, handle hidden, handle weights, handle streams, handle live) {
  Operands op("hyper_write");
  HyperWriteArgs args;
  args.streams = hyper_streams(op, streams);
  const int rows = args.streams.rows, count = args.streams.count;
  args.hidden = op.matrix<float>("hidden", hidden, rows, args.streams.columns);
  args.weights = op.matrix<float>("weights", weights, rows, count * (2 + count));
  args.live = op.live_rows(live, rows);
  return op.finish(kernels.hyper_write(args));
}

}  // namespace

void bind_stream_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("weigh_streams", weigh_streams).def("hyper_gates", hyper_gates).def("hyper_write", hyper_write);
}

}  // namespace surefoot
