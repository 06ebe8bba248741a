// The parts of a call that host and device both read.
#pragma once

#include "operations.h"

namespace ko {

// Those after kRows say which buffers a call brings. Once it is read, they are kRows too.
enum class GradientKind : int32_t {
  kNone,
  kDense,
  kRows,
  kMarkedRows,  // the values have the table's shape, and `ids` is positive for each touched row
  kPooledRows,  // with sources
  kScaledRows,  // with sources and scales
};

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

// With kRows, entry i adds scale(i) times row source(i) of `values` to row id(i) of the table. So
// the ids of a bag share one row of values.
struct Gradient {
  GradientKind kind = GradientKind::kNone;
  Buffer values, ids;
  const int32_t* sources = nullptr;
  const void* scales = nullptr;
  int64_t table_rows = 0, width = 0;

  KO_INLINE int64_t source(int64_t i) const { return sources ? sources[i] : i; }

  KO_INLINE double scale(int64_t i) const {
    return scales ? number_at(scales, wide_dtype(values.dtype), i) : 1;
  }

  // An entry that is dropped, for an id outside the table, has `table_rows` or more.
  KO_INLINE uint64_t id(int64_t i) const {
    if (ids.dtype == DType::kFloat32) {
      return static_cast<const float*>(ids.data)[i] > 0 ? i : table_rows;
    }
    const bool has_values = static_cast<uint64_t>(source(i)) < static_cast<uint64_t>(values.rows);
    return has_values ? integer_at(ids.data, ids.dtype, i) : table_rows;
  }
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
  Buffer offsets;  // if the variables are shards: where each starts in the whole
  // Rows with one for each variable. A row-wise rule has one vector, with its schedules' values.
  Buffer given_numbers;

  KO_INLINE uint32_t offset(int64_t variable) const {
    return offsets.size ? static_cast<const uint32_t*>(offsets.data)[variable] : 0;
  }

  // Of a row-wise rule's `count` given numbers, the first are the table's width.
  KO_INLINE double given_to_rows(int k, int count, int64_t width) const {
    const int64_t at = k - (count - given_numbers.size);
    return at < 0 ? width : number_at(given_numbers.data, given_numbers.dtype, at);
  }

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
