// What the host hands to each kernel. The C++ compiler and NVRTC both read this file.
//
// A kernel has one argument. Tables of any length lie in scratch memory, and it points to them.
#pragma once

#include "../core/actions.h"
#include "../core/bags.h"
#include "../core/control.h"

namespace ko::cuda {

constexpr int kLanes = 32;
constexpr int kThreadsPerBlock = 256;
constexpr int kQuad = 4;  // the values that a lane moves in one access
constexpr int kTile = kQuad * kLanes;

// More needs driver 530, and has crashed in CUDA graphs.
constexpr int kMostArgumentBytes = 4096;

KO_INLINE int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }

// Tensor i has the warps from starts[i] up to starts[i + 1].
struct Deal {
  const int* starts;
  int tensors;
};

// Tables travel as kernel arguments, which a launch copies at once and a graph keeps. A memcpy
// node would keep only the address of host memory that is gone when the graph runs.
struct Parcel {
  static constexpr int kWords = kMostArgumentBytes / 8 - 2;

  uint64_t* to;
  int count;
  uint64_t words[kWords];
};

// Sorting sparse gradients.

// The ids of all gradients, one gradient after the other.
struct Entries {
  uint64_t* keys;
  uint32_t* places;  // where each entry stands in its gradient
};

struct SortedGradient {
  // Where a whole group of entries has one id it is summed ahead, by a warp of its own. Else a
  // single warp would add up all of a frequent id.
  static constexpr int kGroup = 64;

  Gradient gradient;
  uint64_t first_key = 0;  // a key is this plus the id, or plus table_rows if the id is dropped
  Entries entries{};       // its own, by ascending key
  double* group_sums = nullptr;
};

struct MergeArguments {
  Deal deal;
  const SortedGradient* gradients;
  Entries unsorted, sorted;
};

// One pass of the radix sort. Each warp takes `per_warp` consecutive entries.
struct SortArguments {
  static constexpr int kBits = 8, kDigits = 1 << kBits;

  Entries from, to;
  int64_t count, per_warp;
  int warps, shift;
  uint32_t* counts;  // by digit and warp. Once summed: how many the warps before it have
  uint32_t* totals;  // by digit
};

// The pooled lookup.

struct PlacedFeature {
  Feature feature;
  int32_t* starts;  // of each bag, and the end of the last; null unless it has lengths
};

struct LookupArguments {
  Deal deal;
  const PlacedFeature* features;
  Problem* problems;  // one for each feature, and then one for each warp
  Problem* problem;
};

// Measuring.

struct MeasureArguments {
  static constexpr int kTilesAtOnce = 4;  // one tensor alone must keep enough loads in flight
  static constexpr int64_t kValuesAtOnce = kTilesAtOnce * kTile;

  Deal deal;
  const SortedGradient* gradients;
  double* parts;      // one for each warp
  const int* bounds;  // variable i has the parts from bounds[i] up to bounds[i + 1]
  Buffer result;
};

// The dense update.

struct DenseTarget {
  int64_t size;
  const void* gradient;  // null if it has none
  int32_t variable, group;
};

// The wrappers that have something to do in this step.
struct Stack {
  int busy_count;
  bool writes_back;
};

template <class T>
struct DenseStep {
  int64_t t;  // 0 if the variable has no update
  Conditioner<T> condition;
  uint32_t offset;
};

struct DenseArguments {
  Deal deal;
  Control control;
  const DenseTarget* targets;
  void* const* state;  // of each target, in the order of program.h
  int state_per_target;
  const Given* given;  // of each target
  const GroupOptions* groups;
  const double* constants;  // of the trace
  const Wrapper* wrappers;
  int wrapper_count;

  // The first kernel writes these, and the second reads them.
  void* steps;    // a DenseStep for each target
  void* numbers;  // for each target, the outputs of the trace's `numbers`
  BusyWrapper* busy;
  Stack* stack;

  double* parts;  // of a trace of sums: each warp's share of each
};

// One variable's part of `parts`.
struct Parts {
  const double* first;
  int warps;
};

struct AddSumsArguments {
  const Parts* parts;
  int variables, sums;
  Buffer result;
};

// The row-wise update.

struct RowTarget {
  int64_t variable;
  GroupOptions group;
  Buffer weights;
  Slot slots[kMaxSlots];
  SortedGradient sorted;
  // Where its rows of scratch start, one for each warp: for gradients, and for widened weights.
  int64_t scratch_gradients, scratch_weights;
};

struct RowArguments {
  Deal deal;
  Control control;
  const RowTarget* targets;
  const double* constants;  // of the trace
  double* numbers;          // the first kernel writes the outputs of `numbers` for each target
  void* scratch;
};

}  // namespace ko::cuda
