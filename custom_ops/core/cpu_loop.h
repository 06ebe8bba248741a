// The innermost loop of a dense update. keras_opt/_kernels/native/loops.py generates a `Formula`
// from a trace and compiles it with this file. Keep the includes light, as they dominate the
// compile time.
#pragma once

#include "api.h"
#include "operations.h"

// Promises that a loop's iterations are independent.
#if defined(__clang__)
#define KO_SIMD _Pragma("clang loop vectorize(assume_safety)")
#else
#define KO_SIMD _Pragma("GCC ivdep")
#endif

namespace ko::cpu {

// A block of one variable's elements, and what the rule needs to update them.
template <class T>
struct Block {
  T* w;
  const T* g;
  void* slots[kMaxSlots];  // of T, or for a small slot the top 16 bits of its float32 values
  const T* given[kMaxGiven];
  T* terms[kMaxSums];  // where a trace of sums puts its outputs
  const T* numbers;    // the outputs of the trace's `numbers`
  Conditioner<T> condition;
  int size;
  // For rounding the small slots.
  uint32_t position;
  int dropped_bits;
  Noise noise[kMaxSlots];

  KO_INLINE T load_slot(int k, bool is_small, int i) const {
    return is_small ? from_bfloat16(static_cast<const uint16_t*>(slots[k])[i])
                    : static_cast<const T*>(slots[k])[i];
  }

  KO_INLINE void store_slot(int k, bool is_small, int i, T value) const {
    if (is_small) {
      const uint32_t draw = noise[k].strided(position + i, dropped_bits);
      static_cast<uint16_t*>(slots[k])[i] = to_small_moment(value, draw);
    } else {
      static_cast<T*>(slots[k])[i] = value;
    }
  }
};

template <class T>
using Loop = void (*)(const Block<T>&);

template <class Formula, class T>
KO_INLINE void run_loop(const Block<T>& given) {
  constexpr int kSlots = Formula::kSlots, kFirstNumber = 2 + kSlots + Formula::kGiven;
  const Block<T> block = given;  // a local copy, which the stores below cannot alias
  T x[Formula::kValues];
#pragma GCC unroll 256
  for (int k = kFirstNumber; k < Formula::kInputs; ++k) x[k] = block.numbers[k - kFirstNumber];
  KO_SIMD
  for (int i = 0; i < block.size; ++i) {
    x[0] = block.w[i], x[1] = block.condition(block.g[i]);
#pragma GCC unroll 8
    for (int k = 0; k < kSlots; ++k)
      x[2 + k] = block.load_slot(k, Formula::kSmallSlots >> k & 1, i);
#pragma GCC unroll 8
    for (int k = 0; k < Formula::kGiven; ++k) x[2 + kSlots + k] = block.given[k][i];
    T results[Formula::kOutputs];
    Formula::run(x, results);
    if constexpr (Formula::kIsSum) {
#pragma GCC unroll 8
      for (int k = 0; k < Formula::kOutputs; ++k) block.terms[k][i] = results[k];
    } else {
      block.w[i] = results[0];
#pragma GCC unroll 8
      for (int k = 0; k < kSlots; ++k) {
        block.store_slot(k, Formula::kSmallSlots >> k & 1, i, results[1 + k]);
      }
    }
  }
}

// The sum of term(i) for i < n. The lanes are explicit since a compiler may not reorder a sum.
template <class T, int kLanes, class Term>
KO_INLINE T sum_in_lanes(int64_t n, const Term& term) {
  T lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
  }
  T rest = 0;
  for (; i < n; ++i) rest += term(i);
  for (int lane = 0; lane < kLanes / 2; ++lane) lanes[lane] += lanes[lane + kLanes / 2];
  for (int lane = 0; lane < kLanes / 4; ++lane) lanes[lane] += lanes[lane + kLanes / 4];
  for (int lane = 0; lane < kLanes / 4; ++lane) rest += lanes[lane];
  return rest;
}

}  // namespace ko::cpu
