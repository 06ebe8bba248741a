// Updates touched rows of up to kWidestHeldRow values in registers, as FBGEMM does. A lane holds
// four values, and a warp as many rows as fit.
#pragma once

#include "merge.cuh"

namespace ko::cuda {

// The adjacent lanes that share a row.
struct Team {
  int size, rank;
  unsigned mask;

  KO_DEVICE explicit Team(int64_t width)
      : size(team_size(width)),
        rank(lane() & (size - 1)),
        mask(kAllLanes >> (kLanes - size) << (lane() - rank)) {}
};

// One lane's part of a row, for the generated code. There `j` counts the lane's own values.
template <class T, class Rows>
struct HeldRow {
  Pack<T, kQuad> w, g, held[kMaxSlots];
  T numbers[kMaxSlots];
  const Team team;
  const Run<kQuad> columns;
  const int64_t width, id;
  const Slot* const slots;

  KO_DEVICE HeldRow(Team own, int64_t row_width, int64_t row, const Slot* stored)
      : team(own), columns(own.rank * kQuad, row_width), width(row_width), id(row), slots(stored) {
    KO_EACH(k, kMaxSlots) {
      if (Rows::kElementSlots >> k & 1) held[k] = load<T>(slot(k) + id * width, columns);
      if (Rows::kNumberSlots >> k & 1) numbers[k] = slot(k)[id];
    }
  }

  KO_DEVICE void store_elements() const {
    KO_EACH(k, kMaxSlots) {
      if (Rows::kElementSlots >> k & 1) store(slot(k) + id * width, columns, held[k]);
    }
  }

  KO_DEVICE T* slot(int k) const { return static_cast<T*>(slots[k].data); }
  KO_DEVICE Pack<T, kQuad>& elements(int k) { return held[k]; }
  KO_DEVICE T number(int k) const { return numbers[k]; }
  KO_DEVICE int64_t clock(int k) const { return integer_at(slots[k].data, slots[k].dtype, id); }

  // These two wait until all lanes have read the old value.
  KO_DEVICE void set_number(int k, T value) const {
    __syncwarp(team.mask);
    if (team.rank == 0) slot(k)[id] = value;
  }

  KO_DEVICE void set_clock(int k, int64_t t) const {
    __syncwarp(team.mask);
    if (team.rank == 0) set_integer(slots[k].data, slots[k].dtype, id, t);
  }

  template <class Body>
  KO_DEVICE void each(const Body& body) const {
    KO_EACH(j, kQuad) body(j);
  }

  template <class Term>
  KO_DEVICE T sum(const Term& term) const {
    T total = 0;
    KO_EACH(j, kQuad) total += j < columns.count ? term(j) : 0;
    return warp_sum(total, team.size, team.mask);
  }
};

// Fills row.g from a dense gradient. Returns whether the row has a value that is not zero.
template <class Values, class Row>
KO_DEVICE bool load_dense(const Gradient& gradient, Row& row) {
  using Stored = typename Values::Stored;
  const auto g = load<Stored>(static_cast<const Stored*>(gradient.values.data) + row.id * row.width,
                              row.columns);
  bool is_touched = false;
  KO_EACH(j, kQuad) row.g[j] = Values::widened(g[j]), is_touched |= row.g[j] != 0;
  return __any_sync(row.team.mask, is_touched);
}

template <class Formula, class Rows>
KO_DEVICE void update_held_rows(const Control& control, const RowTarget& target, int64_t t,
                                const double* numbers, Share share) {
  using T = typename Formula::T;
  using Weights = Format<Formula::kWeights>;
  using Gradients = Format<Formula::kGradient>;
  using Stored = typename Weights::Stored;
  const Gradient& gradient = target.sorted.gradient;
  const bool by_entry = gradient.kind == GradientKind::kRows;
  const int64_t count = by_entry ? gradient.ids.size : target.weights.rows;
  const int64_t width = target.weights.size / target.weights.rows;
  const Conditioner<T> condition = control.conditioner<T>(target.variable);
  const Team team(width);
  const int teams = kLanes / team.size;

  for (int64_t i = share.first * teams + lane() / team.size; i < count; i += share.stride * teams) {
    Repeats repeats{i, 0, 0};
    if (by_entry && !starts_row(target.sorted, i, repeats)) continue;
    HeldRow<T, Rows> row(team, width, repeats.id, target.slots);
    Stored* const stored = static_cast<Stored*>(target.weights.data) + row.id * width;
    auto weights = load<Stored>(stored, row.columns);
    if (by_entry) {
      row.g = sums_of<Gradients, T>(target.sorted, repeats, row.columns);
    } else if (!load_dense<Gradients>(gradient, row)) {
      continue;
    }
    KO_EACH(j, kQuad) row.w[j] = Weights::widened(weights[j]), row.g[j] = condition(row.g[j]);
    Rows::run(row, numbers);
    row.store_elements();
    if constexpr (kIsNarrow<Formula::kWeights>) {
      const Noise noise(target.variable, t, +Noise::kWeights, control.offset(target.variable));
      KO_EACH(j, kQuad) {
        const uint32_t draw = noise(row.id * width + row.columns.at + j);
        const float w =
            control.rounds_stochastically ? Weights::dithered(row.w[j], draw) : row.w[j];
        weights.put(j, Weights::rounded(w));
      }
    } else {
      weights = row.w;
    }
    if constexpr (Rows::kMovesWeights) store(stored, row.columns, weights);
  }
}

}  // namespace ko::cuda
