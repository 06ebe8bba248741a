// Reads a call's program, pairs it with the buffers and checks every size and type, so that the
// kernels can trust what they get. keras_opt/_core/native.py writes what is read here.
//
// measure   program: (variable, rows of its table or -1 if dense) per gradient
//           inputs:  values, then ids if sparse, per gradient
// update    program: argument count, arguments; clip value; MasterUse; whether to dither;
//                    stage count, Actions; setting count, (rate scale, decay, split) each;
//                    (variable, setting, GradientKind) per target
//           inputs:  turns, rate, factors; three controls per stage; gradients as for measure
//           state:   weights, master if any, slots, the stages' copies, per target
#pragma once

#include <limits>
#include <string_view>
#include <vector>

#include "row_rules.h"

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

struct Setting {
  double rate_scale, decay;
  bool split;
};

struct Target {
  int64_t variable;
  Setting setting;
  Buffer weights;
  void* master = nullptr;
  Slot slots[kMaxSlots];
  const Buffer* copies = nullptr;  // those of all stages, in order
  Gradient gradient;
};

struct Stage {
  Action action;
  Buffer controls[kControlsPerStage];
};

// What all targets of a call share. The buffers change from step to step and may be on a device.
struct Control {
  double arguments[kMaxArguments];
  double clip_value;  // infinite for none
  MasterUse masters;
  bool dithers;
  Buffer turns;    // each variable's step count after this update, or 0 if it sits out
  Buffer rate;     // a scalar
  Buffer factors;  // what each gradient is multiplied by: one per variable, or one for all

  KO_INLINE Hyper hyper(int64_t variable, const Setting& setting) const {
    return {arguments, integer_at(turns.data, turns.dtype, variable),
            number_at(rate.data, rate.dtype, 0) * setting.rate_scale, setting.decay, setting.split};
  }

  template <class T>
  KO_INLINE Conditioner<T> conditioner(int64_t variable) const {
    const double factor = number_at(factors.data, factors.dtype, factors.size > 1 ? variable : 0);
    return {static_cast<T>(factor), static_cast<T>(clip_value)};
  }
};

struct Update {
  std::string_view rule;
  bool is_row_wise;
  Control control;
  std::vector<Stage> stages;
  std::vector<Target> targets;
};

// An id and the number of its row of values fit one 64-bit word.
constexpr int kSourceBits = 31;
constexpr int64_t kMaxTableRows = int64_t{1} << (64 - kSourceBits);

constexpr double kShrinkSquared = 0x1p-160;

// Both throw std::invalid_argument.
std::vector<Measured> read_measure(Span<double> program, Span<Buffer> inputs, const Buffer& result);
Update read_update(std::string_view rule, Span<double> program, Span<Buffer> state,
                   Span<Buffer> inputs);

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

}  // namespace ko
