// A dense rule's arithmetic, as keras_opt/_kernels/trace.py records it.
#pragma once

#include <utility>
#include <vector>

#include "api.h"
#include "operations.h"

namespace ko {

constexpr int kMaxValues = 256;  // of one program

struct Instruction {
  Op op;
  int operands[3];
};

// Straight-line code. Values are numbered: first the inputs, then one for each instruction.
struct Program {
  int input_count = 0;
  std::vector<Instruction> instructions;
  std::vector<int> outputs;
  Span<double> encoded;  // the numbers that it was read from, by which its compiled loop is found
};

struct Trace {
  // The inputs of `numbers` are t, the rate, the decay, these, and then the given numbers.
  static constexpr int kFirstConstant = 3;
  std::vector<double> constants;
  int given_numbers = 0;
  Program numbers;  // runs once for each variable, in double

  // From w, g, the slots, the given tensors and the outputs of `numbers`, to the new w and slots.
  // If `is_sum` it writes nothing, and its outputs are the terms of sums.
  static constexpr int kFirstSlot = 2;
  int slots = 0, given_tensors = 0;
  bool is_sum = false;
  Program elements;

  int first_given() const { return kFirstSlot + slots; }
  int first_number() const { return first_given() + given_tensors; }
};

template <class Visit, int... kOps>
void with_op(Op op, const Visit& visit, std::integer_sequence<int, kOps...>) {
  ((op == Op{kOps} && (visit(std::integral_constant<Op, Op{kOps}>{}), true)) || ...);
}

// Calls `visit` with `op` as a constant that the compiler knows.
template <class Visit>
void with_op(Op op, const Visit& visit) {
  with_op(op, visit, std::make_integer_sequence<int, kOpCount>{});
}

// Writes the numbers that the elements of one variable need.
template <class T, class Given>
void work_out_numbers(const Trace& trace, int64_t t, double rate, double decay, const Given& given,
                      T* numbers) {
  double values[kMaxValues];
  values[0] = static_cast<double>(t), values[1] = rate, values[2] = decay;
  int count = Trace::kFirstConstant;
  for (double constant : trace.constants) values[count++] = constant;
  for (int k = 0; k < trace.given_numbers; ++k) values[count++] = given(k);
  for (const Instruction& each : trace.numbers.instructions) {
    const int* at = each.operands;
    with_op(each.op, [&](auto op) {
      values[count] = compute<op.value>(values[at[0]], values[at[1]], values[at[2]]);
    });
    ++count;
  }
  for (int output : trace.numbers.outputs) *numbers++ = static_cast<T>(values[output]);
}

}  // namespace ko
