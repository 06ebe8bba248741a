// The parts of a call that host and device both read.
#pragma once

#include "operations.h"

namespace ko {

// The kinds after kRows only tell the parser which buffers a call has. After parsing, all of them
// are stored as kRows.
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
  kPositive,  // like kSigned, but never negative
  kExact,     // a value for each element, in the compute type (float32 or float64)
  kRowValue,  // one value for each row, in the compute type
  kRowCount,  // an integer for each row
};

// A row-wise rule may also sweep (visit every row of) the table, before or after it updates the
// touched rows.
enum Phase { kBefore, kTouched, kAfter, kPhases };

enum class MasterUse : int32_t {
  kNone,
  kChecked,  // if a weight differs from its rounded master, it was assigned, so use it
  kTrusted,  // use the master as it is, because a stock optimizer has just updated it
};

// With kRows, entry i adds scale(i) times row source(i) of `values` to row id(i) of the table. This
// lets all ids of a bag share one row of `values`.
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

  // Returns `table_rows` or more for an entry to drop, such as one with an out-of-range id.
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
  int16_t* tops = nullptr;  // for 8-bit moments, the top level of each block (see formats.h)
  DType dtype = DType::kUnsupported;
};

// A tensor that Python has computed for the kernel to read. With the variable viewed as the shape
// (outer, repeats, inner), it has the shape (outer, 1, inner) and is broadcast.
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

// What all variables of a call share. The buffers change from step to step and may be on a device.
struct Control {
  double clip_value;  // infinite for none
  MasterUse masters;
  bool rounds_stochastically;
  Buffer steps;  // each variable's step count after this update, or 0 if it has none
  Buffer rate;   // a scalar
  // What each gradient is multiplied by: one factor per variable, or one for all. A negative factor
  // f encodes |f| * kShrink, which might underflow if it were passed directly.
  Buffer factors;
  Buffer offsets;  // for sharded variables, each shard's position in the full variable
  // Numbers that Python has computed for the trace, as a (numbers, variables) matrix. A row-wise
  // rule has just a vector, with the values of its schedules.
  Buffer given_numbers;

  KO_INLINE uint32_t offset(int64_t variable) const {
    return offsets.size ? static_cast<const uint32_t*>(offsets.data)[variable] : 0;
  }

  // Given number `k` of a row-wise rule's `count`. The last ones are the schedules' values, and any
  // before them are the table's width.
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
