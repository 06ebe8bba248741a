#include "program.h"

#include <algorithm>

#include "reading.h"

namespace ko {
namespace {

constexpr int64_t kLargestCount = int64_t{1} << 53;

const Buffer& take_scalars(Queue<Buffer>& inputs) {
  const Buffer& control = inputs.take();
  const bool readable = control.dtype == DType::kBool || is_index(control.dtype) ||
                        (is_float(control.dtype) && !is_narrow(control.dtype));
  require(readable && control.size > 0, "a control tensor is empty or of the wrong type");
  return control;
}

Gradient take_gradient(Queue<Buffer>& inputs, GradientKind kind, int64_t table_rows) {
  Gradient gradient;
  gradient.kind = kind;
  if (kind == GradientKind::kNone) return gradient;
  const Buffer& values = gradient.values = inputs.take();
  require(is_float(values.dtype), "a gradient is not of a floating type");
  gradient.table_rows = table_rows;
  gradient.width = values.rows ? values.size / values.rows : 0;
  if (kind == GradientKind::kDense) return gradient;
  gradient.kind = GradientKind::kRows;
  const Buffer& ids = gradient.ids = inputs.take();
  require(kind == GradientKind::kMarkedRows ? ids.dtype == DType::kFloat32 : is_index(ids.dtype),
          "row indices are neither int32 nor int64");
  require(ids.size <= std::numeric_limits<int32_t>::max(), "a gradient has 2^31 indices or more");
  require(table_rows <= kMaxTableRows, "a table has more than 2^33 rows");
  if (kind < GradientKind::kPooledRows) {
    require(ids.size == values.rows || !ids.size, "row indices and values differ in number");
    return gradient;
  }
  const Buffer& sources = inputs.take();
  require(sources.dtype == DType::kInt32 && sources.size == ids.size,
          "row indices and their sources differ in number");
  gradient.sources = static_cast<const int32_t*>(sources.data);
  if (kind == GradientKind::kPooledRows) return gradient;
  const Buffer& scales = inputs.take();
  require(scales.dtype == wide_dtype(values.dtype) && scales.size == ids.size,
          "row indices and their scales differ in number");
  gradient.scales = scales.data;
  return gradient;
}

void check_fit(const Gradient& gradient, const Buffer& weights) {
  if (gradient.kind == GradientKind::kDense) {
    require(gradient.values.size == weights.size && gradient.values.rows == weights.rows,
            "a gradient differs in shape from its variable");
  } else if (gradient.kind == GradientKind::kRows && gradient.values.rows && weights.rows) {
    require(gradient.width == weights.size / weights.rows,
            "a gradient's rows differ in width from its variable's");
  }
}

bool is_small(DType dtype) { return dtype == DType::kBfloat16 || dtype == DType::kInt8; }

const Buffer& take_wide(Queue<Buffer>& state, const Buffer& weights) {
  const Buffer& buffer = state.take();
  require(buffer.size == weights.size && buffer.dtype == wide_dtype(weights.dtype),
          "a master or a wrapper's copy does not fit its variable");
  return buffer;
}

Slot take_slot(Queue<Buffer>& state, SlotKind kind, const Buffer& weights) {
  const Buffer& buffer = state.take();
  const bool per_row = kind == SlotKind::kRowValue || kind == SlotKind::kRowCount;
  const bool may_be_small = kind == SlotKind::kSigned || kind == SlotKind::kPositive;
  const bool is_real =
      buffer.dtype == wide_dtype(weights.dtype) || (may_be_small && is_small(buffer.dtype));
  require(buffer.size == (per_row ? weights.rows : weights.size), "a slot has the wrong size");
  require(kind == SlotKind::kRowCount ? is_index(buffer.dtype) : is_real,
          "a slot has the wrong type");
  if (buffer.dtype != DType::kInt8) return {buffer.data, nullptr, buffer.dtype};
  const Buffer& tops = state.take();
  require(
      tops.dtype == DType::kInt16 && tops.size == (buffer.size - 1 + int8::kBlock) / int8::kBlock,
      "an 8-bit slot's block levels do not fit it");
  return {buffer.data, static_cast<int16_t*>(tops.data), buffer.dtype};
}

void take_slots(Queue<Buffer>& state, const std::vector<SlotKind>& kinds, Target& target) {
  DType small = DType::kUnsupported;
  for (size_t k = 0; k < kinds.size(); ++k) {
    const DType dtype = (target.slots[k] = take_slot(state, kinds[k], target.weights)).dtype;
    if (!is_small(dtype)) continue;
    require(small == DType::kUnsupported || small == dtype,
            "a variable's small slots differ in type");
    small = dtype;
  }
}

Program take_program(Queue<double>& numbers, int input_count, const double* start,
                     Op last_op = Op{kOpCount - 1}) {
  Program program;
  program.encoded.data = start;
  require(input_count <= kMaxValues, "a trace has too many inputs");
  int count = program.input_count = take_integer(numbers, input_count, input_count);
  program.instructions.resize(take_integer(numbers, 0, kMaxValues - count));
  for (Instruction& instruction : program.instructions) {
    instruction.op = take_choice(numbers, last_op);
    for (int& operand : instruction.operands) operand = take_integer(numbers, 0, count - 1);
    ++count;
  }
  program.outputs.resize(take_integer(numbers, 0, kMaxValues));
  for (int& output : program.outputs) output = take_integer(numbers, 0, count - 1);
  program.encoded.size = numbers.position() - program.encoded.data;
  return program;
}

RowProgram take_row_program(Queue<double>& program, const Update& update) {
  RowProgram rows;
  const double* start = program.position();
  if (!take_integer(program, -1, 0)) return rows;
  rows.is_on_halves = take_integer(program, 0, 1);
  const int slots = update.slots.size(), numbers = update.trace.numbers.outputs.size() - kPhases;
  rows.program = take_program(program, Trace::kFirstSlot + slots + numbers, start, Op::kRowSum);
  rows.kinds.resize(rows.program.input_count + rows.program.instructions.size());
  for (SlotKind& kind : rows.kinds) kind = take_choice(program, SlotKind::kRowCount);
  rows.program.encoded.size = program.position() - start;
  require(rows.program.outputs.size() == 1 + update.slots.size() &&
              std::equal(update.slots.begin(), update.slots.end(),
                         rows.kinds.begin() + Trace::kFirstSlot),
          "a row's program does not fit its slots");
  return rows;
}

void take_trace(Queue<double>& program, Update& update) {
  update.slots.resize(take_integer(program, 0, kMaxSlots));
  const auto [first, last] = update.is_row_wise ? std::pair(SlotKind::kExact, SlotKind::kRowCount)
                                                : std::pair(SlotKind::kSigned, SlotKind::kExact);
  for (SlotKind& kind : update.slots) {
    kind = take_choice(program, last);
    require(kind >= first, "a slot is of the wrong kind");
  }
  Trace& trace = update.trace;
  trace.constants.resize(take_integer(program, 0, kMaxValues));
  for (double& constant : trace.constants) constant = program.take();
  const double* start = program.position();
  trace.given_numbers = take_integer(program, 0, kMaxValues);
  const int known = Trace::kFirstConstant + trace.constants.size() + trace.given_numbers;
  trace.numbers = take_program(program, known, start);
  if (update.is_row_wise) {
    require(trace.numbers.outputs.size() >= kPhases, "a trace must say which phases are due");
    trace.schedules = take_integer(program, 0, trace.given_numbers);
    for (RowProgram& rows : trace.rows) rows = take_row_program(program, update);
    require(trace.rows[kTouched].exists(), "a trace must update the touched rows");
    return;
  }

  const double* layout = program.position();
  trace.slots = take_integer(program, update.slots.size(), update.slots.size());
  trace.given_tensors = take_integer(program, 0, kMaxGiven);
  trace.is_sum = take_integer(program, 0, 1);
  trace.elements =
      take_program(program, trace.first_number() + trace.numbers.outputs.size(), layout);
  const int outputs = trace.elements.outputs.size();
  require(trace.is_sum ? outputs > 0 && outputs <= kMaxSums : outputs == 1 + trace.slots,
          "a trace must give the weights and each slot, or a few terms");
}

Given take_given(Queue<double>& program, Queue<Buffer>& inputs, const Buffer& weights) {
  const Buffer& buffer = inputs.take();
  const int64_t most = std::max<int64_t>(weights.size, 1);
  const int64_t repeats = take_integer(program, 1, most);
  const int64_t inner = take_integer(program, 1, most / repeats);
  require(buffer.dtype == wide_dtype(weights.dtype) && weights.size % (repeats * inner) == 0 &&
              buffer.size == weights.size / repeats,
          "a given tensor does not fit its variable");
  return {buffer.data, repeats, inner};
}

void take_control(Queue<double>& program, Queue<Buffer>& inputs, Control& control) {
  control.clip_value = program.take();
  control.masters = take_choice(program, MasterUse::kTrusted);
  control.rounds_stochastically = take_integer(program, 0, 1);
  control.steps = inputs.take();
  require(is_index(control.steps.dtype), "step counts are neither int32 nor int64");
  control.rate = take_scalars(inputs);
  control.factors = take_scalars(inputs);
  require(control.factors.size == 1 || control.factors.size == control.steps.size,
          "there must be one factor, or one per variable");
  if (!take_integer(program, 0, 1)) return;
  control.offsets = inputs.take();
  require(control.offsets.dtype == DType::kInt32 && control.offsets.size == control.steps.size,
          "there must be one int32 offset per variable");
}

std::vector<Wrapper> take_wrappers(Queue<double>& program, Queue<Buffer>& inputs) {
  std::vector<Wrapper> wrappers;
  for (int64_t left = take_integer(program, 0, kLargestCount); left; --left) {
    Wrapper& wrapper = wrappers.emplace_back();
    wrapper.action = take_choice(program, Action::kSum);
    for (Buffer& control : wrapper.controls) control = take_scalars(inputs);
  }
  return wrappers;
}

std::vector<GroupOptions> take_groups(Queue<double>& program) {
  std::vector<GroupOptions> groups;
  for (int64_t left = take_integer(program, 0, kLargestCount); left; --left) {
    groups.push_back({program.take(), program.take()});
  }
  return groups;
}

}  // namespace

std::vector<Measured> read_measure(Span<double> numbers, Span<Buffer> input_buffers,
                                   const Buffer& result) {
  require(result.rows == 2 && result.dtype == wide_dtype(result.dtype),
          "the result must be two rows of float32 or float64");
  Queue<double> program(numbers, "numbers in the program");
  Queue<Buffer> inputs(input_buffers, "inputs");
  std::vector<Measured> measured;
  while (!program.empty()) {
    const int64_t variable = take_integer(program, 0, result.size / 2 - 1);
    const GradientKind kind = take_choice(program, GradientKind::kScaledRows);
    require(kind != GradientKind::kNone, "there is no gradient to measure");
    const int64_t table_rows = take_integer(program, 0, kLargestCount);
    measured.push_back({variable, take_gradient(inputs, kind, table_rows)});
  }
  inputs.finish();
  return measured;
}

static Update read_call(std::string_view rule, Span<double> numbers, Span<Buffer> state_buffers,
                        Span<Buffer> input_buffers) {
  const bool is_row_wise = rule == "rows";
  Queue<double> program(numbers, "numbers in the program");
  Queue<Buffer> state(state_buffers, "state tensors"), inputs(input_buffers, "inputs");
  require(is_row_wise || rule == "trace", "the rule is unknown");
  Update update{};
  update.rule = rule;
  update.is_row_wise = is_row_wise;
  take_trace(program, update);
  take_control(program, inputs, update.control);
  if (const int count = is_row_wise ? update.trace.schedules : update.trace.given_numbers) {
    const Buffer& given = update.control.given_numbers = take_scalars(inputs);
    require(given.size == count * (is_row_wise ? 1 : update.control.steps.size),
            "the given numbers do not fit");
  }
  update.wrappers = take_wrappers(program, inputs);
  require(!is_row_wise || (update.wrappers.empty() && update.control.masters == MasterUse::kNone),
          "a row-wise rule takes neither wrappers nor masters");
  const std::vector<GroupOptions> groups = take_groups(program);
  update.targets.reserve(numbers.size / 3);
  while (!program.empty()) {
    Target& target = update.targets.emplace_back();
    target.variable = take_integer(program, 0, update.control.steps.size - 1);
    target.group = groups[take_integer(program, 0, static_cast<int64_t>(groups.size()) - 1)];
    const Buffer& weights = target.weights = state.take();
    require(is_float(weights.dtype), "a variable is not of a floating type");
    if (update.control.masters != MasterUse::kNone && is_narrow(weights.dtype)) {
      target.master = take_wide(state, weights).data;
    }
    take_slots(state, update.slots, target);
    target.copies = state.position();
    for (const Wrapper& wrapper : update.wrappers) {
      for (int k = 0; k < copies_of(wrapper.action); ++k) take_wide(state, weights);
    }
    const auto kind =
        take_choice(program, is_row_wise ? GradientKind::kScaledRows : GradientKind::kDense);
    target.gradient = take_gradient(inputs, kind, weights.rows);
    check_fit(target.gradient, weights);
    if (kind == GradientKind::kNone || !update.trace.given_tensors) continue;
    auto& given = update.given.emplace_back();
    for (int k = 0; k < update.trace.given_tensors; ++k) {
      given[k] = take_given(program, inputs, weights);
    }
    target.given = given.data();
  }
  state.finish();
  inputs.finish();
  return update;
}

Update read_update(std::string_view rule, Span<double> program, Span<Buffer> state,
                   Span<Buffer> inputs) {
  Update update = read_call(rule, program, state, inputs);
  require(!update.trace.is_sum, "an update was given the trace of sums");
  return update;
}

namespace {

// Reads what follows the first `taken` numbers of a program of sums or of a table.
Update read_terms(Span<double> numbers, int taken, Span<Buffer> inputs) {
  Queue<double> program(numbers, "numbers in the program");
  for (int k = 0; k < taken; ++k) program.take();
  const int64_t state = take_integer(program, 0, inputs.size);
  Update terms = read_call("trace", {program.position(), numbers.size - taken - 1},
                           {inputs.data, state}, {inputs.data + state, inputs.size - state});
  require(terms.trace.is_sum && terms.wrappers.empty(), "sums were given the program of an update");
  return terms;
}

}  // namespace

Table read_table(Span<double> numbers, Span<Buffer> inputs, const Buffer& result) {
  Queue<double> program(numbers, "numbers in the program");
  program.take();
  const int64_t rows = take_integer(program, 0, INT32_MAX);
  const int64_t columns = take_integer(program, rows ? 1 : 0, rows ? INT32_MAX : 0);
  Table table{rows, columns, read_terms(numbers, 3, inputs)};
  require(table.terms.trace.elements.outputs.size() == 1, "a table has one term");
  int64_t size = 0;
  for (const Target& target : table.terms.targets) {
    require(!rows || target.weights.size % (rows * columns) == 0, "a target has no such matrices");
    require(wide_dtype(target.weights.dtype) == result.dtype, "the table is of another type");
    size += table.size_for(target.weights.size);
  }
  require(result.size >= size, "the result has no room for the table");
  return table;
}

Update read_sums(Span<double> numbers, Span<Buffer> inputs, const Buffer& result) {
  Update sums = read_terms(numbers, 1, inputs);
  const int64_t variables = sums.control.steps.size, count = sums.trace.elements.outputs.size();
  require(is_float(result.dtype) && !is_narrow(result.dtype) && variables &&
              result.size % variables == 0 && result.size >= count * variables,
          "the result has no room for the sums");
  return sums;
}

}  // namespace ko
