// Reads a call's program, pairs it with the buffers and checks every size and type, so that the
// kernels can trust what they get. keras_opt/_kernels/native.py writes what is read here.
//
// measure   program: (variable, rows of its table or -1 if dense) per gradient
//           inputs:  values, then ids if sparse, per gradient
// update    program: the formula; clip value; MasterUse; whether to round stochastically;
//                    wrapper count, Actions; group count, (rate scale, decay, is split) each;
//                    (variable, group, GradientKind) per target
//           inputs:  steps, rate, factors; three controls per wrapper; gradients as for measure
//           state:   weights, master if any, slots, the wrappers' copies, per target
//           On a CPU the program may be just -1. Then the last input holds its bytes, as int32.
//
// formula   of a handwritten rule: argument count, arguments
//           of the rule "trace":   slot count, SlotKinds; constant count, constants; two Programs
// Program   input count; instruction count, (Op, three operands) each; output count, outputs
#pragma once

#include <limits>
#include <string_view>
#include <vector>

#include "actions.h"
#include "handwritten.h"
#include "trace.h"

namespace ko {

enum class GradientKind : int32_t { kNone, kDense, kRows };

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

struct Measured {
  int64_t variable;
  Gradient gradient;
};

struct Slot {
  void* data = nullptr;
  int16_t* tops = nullptr;  // for 8-bit moments
  DType dtype = DType::kUnsupported;
};

struct GroupOptions {
  double rate_scale, decay;
  bool is_split;
};

struct Target {
  int64_t variable;
  GroupOptions group;
  Buffer weights;
  void* master = nullptr;
  Slot slots[kMaxSlots];
  const Buffer* copies = nullptr;  // those of all wrappers, in order
  Gradient gradient;
};

constexpr double kShrink = 0x1p-80, kShrinkSquared = kShrink * kShrink;

// What all targets of a call share. The buffers change from step to step and may be on a device.
struct Control {
  double arguments[kMaxArguments];  // of a handwritten rule
  double clip_value;                // infinite for none
  MasterUse masters;
  bool rounds_stochastically;
  Buffer steps;  // each variable's step count after this update, or 0 if it has none
  Buffer rate;   // a scalar
  // What each gradient is multiplied by: one per variable, or one for all. A negative one stands
  // for its magnitude times kShrink.
  Buffer factors;

  KO_INLINE StepInfo step_info(int64_t variable, const GroupOptions& group) const {
    return {arguments, integer_at(steps.data, steps.dtype, variable),
            number_at(rate.data, rate.dtype, 0) * group.rate_scale, group.decay, group.is_split};
  }

  template <class T>
  KO_INLINE Conditioner<T> conditioner(int64_t variable) const {
    const double factor = number_at(factors.data, factors.dtype, factors.size > 1 ? variable : 0);
    return {static_cast<T>(factor < 0 ? kShrink : 1), static_cast<T>(std::fabs(factor)),
            static_cast<T>(clip_value)};
  }
};

struct Update {
  std::string_view rule;
  Trace trace;  // empty for a handwritten rule
  std::vector<SlotKind> slots;
  Control control;
  std::vector<Wrapper> wrappers;
  std::vector<Target> targets;
};

// An id and the number of its row of values fit one 64-bit word.
constexpr int kSourceBits = 31;
constexpr int64_t kMaxTableRows = int64_t{1} << (64 - kSourceBits);

// Both throw std::invalid_argument.
std::vector<Measured> read_measure(Span<double> program, Span<Buffer> inputs, const Buffer& result);
// `handwritten` is the signature of `rule`, or null if the program holds a trace.
Update read_update(std::string_view rule, const Signature* handwritten, bool is_row_wise,
                   Span<double> program, Span<Buffer> state, Span<Buffer> inputs);

}  // namespace ko
