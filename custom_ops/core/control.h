// The parts of a call that host and device both read.
#pragma once

#include "operations.h"

namespace ko {

enum class GradientKind : int32_t { kNone, kDense, kRows };

enum class SlotKind : int32_t {
  kNone,
  kSigned,    // a value for each element, which may be stored in 16 or 8 bits
  kPositive,  // the same, and never below zero
  kExact,     // a value for each element, in the type of the arithmetic
  kRowValue,  // one such value for each row
  kRowCount,  // an integer for each row
};

// A row-wise rule may sweep the whole table, before its touched rows or after them.
enum Phase { kBefore, kTouched, kAfter, kPhases };

enum class MasterUse : int32_t {
  kNone,
  kChecked,  // an element that differs from its rounded master was written from outside, and wins
  kTrusted,  // a stock optimizer has just moved the master
};

// With kRows, ids[i] gets row i / bag of `values`. Ids outside the table are dropped.
struct Gradient {
  GradientKind kind = GradientKind::kNone;
  Buffer values, ids;
  int64_t table_rows = 0, width = 0, bag = 1;
};

struct Slot {
  void* data = nullptr;
  int16_t* tops = nullptr;  // for 8-bit moments
  DType dtype = DType::kUnsupported;
};

// A tensor that Python has computed for the kernel to read. The variable is seen as three axes,
// (any, repeats, inner), and this has one value for the whole of the middle one.
struct Given {
  const void* data = nullptr;
  int64_t repeats = 1, inner = 1;

  KO_INLINE int64_t place_of(int64_t i) const { return i / (repeats * inner) * inner + i % inner; }
};

struct GroupOptions {
  double rate_scale, decay;
};

// What one variable's update depends on.
struct StepInfo {
  int64_t t;
  double rate, decay;
};

constexpr double kShrink = 0x1p-80, kShrinkSquared = kShrink * kShrink;

// What all targets of a call share. The buffers change from step to step and may be on a device.
struct Control {
  double clip_value;  // infinite for none
  MasterUse masters;
  bool rounds_stochastically;
  Buffer steps;  // each variable's step count after this update, or 0 if it has none
  Buffer rate;   // a scalar
  // What each gradient is multiplied by: one per variable, or one for all. A negative one stands
  // for its magnitude times kShrink.
  Buffer factors;
  Buffer given_numbers;  // rows with one for each variable

  KO_INLINE double given_number(int k, int64_t variable) const {
    return number_at(given_numbers.data, given_numbers.dtype, k * steps.size + variable);
  }

  KO_INLINE StepInfo step_info(int64_t variable, const GroupOptions& group) const {
    return {integer_at(steps.data, steps.dtype, variable),
            number_at(rate.data, rate.dtype, 0) * group.rate_scale, group.decay};
  }

  template <class T>
  KO_INLINE Conditioner<T> conditioner(int64_t variable) const {
    const double factor = number_at(factors.data, factors.dtype, factors.size > 1 ? variable : 0);
    return {static_cast<T>(factor < 0 ? kShrink : 1), static_cast<T>(std::fabs(factor)),
            static_cast<T>(clip_value)};
  }
};

}  // namespace ko
