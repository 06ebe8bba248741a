// The update pass of the element-wise rules: widen, condition, rule, wrappers, round, store.
#include "constants.cuh"
#include "dense_rules.cuh"
#include "kernels.cuh"
#include "moments.cuh"

namespace ko::cuda {
namespace {

constexpr int64_t kLeastValuesPerWarp = 8 * kTile;
constexpr int kMostWarps = 1 << 16;  // some twenty times what an H100 holds at once

struct StackSummary {
  int busy_count;
  bool writes_back;
};

// The wrappers of a call. Both pointers are null if it has none.
struct Stack {
  BusyWrapper* busy = nullptr;
  StackSummary* summary = nullptr;
  int copies_per_target = 0;
};

__global__ void find_busy_wrappers(const Wrapper* wrappers, int count, Stack stack) {
  if (thread_index() != 0) return;
  StackSummary summary{0, false};
  for (int s = 0, first_copy = 0; s < count; first_copy += copies_of(wrappers[s++].action)) {
    const BusyWrapper wrapper(wrappers[s], first_copy);
    if (wrapper.is_idle()) continue;
    summary.writes_back |= wrapper.writes_back();
    stack.busy[summary.busy_count++] = wrapper;
  }
  *stack.summary = summary;
}

// A Signature lives on the host. Device code can use only plain numbers that were made from it.
constexpr unsigned signed_slots(const Signature& signature) {
  unsigned mask = 0;
  for (int k = 0; k < kMaxSlots; ++k) mask |= (signature.slots[k] == SlotKind::kSigned) << k;
  return mask;
}

template <class Rule, class T>
struct Launch {
  Deal deal;
  const Target* targets;
  const Constants<Rule, T>* constants;
  void* const* copies;
  Stack stack;
  MasterUse masters;
  bool rounds_stochastically;
};

// One variable's update, a tile at a time. No branch around an exchange depends on the lane.
template <class Rule, class T>
class TileUpdate {
 public:
  KO_DEVICE TileUpdate(const Launch<Rule, T>& launch, int tensor)
      : launch_(launch),
        target_(launch.targets[tensor]),
        constants_(launch.constants[tensor]),
        first_copy_(tensor * launch.stack.copies_per_target),
        runs_rule_(constants_.t > 0 && target_.gradient.kind == GradientKind::kDense) {
    const StackSummary stack = launch.stack.summary ? *launch.stack.summary : StackSummary{};
    busy_count_ = stack.busy_count;
    stores_ = runs_rule_ || (constants_.t > 0 && target_.master) || stack.writes_back;
  }

  KO_DEVICE bool is_idle() const { return !stores_ && busy_count_ == 0; }

  KO_DEVICE void operator()(Run run) const {
    const Fetched<T> weights = fetch_weights(run);
    // The first wrapper's copy is asked for now, so that it arrives along with the rule's tensors.
    Quad<T> first{};
    if (busy_count_) first = load<T>(copy(launch_.stack.busy[0], 0), run);
    Quad<T> before, w;
    if (runs_rule_) {
      run_rule(run, weights, before, w);
    } else {
      w = before = widened(weights);
    }
    for (int s = 0; s < busy_count_; ++s) {
      const BusyWrapper wrapper = launch_.stack.busy[s];
      if (s > 0) first = load<T>(copy(wrapper, 0), run);
      if (wrapper.action == Action::kSum) {
        run_sum(wrapper, run, w, first);
      } else {
        run_blend(wrapper, run, w, wrapper.blend.seed ? before : first);
      }
    }
    if (stores_) store_weights(run, w);
  }

 private:
  static constexpr int kSlots = Rule::kSignature.slot_count();
  static constexpr unsigned kSignedSlots = signed_slots(Rule::kSignature);
  static constexpr bool kMayBeNarrow = std::is_same_v<T, float>;

  KO_DEVICE void* copy(const BusyWrapper& wrapper, int k) const {
    return launch_.copies[first_copy_ + wrapper.first_copy + k];
  }

  KO_DEVICE bool has_narrow_weights() const {
    return kMayBeNarrow && is_narrow(target_.weights.dtype);
  }

  KO_DEVICE Fetched<T> fetch_weights(Run run) const {
    Fetched<T> weights;
    const void* wide = has_narrow_weights() ? target_.master : target_.weights.data;
    if (wide) weights.wide = load<T>(wide, run);
    if (has_narrow_weights()) weights.narrow.load(target_.weights.data, run);
    return weights;
  }

  KO_DEVICE Quad<T> widened(const Fetched<T>& weights) const {
    if (!has_narrow_weights()) return weights.wide;
    if (launch_.masters == MasterUse::kTrusted) return weights.wide;
    const DType dtype = target_.weights.dtype;
    Quad<T> w = weights.widened(dtype);
    if (target_.master) {
      KO_EACH_OF_QUAD(i) {
        if (to_narrow(weights.wide[i], dtype) == weights.narrow[i]) w[i] = weights.wide[i];
      }
    }
    return w;
  }

  KO_DEVICE void store_weights(Run run, Quad<T> w) const {
    void* wide = has_narrow_weights() ? target_.master : target_.weights.data;
    if (wide) store(wide, run, w);
    if (!has_narrow_weights()) return;
    const DType dtype = target_.weights.dtype;
    if (launch_.rounds_stochastically && runs_rule_) {
      const Noise noise(target_.variable, constants_.t, Noise::kWeights);
      KO_EACH_OF_QUAD(i) w[i] = dither_to_narrow(w[i], dtype, noise(run.at + i));
    }
    Packed<uint16_t> rounded;
    KO_EACH_OF_QUAD(i) rounded.put(i, to_narrow(w[i], dtype));
    rounded.store(target_.weights.data, run);
  }

  KO_DEVICE void run_rule(Run run, const Fetched<T>& weights, Quad<T>& before, Quad<T>& w) const {
    const Buffer& values = target_.gradient.values;
    Fetched<T> gradient;
    gradient.fetch(values.data, values.dtype, run);
    FetchedMoment<T> fetched[kMaxSlots];
#pragma unroll
    for (int k = 0; k != kSlots; ++k) fetched[k].fetch(target_.slots[k], run);

    before = widened(weights);
    const Quad<T> g = gradient.widened(values.dtype);
    Quad<T> moments[kMaxSlots];
#pragma unroll
    for (int k = 0; k != kSlots; ++k) {
      moments[k] = fetched[k].widened(target_.slots[k].dtype, kSignedSlots >> k & 1);
    }

    KO_EACH_OF_QUAD(i) {
      T state[kMaxSlots];
#pragma unroll
      for (int k = 0; k != kSlots; ++k) state[k] = moments[k][i];
      w[i] = constants_.rule(before[i], constants_.condition(g[i]), state);
#pragma unroll
      for (int k = 0; k != kSlots; ++k) moments[k][i] = state[k];
    }

#pragma unroll
    for (int k = 0; k != kSlots; ++k) {
      const Noise noise(target_.variable, constants_.t, Noise::kFirstSlot + k);
      store_moment(target_.slots[k], kSignedSlots >> k & 1, run, moments[k], noise);
    }
  }

  KO_DEVICE void run_blend(const BusyWrapper& wrapper, Run run, Quad<T>& w, Quad<T> kept) const {
    const bool blends = wrapper.blend.weight != 0;
    if (blends) {
      KO_EACH_OF_QUAD(i) kept[i] = wrapper.blend(w[i], kept[i]);
    }
    if (blends || wrapper.blend.seed) store(copy(wrapper, 0), run, kept);
    if (wrapper.blend.write_back) w = kept;
  }

  KO_DEVICE void run_sum(const BusyWrapper& wrapper, Run run, const Quad<T>& w,
                         Quad<T> recent) const {
    const bool moves_banked = wrapper.sum.bank || wrapper.sum.close;
    Quad<T> banked{}, closed{};
    if (moves_banked) banked = load<T>(copy(wrapper, 1), run);
    KO_EACH_OF_QUAD(i) wrapper.sum(w[i], recent[i], banked[i], closed[i]);
    store(copy(wrapper, 0), run, recent);
    if (moves_banked) store(copy(wrapper, 1), run, banked);
    if (wrapper.sum.close) store(copy(wrapper, 2), run, closed);
  }

  const Launch<Rule, T>& launch_;
  const Target& target_;
  const Constants<Rule, T>& constants_;
  const int first_copy_;
  const bool runs_rule_;
  int busy_count_;
  bool stores_;
};

// Left to itself (0), ptxas spills a few registers of the float64 kernels to fit one more block.
template <class T>
constexpr int kLeastBlocks = std::is_same_v<T, double> ? 1 : 0;

template <class Rule, class T>
__global__ void __launch_bounds__(kThreadsPerBlock, kLeastBlocks<T>)
    update_tiles(const __grid_constant__ Launch<Rule, T> launch) {
  Share share;
  if (!launch.deal.find(share)) return;
  const TileUpdate<Rule, T> update(launch, share.tensor);
  if (update.is_idle()) return;
  const int64_t size = launch.targets[share.tensor].weights.size;
  for (int64_t tile = share.first; tile * kTile < size; tile += share.stride) {
    update(Run(tile, size));
  }
}

template <class Rule, class T>
void update_in(const Update& update, const Stream& stream) {
  const std::vector<Target> targets = targets_in<T>(update);
  if (targets.empty()) return;
  const int count = targets.size(), wrapper_count = update.wrappers.size();
  Stack stack;
  for (const Wrapper& wrapper : update.wrappers)
    stack.copies_per_target += copies_of(wrapper.action);
  std::vector<Work> work;
  std::vector<void*> copies;
  for (const Target& target : targets) {
    work.push_back({divide_up(target.weights.size, kTile), kTile});
    for (int k = 0; k < stack.copies_per_target; ++k) copies.push_back(target.copies[k].data);
  }
  const std::vector<int> starts = deal(work, kLeastValuesPerWarp, kMostWarps);

  Launch<Rule, T> launch{};
  const Wrapper* wrappers;
  std::tie(launch.targets, launch.copies, launch.deal.starts, wrappers) =
      stream.upload(targets, copies, starts, update.wrappers);
  if (wrapper_count) {
    stack.busy = stream.allocate<BusyWrapper>(wrapper_count);
    stack.summary = stream.allocate<StackSummary>(1);
    stream.launch(find_busy_wrappers, 1, wrappers, wrapper_count, stack);
  }
  launch.deal.tensors = count;
  launch.constants = constants_of<Rule, T>(update.control, launch.targets, count, stream);
  launch.stack = stack;
  launch.masters = update.control.masters;
  launch.rounds_stochastically = update.control.rounds_stochastically;
  stream.launch(update_tiles<Rule, T>, starts.back(), launch);
}

}  // namespace

void update_dense(const Update& update, const Stream& stream) {
  with_rule(DenseRules{}, update.rule, [&](auto tag) {
    update_in<typename decltype(tag)::template For<float>, float>(update, stream);
    update_in<typename decltype(tag)::template For<double>, double>(update, stream);
  });
}

}  // namespace ko::cuda
