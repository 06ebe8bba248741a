// Finds the distinct rows of a sparse gradient and adds up what each was given.
#pragma once

#include <numeric>

#include "cpu_blocks.h"

namespace ko::cpu {

class MergedRows {
 public:
  MergedRows() = default;

  explicit MergedRows(const Gradient& gradient) : gradient_(&gradient) {
    entries_.reserve(gradient.ids.size);
    for (int64_t i = 0, source = 0; i < gradient.ids.size; ++source) {
      for (const int64_t end = i + gradient.bag; i < end; ++i) {
        const int64_t id = integer_at(gradient.ids.data, gradient.ids.dtype, i);
        if (id >= 0 && id < gradient.table_rows) entries_.push_back({id, source});
      }
    }
    sort_by_id(gradient.table_rows);
    starts_.reserve(entries_.size() + 1);
    for (size_t i = 0; i < entries_.size(); ++i) {
      if (i == 0 || entries_[i].id != entries_[i - 1].id) starts_.push_back(i);
    }
    count_ = starts_.size();
    starts_.push_back(entries_.size());
  }

  int64_t count() const { return count_; }
  int64_t id(int64_t row) const { return entries_[starts_[row]].id; }

  void prefetch_values(int64_t row) const {
    const int64_t bytes = gradient_->width * size_of(gradient_->values.dtype);
    const char* values = static_cast<const char*>(gradient_->values.data);
    prefetch(values + entries_[starts_[row]].source * bytes, std::min(bytes, kPrefetchBytes));
  }

  // Adds in the order of the gradient's own entries, so the sum is the same in every run.
  template <class Conversions, class T>
  void sum(int64_t row, T* total, T* scratch) const {
    const Buffer& values = gradient_->values;
    const int64_t width = gradient_->width;
    for (int64_t i = starts_[row]; i < starts_[row + 1]; ++i) {
      const int64_t at = entries_[i].source * width;
      const T* part = widened<Conversions>(values.data, values.dtype, at, width, scratch);
      const bool is_first = i == starts_[row];
      KO_SIMD
      for (int64_t j = 0; j < width; ++j) total[j] = is_first ? part[j] : total[j] + part[j];
    }
  }

  // Past this much of a row, the hardware's own prefetcher has caught on.
  static constexpr int64_t kPrefetchBytes = 512;

 private:
  struct Entry {
    int64_t id, source;
  };

  // A radix sort, which is stable and several times as fast as a comparing one.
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
      for (const Entry& entry : entries_) ++offsets[(entry.id >> shift & mask) + 1];
      std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
      for (const Entry& entry : entries_) sorted[offsets[entry.id >> shift & mask]++] = entry;
      entries_.swap(sorted);
    }
  }

  const Gradient* gradient_ = nullptr;
  std::vector<Entry> entries_;
  std::vector<int32_t> starts_;
  int64_t count_ = 0;
};

}  // namespace ko::cpu
