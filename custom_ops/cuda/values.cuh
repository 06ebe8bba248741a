// Moves values between their stored formats and registers: one at a time, or four to a lane.
#pragma once

#include "warp.cuh"

namespace ko::cuda {

// `Stored` holds a value's bits, and `Wide` is the type of its arithmetic.
template <DType kFormat>
struct Format {
  static constexpr DType kValue = kFormat;
  using Stored = uint16_t;
  using Wide = float;

  static KO_DEVICE float widened(uint16_t bits) {
    return kFormat == DType::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
  }
  static KO_DEVICE uint16_t rounded(float x) {
    return kFormat == DType::kFloat16 ? to_float16(x) : to_bfloat16(x);
  }
  static KO_DEVICE float dithered(float x, uint32_t noise) {
    return kFormat == DType::kFloat16 ? dither_to_float16(x, noise) : dither_to_bfloat16(x, noise);
  }
};

template <DType kFormat, class T>
struct WideFormat {
  static constexpr DType kValue = kFormat;
  using Stored = T;
  using Wide = T;

  static KO_DEVICE T widened(T x) { return x; }
};

template <>
struct Format<DType::kFloat32> : WideFormat<DType::kFloat32, float> {};
template <>
struct Format<DType::kFloat64> : WideFormat<DType::kFloat64, double> {};

template <DType kFormat>
constexpr bool kIsNarrow = sizeof(typename Format<kFormat>::Stored) == 2;

// Calls `visit` with the Format of `dtype`, so that a loop inside it does not branch on the dtype.
template <class Visit>
KO_DEVICE auto with_format(DType dtype, const Visit& visit) {
  if (dtype == DType::kFloat16) return visit(Format<DType::kFloat16>{});
  if (dtype == DType::kBfloat16) return visit(Format<DType::kBfloat16>{});
  if (dtype == DType::kFloat32) return visit(Format<DType::kFloat32>{});
  return visit(Format<DType::kFloat64>{});
}

template <class T, DType kFormat>
KO_DEVICE T value_at(const void* data, int64_t i) {
  using Stored = typename Format<kFormat>::Stored;
  return static_cast<T>(Format<kFormat>::widened(static_cast<const Stored*>(data)[i]));
}

// Unrolled, since an array stays in registers only if every index is a constant.
#define KO_EACH(i, count) _Pragma("unroll") for (int i = 0; i != (count); ++i)

template <class T>
struct alignas(sizeof(T) < 4 ? kQuad * sizeof(T) : 16) Quad {
  T values[kQuad];

  KO_DEVICE T& operator[](int i) { return values[i]; }
  KO_DEVICE T operator[](int i) const { return values[i]; }
};

// A lane's part of a tile. Past the end of the tensor it has fewer than four values, or none.
struct Run {
  int64_t at;
  int count;

  KO_DEVICE Run(int64_t tile, int64_t size) : at(tile * kTile + lane() * kQuad) {
    count = size - at >= kQuad ? kQuad : size > at ? static_cast<int>(size - at) : 0;
  }

  // Whether one aligned vector access can move all four values.
  template <class T>
  KO_DEVICE bool fits(const void* data) const {
    return count == kQuad && reinterpret_cast<uintptr_t>(data) % alignof(Quad<T>) == 0;
  }
};

// Missing values read as zero. A warp stalls at the first use of what it loads, so a kernel loads
// from all its tensors before it widens any.
template <class T>
KO_DEVICE Quad<T> load(const void* data, Run run) {
  if (run.fits<T>(data))
    return *reinterpret_cast<const Quad<T>*>(static_cast<const T*>(data) + run.at);
  Quad<T> quad;
  KO_EACH(i, kQuad) quad[i] = i < run.count ? static_cast<const T*>(data)[run.at + i] : 0;
  return quad;
}

template <class T>
KO_DEVICE void store(void* data, Run run, const Quad<T>& quad) {
  if (run.fits<T>(data)) {
    *reinterpret_cast<Quad<T>*>(static_cast<T*>(data) + run.at) = quad;
    return;
  }
  KO_EACH(i, kQuad) {
    if (i < run.count) static_cast<T*>(data)[run.at + i] = quad[i];
  }
}

}  // namespace ko::cuda
