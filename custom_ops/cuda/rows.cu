// The update pass of the row-wise rules: a sweep if one is due, the touched rows, a sweep.
// A row belongs to one warp, so nothing needs an atomic.
#include "../core/row_rules.h"
#include "constants.cuh"
#include "kernels.cuh"
#include "merge.cuh"

namespace ko::cuda {
namespace {

// Two or three times what an H100 holds at once. It also bounds the scratch rows, and is all that a
// sweep costs when it is not due.
constexpr int kMostWarps = 1 << 13;

// The `Row` of row_rules.h on a warp. Lanes do not run in step, so every write is fenced off from
// the other lanes' reads: all read a row's numbers, and a rule may pair one half with the other.
template <class T>
struct Row {
  T *w, *g;
  int64_t width, id;
  const Slot* slots;

  KO_DEVICE T* elements(int k) const { return static_cast<T*>(slots[k].data) + id * width; }
  KO_DEVICE T number(int k) const { return static_cast<const T*>(slots[k].data)[id]; }
  KO_DEVICE int64_t clock(int k) const { return integer_at(slots[k].data, slots[k].dtype, id); }

  KO_DEVICE void set_number(int k, T value) const {
    each(1, [&](int64_t) { static_cast<T*>(slots[k].data)[id] = value; });
  }

  KO_DEVICE void set_clock(int k, int64_t t) const {
    each(1, [&](int64_t) { set_integer(slots[k].data, slots[k].dtype, id, t); });
  }

  template <class Body>
  KO_DEVICE void each(int64_t n, const Body& body) const {
    __syncwarp();
#pragma unroll 1
    for (int64_t j = lane(); j < n; j += kLanes) body(j);
    __syncwarp();
  }

  template <class Term>
  KO_DEVICE T sum(const Term& term) const {
    T total = 0;
    for (int64_t j = lane(); j < width; j += kLanes) total += term(j);
    return warp_sum(total);
  }
};

enum class Phase { kBefore, kTouched, kAfter };

// Where a table's scratch rows start, one per warp: for gradients, and for widened weights.
struct ScratchRows {
  int64_t gradients, weights;
};

template <class Rule, class T>
struct Launch {
  const Target* targets;
  const SortedGradient* gradients;
  const Constants<Rule, T>* constants;
  const ScratchRows* scratch_rows;
  T* scratch;
  bool rounds_stochastically;
};

// Fills row.g and row.id from entry `i` of a sparse gradient, or from row `i` of a dense one.
// False if another warp has that row, or the gradient does not touch it.
template <class T>
KO_DEVICE bool load_gradient(const SortedGradient& sorted, const Conditioner<T> condition,
                             int64_t i, Row<T>& row) {
  if (sorted.gradient.kind == GradientKind::kRows) {
    Repeats repeats;
    if (!sorted.starts_row(i, repeats)) return false;
    row.id = repeats.id;
    row.each(row.width, [&](int64_t j) { row.g[j] = condition(sorted.sum<T>(repeats, j)); });
    return true;
  }
  const Buffer& values = sorted.gradient.values;
  bool is_touched = false;
  row.each(row.width, [&](int64_t j) {
    const T g = value_at<T>(values.data, values.dtype, i * row.width + j);
    is_touched |= g != 0;
    row.g[j] = condition(g);
  });
  return __any_sync(kAllLanes, is_touched);
}

// Without a number of blocks to aim for, the compiler spills registers to fit more.
template <class Rule, class T, Phase kPhase>
__global__ void __launch_bounds__(kThreadsPerBlock, sizeof(T) == 4 ? 3 : 2)
    visit_rows(Deal deal, const Launch<Rule, T> launch) {
  Share share;
  if (!deal.find(share)) return;
  const Constants<Rule, T> constants = launch.constants[share.tensor];
  if (constants.t <= 0) return;
  if (kPhase == Phase::kBefore && !constants.rule.sweeps_before()) return;
  if (kPhase == Phase::kAfter && !constants.rule.sweeps_after()) return;

  const Target& target = launch.targets[share.tensor];
  const SortedGradient& sorted = launch.gradients[share.tensor];
  const ScratchRows scratch = launch.scratch_rows[share.tensor];
  const Buffer weights = target.weights;
  const int64_t width = weights.size / weights.rows;
  const bool widens = std::is_same_v<T, float> && is_narrow(weights.dtype);
  const bool by_entry = kPhase == Phase::kTouched && sorted.gradient.kind == GradientKind::kRows;
  const int64_t count = by_entry ? sorted.gradient.ids.size : weights.rows;
  const Noise noise(target.variable, constants.t,
                    kPhase == Phase::kAfter ? +Noise::kSweep : +Noise::kWeights);

  for (int64_t i = share.first; i < count; i += share.stride) {
    Row<T> row{nullptr, nullptr, width, i, target.slots};
    if constexpr (kPhase == Phase::kTouched) {
      row.g = launch.scratch + scratch.gradients + share.first * width;
      if (!load_gradient(sorted, constants.condition, i, row)) continue;
    }
    const int64_t at = row.id * width;
    uint16_t* const narrow = static_cast<uint16_t*>(weights.data);
    if (widens) {
      row.w = launch.scratch + scratch.weights + share.first * width;
      row.each(width, [&](int64_t j) { row.w[j] = from_narrow(narrow[at + j], weights.dtype); });
    } else {
      row.w = static_cast<T*>(weights.data) + at;
    }

    bool has_moved = kPhase == Phase::kTouched;
    if constexpr (kPhase == Phase::kBefore) constants.rule.before(row);
    if constexpr (kPhase == Phase::kTouched) constants.rule(row);
    if constexpr (kPhase == Phase::kAfter) has_moved = constants.rule.after(row);

    if (!widens || !has_moved) continue;
    row.each(width, [&](int64_t j) {
      float w = row.w[j];
      if (launch.rounds_stochastically) w = dither_to_narrow(w, weights.dtype, noise(at + j));
      narrow[at + j] = to_narrow(w, weights.dtype);
    });
  }
}

// A rule that only inherits a sweep from NoSweeps needs no launch for it.
template <class Method>
constexpr bool kIsOwn = !std::is_same_v<Method, decltype(&NoSweeps::sweeps_before)>;

template <class Rule, class T>
void update_in(const Update& update, const Stream& stream) {
  constexpr bool kSweepsBefore = kIsOwn<decltype(&Rule::sweeps_before)>;
  constexpr bool kSweepsAfter = kIsOwn<decltype(&Rule::sweeps_after)>;
  std::vector<Target> targets;
  std::vector<Gradient> gradients;
  std::vector<Work> touched_work, sweep_work;
  for (const Target& target : targets_in<T>(update)) {
    const Gradient& gradient = target.gradient;
    if (gradient.kind == GradientKind::kNone) continue;
    const int64_t rows = target.weights.rows;
    const int64_t cost = divide_up(target.weights.size / rows, kLanes) * kLanes;
    targets.push_back(target);
    gradients.push_back(gradient);
    touched_work.push_back({gradient.kind == GradientKind::kRows ? gradient.ids.size : rows, cost});
    sweep_work.push_back({kSweepsBefore || kSweepsAfter ? rows : 0, cost});
  }
  if (targets.empty()) return;
  const int count = targets.size();
  const std::vector<int> touched = deal(touched_work, 1, kMostWarps);
  const std::vector<int> swept = deal(sweep_work, 1, kMostWarps);

  std::vector<ScratchRows> scratch_rows;
  int64_t scratch_size = 0;
  for (int i = 0; i < count; ++i) {
    const Buffer& weights = targets[i].weights;
    const int64_t width = weights.size / weights.rows, warps = touched[i + 1] - touched[i];
    const int64_t widening_warps =
        is_narrow(weights.dtype) ? std::max<int64_t>(warps, swept[i + 1] - swept[i]) : 0;
    scratch_rows.push_back({scratch_size, scratch_size + warps * width});
    scratch_size += (warps + widening_warps) * width;
  }

  Launch<Rule, T> launch{};
  Deal by_touch{nullptr, count}, by_row{nullptr, count};
  std::tie(launch.targets, launch.gradients, launch.scratch_rows, by_touch.starts, by_row.starts) =
      stream.upload(targets, sort_gradients(gradients, stream), scratch_rows, touched, swept);
  launch.constants = constants_of<Rule, T>(update.control, launch.targets, count, stream);
  launch.scratch = stream.allocate<T>(scratch_size);
  launch.rounds_stochastically = update.control.rounds_stochastically;
  if constexpr (kSweepsBefore) {
    stream.launch(visit_rows<Rule, T, Phase::kBefore>, swept.back(), by_row, launch);
  }
  stream.launch(visit_rows<Rule, T, Phase::kTouched>, touched.back(), by_touch, launch);
  if constexpr (kSweepsAfter) {
    stream.launch(visit_rows<Rule, T, Phase::kAfter>, swept.back(), by_row, launch);
  }
}

}  // namespace

void update_rows(const Update& update, const Stream& stream) {
  with_rule(RowRules{}, update.rule, [&](auto tag) {
    update_in<typename decltype(tag)::template For<float>, float>(update, stream);
    update_in<typename decltype(tag)::template For<double>, double>(update, stream);
  });
}

}  // namespace ko::cuda
