// What a wrapper does to its copies of the weights, for host and device. Python decides each
// action's three controls in every step. The twins are in keras_opt/_kernels/actions.py.
#pragma once

#include "formats.h"

namespace ko {

enum class Action : int32_t { kBlend, kSum };
constexpr int kControlsPerAction = 3;

KO_INLINE int copies_of(Action action) { return action == Action::kSum ? 3 : 1; }

// Lookahead and the running averages.
struct Blend {
  bool seed;  // first, the copy takes the weights from before the rule
  double weight;
  bool write_back;  // last, the weights take the copy

  // A weight of 1 forgets the old copy exactly, whatever it held.
  template <class T>
  KO_INLINE T operator()(T w, T copy) const {
    return static_cast<T>(weight) == 1 ? w : copy + static_cast<T>(weight) * (w - copy);
  }
};

// ModelAverage's window. Banking and closing are rare, and only they touch the last two sums.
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

// A wrapper with its controls read. One that is idle is left out, so its copies are not touched.
struct BusyWrapper {
  Action action;
  int first_copy;  // among a variable's copies for all wrappers
  Blend blend;     // only the one that `action` names means anything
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
