// The arithmetic of the element-wise rules and of the wrappers, for host and device.
// Each has a twin in Python with the same letters in the same order.
#pragma once

#include "formats.h"

namespace ko {

constexpr int kMaxArguments = 8;
constexpr int kMaxSlots = 4;

// How Python names a rule and what it hands over. `slots` has one letter per piece of state:
//   s, u   a signed or unsigned moment per element, which may be stored in 16 or 8 bits
//   e, r   a number per element, or per row
//   c      a clock per row
struct Signature {
  const char* name;
  int arguments;
  const char* slots;

  constexpr int slot_count() const {
    int count = 0;
    while (slots[count]) ++count;
    return count;
  }
};

// What one variable's update depends on.
struct Hyper {
  const double* arguments;  // the rule's own, in the order of its Python `kernel`
  int64_t t;
  double rate;
  double decay;
  bool split;  // whether the variable is a table with a fast and a slow half
};

// 1 - beta^t
KO_INLINE double bias_correction(double beta, int64_t t) {
  return 1 - std::pow(beta, static_cast<double>(t));
}

// Unscales and clips a gradient. A NaN stays one.
template <class T>
struct Conditioner {
  T factor, limit;

  KO_INLINE T operator()(T g) const {
    g *= factor;
    g = g > limit ? limit : g;
    return g < -limit ? -limit : g;
  }
};

// No rule: a pass for the wrappers alone, or to bring masters and variables into step.
template <class T>
struct Keep {
  static constexpr Signature kSignature{"keep", 0, ""};
  KO_INLINE explicit Keep(const Hyper&) {}
  KO_INLINE T operator()(T w, T, T*) const { return w; }
};

// Gradient accumulation, in which the "weights" are the sums. The first call replaces them.
template <class T>
struct Accumulate {
  static constexpr Signature kSignature{"accumulate", 0, ""};
  bool first;

  KO_INLINE explicit Accumulate(const Hyper& h) : first(h.t == 1) {}
  KO_INLINE T operator()(T sum, T g, T*) const { return first ? g : sum + g; }
};

template <class T, bool kAmsgrad>
struct AdamFamily {
  static constexpr Signature kSignature{kAmsgrad ? "amsgrad" : "adam", 5, kAmsgrad ? "suu" : "su"};
  T beta_1, rest_1, beta_2, rest_2, l2, rate_decay, corrected_rate, corrected_epsilon;

  KO_INLINE explicit AdamFamily(const Hyper& h) {
    const double b1 = h.arguments[0], b2 = h.arguments[1];
    const bool adam_w_mode = h.arguments[3], corrects_bias = h.arguments[4];
    beta_1 = b1, rest_1 = 1 - b1, beta_2 = b2, rest_2 = 1 - b2;
    l2 = adam_w_mode ? 0 : h.decay;
    rate_decay = adam_w_mode ? h.rate * h.decay : 0;
    const double c1 = corrects_bias ? bias_correction(b1, h.t) : 1;
    const double root_c2 = std::sqrt(corrects_bias ? bias_correction(b2, h.t) : 1);
    corrected_rate = h.rate / c1 * root_c2, corrected_epsilon = h.arguments[2] * root_c2;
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

template <template <class> class... Rules>
struct RuleList {};

using DenseRules = RuleList<Keep, Accumulate, Adam, Amsgrad>;

// A wrapper is a clock, kept in Python, and one of these two actions. Each is steered by three
// numbers a step.
enum class Action : int32_t { kBlend, kSum };
constexpr int kControlsPerStage = 3;

KO_INLINE int copies_of(Action action) { return action == Action::kSum ? 3 : 1; }

// Lookahead and the running averages.
struct Blend {
  bool seeds;  // the copy takes the weights from before the rule
  double c;
  bool writes_back;  // the weights take the copy

  KO_INLINE explicit Blend(const double* controls)
      : seeds(controls[0]), c(controls[1]), writes_back(controls[2]) {}

  // With c = 1 the old copy is forgotten exactly, whatever it held.
  template <class T>
  KO_INLINE T operator()(T w, T copy) const {
    return static_cast<T>(c) == 1 ? w : copy + static_cast<T>(c) * (w - copy);
  }
};

// ModelAverage's window. Banking and closing are rare, and only they touch the last two sums.
struct Sum {
  bool adds, banks, closes;

  KO_INLINE explicit Sum(const double* controls)
      : adds(controls[0]), banks(controls[1]), closes(controls[2]) {}

  template <class T>
  KO_INLINE void operator()(T w, T& recent, T& banked, T& closed) const {
    recent += w;
    if (banks) banked += recent, recent = 0;
    if (closes) closed = recent + banked, recent = banked = 0;
  }
};

}  // namespace ko
