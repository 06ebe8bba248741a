// The dense rules that have a CUDA kernel. On a CPU the core runs their traces instead, whose
// arithmetic these repeat in the same order.
#pragma once

#include "../core/handwritten.h"

namespace ko::cuda {

// No rule: a pass for the wrappers alone, or to bring masters and variables into step.
template <class T>
struct Keep {
  static constexpr Signature kSignature{"keep", 0, {}};
  KO_INLINE explicit Keep(const StepInfo&) {}
  KO_INLINE T operator()(T w, T, T*) const { return w; }
};

// Gradient accumulation, in which the "weights" are the sums. The first call replaces them.
template <class T>
struct Accumulate {
  static constexpr Signature kSignature{"accumulate", 0, {}};
  bool first;

  KO_INLINE explicit Accumulate(const StepInfo& h) : first(h.t == 1) {}
  KO_INLINE T operator()(T sum, T g, T*) const { return first ? g : sum + g; }
};

template <class T, bool kAmsgrad>
struct AdamFamily {
  enum { kBeta1, kBeta2, kEpsilon, kAdamWMode, kBiasCorrection, kArgumentCount };
  static constexpr Signature kSignature{
      kAmsgrad ? "amsgrad" : "adam",
      kArgumentCount,
      {SlotKind::kSigned, SlotKind::kPositive, kAmsgrad ? SlotKind::kPositive : SlotKind::kNone}};
  T beta_1, rest_1, beta_2, rest_2, l2, rate_decay, corrected_rate, corrected_epsilon;

  KO_INLINE explicit AdamFamily(const StepInfo& h) {
    const double b1 = h.arguments[kBeta1], b2 = h.arguments[kBeta2];
    const bool adam_w_mode = h.arguments[kAdamWMode], corrects_bias = h.arguments[kBiasCorrection];
    beta_1 = b1, rest_1 = 1 - b1, beta_2 = b2, rest_2 = 1 - b2;
    l2 = adam_w_mode ? 0 : h.decay;
    rate_decay = adam_w_mode ? h.rate * h.decay : 0;
    const double c1 = corrects_bias ? h.bias_correction(b1) : 1;
    const double root_c2 = std::sqrt(corrects_bias ? h.bias_correction(b2) : 1);
    corrected_rate = h.rate / c1 * root_c2, corrected_epsilon = h.arguments[kEpsilon] * root_c2;
  }

  KO_INLINE T operator()(T w, T g, T* state) const {
    T &m = state[0], &v = state[1], &s = state[kAmsgrad ? 2 : 1];
    // Decay is left out where there is none, since 0 * inf would make a masking weight NaN.
    g += l2 != 0 ? l2 * w : 0;
    m = beta_1 * m + rest_1 * g;
    v = beta_2 * v + rest_2 * g * g;
    if (kAmsgrad) s = s > v ? s : v;
    w -= rate_decay != 0 ? rate_decay * w : 0;
    return w - corrected_rate * m / (std::sqrt(s) + corrected_epsilon);
  }
};

template <class T>
using Adam = AdamFamily<T, false>;
template <class T>
using Amsgrad = AdamFamily<T, true>;

using DenseRules = RuleList<Keep, Accumulate, Adam, Amsgrad>;

}  // namespace ko::cuda
