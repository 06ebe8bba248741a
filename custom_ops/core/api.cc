#include "api.h"

#include <atomic>
#include <cstring>
#include <exception>
#include <string>
#include <vector>

#include "cpu.h"
#include "row_rules.h"

namespace ko {
namespace {

std::atomic<decltype(&ko_measure)> cuda_measure{nullptr};
std::atomic<decltype(&ko_update)> cuda_update{nullptr};

constexpr char kNoCuda[] =
    "The keras_opt kernel got tensors on a GPU, but its CUDA library is not loaded. "
    "`python -m keras_opt` says why.";

// No exception may cross into a binding, which another compiler may have built.
template <class Body>
const char* reporting_errors(const Body& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = std::string("The keras_opt kernel refused its arguments: ") + error.what() + ".";
    return message.c_str();
  }
}

// A framework that compiles a call for each distinct attribute passes the program as an input.
std::vector<double> take_program_from(Span<Buffer>& inputs) {
  if (inputs.size == 0 || inputs.data[inputs.size - 1].dtype != DType::kInt32) return {};
  const Buffer& last = inputs.data[--inputs.size];
  std::vector<double> program(last.size / 2);
  if (!program.empty()) std::memcpy(program.data(), last.data, program.size() * sizeof(double));
  return program;
}

cpu::InstructionSet widest_instruction_set() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return cpu::InstructionSet::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return cpu::InstructionSet::kAvx2;  // F16C is older
#endif
  return cpu::InstructionSet::kBaseline;
}

}  // namespace

cpu::InstructionSet& cpu::instruction_set() {
  static InstructionSet chosen = widest_instruction_set();
  return chosen;
}

}  // namespace ko

const char* ko_measure(ko::Span<double> program, ko::Span<ko::Buffer> inputs, ko::Buffer result,
                       ko::Executor executor) {
  if (executor.allocate) {
    const auto on_device = ko::cuda_measure.load();
    return on_device ? on_device(program, inputs, result, executor) : ko::kNoCuda;
  }
  return ko::reporting_errors(
      [&] { ko::cpu::measure(ko::read_measure(program, inputs, result), result, executor); });
}

const char* ko_update(const char* rule, ko::Span<double> program, ko::Span<ko::Buffer> state,
                      ko::Span<ko::Buffer> inputs, ko::Executor executor) {
  if (executor.allocate) {
    const auto on_device = ko::cuda_update.load();
    return on_device ? on_device(rule, program, state, inputs, executor) : ko::kNoCuda;
  }
  return ko::reporting_errors([&] {
    std::vector<double> passed;
    if (program.size == 1 && program.data[0] == -1) {
      passed = ko::take_program_from(inputs);
      program = ko::span_of(passed);
    }
    const ko::Signature* row_rule = ko::signature_of(ko::RowRules{}, rule);
    const ko::Update update = ko::read_update(rule, row_rule, row_rule, program, state, inputs);
    (row_rule ? ko::cpu::update_rows : ko::cpu::update_dense)(update, executor);
  });
}

void ko_register_cuda(decltype(&ko_measure) measure, decltype(&ko_update) update) {
  ko::cuda_measure = measure;
  ko::cuda_update = update;
}

// For the kernel report.
KO_EXPORT const char* ko_instruction_set() {
  constexpr const char* kNames[] = {"baseline", "AVX2", "AVX-512"};
  return kNames[static_cast<int>(ko::cpu::instruction_set())];
}
