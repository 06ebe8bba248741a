// What a trace can compute. The interpreter and the compiled loops both call `compute`, so they
// give the same bits.
#pragma once

#include "formats.h"

namespace ko {

// In the order of `Op` in keras_opt/_trace/values.py.
enum class Op : int32_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kSqrt,
  kAbs,
  kSign,
  kExpm1,
  kMaximum,
  kMinimum,
  kLess,
  kLessEqual,
  kEqual,
  kWhere,
  kBiasCorrection,
  kExp,
  kLog,
  kPower,
  kModulo,
  kRowSum,  // only in the program of a row, and not for `compute`
};
constexpr int kOpCount = static_cast<int>(Op::kRowSum);

// Converts to an integer step count. It clamps, because a user may pass a huge period.
KO_INLINE int64_t to_count(double x) {
  return x > 0x1p53 ? int64_t{1} << 53 : x > -0x1p53 ? int64_t(x) : -(int64_t{1} << 53);
}

KO_INLINE int64_t rest_of(int64_t a, int64_t b) { return b > 0 ? a % b : 0; }
template <class T>
KO_INLINE T rest_of(T a, T b) {
  return std::fmod(a, b);
}

template <class T>
KO_INLINE T choose(bool condition, T yes, T no) {
  return condition ? yes : no;
}
#ifndef __CUDACC__
// Without a branch, since g++ does not vectorize a loop with a chain of them, as in a clip.
KO_INLINE float choose(bool condition, float yes, float no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return bit_cast<float>((bit_cast<uint32_t>(yes) & mask) | (bit_cast<uint32_t>(no) & ~mask));
}
#endif

// A comparison gives 1 or 0. An operation ignores the operands that it does not need. The code says
// `T(-1)` because NVRTC before 12.2 cannot parse `T{-1}` here.
template <Op kOp, class T>
KO_INLINE T compute(T a, [[maybe_unused]] T b = 0, [[maybe_unused]] T c = 0) {
  if constexpr (kOp == Op::kAdd) return a + b;
  if constexpr (kOp == Op::kSubtract) return a - b;
  if constexpr (kOp == Op::kMultiply) return a * b;
  if constexpr (kOp == Op::kDivide) return a / b;
  if constexpr (kOp == Op::kSqrt) return std::sqrt(a);
  if constexpr (kOp == Op::kAbs) return std::fabs(a);
  if constexpr (kOp == Op::kSign) return a > 0 ? T(1) : a < 0 ? T(-1) : a;
  if constexpr (kOp == Op::kExpm1) return std::expm1(a);
  // These two give NaN if either operand is one.
  if constexpr (kOp == Op::kMaximum) return choose((a != a) | (a > b), a, b);
  if constexpr (kOp == Op::kMinimum) return choose((a != a) | (a < b), a, b);
  if constexpr (kOp == Op::kLess) return a < b ? T(1) : T(0);
  if constexpr (kOp == Op::kLessEqual) return a <= b ? T(1) : T(0);
  if constexpr (kOp == Op::kEqual) return a == b ? T(1) : T(0);
  if constexpr (kOp == Op::kWhere) return a != 0 ? b : c;
  if constexpr (kOp == Op::kBiasCorrection) return 1 - std::pow(a, b);  // 1 - beta^t
  if constexpr (kOp == Op::kExp) return std::exp(a);
  if constexpr (kOp == Op::kLog) return std::log(a);
  if constexpr (kOp == Op::kPower) return std::pow(a, b);
  if constexpr (kOp == Op::kModulo) {  // with the sign of `b`, as in Python
    const T rest = rest_of(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
  }
}

// Unscales and clips a gradient. A NaN stays NaN.
template <class T>
struct Conditioner {
  T shrink, factor, limit;  // two factors, because `shrink * factor` may underflow in T

  KO_INLINE T operator()(T g) const {
    g = g * shrink * factor;
    g = g > limit ? limit : g;
    return g < -limit ? -limit : g;
  }
};

}  // namespace ko
