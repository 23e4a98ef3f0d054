// Where a step's tokens lie in their prompts' images, for the decoders that treat those differently from text.
#pragma once

#include "ops/input_batch.h"

namespace surefoot {

enum SpanColumn { kSpanStart, kSpanEnd, kSpanWidth, kSpanRopeStart, kSpanColumns };

struct ImageSpans {
  Column<int32_t> counts;
  Matrix<int32_t> spans;  // [requests][images * kSpanColumns]
};

struct MropeArgs {
  RaggedBatch step;
  ImageSpans images;
  Matrix<float> rope_table;
  Column<int32_t> axes;
  Matrix<float> out;
  Column<int32_t> rows;
};

struct ImageLastKeysArgs {
  RaggedBatch step;
  ImageSpans images;
  Column<int32_t> out;
};

}  // namespace surefoot
