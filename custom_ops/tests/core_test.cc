// Tests what only native code can: memory safety, and that results do not depend on the threads or
// the instruction set. The Python tests compare the numbers with the original implementations.
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "../core/cpu.h"
#include "../core/pool.h"
#include "random_call.h"

namespace ko::test {
namespace {

int checks = 0;

void expect(bool holds, const char* claim, const std::string& detail = "") {
  ++checks;
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s (%s)\n", claim, detail.c_str());
  std::exit(1);
}

void backwards(void*, int64_t count, Task task, void* argument) {
  while (count--) task(argument, count);
}

struct ThreadPool {
  std::vector<std::thread> started;

  ~ThreadPool() {
    for (std::thread& thread : started) thread.join();
  }
  int64_t threads() const { return 3; }
  template <class Closure>
  void schedule(Closure closure) {
    started.emplace_back(closure);
  }
};

const char* update(Call& call, Executor executor = {}) {
  return ko_update(call.rule.c_str(), span_of(call.program), span_of(buffers_of(call.state)),
                   span_of(buffers_of(call.inputs)), executor);
}

const char* measure(Call& call, Tensor& result, Executor executor = {}) {
  result = {std::vector<char>(2 * call.variables * sizeof(double)), 2, DType::kFloat64};
  return ko_measure(span_of(call.measure_program), span_of(buffers_of(call.gradients)),
                    result.buffer(), executor);
}

std::vector<Tensor> outcome(Call call, Executor executor) {
  Tensor result;
  const char* error = measure(call, result, executor);
  if (!error) error = update(call, executor);
  expect(!error, "a valid call is accepted", error ? call.rule + ": " + error : "");
  call.state.push_back(result);
  return call.state;
}

void test_every_way_to_run_gives_the_same_bits(const Call& call) {
  const cpu::InstructionSet widest = cpu::instruction_set();
  const std::vector<Tensor> expected = outcome(call, {});
  ThreadPool pool;
  const Executor executors[] = {{nullptr, backwards}, queueing_executor(pool)};
  for (int narrower = 0; narrower < 2; ++narrower) {
    cpu::instruction_set() = std::min(widest, static_cast<cpu::InstructionSet>(narrower));
    expect(outcome(call, executors[narrower]) == expected, "results agree", call.rule);
  }
  cpu::instruction_set() = widest;
}

void damage(std::vector<Tensor>& tensors, Generator& draw) {
  if (tensors.empty()) return;
  const int64_t i = draw.integer(0, tensors.size() - 1), size = tensors[i].size();
  const auto dtype = static_cast<DType>(draw.integer(0, static_cast<int>(DType::kFloat64)));
  switch (draw.integer(0, 3)) {
    case 0: tensors.erase(tensors.begin() + i); break;
    case 1: tensors[i] = draw.tensor(size / 2, 1, tensors[i].dtype, 0, 1); break;
    case 2: tensors[i] = draw.tensor(1, size, tensors[i].dtype, 0, 1); break;
    default: tensors[i] = draw.tensor(size, 1, dtype, 0, 1);
  }
}

void damage(std::vector<double>& program, Generator& draw) {
  if (program.empty()) return;
  const int64_t i = draw.integer(0, program.size() - 1);
  program[i] = draw.one_of({-1.0, 0.0, 1.0, 2.0, 7.0, 1e18, std::nan("")});
  if (draw.integer(0, 4) == 0) program.resize(i);
}

// Returns whether the core refused the call. If it did not, the sanitizers catch any bad access.
bool test_a_damaged_call_is_refused_untouched_or_harmless(Call call, Generator& draw) {
  const int64_t part = draw.integer(0, 2);
  if (part == 0) damage(call.state, draw);
  if (part == 1) damage(call.inputs, draw), damage(call.gradients, draw);
  if (part == 2) damage(call.program, draw), damage(call.measure_program, draw);
  const std::vector<Tensor> before = call.state;
  Tensor result;
  measure(call, result);
  const bool is_refused = update(call);
  if (is_refused) expect(call.state == before, "a refused call changes nothing", call.rule);
  return is_refused;
}

// The calls run random traces on the interpreters.
void test_calls(const std::string& rule, int rounds) {
  Generator draw(checks);
  int refused = 0;
  for (int round = 0; round < rounds; ++round) {
    const Call call =
        rule == "lookup" ? draw.lookup(round < 2) : draw.call(rule == "rows", round < 2);
    test_every_way_to_run_gives_the_same_bits(call);
    for (int i = 0; round >= 2 && i < 8; ++i) {
      refused += test_a_damaged_call_is_refused_untouched_or_harmless(call, draw);
    }
  }
  expect(refused > 5 * rounds / 3, "the damage is real", rule);
}

void test_float16_rounds_to_the_nearest_even() {
  bool holds = std::isinf(from_float16(0x7C00)) && std::isnan(from_float16(to_float16(NAN)));
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 0x3FF;
    const float value = std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    const float middle = (value + from_float16(bits + 1)) / 2;
    holds &= from_float16(bits) == value && to_float16(-value) == (bits | 0x8000);
    holds &= to_float16(middle) == bits + bits % 2;
    holds &= to_float16(std::nextafter(middle, 0.0f)) == bits;
    holds &= to_float16(std::nextafter(middle, HUGE_VALF)) == bits + 1;
  }
  expect(holds && to_float16(65519.9f) == 0x7BFF && to_float16(65520) == 0x7C00, "float16 rounds");
}

}  // namespace
}  // namespace ko::test

int main() {
  ko::test::test_float16_rounds_to_the_nearest_even();
  for (const char* rule : {"trace", "rows", "lookup"}) ko::test::test_calls(rule, 400);
  std::printf("The native core passed %d checks.\n", ko::test::checks);
}
