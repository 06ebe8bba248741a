// Reads a call's program, pairs it with the buffers and checks every size and type, so that the
// kernels can trust what they get. keras_opt/_kernels/native/__init__.py writes what is read here.
//
// measure   program: (variable, GradientKind, rows of the variable) per gradient
//           inputs:  per gradient its values, and as many as it has of ids, sources and scales
// update    program: the formula; clip value; MasterUse; whether to round stochastically;
//                    whether there are offsets; wrapper count, Actions; group count, (rate scale,
//                    decay) each; per target (variable, group, GradientKind), and if it has a
//                    gradient (repeats, inner) per given tensor
//           inputs:  steps, rate, factors; the offsets and the given numbers if any; three controls
//                    per wrapper; per target its gradient as for measure, and with that its given
//                    tensors
//           state:   weights, master if any, slots, the wrappers' copies, per target
// sums      goes through ko_measure. Its result has a row per sum and a column per variable.
//           program: -2; the count of state tensors; the program of an update with no wrappers
//           inputs:  the state of that update, and then its inputs
// tabulate  goes through ko_measure too, on a CPU alone. Its result has, target after target, the
//           values of one term, or with a matrix size the term's sum over each row and then over
//           each column of each matrix. The inputs are those of sums.
//           program: -3; rows and columns of a matrix, or 0 and 0; then as for sums
// On a CPU a program may be just -1. Then the last input holds its bytes, as int32.
//
// formula   slot count, SlotKinds; constant count, constants; count of given numbers, Program;
//           then of the rule "trace": (slot count, given tensors, is sum), Program
//           or of the rule "rows": the count of schedules; per Phase: 0, or (-1, is on halves),
//           Program, a SlotKind per value
// Program   input count; instruction count, (Op, three operands) each; output count, outputs
#pragma once

#include <array>
#include <limits>
#include <list>
#include <string_view>
#include <vector>

#include "actions.h"
#include "api.h"
#include "control.h"
#include "trace.h"

namespace ko {

struct Measured {
  int64_t variable;
  Gradient gradient;
};

struct Target {
  int64_t variable;
  GroupOptions group;
  Buffer weights;
  void* master = nullptr;
  Slot slots[kMaxSlots];
  const Buffer* copies = nullptr;  // the copies of all wrappers, in order
  Gradient gradient;
  const Given* given = nullptr;
};

struct Update {
  std::string_view rule;
  bool is_row_wise;
  Trace trace;
  std::vector<SlotKind> slots;
  Control control;
  std::vector<Wrapper> wrappers;
  std::vector<Target> targets;
  std::list<std::array<Given, kMaxGiven>> given;  // storage for `Target::given`
};

struct Table {
  int64_t rows, columns;  // of the matrices that make up each target, or 0
  Update terms;

  // How many values the result has for a target with `size` elements.
  int64_t size_for(int64_t size) const { return rows ? size / columns + size / rows : size; }
};

// An id and its position in the gradient must fit in one 64-bit word (see cpu_merge.h).
constexpr int kSourceBits = 31;
constexpr int64_t kMaxTableRows = int64_t{1} << (64 - kSourceBits);

constexpr double kProgramIsLastInput = -1, kProgramOfSums = -2, kProgramOfTable = -3;

// All throw std::invalid_argument.
std::vector<Measured> read_measure(Span<double> program, Span<Buffer> inputs, const Buffer& result);
Update read_update(std::string_view rule, Span<double> program, Span<Buffer> state,
                   Span<Buffer> inputs);
Update read_sums(Span<double> program, Span<Buffer> inputs, const Buffer& result);
Table read_table(Span<double> program, Span<Buffer> inputs, const Buffer& result);

}  // namespace ko
