// Interprets a row's program, one instruction at a time, when no loop was compiled for it.
#pragma once

#include "cpu_interpreter.h"
#include "cpu_row.h"

namespace ko::cpu {

// An instance serves one table, on one thread. Every value has a register as wide as a row. A
// scalar value is also kept as a double, which holds a step count exactly.
template <class T>
class RowInterpreter {
 public:
  RowInterpreter(const RowProgram& rows, const double* numbers, int64_t width)
      : rows_(rows),
        first_number_(1 + rows.program.outputs.size()),
        width_(width),
        registers_(rows.program, first_number_),
        memory_(registers_.count * width) {
    for (int value = first_number_; value < rows.program.input_count; ++value) {
      set(value, *numbers++);
    }
  }

  void run(const Row<T>& row) {
    const Program& program = rows_.program;
    std::copy_n(row.w, width_, at(0));
    std::copy_n(row.g, width_, at(1));
    for (int k = 0, value = Trace::kFirstSlot; value < first_number_; ++k, ++value) {
      if (rows_.kinds[value] == SlotKind::kExact) std::copy_n(row.elements(k), width_, at(value));
      if (rows_.kinds[value] == SlotKind::kRowValue) set(value, row.number(k));
      if (rows_.kinds[value] == SlotKind::kRowCount) set(value, row.clock(k));
    }

    int next = program.input_count;
    for (const Instruction& each : program.instructions) execute(each, next++, row);

    std::copy_n(at(program.outputs[0]), width_, row.w);
    for (int k = 0, value = Trace::kFirstSlot; value < first_number_; ++k, ++value) {
      const int result = program.outputs[1 + k];
      if (result == value) continue;
      if (rows_.kinds[value] == SlotKind::kExact) std::copy_n(at(result), width_, row.elements(k));
      if (rows_.kinds[value] == SlotKind::kRowValue) row.set_number(k, numbers_[result]);
      if (rows_.kinds[value] == SlotKind::kRowCount) row.set_clock(k, to_count(numbers_[result]));
    }
  }

 private:
  void execute(const Instruction& each, int value, const Row<T>& row) {
    const int* from = each.operands;
    const T *a = at(from[0]), *b = at(from[1]), *c = at(from[2]);
    if (each.op == Op::kRowSum) return set(value, row.sum([&](int64_t j) { return a[j]; }));
    const double x = numbers_[from[0]], y = numbers_[from[1]], z = numbers_[from[2]];
    T* result = at(value);
    with_op(each.op, [&](auto op) {
      switch (rows_.kinds[value]) {
        case SlotKind::kRowCount: return set(value, compute<op.value>(x, y, z));
        case SlotKind::kRowValue: return set(value, compute<op.value, T>(x, y, z));
        default: row.each([&](int64_t j) { result[j] = compute<op.value>(a[j], b[j], c[j]); });
      }
    });
  }

  T* at(int value) { return memory_.data() + registers_.of_value[value] * width_; }

  void set(int value, double number) {
    numbers_[value] = number;
    std::fill_n(at(value), width_, static_cast<T>(number));
  }

  const RowProgram& rows_;
  const int first_number_;
  const int64_t width_;
  const Registers registers_;
  std::vector<T> memory_;
  double numbers_[kMaxValues] = {};
};

}  // namespace ko::cpu
