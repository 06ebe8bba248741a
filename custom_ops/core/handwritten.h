// What the rules that are written out in C++ share: the row-wise ones, and Adam for CUDA.
#pragma once

#include <string_view>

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

template <template <class> class Rule>
struct RuleTag {
  template <class T>
  using For = Rule<T>;
  static constexpr Signature kSignature = Rule<float>::kSignature;
};

// Calls `visit` with the tag of the rule called `name`, and returns whether the list has one.
template <template <class> class... Rules, class Visit>
bool with_rule(RuleList<Rules...>, std::string_view name, Visit visit) {
  return ((name == RuleTag<Rules>::kSignature.name && (visit(RuleTag<Rules>{}), true)) || ...);
}

// Null if the list has no rule called `name`.
template <class List>
const Signature* signature_of(List list, std::string_view name) {
  const Signature* found = nullptr;
  with_rule(list, name, [&](auto tag) { found = &decltype(tag)::kSignature; });
  return found;
}

}  // namespace ko
