#include "ops/image_positions.h"

#include <array>

#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

// Calls `visit(token, its sequence, span)` with the last image that starts at or before the token, or null.
template <class Visit>
void for_each_token(const RaggedBatch& step, const ImageSpans& images, Visit visit) {
  for (int entry = 0, entries = step.live_entries(); entry < entries; ++entry) {
    const Sequence sequence = step.at(entry, images.counts.size);
    if (sequence.tokens.size() == 0) continue;
    const int room = images.spans.columns / kSpanColumns;
    const int count = checked("the number of images", images.counts[sequence.row], room + 1);
    const int32_t* spans = images.spans[sequence.row];
    int passed = 0;
    for (int token = sequence.tokens.begin; token < sequence.tokens.end; ++token) {
      while (passed < count && spans[passed * kSpanColumns + kSpanStart] <= step.positions[token]) ++passed;
      visit(token, sequence, passed ? spans + (passed - 1) * kSpanColumns : nullptr);
    }
  }
}

// Time, height and width.
std::array<int64_t, 3> rope_positions(int64_t position, const int32_t* span) {
  if (!span) return {position, position, position};
  const int64_t start = span[kSpanStart], end = span[kSpanEnd], first = span[kSpanRopeStart];
  const int64_t width = std::max(1, span[kSpanWidth]);
  if (position < end) return {first, first + (position - start) / width, first + (position - start) % width};
  const int64_t text = first + std::max(width, (end - start) / width) + position - end;
  return {text, text, text};
}

void mrope(const MropeArgs& args) {
  const int half = args.axes.size;
  for_each_token(args.step, args.images, [&](int token, const Sequence&, const int32_t* span) {
    const auto positions = rope_positions(args.step.positions[token], span);
    const float* angles[3];
    for (int axis = 0; axis < 3; ++axis) {
      angles[axis] = args.rope_table[checked("the position", positions[axis], args.rope_table.rows)];
    }
    float* out = args.out[token];
    for (int i = 0; i < half; ++i) {
      const float* own = angles[checked("the axis", args.axes[i], 3)];
      out[i] = own[i];
      out[half + i] = own[half + i];
    }
    args.rows[token] = token;
  });
}

void image_last_keys(const ImageLastKeysArgs& args) {
  for_each_token(args.step, args.images, [&](int token, const Sequence& sequence, const int32_t* span) {
    const int position = args.step.positions[token], last = args.step.positions[sequence.tokens.end - 1];
    args.out[token] = span && position < span[kSpanEnd] ? std::min(span[kSpanEnd] - 1, last) : position;
  });
}

}  // namespace

KernelPtr make_mrope(const MropeArgs& args) { return single_task<mrope>(args); }

KernelPtr make_image_last_keys(const ImageLastKeysArgs& args) { return single_task<image_last_keys>(args); }

}  // namespace surefoot::SUREFOOT_ISA
