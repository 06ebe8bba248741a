#include "program.h"

#include <stdexcept>
#include <string>

namespace ko {
namespace {

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

template <class T>
class Queue {
 public:
  Queue(Span<T> items, const char* name) : items_(items), name_(name) {}

  bool empty() const { return taken_ == items_.size; }
  const T* position() const { return items_.data + taken_; }

  const T& take() {
    if (empty()) throw std::invalid_argument(std::string("too few ") + name_);
    return items_.data[taken_++];
  }

  void finish() const {
    if (!empty()) throw std::invalid_argument(std::string("too many ") + name_);
  }

 private:
  Span<T> items_;
  const char* name_;
  int64_t taken_ = 0;
};

int64_t take_integer(Queue<double>& program, int64_t lowest, int64_t highest) {
  const double value = program.take();
  require(value >= lowest && value <= highest, "a number of the program is out of range");
  return static_cast<int64_t>(value);
}

template <class Enum>
Enum take_choice(Queue<double>& program, Enum last) {
  return static_cast<Enum>(take_integer(program, 0, static_cast<int64_t>(last)));
}

constexpr int64_t kLargestCount = int64_t{1} << 53;

const Buffer& take_control(Queue<Buffer>& inputs) {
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
  const Buffer& ids = gradient.ids = inputs.take();
  require(is_index(ids.dtype), "row indices are neither int32 nor int64");
  require(ids.size <= std::numeric_limits<int32_t>::max(), "a gradient has 2^31 indices or more");
  require(table_rows <= kMaxTableRows, "a table has more than 2^33 rows");
  if (ids.size == 0) return gradient;
  require(values.rows && ids.size % values.rows == 0, "row indices and values differ in number");
  gradient.bag = ids.size / values.rows;
  return gradient;
}

void check_fit(const Gradient& gradient, const Buffer& weights) {
  if (gradient.kind == GradientKind::kDense) {
    require(gradient.values.size == weights.size && gradient.values.rows == weights.rows,
            "a gradient differs in shape from its variable");
  } else if (gradient.kind == GradientKind::kRows && gradient.ids.size && weights.rows) {
    require(gradient.width == weights.size / weights.rows,
            "a gradient's rows differ in width from its variable's");
  }
}

const Buffer& take_wide(Queue<Buffer>& state, const Buffer& weights) {
  const Buffer& buffer = state.take();
  require(buffer.size == weights.size && buffer.dtype == wide_dtype(weights.dtype),
          "a master or a wrapper's copy does not fit its variable");
  return buffer;
}

Slot take_slot(Queue<Buffer>& state, char letter, const Buffer& weights) {
  const Buffer& buffer = state.take();
  const bool per_row = letter == 'r' || letter == 'c', is_moment = letter == 's' || letter == 'u';
  const bool is_small = buffer.dtype == DType::kBfloat16 || buffer.dtype == DType::kInt8;
  require(buffer.size == (per_row ? weights.rows : weights.size), "a slot has the wrong size");
  require(letter == 'c' ? is_index(buffer.dtype)
                        : buffer.dtype == wide_dtype(weights.dtype) || (is_moment && is_small),
          "a slot has the wrong type");
  if (buffer.dtype != DType::kInt8) return {buffer.data, nullptr, buffer.dtype};
  const Buffer& tops = state.take();
  require(
      tops.dtype == DType::kInt16 && tops.size == (buffer.size - 1 + int8::kBlock) / int8::kBlock,
      "an 8-bit slot's block levels do not fit it");
  return {buffer.data, static_cast<int16_t*>(tops.data), buffer.dtype};
}

Control take_shared(Queue<double>& program, Queue<Buffer>& inputs, const Signature& signature) {
  Control control{};
  take_integer(program, signature.arguments, signature.arguments);
  for (int i = 0; i < signature.arguments; ++i) control.arguments[i] = program.take();
  control.clip_value = program.take();
  control.masters = take_choice(program, MasterUse::kTrusted);
  control.dithers = take_integer(program, 0, 1);
  control.turns = inputs.take();
  require(is_index(control.turns.dtype), "step counts are neither int32 nor int64");
  control.rate = take_control(inputs);
  control.factors = take_control(inputs);
  require(control.factors.size == 1 || control.factors.size == control.turns.size,
          "there must be one factor, or one per variable");
  return control;
}

std::vector<Stage> take_stages(Queue<double>& program, Queue<Buffer>& inputs) {
  std::vector<Stage> stages;
  for (int64_t left = take_integer(program, 0, kLargestCount); left; --left) {
    Stage& stage = stages.emplace_back();
    stage.action = take_choice(program, Action::kSum);
    for (Buffer& control : stage.controls) control = take_control(inputs);
  }
  return stages;
}

std::vector<Setting> take_settings(Queue<double>& program) {
  std::vector<Setting> settings;
  for (int64_t left = take_integer(program, 0, kLargestCount); left; --left) {
    settings.push_back({program.take(), program.take(), program.take() != 0});
  }
  return settings;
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
    const int64_t table_rows = take_integer(program, -1, kLargestCount);
    const GradientKind kind = table_rows < 0 ? GradientKind::kDense : GradientKind::kRows;
    measured.push_back({variable, take_gradient(inputs, kind, table_rows)});
  }
  inputs.finish();
  return measured;
}

Update read_update(std::string_view rule, Span<double> numbers, Span<Buffer> state_buffers,
                   Span<Buffer> input_buffers) {
  Queue<double> program(numbers, "numbers in the program");
  Queue<Buffer> state(state_buffers, "state tensors"), inputs(input_buffers, "inputs");
  Signature signature{};
  const auto note_signature = [&](auto tag) { signature = tag.kSignature; };
  const bool is_row_wise = with_rule(RowRules{}, rule, note_signature);
  require(is_row_wise || with_rule(DenseRules{}, rule, note_signature), "the rule is unknown");

  Update update{rule, is_row_wise, take_shared(program, inputs, signature), {}, {}};
  update.stages = take_stages(program, inputs);
  require(!is_row_wise || (update.stages.empty() && update.control.masters == MasterUse::kNone),
          "a row-wise rule takes neither stages nor masters");
  const std::vector<Setting> settings = take_settings(program);
  update.targets.reserve(numbers.size / 3);
  while (!program.empty()) {
    Target& target = update.targets.emplace_back();
    target.variable = take_integer(program, 0, update.control.turns.size - 1);
    target.setting = settings[take_integer(program, 0, static_cast<int64_t>(settings.size()) - 1)];
    const Buffer& weights = target.weights = state.take();
    require(is_float(weights.dtype), "a variable is not of a floating type");
    if (update.control.masters != MasterUse::kNone && is_narrow(weights.dtype)) {
      target.master = take_wide(state, weights).data;
    }
    for (int k = 0; signature.slots[k]; ++k) {
      target.slots[k] = take_slot(state, signature.slots[k], weights);
      require(is_row_wise || target.slots[k].dtype == target.slots[0].dtype,
              "a variable's moments differ in type");
    }
    target.copies = state.position();
    for (const Stage& stage : update.stages) {
      for (int k = 0; k < copies_of(stage.action); ++k) take_wide(state, weights);
    }
    const auto kind =
        take_choice(program, is_row_wise ? GradientKind::kRows : GradientKind::kDense);
    target.gradient = take_gradient(inputs, kind, weights.rows);
    check_fit(target.gradient, weights);
  }
  state.finish();
  inputs.finish();
  return update;
}

}  // namespace ko
