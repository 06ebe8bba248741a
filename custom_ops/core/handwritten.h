// What the row-wise rules share, which are written out in C++ for host and device.
#pragma once

#include "operations.h"

namespace ko {

constexpr int kMaxArguments = 8;

enum class SlotKind : int32_t {
  kNone,      // ends a list
  kSigned,    // a value for each element, which may be stored in 16 or 8 bits
  kPositive,  // the same, and never below zero
  kExact,     // a value for each element, in the type of the arithmetic
  kRowValue,  // one such value for each row
  kRowCount,  // an integer for each row
};

// How Python names a rule, and what it hands over.
struct Signature {
  const char* name;
  int argument_count;
  SlotKind slots[kMaxSlots];

  constexpr int slot_count() const {
    int count = 0;
    while (count < kMaxSlots && slots[count] != SlotKind::kNone) ++count;
    return count;
  }
};

// What one variable's update depends on.
struct StepInfo {
  const double* arguments;  // the rule's own, in the order of its `HandwrittenKernel` in Python
  int64_t t;
  double rate;
  double decay;
  bool is_split;  // whether the variable is a table with a fast and a slow half

  KO_INLINE double bias_correction(double beta) const {
    return compute<Op::kBiasCorrection>(beta, static_cast<double>(t));
  }
};

template <template <class> class... Rules>
struct RuleList {};

}  // namespace ko
