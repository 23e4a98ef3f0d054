#include "bindings/operands.h"

namespace surefoot {
namespace {

ImageSpans image_spans(Operands& op, const Operand& images) {
  const auto counts = op.column<int32_t>("counts", images.attr("counts"));
  return {counts, op.matrix<int32_t>("spans", images.attr("spans"), counts.size)};
}

}  // namespace

MropeArgs bind_mrope(Operands& op) {
  const auto [step, images, rope_table, axes, out, rows] = op.arguments<6>();
  MropeArgs args;
  args.images = image_spans(op, images);
  args.axes = op.column<int32_t>("axes", axes);
  args.rope_table = op.matrix<float>("rope_table", rope_table, kAny, 2 * args.axes.size);
  args.out = op.matrix<float>("out", out, kAny, args.rope_table.columns);
  args.rows = op.column<int32_t>("rows", rows, args.out.rows);
  args.step = ragged_batch(op, step, args.out.rows);
  return args;
}

ImageLastKeysArgs bind_image_last_keys(Operands& op) {
  const auto [step, images, out] = op.arguments<3>();
  ImageLastKeysArgs args;
  args.images = image_spans(op, images);
  args.out = op.column<int32_t>("out", out);
  args.step = ragged_batch(op, step, args.out.size);
  return args;
}

}  // namespace surefoot
