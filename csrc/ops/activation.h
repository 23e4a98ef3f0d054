// Activations, and the other ops that go element by element.
#pragma once

#include "runtime/views.h"

namespace surefoot {

struct Bounds {
  enum Kind { kNone, kClamp, kSoft } kind = kNone;
  float gate = 0;
  float up = 0;
};

struct SiluAndMulArgs {
  Matrix<float> gate_up;
  Bounds bounds;
  Matrix<float> out;
  LiveRows live;
};

struct GateArgs {
  Matrix<float> values;
  Matrix<float> gates;  // As wide as the values, or one column.
  bool silu;            // Or else the sigmoid.
  LiveRows live;
};

struct GeluArgs {
  Matrix<float> values;
  LiveRows live;
};

struct SoftCapArgs {
  Matrix<float> logits;
  float multiplier;
  float cap;  // 0 for none.
  LiveRows live;
};

struct AddArgs {
  Matrix<float> first;  // May be empty.
  Matrix<float> second;
  float scale;
  Matrix<float> out;
  LiveRows live;
};

}  // namespace surefoot
