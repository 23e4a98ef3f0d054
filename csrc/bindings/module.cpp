// The Python module: the ops, graphs, the stream, and the commands that are not kernels of a model.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings/operands.h"

namespace nb = nanobind;

namespace surefoot {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

class Copy final : public Kernel {
 public:
  Copy(Bytes source, Bytes destination) : source_(std::move(source)), destination_(std::move(destination)) {
    op = "copy";
    if (source_.size() != destination_.size()) throw std::invalid_argument("copy: the sizes must be equal");
  }

  int plan(int) override { return source_.size() > 0; }
  void run(int, Scratch&) const override { std::memmove(destination_.data(), source_.data(), source_.size()); }

 private:
  const Bytes source_;
  const Bytes destination_;
};

// Python that runs in the stream's order: a break, or an eager step.
class Callback final : public Kernel {
 public:
  explicit Callback(nb::callable function) : function_(std::move(function)) { op = "callback"; }

  ~Callback() override {
    nb::gil_scoped_acquire gil;
    function_.reset();
  }

  void run(int, Scratch&) const override {
    nb::gil_scoped_acquire gil;
    try {
      function_();
    } catch (const nb::python_error& error) {
      throw std::runtime_error(error.what());
    }
  }

 private:
  nb::object function_;
};

// An Operand lasts only while its op is being bound, and so is freed with the GIL held.
Operand operand_of(nb::handle object) {
  if (object.is_none()) return {};
  return {{object.inc_ref().ptr(), [](PyObject* held) { Py_DECREF(held); }}};
}

nb::handle object_of(const Operand& operand) {
  return operand.is_none() ? Py_None : static_cast<PyObject*>(operand.object.get());
}

Dtype dtype_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return dtype == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Float, 32)) return Dtype::kFloat32;
  if (is(Code::Bfloat, 16)) return Dtype::kBFloat16;
  if (is(Code::Float, 16)) return Dtype::kFloat16;
  if (is(Code::Int, 32)) return Dtype::kInt32;
  return is(Code::UInt, 8) ? Dtype::kUInt8 : Dtype::kOther;
}

}  // namespace

Operand Operand::attr(const char* name) const { return operand_of(nb::getattr(object_of(*this), name)); }
int Operand::as_int() const { return nb::cast<int>(object_of(*this)); }
float Operand::as_float() const { return nb::cast<float>(object_of(*this)); }
bool Operand::as_bool() const { return nb::cast<bool>(object_of(*this)); }
std::string Operand::as_text() const { return nb::str(object_of(*this)).c_str(); }

std::optional<Tensor> Operand::as_tensor() const {
  // Several times faster than Tensor.__dlpack__, and not mistaken by the capture guard for a host read.
  static const nb::handle to_dlpack =
      nb::object(nb::module_::import_("torch.utils.dlpack").attr("to_dlpack")).release();
  const auto array = std::make_shared<nb::ndarray<nb::device::cpu>>();
  if (!nb::try_cast(to_dlpack(object_of(*this)), *array)) return std::nullopt;
  return Tensor{array->data(),
                dtype_of(array->dtype()),
                {array->shape_ptr(), array->ndim()},
                {array->stride_ptr(), array->ndim()},
                array};
}

}  // namespace surefoot

NB_MODULE(_native, module) {
  using namespace surefoot;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  // Tensors that Python never frees at exit would be reported as leaks.
  nb::set_leak_warnings(false);

  nb::class_<Graph>(module, "Graph")
      .def("__len__", [](const Graph& graph) { return graph.kernels.size(); })
      .def("name_kernels", [](Graph& graph, const char* op) {
        for (const auto& kernel : graph.kernels) kernel->op = op;
      });
  module.def("join", [](const std::vector<const Graph*>& parts) {
    Graph whole;
    for (const Graph* part : parts)
      whole.kernels.insert(whole.kernels.end(), part->kernels.begin(), part->kernels.end());
    return whole;
  });
  module.def(
      "copy", [](Bytes source, Bytes destination) { return Graph{{std::make_shared<Copy>(source, destination)}}; },
      nb::arg().noconvert(), nb::arg().noconvert());
  module.def("callback", [](nb::callable function) { return Graph{{std::make_shared<Callback>(function)}}; });

  nb::class_<KernelSet> kernels(module, "KernelSet");
  kernels.def_ro("name", &KernelSet::name);
  for (const Op& op : all_ops()) {
    kernels.def(op.name, [&op](const KernelSet& set, nb::args objects) {
      std::vector<Operand> arguments;
      arguments.reserve(objects.size());
      for (const nb::handle object : objects) arguments.push_back(operand_of(object));
      return op.record(set, arguments);
    });
  }
  module.def("supported_kernel_sets", supported_kernel_sets, nb::rv_policy::reference);

  nb::class_<OpTime>(module, "OpTime")
      .def_ro("calls", &OpTime::calls)
      .def_ro("phases", &OpTime::phases)
      .def_ro("seconds", &OpTime::seconds)
      .def_ro("task_seconds", &OpTime::task_seconds);

  nb::class_<Pool::TaskCounts>(module, "TaskCounts")
      .def_ro("own", &Pool::TaskCounts::own)
      .def_ro("taken", &Pool::TaskCounts::taken);

  nb::class_<Stream>(module, "Stream")
      .def(nb::init<int>())
      .def("submit", [](Stream& stream, std::shared_ptr<Graph> graph) { return stream.submit(std::move(graph)); })
      .def("finished", &Stream::finished)
      .def(
          "wait",
          [](Stream& stream, Stream::Ticket ticket, int milliseconds) {
            return stream.wait(ticket, std::chrono::milliseconds(milliseconds));
          },
          WithoutGil())
      .def("cancel", &Stream::cancel)
      .def("clear_failure", &Stream::clear_failure)
      .def("close", &Stream::close, WithoutGil())
      .def("confine", &Stream::confine)
      .def("task_counts", &Stream::task_counts)
      .def("on_own_thread", &Stream::on_own_thread)
      .def(
          "run_nested",
          [](Stream& stream, const Graph& graph) {
            if (!stream.on_own_thread()) throw std::logic_error("only a callback may run a graph in place");
            stream.run_nested(graph);
          },
          WithoutGil())
      .def("busy_seconds", &Stream::busy_seconds)
      .def("start_profile", [](Stream& stream) { stream.profiler().start(); })
      .def("stop_profile", [](Stream& stream) { return stream.profiler().stop(); });
}
