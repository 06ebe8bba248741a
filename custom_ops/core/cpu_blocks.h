// Converts blocks of values between their stored format and the compute type. Converting whole
// blocks keeps the formats out of the rules' loops, so fewer loops need to be compiled.
#pragma once

#include <type_traits>

#include "cpu.h"

namespace ko::cpu {

// Small enough that one block of every tensor fits in the L1 cache.
constexpr int64_t kBlock = 256;

template <class T>
constexpr DType kDType = std::is_same_v<T, double> ? DType::kFloat64 : DType::kFloat32;

template <class To, class From>
void convert(const From* from, int64_t n, To* to) {
  KO_SIMD
  for (int64_t i = 0; i < n; ++i) to[i] = static_cast<To>(from[i]);
}

// Returns values [at, at + n) as T: in place if they are stored as T, else converted in `scratch`.
template <class Conversions, class T>
T* widened(void* data, DType dtype, int64_t at, int64_t n, T* scratch) {
  if (dtype == kDType<T>) return static_cast<T*>(data) + at;
  if (!is_narrow(dtype)) {
    using Other = std::conditional_t<std::is_same_v<T, double>, float, double>;
    convert(static_cast<const Other*>(data) + at, n, scratch);
    return scratch;
  }
  const uint16_t* from = static_cast<const uint16_t*>(data) + at;
  if (dtype == DType::kBfloat16) {
    for (int64_t i = 0; i < n; ++i) scratch[i] = from_bfloat16(from[i]);
  } else if constexpr (std::is_same_v<T, float>) {
    Conversions::widen_float16(from, n, scratch);
  } else {
    for (int64_t i = 0; i < n; ++i) scratch[i] = from_float16(from[i]);
  }
  return scratch;
}

// Returns the values of `given` for elements [at, at + n): in place, or broadcast into `scratch`.
template <class T>
const T* spread(const Given& given, int64_t at, int64_t n, T* scratch) {
  const T* data = static_cast<const T*>(given.data);
  if (given.repeats == 1) return data + at;
  const bool is_one_value = given.inner == 1;
  const int64_t period = is_one_value ? given.repeats : given.inner;
  for (int64_t done = 0, count; done < n; done += count) {
    const T* from = data + given.place_of(at + done);
    count = std::min(n - done, period - (at + done) % period);
    if (is_one_value) {
      std::fill_n(scratch + done, count, *from);
    } else if (count == n) {
      return from;
    } else {
      convert(from, count, scratch + done);
    }
  }
  return scratch;
}

template <class Conversions>
void round_to_nearest(const float* from, int64_t n, DType dtype, uint16_t* to) {
  if (dtype == DType::kFloat16) return Conversions::round_to_float16(from, n, to);
  for (int64_t i = 0; i < n; ++i) to[i] = to_bfloat16(from[i]);
}

// Stores `w` in the 16-bit weights [at, at + n). With `noise` it rounds stochastically, which also
// overwrites `w`.
template <class Conversions>
void store_narrow(float* w, const Buffer& weights, int64_t at, int64_t n, const Noise* noise) {
  if (noise) {
    const Noise draw = *noise;
    const uint32_t first = at;
    const int count = n;
    if (weights.dtype == DType::kFloat16) {
      for (int i = 0; i < count; ++i) w[i] = dither_to_float16(w[i], draw(first + i));
    } else {
      for (int i = 0; i < count; ++i) w[i] = dither_to_bfloat16(w[i], draw(first + i));
    }
  }
  round_to_nearest<Conversions>(w, n, weights.dtype, static_cast<uint16_t*>(weights.data) + at);
}

// Loads the master of a block of 16-bit weights into `scratch`. A weight that differs from its
// rounded master was assigned outside the optimizer, and is used in place of the master.
template <class Conversions>
float* checked_master(const Target& target, int64_t at, int64_t n, float* scratch) {
  const float* master = static_cast<const float*>(target.master) + at;
  const uint16_t* stored = static_cast<const uint16_t*>(target.weights.data) + at;
  uint16_t rounded[kBlock];
  round_to_nearest<Conversions>(master, n, target.weights.dtype, rounded);
  widened<Conversions>(target.weights.data, target.weights.dtype, at, n, scratch);
  KO_SIMD
  for (int64_t i = 0; i < n; ++i) {
    const float kept = master[i], written = scratch[i];
    scratch[i] = rounded[i] == stored[i] ? kept : written;
  }
  return scratch;
}

// Calls visit(first, count) for each block of 8-bit moments. Full blocks get a constant count, so
// the compiler needs no remainder loop for them.
template <class Visit>
void for_each_int8_block(int64_t n, const Visit& visit) {
  int64_t first = 0;
  for (; first + int8::kBlock <= n; first += int8::kBlock) visit(first, int8::kBlock);
  if (first < n) visit(first, n - first);
}

// Returns small moments [at, at + n) as bfloat16 bits: in place, or decoded into `scratch`.
template <bool kSigned>
uint16_t* load_small_moments(const Slot& slot, int64_t at, int64_t n, uint16_t* scratch) {
  if (slot.dtype == DType::kBfloat16) return static_cast<uint16_t*>(slot.data) + at;
  const int8_t* codes = static_cast<const int8_t*>(slot.data) + at;
  const int16_t* tops = slot.tops + at / int8::kBlock;
  for_each_int8_block(n, [&](int64_t first, int count) {
    const int16_t top = *tops++;
    KO_SIMD
    for (int i = 0; i < count; ++i)
      scratch[first + i] = int8::decode<kSigned>(codes[first + i], top);
  });
  return scratch;
}

template <bool kSigned>
void store_small_moments(const uint16_t* moments, const Slot& slot, int64_t at, int64_t n) {
  if (slot.dtype == DType::kBfloat16) return;
  int8_t* codes = static_cast<int8_t*>(slot.data) + at;
  int16_t* tops = slot.tops + at / int8::kBlock;
  for_each_int8_block(n, [&](int64_t first, int count) {
    int16_t top = 0;
    for (int i = 0; i < count; ++i) top = std::max(top, int8::level_of(moments[first + i]));
    *tops++ = top;
    KO_SIMD
    for (int i = 0; i < count; ++i)
      codes[first + i] = int8::encode<kSigned>(moments[first + i], top);
  });
}

// Prefetches bytes [0, size).
KO_INLINE void prefetch(const void* data, int64_t size) {
  const char* bytes = static_cast<const char*>(data);
  for (int64_t at = 0; at < size; at += 64) __builtin_prefetch(bytes + at);
  __asm__ volatile("");  // otherwise g++ deems the caller free of effects, and removes it
}

// Prefetches one block of several tensors, all at once or part by part.
class Prefetcher {
 public:
  void add(const void* data, DType dtype, int64_t at) {
    const int size = size_of(dtype);
    tensors_[count_++] = {static_cast<const char*>(data) + at * size, size};
  }

  void divide_into(int parts) { part_ = (kBlock / kStride + parts - 1) / parts * kStride; }

  void fetch_part() {
    const int end = std::min<int>(done_ + part_, kBlock);
    for (int k = 0; k < count_ && done_ < end; ++k) {
      prefetch(tensors_[k].start + done_ * tensors_[k].size, (end - done_) * tensors_[k].size);
    }
    done_ = end;
  }

 private:
  static constexpr int kStride = 16;  // float32 values in a cache line

  struct {
    const char* start;
    int size;  // of one value
  } tensors_[2 + kMaxSlots];
  int count_ = 0, part_ = kBlock, done_ = 0;
};

}  // namespace ko::cpu
