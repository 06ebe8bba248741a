// What a wrapper does to its copies of the weights, for host and device. In every step, Python sets
// three control values for each action. keras_opt/_kernels/actions.py has the same actions in
// Python.
#pragma once

#include "formats.h"

namespace ko {

enum class Action : int32_t { kBlend, kSum };
constexpr int kControlsPerAction = 3;

KO_INLINE int copies_of(Action action) { return action == Action::kSum ? 3 : 1; }

// Lookahead and the running averages.
struct Blend {
  bool seed;  // before blending, set the copy to the weights from before the rule ran
  double weight;
  bool write_back;  // after blending, set the weights to the copy

  // A weight of 1 replaces the copy exactly, even if it held NaN or infinity.
  template <class T>
  KO_INLINE T operator()(T w, T copy) const {
    return static_cast<T>(weight) == 1 ? w : copy + static_cast<T>(weight) * (w - copy);
  }
};

// The three sums of ModelAverage's window. `bank` moves the recent sum into the banked one, and
// `close` ends the window. Both are rare, so most steps touch only `recent`.
struct Sum {
  bool add, bank, close;

  template <class T>
  KO_INLINE void operator()(T w, T& recent, T& banked, T& closed) const {
    recent += w;
    if (bank) banked += recent, recent = 0;
    if (close) closed = recent + banked, recent = banked = 0;
  }
};

struct Wrapper {
  Action action;
  Buffer controls[kControlsPerAction];  // they change from step to step, and may be on a device
};

// A wrapper whose controls have been read for this step. Callers leave out the idle ones, so that
// their copies are not touched.
struct BusyWrapper {
  Action action;
  int first_copy;  // index into the variable's copies for all wrappers
  Blend blend;     // only one of `blend` and `sum` is valid, according to `action`
  Sum sum;

  KO_INLINE BusyWrapper(const Wrapper& wrapper, int first)
      : action(wrapper.action), first_copy(first) {
    double values[kControlsPerAction];
    for (int k = 0; k < kControlsPerAction; ++k) {
      values[k] = number_at(wrapper.controls[k].data, wrapper.controls[k].dtype, 0);
    }
    blend = {values[0] != 0, values[1], values[2] != 0};
    sum = {values[0] != 0, values[1] != 0, values[2] != 0};
  }

  KO_INLINE bool is_idle() const { return !(sum.add || sum.bank || sum.close); }
  KO_INLINE bool seeds() const { return action == Action::kBlend && blend.seed; }
  KO_INLINE bool writes_back() const { return action == Action::kBlend && blend.write_back; }
};

}  // namespace ko
