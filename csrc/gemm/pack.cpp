// Turns a matrix as a checkpoint has it into the panels of a PackedWeight.

#include "gemm/quantize.h"
#include "ops/gemm.h"
#include "runtime/kernel.h"
#include "simd/transpose.h"

namespace surefoot::SUREFOOT_ISA {
namespace {

template <class Source>
class Pack final : public Kernel {
 public:
  explicit Pack(const PackArgs& args) : args_(args), panels_(ceil_div(args.weight.outputs, kPanelWidth)) {}

  // Each task has a long run of memory to itself, as threads that first touch the same huge page wait for each other.
  int plan(int threads) override {
    const int64_t weights = int64_t{args_.weight.outputs} * args_.weight.inputs;
    tasks_ = static_cast<int>(std::clamp<int64_t>(weights / kFewestTaskWeights, 1, threads * kTasksPerThread));
    return tasks_;
  }

  void run(int task, Scratch&) const override {
    const Range panels = share(panels_, tasks_, task);
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      char* line = args_.weight.panel(panel, args_.matrix);
      for (int first = 0; first < args_.weight.inputs; first += kStripInputs) {
        const int count = std::min(kStripInputs, args_.weight.inputs - first);
        Strip strip;
        read_strip(panel, first, count, strip);
        line += kLineBytes * (args_.weight.bits ? write_quantized(strip, line) : write_floats(strip, count, line));
      }
    }
  }

 private:
  using Strip = Source[kPanelWidth][kStripInputs];
  static constexpr int kLineInputs = sizeof(float) / sizeof(Source);
  static constexpr int kFewestTaskWeights = 1 << 16;
  static constexpr int kTasksPerThread = 4;

  // Pads with zeros.
  void read_strip(int panel, int first, int count, Strip& strip) const {
    const int rows = std::min(kPanelWidth, args_.weight.outputs - panel * kPanelWidth);
    if (rows < kPanelWidth || count < kStripInputs) std::memset(strip, 0, sizeof strip);
    for (int row = 0; row < rows; ++row) {
      const Source* start =
          static_cast<const Source*>(args_.source) + ptrdiff_t{panel * kPanelWidth + row} * args_.weight.inputs + first;
      // The processor follows too few streams to find these by itself.
      const uintptr_t below = reinterpret_cast<uintptr_t>(start) + sizeof(Source) * kPanelWidth * args_.weight.inputs;
      for (size_t byte = 0; byte < sizeof strip[row]; byte += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(below + byte));
      }
      if (count == kStripInputs) {  // A copy of a constant size is inlined.
        std::memcpy(strip[row], start, sizeof strip[row]);
      } else {
        std::memcpy(strip[row], start, count * sizeof(Source));
      }
    }
  }

  // Both return how many lines they wrote.
  static int write_floats(const Strip& strip, int count, char* line) {
    alignas(kLineBytes) Source lanes[kStripInputs / kLineInputs][kPanelWidth][kLineInputs];
    for (int first = 0; first < kStripInputs; first += kLanes * kLineInputs) {
      transpose(
          [&](int row, int lane) -> Register {
            return *reinterpret_cast<const UnalignedRegister*>(strip[row] + first + lane * kLineInputs);
          },
          lanes[first / kLineInputs]);
    }
    const int lines = ceil_div(count, kLineInputs);
    for (int i = 0; i < lines; ++i, line += kLineBytes) {
      if constexpr (std::is_same_v<Source, Float16>) {
        for (int lane = 0; lane < kPanelWidth; ++lane) {
          reinterpret_cast<Source*>(line)[lane].bits = lanes[i][lane][0].bits;
          reinterpret_cast<Source*>(line)[kPanelWidth + lane].bits = lanes[i][lane][1].bits;
        }
      } else {
        std::memcpy(line, lanes[i], kLineBytes);
      }
    }
    return lines;
  }

  int write_quantized(const Strip& strip, char* line) const {
    alignas(kLineBytes) float weights[kStripInputs][kPanelWidth];
    for (int first = 0; first < kStripInputs; first += kLanes) {
      transpose([&](int row, int lane) { return load(strip[row] + first).parts[lane / kRegisterLanes]; },
                weights[first]);
    }
    (args_.weight.bits == 8 ? quantize_strip<8> : quantize_strip<4>)(weights[0], line);
    return strip_lines(args_.weight.bits);
  }

  const PackArgs args_;
  const int panels_;
  int tasks_ = 0;
};

}  // namespace

KernelPtr make_pack(const PackArgs& args) {
  return with_element_type(args.source_dtype,
                           [&]<class Source>(Source) -> KernelPtr { return std::make_unique<Pack<Source>>(args); });
}

}  // namespace surefoot::SUREFOOT_ISA
