// The registry of the loops that Python has compiled, keyed by the program that each one runs.
#include <atomic>
#include <map>
#include <mutex>

#include "cpu.h"

namespace ko::cpu {
namespace {

std::mutex lock;
std::map<std::vector<double>, std::vector<CompiledLoop>> registered;
std::atomic<bool> interprets_all{false};
std::atomic<int64_t> interpreted_chunks{0};

}  // namespace

std::vector<CompiledLoop> loops_for(const Program& program) {
  const std::vector<double> key(program.encoded.data, program.encoded.data + program.encoded.size);
  const std::lock_guard<std::mutex> guard(lock);
  const auto found = registered.find(key);
  return interprets_all || found == registered.end() ? std::vector<CompiledLoop>{} : found->second;
}

void count_interpreted_chunk() { ++interpreted_chunks; }

}  // namespace ko::cpu

// `function` is a Loop or a RowLoop of double or of float. Its library must never be unloaded.
KO_EXPORT void ko_register_loop(const double* program, int size, int is_float64,
                                unsigned small_slots, void (*function)()) {
  const std::lock_guard<std::mutex> guard(ko::cpu::lock);
  ko::cpu::registered[{program, program + size}].push_back(
      {is_float64 != 0, small_slots, function});
}

// These two let tests and benchmarks choose the interpreter, and see whether it ran.
KO_EXPORT void ko_interpret_all(int is_on) { ko::cpu::interprets_all = is_on; }
KO_EXPORT int64_t ko_interpreted_chunks() { return ko::cpu::interpreted_chunks; }
