// The update pass of the row-wise rules: a sweep if one is due, the touched rows, a sweep.
// A row belongs to one warp, so nothing needs an atomic.
//
// keras_opt/_kernels/cuda_source.py prints the `Formula`: the rule's name and the number formats.
#pragma once

#include "../core/row_rules.h"
#include "merge.cuh"

namespace ko::cuda {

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

template <class Formula>
using StepOf = RowStep<typename Formula::Rule, typename Formula::T>;

// A thread for each table works out the rule's numbers.
template <class Formula>
KO_DEVICE void prepare_rows(const RowArguments& call) {
  const int i = thread_index();
  if (i >= call.deal.tensors) return;
  const RowTarget& target = call.targets[i];
  const StepInfo h = call.control.step_info(target.variable, target.group);
  static_cast<StepOf<Formula>*>(call.steps)[i] = {
      typename Formula::Rule(h), call.control.conditioner<typename Formula::T>(target.variable),
      h.t};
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
    row.each(row.width,
             [&](int64_t j) { row.g[j] = condition(sum_of<T, kFormat>(sorted, repeats, j)); });
    return true;
  }
  bool is_touched = false;
  row.each(row.width, [&](int64_t j) {
    const T g = value_at<T, kFormat>(sorted.gradient.values.data, i * row.width + j);
    is_touched |= g != 0;
    row.g[j] = condition(g);
  });
  return __any_sync(kAllLanes, is_touched);
}

template <class Formula, Phase kPhase>
KO_DEVICE void visit_rows(const RowArguments& call) {
  using T = typename Formula::T;
  using Weights = Format<Formula::kWeights>;
  constexpr bool kWidens = kIsNarrow<Formula::kWeights>;
  Share share;
  if (!find_share(call.deal, share)) return;
  const StepOf<Formula> step = static_cast<const StepOf<Formula>*>(call.steps)[share.tensor];
  if (step.t <= 0) return;
  if (kPhase == Phase::kBefore && !step.rule.sweeps_before()) return;
  if (kPhase == Phase::kAfter && !step.rule.sweeps_after()) return;

  const RowTarget& target = call.targets[share.tensor];
  const Gradient& gradient = target.sorted.gradient;
  const int64_t width = target.weights.size / target.weights.rows;
  const bool by_entry = kPhase == Phase::kTouched && gradient.kind == GradientKind::kRows;
  const int64_t count = by_entry ? gradient.ids.size : target.weights.rows;
  T* const scratch = static_cast<T*>(call.scratch) + share.first * width;

  for (int64_t i = share.first; i < count; i += share.stride) {
    Row<T> row{nullptr, nullptr, width, i, target.slots};
    if constexpr (kPhase == Phase::kTouched) {
      row.g = scratch + target.scratch_gradients;
      if (!load_gradient<Formula::kGradient>(target.sorted, step.condition, i, row)) continue;
    }
    auto* const stored =
        static_cast<typename Weights::Stored*>(target.weights.data) + row.id * width;
    if constexpr (kWidens) {
      row.w = scratch + target.scratch_weights;
      row.each(width, [&](int64_t j) { row.w[j] = Weights::widened(stored[j]); });
    } else {
      row.w = stored;
    }

    [[maybe_unused]] bool has_moved = kPhase == Phase::kTouched;
    if constexpr (kPhase == Phase::kBefore) step.rule.before(row);
    if constexpr (kPhase == Phase::kTouched) step.rule(row);
    if constexpr (kPhase == Phase::kAfter) has_moved = step.rule.after(row);

    if constexpr (kWidens) {
      if (!has_moved) continue;
      const Noise noise(target.variable, step.t,
                        kPhase == Phase::kAfter ? +Noise::kSweep : +Noise::kWeights);
      row.each(width, [&](int64_t j) {
        float w = row.w[j];
        if (call.control.rounds_stochastically) w = Weights::dithered(w, noise(row.id * width + j));
        stored[j] = Weights::rounded(w);
      });
    }
  }
}

}  // namespace ko::cuda
