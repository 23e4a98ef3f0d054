// The ops of LoRA adapters.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

class TokenRequests final : public Kernel {
 public:
  TokenRequests(const RaggedBatch& step, Column<int32_t> out) : step_(step), out_(out) {}

  void run(int, Scratch&) const override {
    for (int entry = 0; entry < step_.request_rows.size; ++entry) {
      const Sequence sequence = step_.at(entry, INT32_MAX);
      for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token) out_[token] = sequence.row;
    }
  }

 private:
  const RaggedBatch step_;
  const Column<int32_t> out_;
};

Graph token_requests(const KernelSet&, handle step, handle out) {
  Operands op("token_requests");
  const auto requests = op.column<int32_t>("out", out);
  return op.finish(std::make_unique<TokenRequests>(op.ragged_batch(step, requests.size), requests));
}

Graph lora(const KernelSet& kernels, handle input, handle stack, handle rows, handle chosen, handle out, handle live) {
  Operands op("adapt");
  LoraArgs args;
  args.out = op.slices("out", out);
  args.ranks = op.matrix<int32_t>("ranks", stack.attr("ranks"));
  const int matrices = args.ranks.rows * args.ranks.columns;
  if (!input.is_none()) args.input = op.slices("input", input, args.out.rows, args.out.count);
  const int inputs = input.is_none() ? kAny : round_up(args.input.columns, kPanelWidth);
  args.down = op.factor("down", stack.attr("down"), matrices, kAny, inputs);
  args.up = op.factor("up", stack.attr("up"), matrices, args.down.lines, round_up(args.out.columns, kPanelWidth));
  op.require(args.up.dtype == args.down.dtype, "up", "must have the dtype of down");
  args.requests = op.column<int32_t>("requests", rows.attr("requests"), args.out.rows);
  args.slots = op.column<int32_t>("slots", rows.attr("slots"));
  if (!chosen.is_none()) args.chosen = op.matrix<int32_t>("chosen", chosen, args.out.rows, args.out.count);
  args.live = op.live_rows(live, args.out.rows);
  return op.finish(kernels.lora(args));
}

}  // namespace

void bind_adapter_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("token_requests", token_requests)
      .def("adapt", lora, nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace surefoot
