// A rule's arithmetic, as trace.py and row_trace.py in keras_opt/_kernels record it.
#pragma once

#include <utility>
#include <vector>

#include "api.h"
#include "control.h"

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
  Span<double> encoded;  // the program as it was passed in; the key of its compiled loop
};

// Computes a row's new w and slots from its w, g and slots, and from the table's numbers.
struct RowProgram {
  Program program;
  std::vector<SlotKind> kinds;  // the kind of each value; kNone for a per-table number
  bool is_on_halves = false;    // if so, w is a row's second half, and g is its first

  bool exists() const { return !kinds.empty(); }
};

struct Trace {
  // The inputs of `numbers` are t, the rate, the decay, the constants, and then the given numbers.
  static constexpr int kFirstConstant = 3;
  std::vector<double> constants;
  int given_numbers = 0;
  Program numbers;  // runs once for each variable, in double

  // `elements` computes the new w and slots from w, g, the slots, the given tensors and the outputs
  // of `numbers`. If `is_sum` is set, it updates nothing, and its outputs are the terms of sums.
  static constexpr int kFirstSlot = 2;
  int slots = 0, given_tensors = 0;
  bool is_sum = false;
  Program elements;

  // A row-wise rule has these in place of `elements`. Its given numbers are the table's width and
  // then the values of `schedules`. The first outputs of `numbers` say whether each phase is due.
  int schedules = 0;
  RowProgram rows[kPhases];

  int first_given() const { return kFirstSlot + slots; }
  int first_number() const { return first_given() + given_tensors; }
};

template <class Visit, int... kOps>
void with_op(Op op, const Visit& visit, std::integer_sequence<int, kOps...>) {
  (void)((op == Op{kOps} && (visit(std::integral_constant<Op, Op{kOps}>{}), true)) || ...);
}

// Calls `visit` with `op` as a compile-time constant.
template <class Visit>
void with_op(Op op, const Visit& visit) {
  with_op(op, visit, std::make_integer_sequence<int, kOpCount>{});
}

// Runs the trace's `numbers` program for one variable, and writes its outputs to `numbers`.
template <class T, class Given>
void work_out_numbers(const Trace& trace, const StepInfo& h, const Given& given, T* numbers) {
  double values[kMaxValues];
  values[0] = static_cast<double>(h.t), values[1] = h.rate, values[2] = h.decay;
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
