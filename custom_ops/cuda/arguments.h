// What the host hands to each kernel. The C++ compiler and NVRTC both read this file.
//
// Each kernel takes one struct. Arrays of variable length are in scratch memory, and the struct
// points to them.
#pragma once

#include "../core/actions.h"
#include "../core/bags.h"
#include "../core/control.h"

namespace ko::cuda {

constexpr int kLanes = 32;
constexpr int kThreadsPerBlock = 256;
constexpr int kQuad = 4;               // the float32 values that a lane moves in one access
constexpr int kTile = kQuad * kLanes;  // the unit in which the host counts dense work

// Larger arguments need driver 530 or later, and have crashed in CUDA graphs.
constexpr int kMostArgumentBytes = 4096;

KO_INLINE int64_t divide_up(int64_t n, int64_t by) { return (n + by - 1) / by; }

// How warps are divided among tensors: tensor i has the warps [starts[i], starts[i + 1]).
struct Deal {
  const int* starts;
  int tensors;
};

// Host arrays are uploaded as kernel arguments, which a launch copies immediately and a CUDA graph
// stores. A memcpy node would store only a host address, which is stale when the graph runs.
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
  uint32_t* places;  // each entry's position in its gradient
};

struct SortedGradient {
  // If all kGroup entries of a group have the same id, a separate warp sums them in advance.
  // Otherwise a single warp would have to add up every entry of a frequent id.
  static constexpr int kGroup = 64;

  Gradient gradient;
  uint64_t first_key = 0;  // a key is this plus the id, or plus table_rows if the id is dropped
  Entries entries{};       // this gradient's entries, by ascending key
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
  uint32_t* counts;  // by digit and warp; ko_sum_counts turns them into prefix sums over warps
  uint32_t* totals;  // by digit
};

// The pooled lookup.

struct PlacedFeature {
  Feature feature;
  int32_t* starts;  // where each bag starts and the last one ends; null without lengths
};

struct LookupArguments {
  static constexpr uint64_t kNoProblem = ~uint64_t{0};

  Deal deal;
  const PlacedFeature* features;
  int64_t* sums;          // of the lengths in each warp's stretch of bags
  uint64_t* least_found;  // the least of all problems, as `note` in lookup.cuh encodes them
  Problem* problem;
};

// Measuring.

struct MeasureArguments {
  static constexpr int kTilesAtOnce = 4;  // keeps enough loads in flight with only one input
  static constexpr int64_t kValuesAtOnce = kTilesAtOnce * kTile;

  Deal deal;
  const SortedGradient* gradients;
  double* parts;      // one for each warp
  const int* bounds;  // variable i has the parts from bounds[i] up to bounds[i + 1]
  Buffer result;
};

// What follows from the norm. keras_opt/_kernels/native/tally.py says what each is.

struct TallyArguments {
  double unscale, limit;  // the limit is infinite for none
  int64_t period, last_count, rewind;
  bool skips;
  Buffer squares, calls, skipped, counts, norm;
  Buffer is_update, factor, steps, new_calls, new_skipped, new_counts, new_norm;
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

  double* parts;  // for a trace of sums, each warp's partial sums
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

// A row of up to this many values stays in the registers of a team of lanes, four values to each.
constexpr int kWidestHeldRow = kTile;

KO_INLINE int team_size(int64_t width) {
  int size = 1;
  while (size < kLanes && size * kQuad < width) size *= 2;
  return size;
}

struct RowTarget {
  int64_t variable;
  GroupOptions group;
  Buffer weights;
  Slot slots[kMaxSlots];
  SortedGradient sorted;
  // Offsets of this table's scratch rows, one per warp, for the rows that are not held.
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
