// Generates random valid calls of the core. Every buffer is an allocation of exactly its size, so
// that AddressSanitizer sees any access past an end.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "../core/program.h"

namespace ko::test {

struct Tensor {
  std::vector<char> bytes;
  int64_t rows;
  DType dtype;

  int64_t size() const { return bytes.size() / size_of(dtype); }
  Buffer buffer() { return {bytes.data(), size(), rows, dtype}; }
  bool operator==(const Tensor& other) const { return bytes == other.bytes; }
};

inline std::vector<Buffer> buffers_of(std::vector<Tensor>& tensors) {
  std::vector<Buffer> buffers;
  for (Tensor& tensor : tensors) buffers.push_back(tensor.buffer());
  return buffers;
}

struct Call {
  std::string rule;
  std::vector<double> program, measure_program;
  std::vector<Tensor> state, inputs, gradients;
  int64_t variables;
};

class Generator {
 public:
  explicit Generator(unsigned seed) : random_(seed) {}

  int64_t integer(int64_t low, int64_t high) { return low + random_() % (high - low + 1); }

  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[integer(0, choices.size() - 1)];
  }

  // Floats lie in [low, high), integers in [low, high].
  Tensor tensor(int64_t rows, int64_t width, DType dtype, double low, double high) {
    Tensor tensor{std::vector<char>(rows * width * size_of(dtype)), rows, dtype};
    void* data = tensor.bytes.data();
    for (int64_t i = 0; i < rows * width; ++i) {
      const double x =
          is_float(dtype) ? low + (high - low) * (random_() % 4096) / 4096 : integer(low, high);
      if (dtype == DType::kFloat64) static_cast<double*>(data)[i] = x;
      if (dtype == DType::kFloat32) static_cast<float*>(data)[i] = x;
      if (dtype == DType::kFloat16) static_cast<uint16_t*>(data)[i] = to_float16(x);
      if (dtype == DType::kBfloat16) static_cast<uint16_t*>(data)[i] = to_bfloat16(x);
      if (dtype == DType::kInt16) static_cast<int16_t*>(data)[i] = x;
      if (size_of(dtype) == 1) static_cast<int8_t*>(data)[i] = x;
      if (is_index(dtype)) set_integer(data, dtype, i, x);
    }
    return tensor;
  }

  // With `is_large`, the first variable spans enough chunks for the threads to be used.
  Call call(bool is_row_wise, bool is_large) {
    Call call{is_row_wise ? "rows" : "trace", {}, {}, {}, {}, {}, integer(1, 4)};
    const int64_t masters = is_row_wise ? 0 : integer(0, 2);
    const std::vector<SlotKind> kinds =
        is_row_wise ? add_row_trace(call.program) : add_trace(call.program);
    append(call.program, {one_of({0.5, HUGE_VAL}), 1.0 * masters, 1.0 * integer(0, 1), 1});
    call.inputs = {tensor(call.variables, 1, index_dtype(), is_large, 4),
                   tensor(1, 1, DType::kFloat32, 0, 0.1),
                   tensor(one_of<int64_t>({1, call.variables}), 1, DType::kFloat64, 0.5, 1),
                   tensor(call.variables, 1, DType::kInt32, -9, 9)};
    if (is_row_wise) call.inputs.push_back(tensor(1, 1, DType::kFloat32, 0, 1));

    int copies = 0;
    call.program.push_back(is_row_wise ? 0 : integer(0, 3));
    for (int64_t left = call.program.back(); left; --left) {
      const Action action = one_of({Action::kBlend, Action::kSum});
      copies += copies_of(action);
      call.program.push_back(static_cast<int>(action));
      for (DType dtype : {DType::kBool, one_of({DType::kFloat32, DType::kInt32}), DType::kInt64}) {
        call.inputs.push_back(tensor(1, 1, dtype, 0, 1));
      }
    }
    append(call.program, {2, 1, 0, 0.5, 0.1});

    for (int64_t i = 0; i < call.variables; ++i) {
      const bool is_big = is_large && i == 0;
      const int64_t rows = is_big ? 3001 : one_of<int64_t>({0, 1, 3, 17});
      const int64_t width = is_big ? 67 : one_of<int64_t>({0, 1, 2, 15, 16, 65});
      const DType dtype = float_dtype(), wide = wide_dtype(dtype);
      call.state.push_back(tensor(rows, width, dtype, -1, 1));
      if (masters && is_narrow(dtype)) call.state.push_back(tensor(rows, width, wide, -1, 1));
      const DType slots = one_of({wide, DType::kBfloat16, DType::kInt8});
      for (SlotKind kind : kinds) {
        const bool may_be_small = kind == SlotKind::kSigned || kind == SlotKind::kPositive;
        add_slot(call.state, kind, rows, width, may_be_small ? slots : wide);
      }
      for (int k = 0; k < copies; ++k) call.state.push_back(tensor(rows, width, wide, -1, 1));
      add_gradient(call, i, integer(is_big, is_row_wise ? 5 : 1), rows, width);
    }
    call.inputs.insert(call.inputs.end(), call.gradients.begin(), call.gradients.end());
    return call;
  }

  // Each output has one table.
  Call lookup(bool is_large) {
    Call call{"lookup", {1.0 * integer(1, 3)}, {}, {}, {}, {}, 1};
    call.state.push_back(tensor(2, 1, DType::kInt32, 0, 9));
    std::vector<Tensor> of_features;
    for (int64_t left = call.program[0]; left; --left) {
      const int64_t bags = is_large ? 3001 : one_of<int64_t>({0, 1, 7}), slots = integer(1, 3);
      const int64_t width = one_of<int64_t>({1, 16, 32, 67});
      call.inputs.push_back(tensor(integer(1, 9), width, float_dtype(), -1, 1));
      const DType wide = wide_dtype(call.inputs.back().dtype);
      const bool has_scales = integer(0, 1);
      append(call.program, {1.0 * slots, 1, 1.0 + has_scales, 1.0 * slots});
      int64_t trained = 0;
      for (int64_t slot = 0; slot < slots; ++slot) {
        call.program.push_back(slot);
        add_feature(call, of_features, call.inputs.back(), bags, trained);
      }
      call.state.push_back(tensor(bags, slots * width, wide, 0, 1));
      for (int k = 0; k < 2; ++k) call.state.push_back(tensor(trained, 1, DType::kInt32, 0, 1));
      if (has_scales) call.state.push_back(tensor(trained, 1, wide, 0, 1));
    }
    call.inputs.insert(call.inputs.end(), of_features.begin(), of_features.end());
    return call;
  }

 private:
  static void append(std::vector<double>& program, std::initializer_list<double> numbers) {
    program.insert(program.end(), numbers);
  }

  DType index_dtype() { return one_of({DType::kInt32, DType::kInt64}); }

  DType float_dtype() {
    return one_of({DType::kFloat16, DType::kBfloat16, DType::kFloat32, DType::kFloat64});
  }

  SlotKind row_kind() {
    return one_of({SlotKind::kExact, SlotKind::kRowValue, SlotKind::kRowCount});
  }

  std::vector<SlotKind> add_row_trace(std::vector<double>& program) {
    std::vector<SlotKind> slots(integer(0, kMaxSlots));
    program.push_back(slots.size());
    for (SlotKind& kind : slots) program.push_back(static_cast<int>(kind = row_kind()));
    append(program, {2, 0.9, 1e-3, 2});
    const int64_t numbers = integer(0, 5), first_number = Trace::kFirstSlot + slots.size();
    add_program(program, Trace::kFirstConstant + 4, kPhases + numbers);
    program.push_back(1);
    for (Phase phase : {kBefore, kTouched, kAfter}) {
      program.push_back(phase == kTouched ? -1 : integer(-1, 0));
      if (!program.back()) continue;
      program.push_back(integer(0, 1));
      std::vector<SlotKind> kinds(
          add_program(program, first_number + numbers, 1 + slots.size(), Op::kRowSum));
      for (SlotKind& kind : kinds) kind = row_kind();
      std::copy(slots.begin(), slots.end(), kinds.begin() + Trace::kFirstSlot);
      for (SlotKind kind : kinds) program.push_back(static_cast<int>(kind));
    }
    return slots;
  }

  std::vector<SlotKind> add_trace(std::vector<double>& program) {
    std::vector<SlotKind> kinds(integer(0, kMaxSlots));
    program.push_back(kinds.size());
    for (SlotKind& kind : kinds) {
      kind = one_of({SlotKind::kSigned, SlotKind::kPositive, SlotKind::kExact});
      program.push_back(static_cast<int>(kind));
    }
    append(program, {2, 0.9, 1e-3, 0});
    const int64_t numbers = integer(0, 5);
    add_program(program, Trace::kFirstConstant + 2, numbers);
    append(program, {1.0 * kinds.size(), 0, 0});
    add_program(program, Trace::kFirstSlot + kinds.size() + numbers, 1 + kinds.size());
    return kinds;
  }

  // Appends a random program, and returns its count of values. The program produces no NaN, whose
  // sign may differ between instruction sets.
  int64_t add_program(std::vector<double>& program, int64_t inputs, int64_t outputs,
                      Op one_more = Op::kAdd) {
    const int64_t values = inputs + integer(0, 12);
    append(program, {1.0 * inputs, 1.0 * (values - inputs)});
    for (int64_t value = inputs; value < values; ++value) {
      program.push_back(
          static_cast<int>(one_of({Op::kAdd, Op::kSubtract, Op::kAbs, Op::kSign, Op::kMaximum,
                                   Op::kMinimum, Op::kLess, Op::kEqual, Op::kWhere, one_more})));
      for (int k = 0; k < 3; ++k) program.push_back(integer(0, value - 1));
    }
    program.push_back(outputs);
    while (outputs--) program.push_back(integer(0, values - 1));
    return values;
  }

  void add_slot(std::vector<Tensor>& state, SlotKind kind, int64_t rows, int64_t width,
                DType dtype) {
    if (kind == SlotKind::kRowCount) return state.push_back(tensor(rows, 1, index_dtype(), 0, 1));
    if (kind == SlotKind::kRowValue) return state.push_back(tensor(rows, 1, dtype, 0, 1));
    if (dtype != DType::kInt8) return state.push_back(tensor(rows, width, dtype, 0, 1));
    state.push_back(tensor(rows, width, dtype, -127, 127));
    const int64_t blocks = (rows * width + int8::kBlock - 1) / int8::kBlock;
    state.push_back(tensor(blocks, 1, DType::kInt16, 900, 1016));
  }

  // Some ids lie outside the table, and some lengths are negative or too large.
  void add_feature(Call& call, std::vector<Tensor>& inputs, const Tensor& table, int64_t bags,
                   int64_t& trained) {
    const bool is_jagged = integer(0, 1), is_weighted = integer(0, 1), trains = integer(0, 3);
    const int64_t rows = is_jagged ? integer(0, 4 * bags + 2) : bags;
    const int64_t width = is_jagged ? 1 : integer(0, 3);
    append(call.program, {1.0 * integer(0, 2), 1.0 * integer(0, 3), 1, 2.0 * integer(0, 1),
                          1.0 * is_jagged, 1.0 * is_weighted, 1.0 * trains});
    inputs.push_back(tensor(rows, width, index_dtype(), -2, table.rows));
    if (is_jagged) inputs.push_back(tensor(bags, 1, index_dtype(), -1, 5));
    if (is_weighted) inputs.push_back(tensor(rows, width, wide_dtype(table.dtype), 0, 1));
    trained += trains * rows * width;
  }

  void add_gradient(Call& call, int64_t variable, int64_t kind, int64_t rows, int64_t width) {
    append(call.program, {1.0 * variable, 1.0 * integer(0, 1), 1.0 * kind});
    if (kind == 0) return;
    append(call.measure_program, {1.0 * variable, 1.0 * kind, 1.0 * rows});
    const auto form = static_cast<GradientKind>(kind);
    const bool is_whole = form == GradientKind::kDense || form == GradientKind::kMarkedRows;
    const int64_t values = is_whole ? rows : integer(0, 2 * rows + 3);
    const DType dtype = float_dtype();
    call.gradients.push_back(tensor(values, width, dtype, -1, 1));
    if (form == GradientKind::kMarkedRows) {
      call.gradients.push_back(tensor(rows, 1, DType::kFloat32, -1, 1));
    }
    if (is_whole) return;
    // Some ids lie outside the table, and some sources outside the values, on both sides.
    const int64_t count = form == GradientKind::kRows ? values : integer(0, 3 * values + 1);
    call.gradients.push_back(tensor(count, 1, index_dtype(), -2, rows + 1));
    if (form == GradientKind::kRows) return;
    call.gradients.push_back(tensor(count, 1, DType::kInt32, -1, values));
    if (form == GradientKind::kPooledRows) return;
    call.gradients.push_back(tensor(count, 1, wide_dtype(dtype), -1, 1));
  }

  std::mt19937 random_;
};

}  // namespace ko::test
