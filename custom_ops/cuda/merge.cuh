// Reads a sparse gradient whose entries are sorted by id, and sums the entries of each row.
#pragma once

#include "values.cuh"

namespace ko::cuda {

constexpr int kGroup = SortedGradient::kGroup;

// The entries [begin, end) that name row `id`.
struct Repeats {
  int64_t id, begin, end;
};

// Whether entry `i` is the first with its id, and the id is in range. If so, this fills `repeats`,
// and the lanes that have this entry handle the whole row.
KO_DEVICE bool starts_row(const SortedGradient& sorted, int64_t i, Repeats& repeats) {
  const uint64_t* const keys = sorted.entries.keys;
  const uint64_t key = keys[i];
  const int64_t id = key - sorted.first_key, count = sorted.gradient.ids.size;
  if (id == sorted.gradient.table_rows || (i > 0 && keys[i - 1] == key)) return false;
  int64_t end = i + 1;
  while (end + kGroup <= count && keys[end + kGroup - 1] == key) end += kGroup;
  while (end < count && keys[end] == key) ++end;
  repeats = {id, i, end};
  return true;
}

template <class T, DType kFormat>
KO_DEVICE T entry_at(const SortedGradient& sorted, int64_t i, int64_t column) {
  const Gradient& gradient = sorted.gradient;
  const int64_t place = sorted.entries.places[i];
  return static_cast<T>(gradient.scale(place)) *
         value_at<T, kFormat>(gradient.values.data,
                              gradient.source(place) * gradient.width + column);
}

// The sort is stable, so the order of the terms, and the sum, is the same in every run.
template <class T, DType kFormat>
KO_DEVICE T sum_of(const SortedGradient& sorted, const Repeats& repeats, int64_t column) {
  T total = 0;
  for (int64_t i = repeats.begin; i < repeats.end;) {
    if (i % kGroup == 0 && i + kGroup <= repeats.end) {
      total += static_cast<T>(sorted.group_sums[i / kGroup * sorted.gradient.width + column]);
      i += kGroup;
    } else {
      total += entry_at<T, kFormat>(sorted, i++, column);
    }
  }
  return total;
}

// The same for the adjacent `columns` of one lane.
template <class Values, class T>
KO_DEVICE Pack<T, kQuad> sums_of(const SortedGradient& sorted, const Repeats& repeats,
                                 Run<kQuad> columns) {
  using Stored = typename Values::Stored;
  const Gradient& gradient = sorted.gradient;
  Pack<T, kQuad> totals{};
  for (int64_t i = repeats.begin; i < repeats.end;) {
    if (i % kGroup == 0 && i + kGroup <= repeats.end) {
      const auto sums = load<double>(sorted.group_sums + i / kGroup * gradient.width, columns);
      KO_EACH(j, kQuad) totals[j] += static_cast<T>(sums[j]);
      i += kGroup;
    } else {
      const int64_t place = sorted.entries.places[i++];
      const Stored* const values = static_cast<const Stored*>(gradient.values.data);
      const auto entry = load<Stored>(values + gradient.source(place) * gradient.width, columns);
      const T scale = static_cast<T>(gradient.scale(place));
      KO_EACH(j, kQuad) totals[j] += scale * static_cast<T>(Values::widened(entry[j]));
    }
  }
  return totals;
}

}  // namespace ko::cuda
