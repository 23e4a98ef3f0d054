#include "ops/norm.h"

#include "ops/common/rowwise.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

void add_to_residual(const FusedAddNormArgs& args, int row) {
  if (!args.hidden.data) return;
  const int width = args.out.columns;
  float* residual = args.residual[row];
  for (int i = 0; i < width; i += kLanes) {
    store(residual + i, load(residual + i, width - i) + load(args.hidden[row] + i, width - i), width - i);
  }
}

void fused_add_rms_norm_row(const FusedAddNormArgs& args, int row) {
  add_to_residual(args, row);
  rms_norm(args.residual[row], args.weight, args.out.columns, args.epsilon, args.out[row]);
}

void fused_add_layer_norm_row(const FusedAddNormArgs& args, int row) {
  add_to_residual(args, row);
  const int width = args.out.columns;
  const float* values = args.residual[row];
  float* out = args.out[row];
  Vec sums = splat(0);
  for (int i = 0; i < width; i += kLanes) sums = sums + load(values + i, width - i);
  const Vec mean = splat(sum_lanes(sums) / static_cast<float>(width));
  for (int i = 0; i < width; i += kLanes) store(out + i, load(values + i, width - i) - mean, width - i);
  rms_norm(out, args.weight, width, args.epsilon, out);
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, load(out + i, width - i) + load(args.bias + i, width - i), width - i);
  }
}

void head_rms_norm_row(const HeadRmsNormArgs& args, int row) {
  for (float* head = args.heads[row]; head < args.heads[row] + args.heads.columns; head += args.head_dim) {
    rms_norm(head, args.weight, args.head_dim, args.epsilon, head);
  }
}

}  // namespace

KernelPtr make_fused_add_rms_norm(const FusedAddNormArgs& args) {
  return rowwise<fused_add_rms_norm_row>(args, args.out.columns);
}

KernelPtr make_fused_add_layer_norm(const FusedAddNormArgs& args) {
  return rowwise<fused_add_layer_norm_row>(args, args.out.columns);
}

KernelPtr make_head_rms_norm(const HeadRmsNormArgs& args) {
  return rowwise<head_rms_norm_row>(args, args.heads.columns);
}

}  // namespace surefoot::SUREFOOT_ISA
