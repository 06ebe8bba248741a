// Number formats and rounding, for host and device. keras_opt/_kernels/formats.py must give the
// same bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "buffer.h"

#ifdef __CUDACC__
#define KO_INLINE __device__ __forceinline__
#else
#define KO_INLINE inline __attribute__((always_inline))
#endif

namespace ko {

template <class To, class From>
KO_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

KO_INLINE bool is_narrow(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBfloat16;
}

KO_INLINE bool is_float(DType dtype) { return dtype >= DType::kFloat16; }

KO_INLINE bool is_index(DType dtype) { return dtype == DType::kInt32 || dtype == DType::kInt64; }

// The compute type: the type of a variable's arithmetic, and of its full-precision state.
KO_INLINE DType wide_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

KO_INLINE int64_t size_of(DType dtype) {
  if (dtype == DType::kInt64 || dtype == DType::kFloat64) return 8;
  if (dtype == DType::kInt32 || dtype == DType::kFloat32) return 4;
  return dtype == DType::kInt16 || is_narrow(dtype) ? 2 : 1;
}

KO_INLINE float from_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

KO_INLINE uint16_t to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  const uint32_t nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return static_cast<uint16_t>(x != x ? 0x7FC0 : nearest_even);
}

constexpr float kSmallestNormalFloat16 = 0x1p-14f;

KO_INLINE float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFF;
  const uint32_t exponent_offset = magnitude >= 0x7C00 ? 224 : 112;
  const uint32_t normal = (magnitude << 13) + (exponent_offset << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
}

KO_INLINE uint16_t to_float16(float x) {
  const float magnitude = std::fabs(x);
  const uint32_t bits = bit_cast<uint32_t>(magnitude);
  const uint32_t normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  // Just above 0.5, float32 values are 2^-24 apart, like float16's subnormals. So adding 0.5 rounds
  // the value to a subnormal.
  const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
  uint32_t rounded = magnitude < kSmallestNormalFloat16 ? subnormal : normal;
  if (magnitude >= 65520.0f) rounded = 0x7C00;
  if (x != x) rounded = 0x7E00;
  return static_cast<uint16_t>(rounded | (bit_cast<uint32_t>(x) >> 16 & 0x8000));
}

KO_INLINE int64_t integer_at(const void* data, DType dtype, int64_t i) {
  return dtype == DType::kInt64 ? static_cast<const int64_t*>(data)[i]
                                : static_cast<const int32_t*>(data)[i];
}

KO_INLINE void set_integer(void* data, DType dtype, int64_t i, int64_t value) {
  if (dtype == DType::kInt64) {
    static_cast<int64_t*>(data)[i] = value;
  } else {
    static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
  }
}

// One element of a control tensor: a flag, a count or a float32 or float64 number.
KO_INLINE double number_at(const void* data, DType dtype, int64_t i) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[i];
  if (dtype == DType::kFloat64) return static_cast<const double*>(data)[i];
  if (dtype == DType::kBool) return static_cast<const uint8_t*>(data)[i] != 0;
  return static_cast<double>(integer_at(data, dtype, i));
}

// A variable has eight noise streams. Two are for the weights, which leaves six for slots.
constexpr int kMaxSlots = 6, kMaxGiven = 8, kMaxSums = 4;

// Rounding noise is a hash of variable, step and position. With no generator there is no state to
// save, and the order of the work cannot change a result.
class Noise {
 public:
  // Values that are rounded in the same step draw from different streams.
  static constexpr int kWeights = 0, kSweep = 1, kFirstSlot = 2;

  Noise() = default;
  // For a shard of a variable, `offset` is the position of its first element in the whole.
  KO_INLINE Noise(int64_t variable, int64_t t, int stream, uint32_t offset)
      : key_(mix(mix(static_cast<uint32_t>(t)) + static_cast<uint32_t>(variable * 8 + stream)) +
             (stream < kFirstSlot ? offset : offset * kGoldenStride)) {}

  KO_INLINE uint32_t operator()(uint32_t position) const { return mix(key_ + position); }

  // Returns `bits` bits of noise more cheaply than a hash, by golden-ratio steps from a hashed
  // start. Each position's draws are still independent over time, which is all that a moment needs.
  KO_INLINE uint32_t strided(uint32_t position, int bits) const {
    return (key_ + position * kGoldenStride) >> (32 - bits);
  }

 private:
  static constexpr uint32_t kGoldenStride = 0x9E3779B9u;

  // The multipliers and shifts are those of Chris Wellons's "lowbias32".
  static KO_INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
  }

  uint32_t key_;
};

// Stochastic rounding: clears the last `dropped` bits, and rounds away from zero with a probability
// proportional to their value.
KO_INLINE float dither(float x, int dropped, uint32_t noise) {
  const uint32_t mask = (1u << dropped) - 1;
  return x != x ? x : bit_cast<float>((bit_cast<uint32_t>(x) + (noise & mask)) & ~mask);
}

KO_INLINE float dither_to_bfloat16(float x, uint32_t noise) { return dither(x, 16, noise); }

KO_INLINE float dither_to_float16(float x, uint32_t noise) {
  // Subnormals have the same spacing as the smallest normal values, so shift a subnormal into that
  // range, round it, and shift it back.
  const float smallest = x < 0 ? -kSmallestNormalFloat16 : kSmallestNormalFloat16;
  const float lift = std::fabs(x) < kSmallestNormalFloat16 ? smallest : 0.0f;
  return dither(x + lift, 13, noise) - lift;
}

// Rounds a moment stochastically to its top 16 bits, as `dither` does. Rounded to nearest it would
// never change, because its change in one step is less than half the spacing of the values.
KO_INLINE uint16_t to_small_moment(float x, uint32_t noise) {
  return static_cast<uint16_t>((x != x ? 0x7FC00000u : bit_cast<uint32_t>(x) + noise) >> 16);
}

KO_INLINE int dropped_bits(DType small) { return small == DType::kInt8 ? 20 : 16; }

// 8-bit moments. A value's level is its float32 exponent and first three fraction bits, so there
// are eight levels per power of two. A block stores its highest level (its "top"), and each value
// stores its distance from that. The arithmetic stays in 16 bits, so that a SIMD vector holds twice
// as many values.
namespace int8 {

constexpr int kBlock = 64;

KO_INLINE int16_t level_of(uint16_t moment) { return moment >> 4 & 0x7FF; }

// Far below the top, a signed moment becomes 0 and an unsigned one is rounded up. Both shorten
// Adam's step, so a large value elsewhere in the block can never make a step blow up.
template <bool kSigned>
KO_INLINE int8_t encode(uint16_t moment, int16_t top) {
  const int16_t lowest = kSigned ? 0 : -128, exact = level_of(moment) - top + 127;
  const int16_t code = exact > lowest ? exact : lowest;
  return static_cast<int8_t>(kSigned && static_cast<int16_t>(moment) < 0 ? -code : code);
}

template <bool kSigned>
KO_INLINE uint16_t decode(int16_t code, int16_t top) {
  const int16_t distance = kSigned && code < 0 ? -code : code, exact = distance + top - 127;
  const uint16_t magnitude = (exact > 0 ? exact : 0) << 4;
  return kSigned ? (code == 0 ? 0 : magnitude | (code & 0x8000)) : magnitude;
}

}  // namespace int8
}  // namespace ko
