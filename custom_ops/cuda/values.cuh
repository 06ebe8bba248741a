// Moves values between their stored formats and registers: one at a time, or four to a lane.
#pragma once

#include <type_traits>

#include "warp.cuh"

namespace ko::cuda {

KO_DEVICE float from_narrow(uint16_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
}

KO_DEVICE uint16_t to_narrow(float x, DType dtype) {
  return dtype == DType::kFloat16 ? to_float16(x) : to_bfloat16(x);
}

KO_DEVICE float dither_to_narrow(float x, DType dtype, uint32_t noise) {
  return dtype == DType::kFloat16 ? dither_to_float16(x, noise) : dither_to_bfloat16(x, noise);
}

template <class T>
KO_DEVICE T value_at(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
  if (dtype == DType::kFloat64) return static_cast<T>(static_cast<const double*>(data)[i]);
  return from_narrow(static_cast<const uint16_t*>(data)[i], dtype);
}

constexpr int kQuad = 4;
constexpr int kTile = kQuad * kLanes;

// Unrolled, since an array stays in registers only if every index is a constant.
#define KO_EACH_OF_QUAD(i) _Pragma("unroll") for (int i = 0; i < kQuad; ++i)

template <class T>
struct alignas(16) Quad {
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

  // Whether one access of type Vector can move it.
  template <class Vector>
  KO_DEVICE bool fits(const void* data) const {
    return count == kQuad && reinterpret_cast<uintptr_t>(data) % alignof(Vector) == 0;
  }
};

// Missing values read as zero.
template <class T>
KO_DEVICE Quad<T> load(const void* data, Run run) {
  if (run.fits<Quad<T>>(data)) return static_cast<const Quad<T>*>(data)[run.at / kQuad];
  Quad<T> quad;
  KO_EACH_OF_QUAD(i) quad[i] = i < run.count ? static_cast<const T*>(data)[run.at + i] : 0;
  return quad;
}

template <class T>
KO_DEVICE void store(void* data, Run run, const Quad<T>& quad) {
  if (run.fits<Quad<T>>(data)) {
    static_cast<Quad<T>*>(data)[run.at / kQuad] = quad;
    return;
  }
  KO_EACH_OF_QUAD(i) {
    if (i < run.count) static_cast<T*>(data)[run.at + i] = quad[i];
  }
}

// Four 8-bit or 16-bit codes in one integer.
template <class Code>
struct Packed {
  using Word = std::conditional_t<sizeof(Code) == 1, uint32_t, uint64_t>;
  Word word = 0;

  KO_DEVICE Code operator[](int i) const { return static_cast<Code>(word >> 8 * sizeof(Code) * i); }
  KO_DEVICE void put(int i, Code code) { word |= Word{code} << 8 * sizeof(Code) * i; }

  KO_DEVICE void load(const void* data, Run run) {
    if (run.fits<Word>(data)) {
      word = static_cast<const Word*>(data)[run.at / kQuad];
      return;
    }
    KO_EACH_OF_QUAD(i) {
      if (i < run.count) put(i, static_cast<const Code*>(data)[run.at + i]);
    }
  }

  KO_DEVICE void store(void* data, Run run) const {
    if (run.fits<Word>(data)) {
      static_cast<Word*>(data)[run.at / kQuad] = word;
      return;
    }
    KO_EACH_OF_QUAD(i) {
      if (i < run.count) static_cast<Code*>(data)[run.at + i] = (*this)[i];
    }
  }
};

// A warp stalls at the first use of what it loads. So reading is two steps, and a kernel fetches
// from all its tensors before it widens any.
template <class T>
struct Fetched {
  Quad<T> wide{};
  Packed<uint16_t> narrow;

  KO_DEVICE void fetch(const void* data, DType dtype, Run run) {
    if (is_narrow(dtype)) {
      narrow.load(data, run);
    } else if (size_of(dtype) == sizeof(T)) {
      wide = load<T>(data, run);
    } else {
      const auto other = load<std::conditional_t<sizeof(T) == 4, double, float>>(data, run);
      KO_EACH_OF_QUAD(i) wide[i] = static_cast<T>(other[i]);
    }
  }

  KO_DEVICE Quad<T> widened(DType dtype) const {
    if (!is_narrow(dtype)) return wide;
    Quad<T> quad;
    KO_EACH_OF_QUAD(i) quad[i] = from_narrow(narrow[i], dtype);
    return quad;
  }
};

}  // namespace ko::cuda
