// The update pass of the row-wise rules. It updates the touched rows, and sweeps the whole table
// before or after that if the rule asks for it in this step.
#include <optional>

#include "cpu_merge.h"
#include "cpu_row_interpreter.h"

namespace ko::cpu {
namespace {

int64_t width_of(const Target& target) {
  return target.weights.rows ? target.weights.size / target.weights.rows : 0;
}

// What a step computes once for each table.
struct Table {
  std::vector<double> numbers;  // the outputs of the trace's `numbers`
  MergedRows merged;
};

// Runs one phase on one table.
template <class T>
class RowUpdate {
 public:
  RowUpdate(const Update& update, const Target& target, const Table& table, Phase phase)
      : update_(update),
        target_(target),
        merged_(table.merged),
        phase_(phase),
        width_(width_of(target)),
        conditioner_(update.control.conditioner<T>(target.variable)),
        noise_(target.variable, update.control.step_info(target.variable, target.group).t,
               phase == kAfter ? Noise::kSweep : Noise::kWeights,
               update.control.offset(target.variable)) {}

  // Calls change(row) on each row of the chunk.
  template <class Conversions, class Change>
  void run(const Chunk& chunk, T* g, T* scratch, const Change& change) const {
    const Buffer& weights = target_.weights;
    const RowProgram& rows = update_.trace.rows[phase_];
    const bool stores_narrow = is_narrow(weights.dtype) && rows.program.outputs[0] != 0;
    const int64_t half = rows.is_on_halves ? width_ / 2 : 0;
    for (int64_t i = chunk.begin; i < chunk.end; ++i) {
      const int64_t id = phase_ == kTouched ? load_gradient<Conversions>(i, g, scratch) : i;
      if (id < 0) continue;
      T* w = widened<Conversions>(weights.data, weights.dtype, id * width_, width_, scratch);
      change(Row<T>{w + half, phase_ == kTouched ? g : w, width_ - half, id, target_.slots});
      if constexpr (std::is_same_v<T, float>) {
        if (!stores_narrow) continue;
        store_narrow<Conversions>(w, weights, id * width_, width_,
                                  update_.control.rounds_stochastically ? &noise_ : nullptr);
      }
    }
  }

 private:
  // How many rows ahead to prefetch. Rows are scattered over the table, so most miss the cache.
  static constexpr int64_t kRowsAhead = 16;

  // Fills `g` and returns the row's id, or -1 for a row of a dense gradient that is all zero.
  template <class Conversions>
  int64_t load_gradient(int64_t i, T* g, T* scratch) const {
    const Buffer& values = target_.gradient.values;
    const T* raw = g;
    int64_t id = i;
    if (target_.gradient.kind == GradientKind::kRows) {
      if (i + kRowsAhead < merged_.count()) prefetch_row(i + kRowsAhead);
      merged_.sum<Conversions>(i, g, scratch);
      id = merged_.id(i);
    } else {
      raw = widened<Conversions>(values.data, values.dtype, i * width_, width_, g);
      int32_t is_touched = 0;
      for (int64_t j = 0; j < width_; ++j) is_touched |= raw[j] != 0;
      if (!is_touched) return -1;
    }
    const Conditioner<T> condition = conditioner_;
    KO_SIMD
    for (int64_t j = 0; j < width_; ++j) g[j] = condition(raw[j]);
    return id;
  }

  void prefetch_row(int64_t i) const {
    const auto fetch = [id = merged_.id(i)](const void* data, int64_t bytes) {
      const char* row = static_cast<const char*>(data) + id * bytes;
      prefetch(row, std::min(bytes, MergedRows::kPrefetchBytes));
    };
    fetch(target_.weights.data, width_ * size_of(target_.weights.dtype));
    for (size_t k = 0; k < update_.slots.size(); ++k) {
      const int64_t values = update_.slots[k] == SlotKind::kExact ? width_ : 1;
      fetch(target_.slots[k].data, values * size_of(target_.slots[k].dtype));
    }
  }

  const Update& update_;
  const Target& target_;
  const MergedRows& merged_;
  const Phase phase_;
  const int64_t width_;
  const Conditioner<T> conditioner_;
  const Noise noise_;
};

template <class T>
void update_chunk(const Update& update, const Table& table, Phase phase,
                  const std::vector<CompiledLoop>& loops, const Chunk& chunk) {
  const Target& target = update.targets[chunk.item];
  const RowProgram& program = update.trace.rows[phase];
  const double* numbers = table.numbers.data() + kPhases;
  const int64_t width = width_of(target);
  const RowLoop<T> loop = find_loop<RowLoop<T>, T>(loops);
  std::optional<RowInterpreter<T>> interpreter;
  if (!loop) {
    count_interpreted_chunk();
    interpreter.emplace(program, numbers, width - (program.is_on_halves ? width / 2 : 0));
  }

  const RowUpdate<T> rows(update, target, table, phase);
  RowScratch<T> scratch(width);
  vectorized([&](auto conversions) {
    rows.template run<decltype(conversions)>(
        chunk, scratch.first(), scratch.second(),
        [&](const Row<T>& row) { loop ? loop(row, numbers) : interpreter->run(row); });
  });
}

}  // namespace

void update_rows(const Update& update, Executor executor) {
  std::vector<Table> tables(update.targets.size());
  Chunks merges, chunks[kPhases];
  for (size_t i = 0; i < update.targets.size(); ++i) {
    const Target& target = update.targets[i];
    const StepInfo h = update.control.step_info(target.variable, target.group);
    if (h.t <= 0 || target.gradient.kind == GradientKind::kNone) continue;
    const int64_t rows = target.weights.rows, width = width_of(target);
    std::vector<double>& numbers = tables[i].numbers;
    numbers.resize(update.trace.numbers.outputs.size());
    const int count = update.trace.given_numbers;
    const auto given = [&](int k) { return update.control.given_to_rows(k, count, width); };
    work_out_numbers(update.trace, h, given, numbers.data());
    for (Phase sweep : {kBefore, kAfter}) {
      if (update.trace.rows[sweep].exists() && numbers[sweep]) chunks[sweep].add(i, rows, width);
    }
    if (target.gradient.kind == GradientKind::kDense) chunks[kTouched].add(i, rows, width);
    if (target.gradient.kind == GradientKind::kRows) merges.add(i, 1, target.gradient.ids.size * 8);
  }
  merges.run(executor, [&](const Chunk& chunk, int64_t) {
    tables[chunk.item].merged = MergedRows(update.targets[chunk.item].gradient);
  });
  for (const Chunk& chunk : merges.all()) {
    const size_t i = chunk.item;
    chunks[kTouched].add(i, tables[i].merged.count(), width_of(update.targets[i]));
  }

  for (Phase phase : {kBefore, kTouched, kAfter}) {
    if (chunks[phase].all().empty()) continue;
    const std::vector<CompiledLoop> loops = loops_for(update.trace.rows[phase].program);
    chunks[phase].run(executor, [&](const Chunk& chunk, int64_t) {
      const bool is_double = update.targets[chunk.item].weights.dtype == DType::kFloat64;
      (is_double ? update_chunk<double> : update_chunk<float>)(update, tables[chunk.item], phase,
                                                               loops, chunk);
    });
  }
}

}  // namespace ko::cpu
