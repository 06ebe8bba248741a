// The update pass of a dense rule: widen, unscale and clip, run the rule and the wrappers, round,
// store. The pass that computes a trace's sums reads the same tensors, but writes none of them.
//
// keras_opt/_kernels/native/cuda_source.py generates the `Formula`: the trace's two programs and
// the number formats.
#pragma once

#include "moments.cuh"

namespace ko::cuda {

KO_DEVICE void find_busy_wrappers(const DenseArguments& call) {
  Stack stack{0, false};
  for (int s = 0, first = 0; s < call.wrapper_count;
       first += copies_of(call.wrappers[s++].action)) {
    const BusyWrapper wrapper(call.wrappers[s], first);
    if (wrapper.is_idle()) continue;
    stack.writes_back |= wrapper.writes_back();
    call.busy[stack.busy_count++] = wrapper;
  }
  *call.stack = stack;
}

// One thread per variable computes that variable's numbers. They need `pow` in double, which would
// cost time and registers if every warp of the update kernel computed it.
template <class Formula>
KO_DEVICE void prepare_dense(const DenseArguments& call) {
  using T = typename Formula::T;
  using Numbers = typename Formula::Numbers;
  const int i = thread_index();
  if (i == 0) find_busy_wrappers(call);
  if (i >= call.deal.tensors) return;
  const DenseTarget target = call.targets[i];
  const StepInfo h = call.control.step_info(target.variable, call.groups[target.group]);
  static_cast<DenseStep<T>*>(call.steps)[i] = {h.t, call.control.conditioner<T>(target.variable),
                                               call.control.offset(target.variable)};

  double x[Numbers::kValues], results[Numbers::kOutputs + 1];
  x[0] = static_cast<double>(h.t), x[1] = h.rate, x[2] = h.decay;
  constexpr int kFirstGiven = Numbers::kInputs - Formula::kGivenNumbers;
  KO_EACH(k, kFirstGiven - 3) x[3 + k] = call.constants[k];
  KO_EACH(k, Formula::kGivenNumbers) {
    x[kFirstGiven + k] = call.control.given_number(k, target.variable);
  }
  Numbers::run(x, results);
  T* const numbers = static_cast<T*>(call.numbers) + i * Numbers::kOutputs;
  KO_EACH(k, Numbers::kOutputs) numbers[k] = static_cast<T>(results[k]);
}

// One variable's update, a tile at a time. Any branch around a warp shuffle is the same in all
// lanes.
template <class Formula>
class TileUpdate {
  using T = typename Formula::T;
  using Elements = typename Formula::Elements;
  using State = typename Formula::State;
  using Weights = Format<Formula::kWeights>;
  using Gradients = Format<Formula::kGradient>;
  static constexpr bool kHasMaster = Formula::kHasMaster;
  static constexpr int kCount = Formula::kPerLane;
  using Values = Pack<T, kCount>;
  using Run = cuda::Run<kCount>;
  static constexpr int kNumbers = Formula::Numbers::kOutputs, kGiven = Formula::kGiven;

 public:
  KO_DEVICE TileUpdate(const DenseArguments& call, int tensor)
      : call_(call),
        target_(call.targets[tensor]),
        step_(static_cast<const DenseStep<T>*>(call.steps)[tensor]),
        stack_(*call.stack),
        state_(call.state + tensor * call.state_per_target),
        given_(call.given + tensor * kGiven),
        weights_(state_[0]),
        master_(state_[kHasMaster]),
        first_copies_(stack_.busy_count ? copy(call.busy[0], 0) : nullptr),
        slots_(state_ + 1 + kHasMaster),
        runs_rule_(step_.t > 0 && target_.gradient),
        stores_(runs_rule_ || (step_.t > 0 && kHasMaster) || stack_.writes_back) {
    KO_EACH(k, kNumbers) numbers_[k] = static_cast<const T*>(call.numbers)[tensor * kNumbers + k];
    is_aligned_ = Run::is_aligned(static_cast<const typename Weights::Stored*>(weights_)) &&
                  Run::is_aligned(static_cast<const typename Gradients::Stored*>(target_.gradient));
    if (kHasMaster) is_aligned_ &= Run::is_aligned(static_cast<const T*>(master_));
    is_aligned_ &= Run::is_aligned(static_cast<const T*>(first_copies_));
    slots_.each([&](const auto& slot, int) { is_aligned_ &= slot.is_aligned(); });
  }

  KO_DEVICE bool is_idle() const { return !stores_ && stack_.busy_count == 0; }
  KO_DEVICE bool runs_rule() const { return runs_rule_; }
  KO_DEVICE int64_t size() const { return target_.size; }

  KO_DEVICE void operator()(Run run) {
    const Loaded loaded = fetch(run);
    const Values before = widened(loaded);
    Values w = runs_rule_ ? run_rule(run, before, loaded) : before, first_copy = loaded.first_copy;
    for (int s = 0; s < stack_.busy_count; ++s) {
      const BusyWrapper wrapper = call_.busy[s];
      if (s > 0) first_copy = load<T>(copy(wrapper, 0), run);
      if (wrapper.action == Action::kSum) {
        run_sum(wrapper, run, w, first_copy);
      } else {
        run_blend(wrapper, run, w, wrapper.blend.seed ? before : first_copy);
      }
    }
    if (stores_) store_weights(run, w);
  }

  KO_DEVICE void add_terms(Run run, double* sums) {
    const Loaded loaded = fetch(run);
    Values terms[Elements::kOutputs];
    evaluate(widened(loaded), loaded, terms);
    KO_EACH(k, Elements::kOutputs) {
      T part = 0;  // most GPUs are slow in double
      KO_EACH(i, kCount) part += i < run.count ? terms[k][i] : 0;
      sums[k] += part;
    }
  }

 private:
  // A tile's values as they are stored. The slots keep theirs.
  struct Loaded {
    Pack<typename Weights::Stored, kCount> weights;
    Pack<typename Gradients::Stored, kCount> gradient;
    Values master, first_copy, given[kGiven + 1];
  };

  // Issues all of a tile's loads before any is used, so that it makes one trip to memory.
  KO_DEVICE Loaded fetch(Run run) {
    Loaded loaded{};
    if (runs_rule_) KO_EACH(k, kGiven) loaded.given[k] = load_given(given_[k], run);
    if (is_aligned_ && run.count == kCount) {
      fetch<kWhole>(run, loaded);
    } else {
      fetch<kSingly>(run, loaded);
    }
    return loaded;
  }

  template <Loading kHow>
  KO_DEVICE void fetch(Run run, Loaded& loaded) {
    loaded.weights = load<typename Weights::Stored, kHow>(weights_, run);
    if constexpr (kHasMaster) loaded.master = load<T, kHow>(master_, run);
    if (first_copies_) loaded.first_copy = load<T, kHow>(first_copies_, run);
    if (!runs_rule_) return;
    loaded.gradient = load<typename Gradients::Stored, kHow>(target_.gradient, run);
    slots_.each([&](auto& slot, int) { slot.template fetch<kHow>(run); });
  }

  KO_DEVICE void* copy(const BusyWrapper& wrapper, int k) const {
    return state_[1 + kHasMaster + State::kBuffers + wrapper.first_copy + k];
  }

  KO_DEVICE Values widened(const Loaded& loaded) const {
    Values w;
    KO_EACH(i, kCount) {
      w[i] = Weights::widened(loaded.weights[i]);
      if constexpr (kHasMaster) {
        const bool is_trusted = call_.control.masters == MasterUse::kTrusted;
        const T master = loaded.master[i];
        if (is_trusted || Weights::rounded(master) == loaded.weights[i]) w[i] = master;
      }
    }
    return w;
  }

  KO_DEVICE void store_weights(Run run, Values w) const {
    if constexpr (kIsNarrow<Formula::kWeights>) {
      if constexpr (kHasMaster) {
        store(master_, run, w);
      } else if (call_.control.rounds_stochastically && runs_rule_) {
        const Noise noise(target_.variable, step_.t, Noise::kWeights, step_.offset);
        KO_EACH(i, kCount) w[i] = Weights::dithered(w[i], noise(run.at + i));
      }
      Pack<uint16_t, kCount> rounded;
      KO_EACH(i, kCount) rounded.put(i, Weights::rounded(w[i]));
      store(weights_, run, rounded);
    } else {
      store(weights_, run, w);
    }
  }

  static KO_DEVICE Values load_given(const Given given, Run run) {
    if (given.repeats == 1) return load<T>(given.data, run);
    Values values;
    KO_EACH(i, kCount) {
      values[i] = i < run.count ? static_cast<const T*>(given.data)[given.place_of(run.at + i)] : 0;
    }
    return values;
  }

  KO_DEVICE void evaluate(const Values& w, const Loaded& loaded, Values* outputs) {
    KO_EACH(i, kCount) {
      T x[Elements::kValues], results[Elements::kOutputs];
      x[0] = w[i], x[1] = step_.condition(static_cast<T>(Gradients::widened(loaded.gradient[i])));
      slots_.each([&](const auto& slot, int k) { x[2 + k] = slot[i]; });
      KO_EACH(k, kGiven) x[2 + State::kCount + k] = loaded.given[k][i];
      KO_EACH(k, kNumbers) x[2 + State::kCount + kGiven + k] = numbers_[k];
      Elements::run(x, results);
      KO_EACH(k, Elements::kOutputs) outputs[k][i] = results[k];
    }
  }

  KO_DEVICE Values run_rule(Run run, const Values& w, const Loaded& loaded) {
    Values outputs[Elements::kOutputs];  // the weights, and then the slots
    evaluate(w, loaded, outputs);
    slots_.each([&](const auto& slot, int k) {
      slot.put(run, outputs[1 + k],
               Noise(target_.variable, step_.t, Noise::kFirstSlot + k, step_.offset));
    });
    return outputs[0];
  }

  KO_DEVICE void run_blend(const BusyWrapper& wrapper, Run run, Values& w, Values kept) const {
    const bool blends = wrapper.blend.weight != 0;
    if (blends) {
      KO_EACH(i, kCount) kept[i] = wrapper.blend(w[i], kept[i]);
    }
    if (blends || wrapper.blend.seed) store(copy(wrapper, 0), run, kept);
    if (wrapper.blend.write_back) w = kept;
  }

  KO_DEVICE void run_sum(const BusyWrapper& wrapper, Run run, const Values& w,
                         Values recent) const {
    const bool moves_banked = wrapper.sum.bank || wrapper.sum.close;
    Values banked{}, closed{};
    if (moves_banked) banked = load<T>(copy(wrapper, 1), run);
    KO_EACH(i, kCount) wrapper.sum(w[i], recent[i], banked[i], closed[i]);
    store(copy(wrapper, 0), run, recent);
    if (moves_banked) store(copy(wrapper, 1), run, banked);
    if (wrapper.sum.close) store(copy(wrapper, 2), run, closed);
  }

  const DenseArguments& call_;
  const DenseTarget target_;
  const DenseStep<T> step_;
  const Stack stack_;
  void* const* const state_;
  const Given* const given_;
  void *const weights_, *const master_, *const first_copies_;
  State slots_;
  const bool runs_rule_, stores_;
  bool is_aligned_;
  T numbers_[kNumbers + 1];  // an array cannot be empty
};

template <class Formula>
KO_DEVICE void update_tiles(const DenseArguments& call) {
  Share share;
  if (!find_share(call.deal, share)) return;
  TileUpdate<Formula> update(call, share.tensor);
  if (update.is_idle()) return;
  using Run = cuda::Run<Formula::kPerLane>;
  for (int64_t tile = share.first; tile * Run::kTile < update.size(); tile += share.stride) {
    update(Run::in_tile(tile, update.size()));
  }
}

template <class Formula>
KO_DEVICE void sum_tiles(const DenseArguments& call) {
  constexpr int kSums = Formula::Elements::kOutputs;
  Share share;
  if (!find_share(call.deal, share)) return;
  TileUpdate<Formula> update(call, share.tensor);
  const int64_t size = update.runs_rule() ? update.size() : 0;
  double sums[kSums] = {};
  using Run = cuda::Run<Formula::kPerLane>;
  for (int64_t tile = share.first; tile * Run::kTile < size; tile += share.stride) {
    update.add_terms(Run::in_tile(tile, size), sums);
  }
  KO_EACH(k, kSums) {
    const double total = warp_sum(sums[k]);
    if (lane() == 0) call.parts[warp_index() * kSums + k] = total;
  }
}

}  // namespace ko::cuda
