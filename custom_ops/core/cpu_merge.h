// Finds the distinct rows of a sparse gradient, and sums the entries of each row.
#pragma once

#include <memory>
#include <numeric>

#include "cpu_blocks.h"

namespace ko::cpu {

// Scratch space for two rows. It is aligned, because a SIMD vector that straddles cache lines is
// slow to read back after a store.
template <class T>
class RowScratch {
 public:
  explicit RowScratch(int64_t width)
      : lines_each_(width * sizeof(T) / 64 + 1), lines_(2 * lines_each_) {}

  T* first() { return reinterpret_cast<T*>(&lines_[0]); }
  T* second() { return reinterpret_cast<T*>(&lines_[lines_each_]); }

 private:
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };

  int64_t lines_each_;
  std::vector<Line> lines_;
};

// Calls body(width). Common widths are passed as constants, so that loops over a row unroll.
template <class Body>
void with_width(int64_t width, const Body& body) {
  if (width == 16) return body(std::integral_constant<int64_t, 16>{});
  if (width == 32) return body(std::integral_constant<int64_t, 32>{});
  if (width == 64) return body(std::integral_constant<int64_t, 64>{});
  body(width);
}

class MergedRows {
 public:
  MergedRows() = default;

  explicit MergedRows(const Gradient& gradient) : gradient_(&gradient) {
    collect();
    const int64_t kept = entries_.size();
    sort_by_id(gradient.table_rows);
    starts_.resize(kept + 1);
    int64_t count = 0, previous = -1;
    for (int64_t i = 0; i < kept; previous = entries_[i++].id()) {
      starts_[count] = i;
      count += entries_[i].id() != previous;
    }
    starts_[count] = kept;
    count_ = count;
  }

  int64_t count() const { return count_; }
  int64_t id(int64_t row) const { return entries_[starts_[row]].id(); }

  // Adds in the order of the gradient's own entries, so the sum is the same in every run.
  template <class Conversions, class T>
  void sum(int64_t row, T* total, T* scratch) const {
    with_width(gradient_->width, [&](auto width) { sum<Conversions>(row, width, total, scratch); });
  }

  // Prefetch only this much of a row. The hardware prefetcher takes over from there.
  static constexpr int64_t kPrefetchBytes = 512;

 private:
  // An id (high bits) and its position in the gradient (low bits). Packing both into one word
  // halves the data that the sort moves.
  struct Entry {
    uint64_t bits;

    int64_t id() const { return bits >> kSourceBits; }
    int64_t place() const { return bits & ((uint64_t{1} << kSourceBits) - 1); }
  };

  template <class Conversions, class Width, class T>
  void sum(int64_t row, Width known_width, T* total, T* scratch) const {
    constexpr int64_t kEntriesAhead = 12;
    const Buffer values = gradient_->values;
    const int64_t width = known_width, bytes = width * size_of(values.dtype);
    const int64_t last = entries_.size() - 1;
    std::fill_n(total, width, T{0});
    for (int64_t i = starts_[row], end = starts_[row + 1]; i < end; ++i) {
      prefetch(
          static_cast<const char*>(values.data) + source(std::min(i + kEntriesAhead, last)) * bytes,
          std::min(bytes, kPrefetchBytes));
      const T* part =
          widened<Conversions>(values.data, values.dtype, source(i) * width, width, scratch);
      const T scale = gradient_->scale(entries_[i].place());
      KO_SIMD
      for (int64_t j = 0; j < width; ++j) total[j] += scale * part[j];
    }
  }

  int64_t source(int64_t entry) const { return gradient_->source(entries_[entry].place()); }

  // Collects the entries whose id is in range. It works in small batches, because kMarkedRows has
  // an entry for every row of the table and most of them may be unset.
  void collect() {
    constexpr int64_t kRun = 1024;
    const Gradient gradient = *gradient_;
    entries_.reserve(std::min(gradient.ids.size, 64 * kRun));
    for (int64_t first = 0; first < gradient.ids.size; first += kRun) {
      Entry run[kRun];
      int64_t kept = 0;
      for (int64_t i = first, end = std::min(first + kRun, gradient.ids.size); i < end; ++i) {
        const uint64_t id = gradient.id(i);
        run[kept] = {id << kSourceBits | i};
        kept += id < static_cast<uint64_t>(gradient.table_rows);
      }
      entries_.insert(entries_.end(), run, run + kept);
    }
  }

  // A radix sort, which is stable and several times as fast as a comparison sort.
  void sort_by_id(int64_t table_rows) {
    constexpr int kDigitBits = 12;
    int bits = 0;
    while (table_rows > int64_t{1} << bits) ++bits;
    const int passes = (bits + kDigitBits - 1) / kDigitBits;
    if (passes == 0) return;
    const int digit_bits = (bits + passes - 1) / passes;
    const int64_t mask = (1 << digit_bits) - 1;
    std::vector<Entry> sorted(entries_.size());
    std::vector<int32_t> offsets;
    for (int shift = 0; shift < bits; shift += digit_bits) {
      offsets.assign(mask + 2, 0);
      for (const Entry& entry : entries_) ++offsets[(entry.id() >> shift & mask) + 1];
      std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
      for (const Entry& entry : entries_) sorted[offsets[entry.id() >> shift & mask]++] = entry;
      entries_.swap(sorted);
    }
  }

  const Gradient* gradient_ = nullptr;
  std::vector<Entry> entries_;
  std::vector<int32_t> starts_;
  int64_t count_ = 0;
};

}  // namespace ko::cpu
