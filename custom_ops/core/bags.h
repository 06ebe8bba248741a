// One feature of a pooled lookup, for host and device.
// keras_opt/_kernels/lookup/reference_lookup.py computes the same in Python.
#pragma once

#include "formats.h"

namespace ko {

enum class Combiner : int32_t { kSum, kMean, kSqrtn };

// Which id marks padding. A padding id is left out of pooling and updates no row.
enum class Padding : int32_t {
  kNone,
  kMinusOne,
  kZero,
  kZeroIsRead,  // as in Keras's `mask_zero`, id 0 reads its row but does not train it
};

// Bad input that a lookup found. `check` numbers the failed check, or is 0 if none failed. Python
// turns the number into a message.
struct Problem {
  int32_t check, value;
};

// The ids of one feature, and where their results go.
struct Feature {
  Buffer table, ids;
  Buffer lengths, weights;  // of type kUnsupported if there are none
  int64_t bags, width;
  int64_t bag_size;  // the ids per bag, if there are no lengths
  Combiner combiner;
  Padding padding;
  int32_t length_check, id_check;

  // Bag b is summed into row b * slots + slot of `pooled`.
  void* pooled;
  int64_t slot, slots;

  // Outputs for the backward pass, in the form that `Gradient` takes, with one entry for each id.
  // They are null if the table is not trained, and `scales` is null if all scales are 1.
  int32_t *trained_ids, *sources;
  void* scales;

  KO_INLINE bool is_jagged() const { return lengths.dtype != DType::kUnsupported; }

  KO_INLINE bool counts(int64_t id) const {
    return !((padding == Padding::kMinusOne && id == -1) || (padding == Padding::kZero && id == 0));
  }

  KO_INLINE bool is_inside(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(table.rows);
  }

  KO_INLINE bool reads(int64_t id) const { return is_inside(id) & counts(id); }

  // An id that trains no row becomes `table.rows`, which the update drops as out of range.
  KO_INLINE int32_t trained_id(int64_t id) const {
    const bool trains = reads(id) & !(padding == Padding::kZeroIsRead && id == 0);
    return static_cast<int32_t>(trains ? id : table.rows);
  }

  template <class T>
  KO_INLINE T weight(int64_t i) const {
    return weights.dtype == DType::kUnsupported ? 1 : static_cast<const T*>(weights.data)[i];
  }

  // The combiner's factor for the weighted sum of the bag [begin, end).
  template <class T>
  KO_INLINE T factor(int64_t begin, int64_t end) const {
    if (combiner == Combiner::kSum) return 1;
    T total = 0;
    for (int64_t i = begin; i < end; ++i) {
      const T w = counts(integer_at(ids.data, ids.dtype, i)) ? weight<T>(i) : 0;
      total += combiner == Combiner::kMean ? w : w * w;
    }
    if (total == 0) return 0;
    return 1 / (combiner == Combiner::kMean ? total : std::sqrt(total));
  }

  // Marks value `i`, which lies past the last bag, as training no row.
  template <class T>
  KO_INLINE void leave_out(int64_t i) const {
    trained_ids[i] = static_cast<int32_t>(table.rows);
    sources[i] = 0;
    if (scales) static_cast<T*>(scales)[i] = 0;
  }
};

KO_INLINE Problem problem_of(int32_t check, int64_t value) {
  constexpr int64_t kMost = 0x7FFFFFFF;
  return {check, static_cast<int32_t>(value > kMost ? kMost : value < -kMost ? -kMost : value)};
}

}  // namespace ko
