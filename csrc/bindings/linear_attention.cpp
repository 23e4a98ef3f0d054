// The ops of layers that keep a state for each request.
#include "bindings/operands.h"

namespace surefoot {
namespace {

using nb::handle;
constexpr int kAny = Operands::kAny;

class MarkState final : public Kernel {
 public:
  explicit MarkState(const MarkStateArgs& args) : args_(args) {}

  void run(int, Scratch&) const override {
    for (int entry = 0; entry < args_.step.request_rows.size; ++entry) {
      const auto [row, tokens, position] = args_.step.at(entry, args_.num_tokens.size);
      if (tokens.size() == 0) continue;
      const int held = args_.marks.held[row] = args_.marks.settled[row];
      args_.marks.settled[row] = std::max(held, std::min(position + tokens.size(), args_.num_tokens[row] - args_.lag));
    }
  }

 private:
  const MarkStateArgs args_;
};

StateMarks state_marks(Operands& op, handle marks) {
  const auto held = op.column<int32_t>("held", marks.attr("held"));
  return {held, op.column<int32_t>("settled", marks.attr("settled"), held.size)};
}

Graph mark_state(const KernelSet&, handle requests, handle step, handle marks, int lag) {
  Operands op("mark_state");
  MarkStateArgs args;
  args.step = op.ragged_batch(step, kAny);
  args.marks = state_marks(op, marks);
  args.num_tokens = op.column<int32_t>("num_tokens", requests.attr("num_tokens"), args.marks.held.size);
  args.lag = lag;
  return op.finish(std::make_unique<MarkState>(args));
}

Graph causal_conv1d(const KernelSet& kernels, handle inputs, handle taps, bool silu, handle state, handle step,
                    handle out) {
  Operands op("causal_conv");
  CausalConv1dArgs args;
  args.inputs = op.activations("inputs", inputs);
  args.taps = op.matrix<float>("taps", taps, kAny, args.inputs.columns);
  args.silu = silu;
  args.state = op.slices("state", state.attr("slots"), kAny, 1);
  op.require(args.taps.rows > 1 && args.ring() >= args.taps.rows - 1, "state", "must hold the inputs of every tap");
  args.step = op.ragged_batch(step, args.inputs.rows);
  args.out = op.matrix<float>("out", out, args.inputs.rows, args.inputs.columns);
  op.require(args.out.data != args.inputs.data, "out", "must not be the input");
  return op.finish(kernels.causal_conv1d(args));
}

Graph gated_delta_rule(const KernelSet& kernels, handle qkv, handle gates, int key_dim, handle state, handle step,
                       handle out) {
  Operands op("delta_rule");
  GatedDeltaRuleArgs args;
  args.qkv = op.activations("qkv", qkv);
  const int rows = args.qkv.rows;
  args.beta_logits = op.matrix<float>("beta_logits", gates.attr("beta_logits"), rows);
  args.decay_logits = op.matrix<float>("decay_logits", gates.attr("decay_logits"), rows);
  args.out = op.matrix<float>("out", out, rows);
  args.key_dim = key_dim;
  const int heads = args.heads(), keys = args.qkv.columns - args.out.columns;
  op.require(heads > 0 && args.out.columns > 0 && args.out.columns % heads == 0, "out", "must hold whole heads");
  op.require(key_dim > 0 && keys > 0 && keys % (2 * key_dim) == 0 && heads % args.key_heads() == 0, "qkv",
             "must hold whole heads of queries and keys, each for as many heads of values");
  op.require(args.decay_logits.columns == heads || args.decay_logits.columns == heads * key_dim, "decay_logits",
             "must have a column for each head or for each channel of its key");
  args.decay_rates = op.vector("decay_rates", gates.attr("decay_rates"), heads);
  args.decay_bias = op.vector("decay_bias", gates.attr("decay_bias"), args.decay_logits.columns);
  if (!gates.attr("decay_bound").is_none()) args.decay_bound = nb::cast<float>(gates.attr("decay_bound"));
  args.state = op.slices("state", state.attr("slots"), kAny, heads);
  args.marks = state_marks(op, state.attr("marks"));
  op.require(args.state.columns >= key_dim * args.value_dim() && args.state.rows >= args.marks.held.size, "state",
             "must hold a matrix for each head of each request");
  args.step = op.ragged_batch(step, rows);
  return op.finish(kernels.gated_delta_rule(args));
}

}  // namespace

void bind_state_ops(nb::class_<KernelSet>& kernels) {
  kernels.def("mark_state", mark_state).def("causal_conv", causal_conv1d).def("delta_rule", gated_delta_rule);
}

}  // namespace surefoot
