// Interprets a trace's element program when no loop was compiled for it. Each instruction works on
// a whole block, so the cost of dispatching it is small.
#pragma once

#include <memory>

#include "cpu_blocks.h"

namespace ko::cpu {

// Assigns a register to each value of a program. Registers of dead values are reused, so that all
// of them fit in the L1 cache.
struct Registers {
  std::vector<int> of_value;
  int count;

  Registers(const Program& program, int first_number) : count(program.input_count) {
    constexpr int kForGood = kMaxValues;
    const int steps = program.instructions.size();
    std::vector<int> last_read(program.input_count + steps, -1), free;
    for (int i = 0; i < steps; ++i) {
      for (int operand : program.instructions[i].operands) last_read[operand] = i;
    }
    for (int output : program.outputs) last_read[output] = kForGood;
    for (int number = first_number; number < program.input_count; ++number) {
      last_read[number] = kForGood;
    }
    for (int input = 0; input < program.input_count; ++input) of_value.push_back(input);
    for (int i = 0; i < steps; ++i) {
      for (int operand : program.instructions[i].operands) {
        if (last_read[operand] == i) free.push_back(of_value[operand]), last_read[operand] = -1;
      }
      of_value.push_back(free.empty() ? count++ : free.back());
      if (!free.empty()) free.pop_back();
    }
  }
};

// An instance serves one variable, on one thread.
template <class T>
class Interpreter {
 public:
  Interpreter(const Trace& trace, const Registers& registers, unsigned small_slots,
              const T* numbers, int64_t longest_block)
      : trace_(trace),
        program_(trace.elements),
        registers_(registers),
        small_slots_(small_slots),
        memory_(new Register[registers.count]) {
    for (int value = trace.first_number(); value < program_.input_count; ++value) {
      std::fill_n(at(value), longest_block, *numbers++);
    }
  }

  // Prefetches `ahead` between instructions, so that loads overlap with the arithmetic.
  void run(const Block<T>& given, Prefetcher ahead) const {
    const Block<T> block = given;
    const int n = block.size;
    ahead.divide_into(program_.instructions.size() + 1);
    ahead.fetch_part();
    T *w = at(0), *g = at(1);
    KO_SIMD
    for (int i = 0; i < n; ++i) w[i] = block.w[i], g[i] = block.condition(block.g[i]);
    for_each_slot([&](int k, auto is_small) {
      T* slot = at(Trace::kFirstSlot + k);
      KO_SIMD
      for (int i = 0; i < n; ++i) slot[i] = block.load_slot(k, is_small, i);
    });
    for (int k = 0; k < trace_.given_tensors; ++k) {
      convert(block.given[k], n, at(trace_.first_given() + k));
    }

    int value = program_.input_count;
    for (const Instruction& each : program_.instructions) {
      ahead.fetch_part();
      const T *a = at(each.operands[0]), *b = at(each.operands[1]), *c = at(each.operands[2]);
      T* result = at(value++);
      with_op(each.op, [&](auto op) {
        KO_SIMD
#pragma GCC unroll 4
        for (int i = 0; i < n; ++i) result[i] = compute<op.value>(a[i], b[i], c[i]);
      });
    }

    if (trace_.is_sum) {
      T* const* terms = block.terms;
      for (int output : program_.outputs) convert(at(output), n, *terms++);
      return;
    }
    convert(at(program_.outputs[0]), n, block.w);
    for_each_slot([&](int k, auto is_small) {
      const T* slot = at(program_.outputs[1 + k]);
      KO_SIMD
      for (int i = 0; i < n; ++i) block.store_slot(k, is_small, i, slot[i]);
    });
  }

 private:
  struct alignas(64) Register {
    T values[kBlock];
  };

  T* at(int value) const { return memory_[registers_.of_value[value]].values; }

  template <class Visit>
  void for_each_slot(const Visit& visit) const {
    for (int k = 0; k < trace_.slots; ++k) {
      small_slots_ >> k & 1 ? visit(k, std::true_type{}) : visit(k, std::false_type{});
    }
  }

  const Trace& trace_;
  const Program& program_;
  const Registers& registers_;
  const unsigned small_slots_;
  const std::unique_ptr<Register[]> memory_;
};

}  // namespace ko::cpu
