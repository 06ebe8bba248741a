// The arithmetic of the row-wise rules, for host and device. The twins are in keras_opt/_rules.
// A rule's class is its name in camel case, by which a CUDA kernel's source picks it.
//
// A rule sees one row through a `Row`, which a core or a warp implements:
//   w, g, width            the widened weights, and the summed gradient, which is scratch
//   elements(k)            this row of slot k
//   number(k), clock(k)    this row's entry in slot k; set_number and set_clock write it
//   each(n, f), sum(f)     f(j) for j < n; the sum of f(j) over the row
#pragma once

#include "handwritten.h"

namespace ko {

// A count of steps among a rule's arguments, kept in a range where it is safe to use.
KO_INLINE int64_t steps_in(double argument, double lowest) {
  return static_cast<int64_t>(std::fmin(std::fmax(argument, lowest), 0x1p53));
}
KO_INLINE int64_t period_in(double argument) { return steps_in(argument, 1); }
KO_INLINE int64_t start_in(double argument) { return steps_in(argument, -0x1p53); }

// A rule may also sweep the whole table, before its touched rows or after them.
struct NoSweeps {
  KO_INLINE bool sweeps_before() const { return false; }
  KO_INLINE bool sweeps_after() const { return false; }
  template <class Row>
  KO_INLINE void before(const Row&) const {}
  // Returns whether the weights changed.
  template <class Row>
  KO_INLINE bool after(const Row&) const {
    return false;
  }
};

template <class T>
struct AdamArguments {
  enum { kBeta1, kBeta2, kEpsilon, kArgumentCount };
  T beta_1, rest_1, beta_2, rest_2, epsilon, c1, c2;

  KO_INLINE explicit AdamArguments(const StepInfo& h) {
    const double b1 = h.arguments[kBeta1], b2 = h.arguments[kBeta2];
    beta_1 = b1, rest_1 = 1 - b1, beta_2 = b2, rest_2 = 1 - b2, epsilon = h.arguments[kEpsilon];
    c1 = h.bias_correction(b1), c2 = h.bias_correction(b2);
  }
};

template <class T>
struct LazyAdam : NoSweeps {
  static constexpr Signature kSignature{
      "lazy_adam", AdamArguments<T>::kArgumentCount, {SlotKind::kExact, SlotKind::kExact}};
  AdamArguments<T> a;
  T step;

  KO_INLINE explicit LazyAdam(const StepInfo& h) : a(h), step(h.rate * std::sqrt(a.c2) / a.c1) {}

  template <class Row>
  KO_INLINE void operator()(const Row& row) const {
    T *w = row.w, *g = row.g, *m = row.elements(0), *v = row.elements(1);
    row.each(row.width, [&](int64_t j) {
      m[j] = a.beta_1 * m[j] + a.rest_1 * g[j];
      v[j] = a.beta_2 * v[j] + a.rest_2 * g[j] * g[j];
      w[j] -= step * m[j] / (std::sqrt(v[j]) + a.epsilon);
    });
  }
};

template <class T>
struct PartialRowwiseAdam : NoSweeps {
  static constexpr Signature kSignature{"partial_rowwise_adam",
                                        AdamArguments<T>::kArgumentCount,
                                        {SlotKind::kExact, SlotKind::kRowValue}};
  AdamArguments<T> a;
  T rate, rate_decay;

  KO_INLINE explicit PartialRowwiseAdam(const StepInfo& h)
      : a(h), rate(h.rate), rate_decay(h.rate * h.decay) {}

  template <class Row>
  KO_INLINE void operator()(const Row& row) const {
    T *w = row.w, *g = row.g, *m = row.elements(0);
    const T mean_square = row.sum([&](int64_t j) { return g[j] * g[j]; }) / row.width;
    const T v = a.beta_2 * row.number(1) + a.rest_2 * mean_square;
    const T step = rate / a.c1 / (std::sqrt(v / a.c2) + a.epsilon);
    row.set_number(1, v);
    row.each(row.width, [&](int64_t j) {
      m[j] = a.beta_1 * m[j] + a.rest_1 * g[j];
      w[j] -= step * m[j] + (rate_decay != 0 ? rate_decay * w[j] : 0);
    });
  }
};

template <class T>
struct RowwiseAdagrad : NoSweeps {
  enum { kEpsilon, kDecouples, kMaxNorm, kArgumentCount };
  static constexpr Signature kSignature{"rowwise_adagrad", kArgumentCount, {SlotKind::kRowValue}};
  T rate, epsilon, l2, rate_decay, max_norm;

  KO_INLINE explicit RowwiseAdagrad(const StepInfo& h)
      : rate(h.rate), epsilon(h.arguments[kEpsilon]), max_norm(h.arguments[kMaxNorm]) {
    const bool decouples = h.arguments[kDecouples];
    l2 = decouples ? 0 : h.decay;
    rate_decay = decouples ? h.rate * h.decay : 0;
  }

  // Leaves the old weights in row.g, for the ensemble.
  template <class Row>
  KO_INLINE void operator()(const Row& row) const {
    T *w = row.w, *h = row.g;
    if (l2 != 0) row.each(row.width, [&](int64_t j) { h[j] += l2 * w[j]; });
    const T a = row.number(0) + row.sum([&](int64_t j) { return h[j] * h[j]; }) / row.width;
    const T step = rate / (std::sqrt(a) + epsilon);
    row.set_number(0, a);
    row.each(row.width, [&](int64_t j) {
      const T old = w[j];
      w[j] = old - step * h[j] - (rate_decay != 0 ? rate_decay * old : 0);
      h[j] = old;
    });
    if (max_norm == 0) return;
    const T norm = std::sqrt(row.sum([&](int64_t j) { return w[j] * w[j]; }));
    if (norm > max_norm) row.each(row.width, [&](int64_t j) { w[j] *= max_norm / norm; });
  }
};

// What the three modes of the ensemble share. Slot 1 is the slow copy.
template <class T>
struct Ensemble : RowwiseAdagrad<T> {
  enum {
    kMomentum = RowwiseAdagrad<T>::kArgumentCount,
    kStepEma,
    kStepSwap,
    kStepStart,
    kArgumentCount
  };
  T mu;
  int64_t step_ema, step_swap, step_start, t;

  KO_INLINE explicit Ensemble(const StepInfo& h)
      : RowwiseAdagrad<T>(h), mu(h.arguments[kMomentum]), t(h.t) {
    step_ema = period_in(h.arguments[kStepEma]), step_swap = period_in(h.arguments[kStepSwap]);
    step_start = start_in(h.arguments[kStepStart]);
  }

  KO_INLINE bool sweeps_before() const { return t == 1; }

  template <class Row>
  KO_INLINE void before(const Row& row) const {
    T *w = row.w, *s = row.elements(1);
    row.each(row.width, [&](int64_t j) { s[j] = w[j]; });
  }

  template <class Row>
  KO_INLINE void step(const Row& row, T c, bool blends, bool swaps) const {
    RowwiseAdagrad<T>::operator()(row);
    T *w = row.w, *old = row.g, *s = row.elements(1);
    if (blends) {
      row.each(row.width,
               [&](int64_t j) { s[j] = (1 - c) * w[j] + c * s[j] + (mu - c) * (old[j] - w[j]); });
    }
    if (swaps) row.each(row.width, [&](int64_t j) { w[j] = s[j]; });
  }
};

template <class T>
struct EnsembleCounter : Ensemble<T> {
  static constexpr Signature kSignature{
      "ensemble_counter",
      Ensemble<T>::kArgumentCount,
      {SlotKind::kRowValue, SlotKind::kExact, SlotKind::kRowCount}};
  KO_INLINE explicit EnsembleCounter(const StepInfo& h) : Ensemble<T>(h) {}

  template <class Row>
  KO_INLINE void operator()(const Row& row) const {
    const int64_t n = row.clock(2);
    const T c = n > this->step_start ? this->mu : 0;
    this->step(row, c, (n + 1) % this->step_ema == 0, (n + 1) % this->step_swap == 0);
    row.set_clock(2, n + 1);
  }
};

template <class T>
struct EnsembleIteration : Ensemble<T> {
  static constexpr Signature kSignature{
      "ensemble_iteration",
      Ensemble<T>::kArgumentCount,
      {SlotKind::kRowValue, SlotKind::kExact, SlotKind::kRowCount, SlotKind::kRowCount}};
  KO_INLINE explicit EnsembleIteration(const StepInfo& h) : Ensemble<T>(h) {}

  template <class Row>
  KO_INLINE void operator()(const Row& row) const {
    const int64_t t = this->t, e = row.clock(2), p = row.clock(3);
    const bool blends = t - e >= this->step_ema, swaps = t - p >= this->step_swap;
    const T periods = static_cast<T>(t - e) / this->step_ema;
    const T c = blends && e > this->step_start ? std::pow(this->mu, periods) : 0;
    this->step(row, c, blends, swaps);
    if (blends) row.set_clock(2, t);
    if (swaps) row.set_clock(3, t);
  }
};

template <class T>
struct EnsembleTable : Ensemble<T> {
  static constexpr Signature kSignature{
      "ensemble_table", Ensemble<T>::kArgumentCount, {SlotKind::kRowValue, SlotKind::kExact}};
  T c;
  bool blends, swaps;

  KO_INLINE explicit EnsembleTable(const StepInfo& h) : Ensemble<T>(h) {
    const int64_t k = h.t + 1;
    c = k > this->step_start ? this->mu : 0;
    blends = k % this->step_ema == 0, swaps = k % this->step_swap == 0;
  }

  KO_INLINE bool sweeps_after() const { return blends || swaps; }

  template <class Row>
  KO_INLINE bool after(const Row& row) const {
    T *w = row.w, *s = row.elements(1);
    if (blends) row.each(row.width, [&](int64_t j) { s[j] = c * s[j] + (1 - c) * w[j]; });
    if (swaps) row.each(row.width, [&](int64_t j) { w[j] = s[j]; });
    return swaps;
  }
};

template <class T>
struct EmaInPlace : RowwiseAdagrad<T> {
  enum { kStepEma = RowwiseAdagrad<T>::kArgumentCount, kStepStart, kCoefEma, kArgumentCount };
  static constexpr Signature kSignature{"ema_in_place", kArgumentCount, {SlotKind::kRowValue}};
  T coef_ema;
  bool due;

  KO_INLINE explicit EmaInPlace(const StepInfo& h)
      : RowwiseAdagrad<T>(h), coef_ema(h.arguments[kCoefEma]) {
    const int64_t k = h.t + 1;
    const int64_t step_ema = period_in(h.arguments[kStepEma]),
                  step_start = start_in(h.arguments[kStepStart]);
    due = h.is_split && k % step_ema == 0 && k >= step_start;
  }

  KO_INLINE bool sweeps_after() const { return due; }

  template <class Row>
  KO_INLINE bool after(const Row& row) const {
    T *fast = row.w, *slow = row.w + row.width / 2;
    row.each(row.width / 2, [&](int64_t j) { slow[j] += coef_ema * (fast[j] - slow[j]); });
    return true;
  }
};

using RowRules = RuleList<LazyAdam, PartialRowwiseAdam, RowwiseAdagrad, EnsembleCounter,
                          EnsembleIteration, EnsembleTable, EmaInPlace>;

}  // namespace ko
