// Turns a matrix as a checkpoint has it into the panels of a PackedWeight.

#include "gemm/formats.h"
#include "gemm/gguf.h"
#include "ops/gemm.h"
#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

template <class Format, class Source>
class Pack final : public Kernel {
 public:
  explicit Pack(const PackArgs& args) : args_(args), panels_(ceil_div(args.weight.outputs, kPanelWidth)) {}

  // A thread packs the panels that it will multiply, which puts them on its NUMA node. Its run of memory is long, as
  // threads that first touch the same huge page wait for each other.
  int plan(int threads) override {
    const int64_t weights = int64_t{args_.weight.outputs} * args_.weight.inputs;
    tasks_ = static_cast<int>(std::clamp<int64_t>(weights / kFewestTaskWeights, 1, threads));
    return tasks_;
  }

  void run(int task, Scratch&) const override {
    const Range panels = share(panels_, tasks_, task);
    const FormatTraits& traits = args_.weight.traits;
    const int packed_bytes = kPackInputs / traits.strip_inputs * traits.strip_lines() * kLineBytes;
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      char* line = args_.weight.panel(panel, args_.matrix);
      for (int first = 0; first < args_.weight.inputs; first += kPackInputs) {
        const int count = std::min(kPackInputs, args_.weight.inputs - first);
        SourceRows<Source> source;
        read_source(panel, first, count, source);
        Format::pack_weights(source, count, line);
        line += packed_bytes;
      }
    }
  }

 private:
  static constexpr int kFewestTaskWeights = 1 << 16;

  // Pads with zeros.
  void read_source(int panel, int first, int count, SourceRows<Source>& source) const {
    const int rows = std::min(kPanelWidth, args_.weight.outputs - panel * kPanelWidth);
    if (rows < kPanelWidth || count < kPackInputs) std::memset(source, 0, sizeof source);
    for (int row = 0; row < rows; ++row) {
      const Source* start =
          static_cast<const Source*>(args_.source) + ptrdiff_t{panel * kPanelWidth + row} * args_.weight.inputs + first;
      // The processor follows too few streams to find these by itself.
      const uintptr_t below = reinterpret_cast<uintptr_t>(start) + sizeof(Source) * kPanelWidth * args_.weight.inputs;
      for (size_t byte = 0; byte < sizeof source[row]; byte += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(below + byte));
      }
      if (count == kPackInputs) {  // A copy of a constant size is inlined.
        std::memcpy(source[row], start, sizeof source[row]);
      } else {
        std::memcpy(source[row], start, count * sizeof(Source));
      }
    }
  }

  const PackArgs args_;
  const int panels_;
  int tasks_ = 0;
};

}  // namespace

KernelPtr make_pack(const PackArgs& args) {
  if (args.gguf_type != GgufType::kNone) return make_gguf_pack(args);
  return with_format(args.weight.format, [&]<class Format>(Format) {
    return with_element_type(args.source_dtype, [&]<class Source>(Source) -> KernelPtr {
      if constexpr (requires(const SourceRows<Source>& source) { Format::pack_weights(source, 0, nullptr); }) {
        return std::make_unique<Pack<Format, Source>>(args);
      }
      throw std::logic_error("this format is not packed from that dtype");
    });
  });
}

}  // namespace surefoot::SUREFOOT_ISA
