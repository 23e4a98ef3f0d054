// The groups of tensors in backends/ops/requests.py, as views.
#pragma once

#include "bindings/operands.h"

namespace surefoot {

// Reads the tensor attributes of a Python object into views.
struct Fields {
  Operands& op;
  nb::handle owner;

  template <class T>
  void read(Column<T>& view, const char* name, int size) const {
    view = op.column<T>(name, owner.attr(name), size);
  }

  template <class T>
  void read(Matrix<T>& view, const char* name, int rows, int columns = Operands::kAny) const {
    view = op.matrix<T>(name, owner.attr(name), rows, columns);
  }
};

RequestTable request_table(Operands& op, nb::handle requests);
InputBatch input_batch(Operands& op, nb::handle layout, const RequestTable& table);

}  // namespace surefoot
