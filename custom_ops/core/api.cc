#include "api.h"

#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "../cuda/passes.h"
#include "cpu.h"

namespace ko {
namespace {

// No exception may cross into a binding, which another compiler may have built.
template <class Body>
const char* reporting_errors(const Body& body) {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::invalid_argument& error) {
    message = std::string("The keras_opt kernel refused its arguments: ") + error.what() + ".";
  } catch (const std::exception& error) {
    message = std::string("The keras_opt kernel did not run: ") + error.what() + ".";
  }
  return message.c_str();
}

// JAX and TensorFlow compile a call for each distinct attribute value. To avoid that, they can pass
// the program as the last input, which this unpacks.
Span<double> program_of(Span<double> given, Span<Buffer>& inputs, const Executor& executor,
                        std::vector<double>& memory) {
  if (executor.allocate || given.size != 1 || given.data[0] != kProgramIsLastInput) return given;
  if (inputs.size == 0 || inputs.data[inputs.size - 1].dtype != DType::kInt32) return given;
  const Buffer& last = inputs.data[--inputs.size];
  memory.resize(last.size / 2);
  if (!memory.empty()) std::memcpy(memory.data(), last.data, memory.size() * sizeof(double));
  return span_of(memory);
}

cpu::InstructionSet widest_instruction_set() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return cpu::InstructionSet::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return cpu::InstructionSet::kAvx2;  // every AVX2 CPU has F16C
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
  return ko::reporting_errors([&] {
    std::vector<double> passed;
    program = ko::program_of(program, inputs, executor, passed);
    if (program.size && program.data[0] == ko::kProgramOfSums) {
      const ko::Update sums = ko::read_sums(program, inputs, result);
      if (executor.allocate) return ko::cuda::sum_dense(sums, result, executor);
      return ko::cpu::sum_dense(sums, result, executor);
    }
    if (program.size && program.data[0] == ko::kProgramOfTable && !executor.allocate) {
      return ko::cpu::tabulate_dense(ko::read_table(program, inputs, result), result, executor);
    }
    const std::vector<ko::Measured> gradients = ko::read_measure(program, inputs, result);
    if (executor.allocate) return ko::cuda::measure(gradients, result, executor);
    ko::cpu::measure(gradients, result, executor);
  });
}

const char* ko_update(const char* rule, ko::Span<double> program, ko::Span<ko::Buffer> state,
                      ko::Span<ko::Buffer> inputs, ko::Executor executor) {
  return ko::reporting_errors([&] {
    std::vector<double> passed;
    program = ko::program_of(program, inputs, executor, passed);
    if (std::string_view(rule) == "lookup") {
      const ko::Lookup lookup = ko::read_lookup(program, state, inputs);
      if (executor.allocate) return ko::cuda::look_up(lookup, executor);
      return ko::cpu::look_up(lookup, executor);
    }
    if (std::string_view(rule) == "tally" && executor.allocate) {
      return ko::cuda::tally(program, state, inputs, executor);
    }
    const ko::Update update = ko::read_update(rule, program, state, inputs);
    if (executor.allocate) {
      (update.is_row_wise ? ko::cuda::update_rows : ko::cuda::update_dense)(update, executor);
    } else {
      (update.is_row_wise ? ko::cpu::update_rows : ko::cpu::update_dense)(update, executor);
    }
  });
}

// For the kernel report.
KO_EXPORT const char* ko_instruction_set() {
  constexpr const char* kNames[] = {"baseline", "AVX2", "AVX-512"};
  return kNames[static_cast<int>(ko::cpu::instruction_set())];
}
