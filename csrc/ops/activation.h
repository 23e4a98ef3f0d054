// Activations, and the other ops that go element by element.
#pragma once

#include "runtime/views.h"

namespace surefoot {

enum class ActFn { kSilu, kSitu, kGeluTanh, kSwigluOai };

struct Activation {
  ActFn function;
  float gate_bound;  // Both are infinite if there are none.
  float up_bound;
  float alpha;
};

struct ActAndMulArgs {
  Matrix<float> gate_up;
  Activation activation;
  Matrix<float> out;
  LiveRows live;
  int parts = 1;  // Of a row. Each has its gates and then its other inputs.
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
  bool tanh = false;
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
