// The update pass of the row-wise rules. It updates the touched rows, and sweeps the whole table
// before or after that if the rule asks for it. A row belongs to one warp, so no atomics are
// needed. Sweeps, and the rows that are too wide for held_rows.cuh, go through memory.
//
// keras_opt/_kernels/native/cuda_source.py generates the `Formula`: the trace and the number
// formats.
#pragma once

#include "held_rows.cuh"

namespace ko::cuda {

// One row of a table, handled by one warp. Lanes do not run in lockstep, so __syncwarp separates
// every write from the other lanes' reads. They do read the same data: all lanes read the per-row
// slots, and a rule may combine one half of the row with the other.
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

  template <class Body>
  KO_DEVICE void each(const Body& body) const {
    each(width, body);
  }

  template <class Term>
  KO_DEVICE T sum(const Term& term) const {
    T total = 0;
    for (int64_t j = lane(); j < width; j += kLanes) total += term(j);
    return warp_sum(total);
  }
};

// One thread per table computes the rule's numbers.
template <class Formula>
KO_DEVICE void prepare_rows(const RowArguments& call) {
  using Numbers = typename Formula::Numbers;
  const int i = thread_index();
  if (i >= call.deal.tensors) return;
  const RowTarget& target = call.targets[i];
  const StepInfo h = call.control.step_info(target.variable, target.group);
  double x[Numbers::kValues];
  x[0] = static_cast<double>(h.t), x[1] = h.rate, x[2] = h.decay;
  KO_EACH(k, Formula::kConstants) x[3 + k] = call.constants[k];
  constexpr int kGiven = Numbers::kInputs - 3 - Formula::kConstants;
  KO_EACH(k, kGiven) {
    x[3 + Formula::kConstants + k] =
        call.control.given_to_rows(k, kGiven, target.weights.size / target.weights.rows);
  }
  Numbers::run(x, call.numbers + i * Numbers::kOutputs);
}

// Fills row.g and row.id from entry `i` of a sparse gradient, or from row `i` of a dense one.
// False if another warp has that row, or the gradient does not touch it.
template <DType kFormat, class T>
KO_DEVICE bool load_gradient(const SortedGradient& sorted, const Conditioner<T> condition,
                             int64_t i, Row<T>& row) {
  if (sorted.gradient.kind == GradientKind::kRows) {
    Repeats repeats;
    if (!starts_row(sorted, i, repeats)) return false;
    row.id = repeats.id;
    row.each([&](int64_t j) { row.g[j] = condition(sum_of<T, kFormat>(sorted, repeats, j)); });
    return true;
  }
  bool is_touched = false;
  row.each([&](int64_t j) {
    const T g = value_at<T, kFormat>(sorted.gradient.values.data, i * row.width + j);
    is_touched |= g != 0;
    row.g[j] = condition(g);
  });
  return __any_sync(kAllLanes, is_touched);
}

// `Rows` is the generated code for the phase.
template <class Formula, class Rows, Phase kPhase>
KO_DEVICE void visit_rows(const RowArguments& call) {
  using T = typename Formula::T;
  using Weights = Format<Formula::kWeights>;
  constexpr bool kWidens = kIsNarrow<Formula::kWeights>;
  constexpr int kNumbers = Formula::Numbers::kOutputs;
  Share share;
  if (!find_share(call.deal, share)) return;
  const RowTarget& target = call.targets[share.tensor];
  const int64_t t = call.control.step_info(target.variable, target.group).t;
  const double* const found = call.numbers + share.tensor * kNumbers;
  if (t <= 0 || found[kPhase] == 0) return;
  // A local copy, which stores to a row cannot alias, so the numbers are loaded and converted once.
  double numbers[kNumbers];
  KO_EACH(k, kNumbers) numbers[k] = found[k];
  [[maybe_unused]] const Conditioner<T> condition = call.control.conditioner<T>(target.variable);

  const Gradient& gradient = target.sorted.gradient;
  const int64_t width = target.weights.size / target.weights.rows;
  if constexpr (kPhase == kTouched) {
    if (width <= kWidestHeldRow) {
      return update_held_rows<Formula, Rows>(call.control, target, t, numbers + kPhases, share);
    }
  }
  const bool by_entry = kPhase == kTouched && gradient.kind == GradientKind::kRows;
  const int64_t count = by_entry ? gradient.ids.size : target.weights.rows;
  T* const scratch = static_cast<T*>(call.scratch) + share.first * width;

  for (int64_t i = share.first; i < count; i += share.stride) {
    Row<T> row{nullptr, nullptr, width, i, target.slots};
    if constexpr (kPhase == kTouched) {
      row.g = scratch + target.scratch_gradients;
      if (!load_gradient<Formula::kGradient>(target.sorted, condition, i, row)) continue;
    }
    auto* const stored =
        static_cast<typename Weights::Stored*>(target.weights.data) + row.id * width;
    if constexpr (kWidens) {
      row.w = scratch + target.scratch_weights;
      row.each([&](int64_t j) { row.w[j] = Weights::widened(stored[j]); });
    } else {
      row.w = stored;
    }

    const int64_t half = Rows::kIsOnHalves ? width / 2 : 0;
    T* const g = kPhase == kTouched ? row.g : row.w;
    const Row<T> seen{row.w + half, g, width - half, row.id, row.slots};
    Rows::run(seen, numbers + kPhases);

    if constexpr (kWidens && Rows::kMovesWeights) {
      const Noise noise(target.variable, t, kPhase == kAfter ? +Noise::kSweep : +Noise::kWeights,
                        call.control.offset(target.variable));
      row.each([&](int64_t j) {
        float w = row.w[j];
        if (call.control.rounds_stochastically) w = Weights::dithered(w, noise(row.id * width + j));
        stored[j] = Weights::rounded(w);
      });
    }
  }
}

}  // namespace ko::cuda
