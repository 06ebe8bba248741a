// A sparse gradient's entries in the order of their ids, and the sum of what each row was given.
#pragma once

#include "stream.cuh"
#include "values.cuh"

namespace ko::cuda {

// The entries [begin, end) that name row `id`.
struct Repeats {
  int64_t id, begin, end;
};

struct SortedGradient {
  // Where a whole group of entries has one id it is summed ahead, by a warp of its own. Else a
  // single warp would add up all of a frequent id.
  static constexpr int kGroup = 64;

  Gradient gradient;
  uint64_t first_key = 0;             // a key is this plus the id, or plus table_rows if dropped
  const uint64_t* keys = nullptr;     // ascending
  const uint32_t* sources = nullptr;  // each entry's row of `gradient.values`
  double* group_sums = nullptr;

  // Whether entry `i` is the first of a row of the table. That entry's warp does the row's work.
  KO_DEVICE bool starts_row(int64_t i, Repeats& repeats) const {
    const uint64_t key = keys[i];
    const int64_t id = key - first_key, count = gradient.ids.size;
    if (id == gradient.table_rows || (i > 0 && keys[i - 1] == key)) return false;
    int64_t end = i + 1;
    while (end + kGroup <= count && keys[end + kGroup - 1] == key) end += kGroup;
    while (end < count && keys[end] == key) ++end;
    repeats = {id, i, end};
    return true;
  }

  template <class T>
  KO_DEVICE T entry(int64_t i, int64_t column) const {
    return value_at<T>(gradient.values.data, gradient.values.dtype,
                       sources[i] * gradient.width + column);
  }

  // The sort is stable, so the order of the terms, and the sum, is the same in every run.
  template <class T>
  KO_DEVICE T sum(const Repeats& repeats, int64_t column) const {
    T total = 0;
    for (int64_t i = repeats.begin; i < repeats.end;) {
      if (i % kGroup == 0 && i + kGroup <= repeats.end) {
        total += static_cast<T>(group_sums[i / kGroup * gradient.width + column]);
        i += kGroup;
      } else {
        total += entry<T>(i++, column);
      }
    }
    return total;
  }
};

// One sort serves all sparse gradients. The others come back with `gradient` alone set.
std::vector<SortedGradient> sort_gradients(const std::vector<Gradient>& gradients,
                                           const Stream& stream);

}  // namespace ko::cuda
