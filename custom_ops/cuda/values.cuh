// Moves values between their stored formats and registers: one at a time, or several to a lane.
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
    float x = from_bfloat16(bits);
    if constexpr (kFormat == DType::kFloat16) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static KO_DEVICE uint16_t rounded(float x) {
    uint16_t bits;
    if constexpr (kFormat == DType::kFloat16) {
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    } else {
#if __CUDA_ARCH__ >= 800
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
      bits = to_bfloat16(x);
#endif
    }
    return bits;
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

// A lane's adjacent values.
template <class T, int kCount, bool kIsSmall = sizeof(T) < 4>
struct Pack {
  T values[kCount];

  KO_DEVICE T& operator[](int i) { return values[i]; }
  KO_DEVICE T operator[](int i) const { return values[i]; }
  KO_DEVICE void put(int i, T x) { values[i] = x; }
};

// Small values stay in the words that were loaded. A warp stalls at the first use of a load, and
// unpacking is a use.
template <class T, int kCount>
struct Pack<T, kCount, true> {
  static constexpr int kBits = 8 * sizeof(T), kPerWord = 4 / sizeof(T);
  uint32_t words[kCount / kPerWord];

  KO_DEVICE T operator[](int i) const { return T(words[i / kPerWord] >> i % kPerWord * kBits); }

  // It must be called for each `i` in turn.
  KO_DEVICE void put(int i, T x) {
    const uint32_t bits = (uint32_t(x) & ((1 << kBits) - 1)) << i % kPerWord * kBits;
    words[i / kPerWord] = i % kPerWord ? words[i / kPerWord] | bits : bits;
  }
};

// A pack as the widest accesses that can move it.
template <class Word, int kCount>
struct Words {
  Word words[kCount];
};
template <int kBytes>
struct Accesses : Words<uint4, kBytes / 16> {};
template <>
struct Accesses<8> : Words<uint2, 1> {};
template <>
struct Accesses<4> : Words<uint32_t, 1> {};

// The place of a lane's values in a tensor. At the tensor's end it has fewer than kCount, or none.
template <int kCount>
struct Run {
  int64_t at;
  int count;

  KO_DEVICE Run(int64_t first, int64_t end)
      : at(first),
        count(end - first >= kCount ? kCount
              : end > first         ? int(end - first)
                                    : 0) {}

  static constexpr int kTile = kCount * kLanes;
  static KO_DEVICE Run in_tile(int64_t tile, int64_t size) {
    return Run(tile * kTile + lane() * kCount, size);
  }

  template <class T>
  static KO_DEVICE bool is_aligned(const T* data) {
    constexpr int kBytes = kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16;
    return reinterpret_cast<uintptr_t>(data) % kBytes == 0;
  }

  template <class T>
  KO_DEVICE bool is_whole_in(const T* data) const {
    return count == kCount && is_aligned(data + at);
  }
};

// With kWhole the caller knows that the run is whole and aligned, so that no branch stands between
// its loads. They are of data that is read once, and mark it as the first to leave the cache.
enum Loading { kWhole, kSingly, kAsFits };

// Missing values read as zero.
template <class T, Loading kHow = kAsFits, int kCount>
KO_DEVICE Pack<T, kCount> load(const void* data, Run<kCount> run) {
  T* const values = static_cast<T*>(const_cast<void*>(data));
  Pack<T, kCount> pack;
  if (kHow == kWhole || (kHow == kAsFits && run.is_whole_in(values))) {
    Accesses<kCount * sizeof(T)> all;
    const auto* const from = reinterpret_cast<decltype(&all.words[0])>(values + run.at);
    KO_EACH(k, sizeof(all) / sizeof(*from))
    all.words[k] = kHow == kWhole ? __ldcs(from + k) : from[k];
    pack = bit_cast<Pack<T, kCount>>(all);
  } else {
    KO_EACH(i, kCount) pack.put(i, i < run.count ? values[run.at + i] : 0);
  }
  return pack;
}

template <class T, int kCount>
KO_DEVICE void store(void* data, Run<kCount> run, const Pack<T, kCount>& pack) {
  T* const values = static_cast<T*>(data);
  if (run.is_whole_in(values)) {
    auto all = bit_cast<Accesses<kCount * sizeof(T)>>(pack);
    auto* const to = reinterpret_cast<decltype(&all.words[0])>(values + run.at);
    KO_EACH(k, sizeof(all) / sizeof(*to)) to[k] = all.words[k];
    return;
  }
  KO_EACH(i, kCount) {
    if (i < run.count) values[run.at + i] = pack[i];
  }
}

}  // namespace ko::cuda
