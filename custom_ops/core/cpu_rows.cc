// The update pass of the row-wise rules: a sweep if one is due, the touched rows, a sweep.
#include "cpu_merge.h"
#include "row_rules.h"

namespace ko::cpu {
namespace {

// The `Row` of row_rules.h on one core.
template <class T>
struct Row {
  T *w, *g;
  int64_t width, id;
  const Slot* slots;

  T* elements(int k) const { return static_cast<T*>(slots[k].data) + id * width; }
  T number(int k) const { return static_cast<const T*>(slots[k].data)[id]; }
  void set_number(int k, T value) const { static_cast<T*>(slots[k].data)[id] = value; }
  int64_t clock(int k) const { return integer_at(slots[k].data, slots[k].dtype, id); }
  void set_clock(int k, int64_t t) const { set_integer(slots[k].data, slots[k].dtype, id, t); }

  template <class Body>
  void each(int64_t n, const Body& body) const {
    KO_SIMD
    for (int64_t j = 0; j < n; ++j) body(j);
  }

  template <class Term>
  T sum(const Term& term) const {
    return sum_in_lanes<T, 16>(width, term);
  }
};

enum class Phase { kBefore, kTouched, kAfter };

int64_t width_of(const Target& target) {
  return target.weights.rows ? target.weights.size / target.weights.rows : 0;
}

// One table's share of one phase.
template <class Rule, class T>
class RowUpdate {
 public:
  RowUpdate(const Control& control, const Target& target, const MergedRows& merged, Phase phase)
      : target_(target),
        merged_(merged),
        phase_(phase),
        width_(width_of(target)),
        step_(control.step_info(target.variable, target.group)),
        conditioner_(control.conditioner<T>(target.variable)),
        noise_(target.variable, step_.t, phase == Phase::kAfter ? Noise::kSweep : Noise::kWeights),
        rounds_stochastically_(control.rounds_stochastically) {}

  template <class Conversions>
  void run(const Chunk& chunk, T* g, T* scratch) const {
    const Rule rule(step_);
    const Buffer& weights = target_.weights;
    for (int64_t i = chunk.begin; i < chunk.end; ++i) {
      const int64_t id = phase_ == Phase::kTouched ? load_gradient<Conversions>(i, g, scratch) : i;
      if (id < 0) continue;
      T* w = widened<Conversions>(weights.data, weights.dtype, id * width_, width_, scratch);
      const Row<T> row{w, g, width_, id, target_.slots};
      if (phase_ == Phase::kBefore) {
        rule.before(row);
        continue;
      }
      if (phase_ == Phase::kTouched) {
        rule(row);
      } else if (!rule.after(row)) {
        continue;
      }
      if constexpr (std::is_same_v<T, float>) {
        if (!is_narrow(weights.dtype)) continue;
        store_narrow<Conversions>(w, weights, id * width_, width_,
                                  rounds_stochastically_ ? &noise_ : nullptr);
      }
    }
  }

 private:
  // Rows lie scattered over the table, so each would otherwise wait for memory.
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
    merged_.prefetch_values(i);
    fetch(target_.weights.data, width_ * size_of(target_.weights.dtype));
    for (int k = 0; k < Rule::kSignature.slot_count(); ++k) {
      const int64_t values = Rule::kSignature.slots[k] == SlotKind::kExact ? width_ : 1;
      fetch(target_.slots[k].data, values * size_of(target_.slots[k].dtype));
    }
  }

  const Target& target_;
  const MergedRows& merged_;
  const Phase phase_;
  const int64_t width_;
  const StepInfo step_;
  const Conditioner<T> conditioner_;
  const Noise noise_;
  const bool rounds_stochastically_;
};

template <class Rule, class T>
void update_chunk(const Control& control, const Target& target, const MergedRows& merged,
                  Phase phase, const Chunk& chunk) {
  const RowUpdate<Rule, T> rows(control, target, merged, phase);
  RowScratch<T> scratch(width_of(target));
  vectorized([&](auto conversions) {
    rows.template run<decltype(conversions)>(chunk, scratch.first(), scratch.second());
  });
}

template <class Tag>
void run_rule(const Update& update, Executor executor) {
  using Single = typename Tag::template For<float>;
  using Double = typename Tag::template For<double>;
  std::vector<MergedRows> merged(update.targets.size());
  Chunks merges, before, touched, after;
  for (size_t i = 0; i < update.targets.size(); ++i) {
    const Target& target = update.targets[i];
    const StepInfo step = update.control.step_info(target.variable, target.group);
    if (step.t <= 0 || target.gradient.kind == GradientKind::kNone) continue;
    const Single rule(step);
    const int64_t rows = target.weights.rows, width = width_of(target);
    if (rule.sweeps_before()) before.add(i, rows, width);
    if (target.gradient.kind == GradientKind::kDense) touched.add(i, rows, width);
    if (target.gradient.kind == GradientKind::kRows) merges.add(i, 1, target.gradient.ids.size * 8);
    if (rule.sweeps_after()) after.add(i, rows, width);
  }
  merges.run(executor, [&](const Chunk& chunk, int64_t) {
    merged[chunk.item] = MergedRows(update.targets[chunk.item].gradient);
  });
  for (const Chunk& chunk : merges.all()) {
    touched.add(chunk.item, merged[chunk.item].count(), width_of(update.targets[chunk.item]));
  }

  const auto run_phase = [&](const Chunks& chunks, Phase phase) {
    chunks.run(executor, [&](const Chunk& chunk, int64_t) {
      const Target& target = update.targets[chunk.item];
      if (target.weights.dtype == DType::kFloat64) {
        update_chunk<Double, double>(update.control, target, merged[chunk.item], phase, chunk);
      } else {
        update_chunk<Single, float>(update.control, target, merged[chunk.item], phase, chunk);
      }
    });
  };
  run_phase(before, Phase::kBefore);
  run_phase(touched, Phase::kTouched);
  run_phase(after, Phase::kAfter);
}

}  // namespace

void update_rows(const Update& update, Executor executor) {
  with_rule(RowRules{}, update.rule, [&](auto tag) { run_rule<decltype(tag)>(update, executor); });
}

}  // namespace ko::cpu
