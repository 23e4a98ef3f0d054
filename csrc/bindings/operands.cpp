#include "bindings/operands.h"

#include <climits>

namespace surefoot {
namespace {

std::string describe(const std::vector<int64_t>& sizes) {
  std::string text;
  for (int64_t size : sizes) {
    text += (text.empty() ? "" : ", ") + (size == Operands::kAny ? "any" : std::to_string(size));
  }
  return "[" + text + "]";
}

}  // namespace

void Operands::require(bool holds, const char* name, const char* requirement) const {
  if (!holds) throw std::invalid_argument(std::string(op_) + ": " + name + " " + requirement);
}

Operands::Array Operands::take(const char* name, nb::handle tensor) {
  // Several times faster than Tensor.__dlpack__, and not mistaken by the capture guard for a host read.
  static const nb::handle to_dlpack =
      nb::object(nb::module_::import_("torch.utils.dlpack").attr("to_dlpack")).release();
  Array array;
  require(nb::try_cast(to_dlpack(tensor), array), name, "must be a tensor on the CPU");
  for (size_t i = 0; i < array.ndim(); ++i) require(array.shape(i) <= INT_MAX, name, "is too large");
  return arrays_.emplace_back(std::move(array));
}

Operands::Array Operands::take(const char* name, nb::handle tensor, nb::dlpack::dtype dtype, Sizes shape) {
  Array array = take(name, tensor);
  require(array.dtype() == dtype, name, dtype == nb::dtype<float>() ? "must be float32" : "must be int32");
  check_shape(name, array, shape);
  return array;
}

void Operands::check_shape(const char* name, const Array& array, Sizes shape) const {
  const int64_t* actual = array.shape_ptr();
  const auto fits = [](int64_t wanted, int64_t size) { return wanted == kAny || wanted == size; };
  if (std::equal(shape.begin(), shape.end(), actual, actual + array.ndim(), fits)) return;
  require(false, name,
          ("must have shape " + describe(shape) + ", not " + describe({actual, actual + array.ndim()})).c_str());
}

void Operands::check_strides(const char* name, const Array& array, Sizes strides) const {
  for (size_t i = 0; i < strides.size(); ++i) {
    if (array.shape(i) <= 1 || array.stride(i) == strides.begin()[i]) continue;
    require(false, name, ("must have strides " + describe(strides)).c_str());
  }
}

Dtype Operands::float_dtype(const char* name, const Array& array) const {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return array.dtype() == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Bfloat, 16)) return Dtype::kBFloat16;
  if (is(Code::Float, 16)) return Dtype::kFloat16;
  require(is(Code::Float, 32), name, "must be float32, bfloat16 or float16");
  return Dtype::kFloat32;
}

Matrix<float> Operands::activations(const char* name, nb::handle tensor) {
  const Matrix<float> view = matrix<float>(name, tensor);
  require(view.columns > 0, name, "must have columns");
  return view;
}

Slices<float> Operands::slices(const char* name, nb::handle tensor, int rows, int count, int columns) {
  const Array array = take(name, tensor, nb::dtype<float>(), {rows, count, columns});
  require(array.shape(1) > 0 && array.shape(2) > 0, name, "must have columns");
  require(array.shape(2) == 1 || array.stride(2) == 1, name, "must have contiguous rows");
  const auto size = [&](int axis) { return static_cast<int>(array.shape(axis)); };
  return {static_cast<float*>(array.data()), size(0), size(1), size(2), array.stride(0), array.stride(1)};
}

const float* Operands::vector(const char* name, nb::handle tensor, int size) {
  const Array array = take(name, tensor, nb::dtype<float>(), {size});
  check_strides(name, array, {1});
  return static_cast<const float*>(array.data());
}

LiveRows Operands::live_rows(nb::handle tensor, int capacity) {
  return {column<int32_t>("live", tensor, 1).data, capacity};
}

PackedWeight Operands::weight(nb::handle weight) { return packed(weight, false); }

PackedWeight Operands::stack(nb::handle weights) { return packed(weights, true); }

PackedWeight Operands::packed(nb::handle weight, bool stacked) {
  const int outputs = nb::cast<int>(weight.attr("outputs")), inputs = nb::cast<int>(weight.attr("inputs"));
  require(outputs > 0 && inputs > 0, "weight", "must not be empty");
  const Array data = take("weight", weight.attr("data"));
  PackedWeight view = {data.data(), Dtype::kFloat32, outputs, inputs};
  if (const nb::object scaled = weight.attr("scaled"); !scaled.is_none()) {
    view.bits = nb::cast<int>(scaled.attr("bits"));
    const int group = view.scaled_group = nb::cast<int>(scaled.attr("group"));
    const bool known = view.bits == 8 ? group == 32 || group == 64 || group == 128 : view.bits == 4 && group == 32;
    require(known && data.dtype() == nb::dtype<uint8_t>(), "weight", "must be FP8 or MXFP4, in bytes");
    if (weight.attr("input_dtype").is(nb::module_::import_("torch").attr("bfloat16"))) view.dtype = Dtype::kBFloat16;
  } else if (weight.attr("bits").is_none()) {
    view.dtype = float_dtype("weight", data);
  } else {
    view.bits = nb::cast<int>(weight.attr("bits"));
    require((view.bits == 8 || view.bits == 4) && data.dtype() == nb::dtype<uint8_t>(), "weight",
            "must be quantized to 8 or 4 bits, in bytes");
  }
  const int line = kLineBytes / static_cast<int>(data.itemsize()), lines = view.lines();
  const int64_t panels = view.panels(), panel_size = int64_t{lines} * line;
  if (stacked) {
    check_shape("weight", data, {kAny, panels, lines, line});
    check_strides("weight", data, {panels * panel_size, panel_size, line, 1});
    view.matrices = static_cast<int>(data.shape(0));
  } else {
    check_shape("weight", data, {panels, lines, line});
    check_strides("weight", data, {panel_size, line, 1});
  }
  return view;
}

PackArgs Operands::packing(nb::handle source, nb::handle weights, int matrix) {
  const PackedWeight weight = stack(weights);
  require(!weight.scaled_group, "weight", "must be packed as words if it is FP8 or MXFP4");
  const Array array = take("matrix", source);
  check_shape("matrix", array, {weight.outputs, weight.inputs});
  check_strides("matrix", array, {weight.inputs, 1});
  const Dtype dtype = float_dtype("matrix", array);
  require(weight.bits || dtype == weight.dtype, "matrix", "must have the dtype of the weight");
  return {array.data(), dtype, weight, checked("the matrix", matrix, weight.matrices)};
}

LatentCache Operands::latent_cache(nb::handle cache) {
  const Array entries = take("keys", cache.attr("keys"));
  check_shape("keys", entries, {kAny, kAny, 1, kAny});
  const auto size = [&](int axis) { return static_cast<int>(entries.shape(axis)); };
  require(entries.size() > 0 && size(1) % kPanelWidth == 0, "keys", "must have blocks of a multiple of 16 tokens");
  const LatentCache view = {entries.data(), float_dtype("keys", entries), size(0), size(1), size(3)};
  check_strides("keys", entries, {int64_t{view.block_size} * view.stride(), view.stride(), 0, 1});
  return view;
}

KVCache Operands::cache(nb::handle cache) {
  const Array keys = take("keys", cache.attr("keys")), values = take("values", cache.attr("values"));
  check_shape("keys", keys, {kAny, kAny, kAny, kAny});
  const int64_t blocks = keys.shape(0), block_size = keys.shape(1), heads = keys.shape(2), dim = keys.shape(3);
  require(keys.size() > 0 && block_size % kPanelWidth == 0, "keys", "must have blocks of a multiple of 16 tokens");
  require(values.dtype() == keys.dtype(), "values", "must have the dtype of the keys");
  check_shape("values", values, {blocks, block_size, heads, dim});
  const KVCache view = {keys.data(),
                        values.data(),
                        float_dtype("keys", keys),
                        static_cast<int>(blocks),
                        static_cast<int>(block_size),
                        static_cast<int>(heads),
                        static_cast<int>(dim)};
  const int64_t width = view.value_width();
  check_strides("keys", keys, {heads * dim * block_size, 1, dim * block_size, block_size});
  check_strides("values", values, {heads * block_size * width, width, block_size * width, 1});
  return view;
}

RaggedBatch Operands::ragged_batch(nb::handle step, int tokens) {
  const auto request_rows = column<int32_t>("request_rows", step.attr("request_rows"));
  return {request_rows, column<int32_t>("query_starts", step.attr("query_starts"), request_rows.size + 1),
          column<int32_t>("positions", step.attr("positions"), tokens)};
}

LoraWeights Operands::factor(const char* name, nb::handle tensor, int matrices, int lines, int width) {
  const Array array = take(name, tensor);
  check_shape(name, array, {matrices, lines, width});
  const auto size = [&](int axis) { return static_cast<int>(array.shape(axis)); };
  check_strides(name, array, {int64_t{size(1)} * size(2), size(2), 1});
  return {array.data(), float_dtype(name, array), size(0), size(1), size(2)};
}

Graph Operands::finish(KernelPtr kernel) {
  struct Owner {
    KernelPtr kernel;
    std::vector<Array> arrays;
  };
  const auto owner = std::make_shared<Owner>(Owner{std::move(kernel), std::move(arrays_)});
  return {{std::shared_ptr<Kernel>(owner, owner->kernel.get())}};
}

}  // namespace surefoot
