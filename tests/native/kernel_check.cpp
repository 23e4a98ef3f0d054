// Replays the calls that record.py wrote, on every instruction set and with several numbers of threads, and requires
// the recorded bits. It needs no Python, so it runs under sanitizers and emulators.
//
// usage: kernel_check RECORDING [INSTRUCTION_SET]
//
// With an instruction set it replays the calls once, on that set, and the recording need not have every op.
#include <cstdio>
#include <fstream>
#include <map>

#include "bindings/operands.h"

namespace surefoot {
namespace {

using Bytes = std::vector<char>;

// What an Operand stands for.
struct Recorded {
  std::string text;
  Tensor tensor = {};
  std::vector<int64_t> shape, strides;
  std::map<std::string, Operand> attributes;
};

const Recorded& recorded(const Operand& operand) {
  if (operand.is_none()) throw std::invalid_argument("an operand is None");
  return *static_cast<const Recorded*>(operand.object.get());
}

struct Call {
  std::string op;
  std::string description;
  // Each is a heap block of exactly its size, so that a sanitizer sees any overrun.
  std::vector<Bytes> storages;
  std::vector<Operand> arguments;
  // The blob that each storage holds: before the call, and after it.
  std::vector<int> before, after;
};

// record.py describes the format.
class Recording {
 public:
  explicit Recording(const char* path) : file_(path, std::ios::binary) {}

  const Bytes& blob(int index) const { return blobs_.at(index); }

  std::optional<Call> next_call() {
    std::string word;
    while ((word = read<std::string>()) == "blob") {
      Bytes& bytes = blobs_.emplace_back(read<size_t>());
      file_.ignore().read(bytes.data(), static_cast<std::streamsize>(bytes.size()));
    }
    if (word == "end") return std::nullopt;
    Call call;
    call.op = read<std::string>();
    call.description = read<std::string>();
    call.before = read_list<int>();
    for (const int index : call.before) call.storages.push_back(blob(index));
    for (int left = read<int>(); left > 0; --left) call.arguments.push_back(read_operand(call));
    call.after = read_list<int>();
    return call;
  }

 private:
  template <class T>
  T read() {
    T value;
    if (!(file_ >> value)) throw std::runtime_error("the recording is missing or cut short");
    return value;
  }

  template <class T>
  std::vector<T> read_list() {
    std::vector<T> values(read<size_t>());
    for (T& value : values) value = read<T>();
    return values;
  }

  Operand read_operand(Call& call) {
    static const std::map<std::string, Dtype> kDtypes = {{"torch.float32", Dtype::kFloat32},
                                                         {"torch.bfloat16", Dtype::kBFloat16},
                                                         {"torch.float16", Dtype::kFloat16},
                                                         {"torch.int32", Dtype::kInt32},
                                                         {"torch.uint8", Dtype::kUInt8}};
    const std::string kind = read<std::string>();
    if (kind == "none") return {};
    const auto value = std::make_shared<Recorded>();
    if (kind == "scalar") {
      value->text = read<std::string>();
    } else if (kind == "tensor") {
      const Dtype dtype = kDtypes.at(read<std::string>());
      char* const storage = call.storages.at(read<size_t>()).data();
      char* const data = storage + read<size_t>();
      value->shape = read_list<int64_t>();
      value->strides = read_list<int64_t>();
      value->tensor = {data, dtype, value->shape, value->strides, nullptr};
    } else {
      for (int left = read<int>(); left > 0; --left) {
        const std::string name = read<std::string>();
        value->attributes[name] = read_operand(call);
      }
    }
    return {value};
  }

  std::ifstream file_;
  std::vector<Bytes> blobs_;
};

// Throws unless every storage ends with the recorded bits, those that the op should not have written included.
void replay(const Recording& recording, Call& call, const Op& op, const KernelSet& kernels, int threads) {
  for (size_t i = 0; i < call.storages.size(); ++i)
    std::ranges::copy(recording.blob(call.before[i]), call.storages[i].begin());
  // A new pool, whose scratch is then no larger than this kernel asks for.
  Pool(threads).run(*op.record(kernels, call.arguments).kernels.at(0));
  for (size_t i = 0; i < call.storages.size(); ++i) {
    const Bytes &found = call.storages[i], &expected = recording.blob(call.after.at(i));
    if (found == expected) continue;
    const ptrdiff_t byte = std::ranges::mismatch(found, expected).in1 - found.begin();
    throw std::runtime_error("storage " + std::to_string(i) + " differs from byte " + std::to_string(byte) + " on");
  }
}

// Returns the number of failures.
int replay_all(Recording& recording, const std::string& only) {
  std::vector<KernelSet> sets = supported_kernel_sets();
  std::erase_if(sets, [&](const KernelSet& kernels) { return !only.empty() && kernels.name != only; });
  if (sets.empty()) throw std::invalid_argument("this processor cannot run " + only);
  int failures = 0;
  std::map<std::string, int> calls;
  while (std::optional<Call> call = recording.next_call()) {
    const auto op = std::ranges::find(all_ops(), call->op, &Op::name);
    if (op == all_ops().end()) throw std::runtime_error("there is no op named " + call->op);
    ++calls[call->op];
    for (const KernelSet& kernels : sets) {
      for (const int threads : only.empty() ? std::vector{1, 2, 5} : std::vector{1}) {
        try {
          replay(recording, *call, *op, kernels, threads);
        } catch (const std::exception& error) {
          std::printf("FAILED %s(%s) on %s with %d threads: %s\n", op->name, call->description.c_str(), kernels.name,
                      threads, error.what());
          ++failures;
        }
      }
    }
  }
  for (const Op& op : all_ops()) {
    if (calls.contains(op.name) || !only.empty()) continue;
    std::printf("FAILED %s: the recording has no call of it\n", op.name);
    ++failures;
  }
  int total = 0;
  for (const auto& [name, count] : calls) total += count;
  std::printf("%d failures in %d calls of %zu ops, on", failures, total, calls.size());
  for (const KernelSet& kernels : sets) std::printf(" %s", kernels.name);
  std::puts("");
  return failures;
}

}  // namespace

Operand Operand::attr(const char* name) const { return recorded(*this).attributes.at(name); }
int Operand::as_int() const { return std::stoi(as_text()); }
float Operand::as_float() const { return static_cast<float>(std::stod(as_text())); }
bool Operand::as_bool() const { return as_int() != 0; }
std::string Operand::as_text() const { return recorded(*this).text; }
std::optional<Tensor> Operand::as_tensor() const { return recorded(*this).tensor; }

}  // namespace surefoot

int main(int argc, char** argv) {
  try {
    if (argc != 2 && argc != 3) throw std::invalid_argument("name one recording, which tests/native/record.py writes");
    surefoot::Recording recording(argv[1]);
    return surefoot::replay_all(recording, argc == 3 ? argv[2] : "") > 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "kernel_check: %s\n", error.what());
    return 2;
  }
}
