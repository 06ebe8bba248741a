// The update pass of the element-wise rules: widen, condition, rule, stages, round, store.
#include <utility>

#include "cpu_blocks.h"

namespace ko::cpu {
namespace {

// A stage that acts in this step. Idle stages are left out, so their copies are never touched.
struct BusyStage {
  Action action;
  int first_copy;
  Blend blend;
  Sum sum;
};

std::vector<BusyStage> busy_stages(const std::vector<Stage>& stages) {
  std::vector<BusyStage> busy;
  int first_copy = 0;
  for (const Stage& stage : stages) {
    double controls[kControlsPerStage];
    bool acts = false;
    for (int k = 0; k < kControlsPerStage; ++k) {
      controls[k] = number_at(stage.controls[k].data, stage.controls[k].dtype, 0);
      acts |= controls[k] != 0;
    }
    if (acts) busy.push_back({stage.action, first_copy, Blend(controls), Sum(controls)});
    first_copy += copies_of(stage.action);
  }
  return busy;
}

template <class Visit, int... kIndices>
void for_each_index(std::integer_sequence<int, kIndices...>, [[maybe_unused]] const Visit& visit) {
  (visit(std::integral_constant<int, kIndices>{}), ...);
}

// One variable's update, a block at a time.
template <class Rule, class T>
class BlockUpdate {
 public:
  BlockUpdate(const Control& control, const std::vector<BusyStage>& stages, const Target& target)
      : control_(control),
        stages_(stages),
        target_(target),
        hyper_(control.hyper(target.variable, target.setting)),
        rule_(hyper_),
        conditioner_(control.conditioner<T>(target.variable)),
        runs_rule_(hyper_.t > 0 && target.gradient.kind == GradientKind::kDense),
        // Without a rule, a turn means: bring the master and the variable into step.
        stores_(runs_rule_ || (hyper_.t > 0 && std::is_same_v<Rule, Keep<T>> && target.master)) {
    for (const BusyStage& stage : stages) {
      stores_ |= stage.action == Action::kBlend && stage.blend.writes_back;
    }
  }

  bool is_idle() const { return !stores_ && stages_.empty(); }

  template <class Conversions>
  void run(int64_t at, int64_t n) const {
    alignas(64) T scratch[kBlock];
    T* w = load_weights<Conversions>(at, n, scratch);
    for (const BusyStage& stage : stages_) {
      if (stage.action == Action::kBlend && stage.blend.seeds) convert(w, n, copy(stage, 0, at));
    }
    if (runs_rule_) run_rule<Conversions>(w, at, n);
    for (const BusyStage& stage : stages_) run_stage(stage, w, at, n);
    if (stores_) store_weights<Conversions>(w, at, n);
  }

 private:
  static constexpr int kSlots = Rule::kSignature.slot_count();

  static constexpr bool is_signed(int k) { return Rule::kSignature.slots[k] == 's'; }

  template <class Visit>
  static void for_each_slot(const Visit& visit) {
    for_each_index(std::make_integer_sequence<int, kSlots>{}, visit);
  }

  T* copy(const BusyStage& stage, int k, int64_t at) const {
    return static_cast<T*>(target_.copies[stage.first_copy + k].data) + at;
  }

  template <class Conversions>
  T* load_weights(int64_t at, int64_t n, T* scratch) const {
    if constexpr (std::is_same_v<T, float>) {
      if (target_.master) {
        if (control_.masters == MasterUse::kTrusted) return static_cast<T*>(target_.master) + at;
        return checked_master<Conversions>(target_, at, n, scratch);
      }
    }
    return widened<Conversions>(target_.weights.data, target_.weights.dtype, at, n, scratch);
  }

  template <class Conversions>
  void store_weights(T* w, int64_t at, int64_t n) const {
    if constexpr (std::is_same_v<T, float>) {
      if (!is_narrow(target_.weights.dtype)) return;  // these were updated where they lie
      if (target_.master) convert(w, n, static_cast<T*>(target_.master) + at);
      const Noise noise(target_.variable, hyper_.t, Noise::kWeights);
      const bool dithers = control_.dithers && runs_rule_;
      store_narrow<Conversions>(w, target_.weights, at, n, dithers ? &noise : nullptr);
    }
  }

  template <class Conversions>
  void run_rule(T* w, int64_t at, int64_t n) const {
    alignas(64) T scratch[kBlock];
    const Buffer& values = target_.gradient.values;
    const T* g = widened<Conversions>(values.data, values.dtype, at, n, scratch);
    if constexpr (kSlots > 0) {
      if (target_.slots[0].dtype != kDType<T>) return run_on_small_moments(w, g, at, n);
    }
    T* slots[kMaxSlots] = {};
    for_each_slot([&](auto k) { slots[k] = static_cast<T*>(target_.slots[k].data) + at; });
    run_on_elements(
        w, g, n, [&](int k, int i) { return slots[k][i]; },
        [&](int k, int i, T value) { slots[k][i] = value; });
  }

  void run_on_small_moments(T* w, const T* g, int64_t at, int64_t n) const {
    if (at + 2 * kBlock <= target_.weights.size) prefetch_block(at + kBlock);
    alignas(64) uint16_t scratch[kSlots][kBlock];
    uint16_t* slots[kSlots];
    Noise noise[kSlots];
    for_each_slot([&](auto k) {
      slots[k] = load_small_moments<is_signed(k)>(target_.slots[k], at, n, scratch[k]);
      noise[k] = Noise(target_.variable, hyper_.t, Noise::kFirstSlot + k);
    });
    const int dropped = dropped_bits(target_.slots[0].dtype);
    const uint32_t first = at;
    run_on_elements(
        w, g, n, [&](int k, int i) { return from_bfloat16(slots[k][i]); },
        [&](int k, int i, T value) {
          slots[k][i] = to_small_moment(value, noise[k].strided(first + i, dropped));
        });
    for_each_slot(
        [&](auto k) { store_small_moments<is_signed(k)>(slots[k], target_.slots[k], at, n); });
  }

  // Memory would stand idle while small moments are converted.
  void prefetch_block(int64_t at) const {
    const auto fetch = [at](const auto& tensor) {
      const int64_t size = size_of(tensor.dtype);
      prefetch(static_cast<const char*>(tensor.data) + at * size, kBlock * size);
    };
    fetch(target_.weights), fetch(target_.gradient.values);
    for_each_slot([&](auto k) { fetch(target_.slots[k]); });
  }

  template <class Load, class Store>
  void run_on_elements(T* w, const T* g, int n, const Load& load, const Store& store) const {
    const Rule rule = rule_;
    const Conditioner<T> condition = conditioner_;
    KO_SIMD
    for (int i = 0; i < n; ++i) {
      T state[kMaxSlots];
      for_each_slot([&](auto k) { state[k] = load(k, i); });
      w[i] = rule(w[i], condition(g[i]), state);
      for_each_slot([&](auto k) { store(k, i, state[k]); });
    }
  }

  void run_stage(const BusyStage stage, T* w, int64_t at, int64_t n) const {
    T* first = copy(stage, 0, at);
    if (stage.action == Action::kSum) {
      T *banked = copy(stage, 1, at), *closed = copy(stage, 2, at);
      KO_SIMD
      for (int64_t i = 0; i < n; ++i) stage.sum(w[i], first[i], banked[i], closed[i]);
      return;
    }
    if (stage.blend.c != 0) {
      KO_SIMD
      for (int64_t i = 0; i < n; ++i) first[i] = stage.blend(w[i], first[i]);
    }
    if (stage.blend.writes_back) convert(first, n, w);
  }

  const Control& control_;
  const std::vector<BusyStage>& stages_;
  const Target& target_;
  const Hyper hyper_;
  const Rule rule_;
  const Conditioner<T> conditioner_;
  const bool runs_rule_;
  bool stores_;
};

template <class Rule, class T>
void update_chunk(const Update& update, const std::vector<BusyStage>& stages, const Chunk& chunk) {
  const BlockUpdate<Rule, T> blocks(update.control, stages, update.targets[chunk.item]);
  if (blocks.is_idle()) return;
  vectorized([&](auto conversions) {
    for (int64_t at = chunk.begin; at < chunk.end; at += kBlock) {
      blocks.template run<decltype(conversions)>(at, std::min(kBlock, chunk.end - at));
    }
  });
}

}  // namespace

void update_dense(const Update& update, Executor executor) {
  static_assert(Chunks::kValuesPerChunk % kBlock == 0 && kBlock % int8::kBlock == 0);
  const std::vector<BusyStage> stages = busy_stages(update.stages);
  const Buffer& turns = update.control.turns;
  Chunks chunks;
  for (size_t i = 0; i < update.targets.size(); ++i) {
    const Target& target = update.targets[i];
    const bool has_turn = integer_at(turns.data, turns.dtype, target.variable) > 0;
    if (!stages.empty() || (has_turn && (target.master || target.gradient.values.size))) {
      chunks.add(i, target.weights.size);
    }
  }
  with_rule(DenseRules{}, update.rule, [&](auto tag) {
    using Tag = decltype(tag);
    chunks.run(executor, [&](const Chunk& chunk, int64_t) {
      if (update.targets[chunk.item].weights.dtype == DType::kFloat64) {
        update_chunk<typename Tag::template For<double>, double>(update, stages, chunk);
      } else {
        update_chunk<typename Tag::template For<float>, float>(update, stages, chunk);
      }
    });
  });
}

}  // namespace ko::cpu
