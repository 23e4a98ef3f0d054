// The Python module: graphs, the stream, and the commands that are not kernels of a model.
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "bindings/operands.h"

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

}  // namespace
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
  bind_matmul_ops(kernels);
  bind_rowwise_ops(kernels);
  bind_attention_ops(kernels);
  bind_expert_ops(kernels);
  bind_latent_ops(kernels);
  bind_state_ops(kernels);
  bind_stream_ops(kernels);
  bind_summary_ops(kernels);
  bind_adapter_ops(kernels);
  bind_request_ops(kernels);
  bind_block_ops(kernels);
  bind_audio_ops(kernels);
  module.def("supported_kernel_sets", supported_kernel_sets, nb::rv_policy::reference);

  nb::class_<OpTime>(module, "OpTime")
      .def_ro("calls", &OpTime::calls)
      .def_ro("seconds", &OpTime::seconds)
      .def_ro("task_seconds", &OpTime::task_seconds);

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
