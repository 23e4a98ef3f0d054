// Turns a matrix as a checkpoint has it into the panels of a PackedWeight.
#pragma once

#include "kernels/quantize.h"
#include "runtime/kernel.h"

namespace surefoot::SUREFOOT_ISA {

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
    const int inputs = args_.weight.inputs;
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      const Source* first = static_cast<const Source*>(args_.source) + ptrdiff_t{panel} * kPanelWidth * inputs;
      const Rows rows = {first, std::min(kPanelWidth, args_.weight.outputs - panel * kPanelWidth), inputs, inputs};
      char* lines = args_.weight.panel(panel, args_.matrix);
      if (args_.weight.bits == 8) {
        quantize<8>(rows, lines);
      } else if (args_.weight.bits == 4) {
        quantize<4>(rows, lines);
      } else {
        transpose(rows, reinterpret_cast<Source*>(lines));
      }
    }
  }

 private:
  using Rows = Matrix<const Source>;
  static constexpr int kFewestTaskWeights = 1 << 16;
  static constexpr int kTasksPerThread = 4;

  static void transpose(const Rows& rows, Source* lines) {
    constexpr int kTogether = std::is_same_v<Source, BFloat16> ? 2 : 1;
    const int whole = rows.columns / kTogether * kTogether;
    for (int first = 0; first < whole; first += kStripInputs) {
      const int end = std::min(whole, first + kStripInputs);
      for (int lane = 0; lane < rows.rows; ++lane) {
        for (int input = first; input < end; input += kTogether) {
          std::memcpy(lines + input * kPanelWidth + lane * kTogether, rows[lane] + input, kTogether * sizeof(Source));
        }
      }
    }
    if (whole == rows.columns) return;
    for (int lane = 0; lane < rows.rows; ++lane) lines[whole * kPanelWidth + lane * kTogether] = rows[lane][whole];
  }

  template <int Bits>
  static void quantize(const Rows& rows, char* strip) {
    for (int first = 0; first < rows.columns; first += kStripInputs, strip += strip_lines(Bits) * kLineBytes) {
      alignas(kLineBytes) float weights[kStripInputs][kPanelWidth] = {};
      const int count = std::min(kStripInputs, rows.columns - first);
      for (int lane = 0; lane < rows.rows; ++lane) {
        const Source* row = rows[lane] + first;
        for (int i = 0; i < count; ++i) weights[i][lane] = widen(row[i]);
      }
      quantize_strip<Bits>(weights[0], strip);
    }
  }

  const PackArgs args_;
  const int panels_;
  int tasks_ = 0;
};

inline KernelPtr make_pack(const PackArgs& args) {
  return with_element_type(args.source_dtype,
                           [&]<class Source>(Source) -> KernelPtr { return std::make_unique<Pack<Source>>(args); });
}

}  // namespace surefoot::SUREFOOT_ISA
