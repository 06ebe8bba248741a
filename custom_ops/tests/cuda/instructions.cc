// What each instruction of a listing computes. The approximate ones of PTX are exact here.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <map>

#include "../../core/formats.h"
#include "machine.h"

// Null unless the process runs under AddressSanitizer.
extern "C" __attribute__((weak)) void* __asan_region_is_poisoned(void* address, size_t bytes);

namespace simulated {
namespace {

using Run = decltype(Instruction::run);
using ko::bit_cast;

int64_t extended(uint64_t bits, Type type) {
  const int spare = 64 - type.bits;
  return type.kind == 's' ? static_cast<int64_t>(bits << spare) >> spare : bits << spare >> spare;
}

template <class Function>
void map_lanes(const Instruction& x, Register* all, Lanes lanes, const Function& function) {
  const uint64_t *a = all[x.operands[0]].lanes, *b = all[x.operands[1]].lanes,
                 *c = all[x.operands[2]].lanes;
  uint64_t* const to = all[x.to].lanes;
  for_each(lanes, [&](int lane) { to[lane] = function(a[lane], b[lane], c[lane]); });
}

// Integers. `a` and `b` are extended to 64 bits, and `by` and `c` are the raw second and third.
#define INTEGER(expression)                                                        \
  [](const Instruction& x, Register* all, Lanes lanes) {                           \
    map_lanes(x, all, lanes, [type = x.type](uint64_t a, uint64_t b, uint64_t c) { \
      const uint32_t by = b;                                                       \
      const bool is_signed = type.kind == 's';                                     \
      a = extended(a, type), b = extended(b, type);                                \
      const int64_t signed_a = a, signed_b = b;                                    \
      const bool is_less = is_signed ? signed_a < signed_b : a < b;                \
      return static_cast<uint64_t>(expression);                                    \
    });                                                                            \
  }

uint32_t permuted(uint64_t bytes, uint32_t selectors) {
  uint32_t result = 0;
  for (int k = 0; k < 4; ++k, selectors >>= 4) {
    const int8_t byte = bytes >> 8 * (selectors & 7);
    result |= uint32_t{static_cast<uint8_t>(selectors & 8 ? byte >> 7 : byte)} << 8 * k;
  }
  return result;
}

const std::map<std::string, Run> kOnIntegers = {
    {"copy", INTEGER(a)},
    {"select", INTEGER(c & 1 ? a : b)},
    {"add", INTEGER(a + b)},
    {"sub", INTEGER(a - b)},
    {"mul", INTEGER(a * b)},
    {"mul_hi",
     INTEGER((is_signed ? __int128{signed_a} * signed_b : __uint128_t{a} * b) >> type.bits)},
    {"div", INTEGER(!b          ? ~b
                    : is_signed ? signed_a / signed_b
                                : a / b)},
    {"rem", INTEGER(!b          ? ~b
                    : is_signed ? signed_a % signed_b
                                : a % b)},
    {"abs", INTEGER(signed_a < 0 ? -a : a)},
    {"min", INTEGER(is_less ? a : b)},
    {"max", INTEGER(is_less ? b : a)},
    {"and", INTEGER(a & b)},
    {"or", INTEGER(a | b)},
    {"xor", INTEGER(a ^ b)},
    {"shl", INTEGER(by < 64 ? a << by : 0)},
    {"shr", INTEGER(is_signed ? signed_a >> std::min(by, 63u)
                    : by < 64 ? a >> by
                              : 0)},
    {"popc", INTEGER(__builtin_popcountll(a))},
    {"clz", INTEGER(a ? __builtin_clzll(a) - 64 + type.bits : type.bits)},
    {"prmt", INTEGER(permuted(b << 32 | a, c))},
    {"lt", INTEGER(is_less)},
    {"le", INTEGER(is_less || a == b)},
    {"eq", INTEGER(a == b)},
    {"ne", INTEGER(a != b)},
};

// Floats.

template <class T>
T as(uint64_t bits) {
  return bit_cast<T>(static_cast<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>(bits));
}

uint64_t bits_of(bool x) { return x; }
uint64_t bits_of(float x) { return bit_cast<uint32_t>(x); }
uint64_t bits_of(double x) { return bit_cast<uint64_t>(x); }

template <class T>
T flushed(T x, bool flushes) {
  if constexpr (std::is_floating_point_v<T>) {
    if (flushes && std::fpclassify(x) == FP_SUBNORMAL) return std::copysign(T{0}, x);
  }
  return x;
}

class Rounding {
 public:
  explicit Rounding(char mode) : is_set_(mode != 'n') {
    if (is_set_) fesetround(mode == 'z' ? FE_TOWARDZERO : mode == 'm' ? FE_DOWNWARD : FE_UPWARD);
  }
  ~Rounding() {
    if (is_set_) fesetround(FE_TONEAREST);
  }

 private:
  const bool is_set_;
};

#define REAL(expression)                                                           \
  [](const Instruction& x, Register* all, Lanes lanes) {                           \
    const Rounding rounding(x.rounding);                                           \
    map_lanes(x, all, lanes, [flushes = x.flushes](auto... bits) {                 \
      const auto compute = [](T a, T b, T c) { return expression; };               \
      return bits_of(flushed(compute(flushed(as<T>(bits), flushes)...), flushes)); \
    });                                                                            \
  }

template <class T>
const std::map<std::string, Run> kOnReals = {
    {"add", REAL(a + b)},
    {"sub", REAL(a - b)},
    {"mul", REAL(a * b)},
    {"div", REAL(a / b)},
    {"fma", REAL(std::fma(a, b, c))},
    {"neg", REAL(-a)},
    {"abs", REAL(std::fabs(a))},
    {"sqrt", REAL(std::sqrt(a))},
    {"rcp", REAL(1 / a)},
    {"rsqrt", REAL(1 / std::sqrt(a))},
    {"ex2", REAL(std::exp2(a))},
    {"lg2", REAL(std::log2(a))},
    {"copysign", REAL(std::copysign(b, a))},
    {"min", REAL(a != a || b < a ? b : a)},  // these two drop a NaN
    {"max", REAL(a != a || b > a ? b : a)},
    {"min_nan", REAL(b != b || b < a ? b : a)},
    {"max_nan", REAL(b != b || b > a ? b : a)},
    {"round", REAL(std::nearbyint(a))},
    {"saturate", REAL(a > 0 ? std::min(a, T{1}) : T{0})},
    {"lt", REAL(a < b)},
    {"le", REAL(a <= b)},
    {"eq", REAL(a == b)},
    {"ne", REAL(a<b || a> b)},
    {"num", REAL(a == a && b == b)},
    {"finite", REAL(std::isfinite(a))},
    {"infinite", REAL(std::isinf(a))},
};

// On x86-64 a long double holds every 64-bit integer, so a conversion rounds once.
long double value_of(uint64_t bits, Type type) {
  if (type.kind == 's') return extended(bits, type);
  if (type.kind == 'u') return static_cast<uint64_t>(extended(bits, type));
  if (type.kind == 'h') return ko::from_bfloat16(bits);
  return type.bits == 16   ? ko::from_float16(bits)
         : type.bits == 32 ? as<float>(bits)
                           : as<double>(bits);
}

uint64_t converted(long double x, Type type) {
  if (type.kind == 'f' && type.bits > 16) {
    return type.bits == 32 ? bits_of(static_cast<float>(x)) : bits_of(static_cast<double>(x));
  }
  if (type.kind == 'f' || type.kind == 'h') {
    return x != x ? 0x7FFF : type.kind == 'h' ? ko::to_bfloat16(x) : ko::to_float16(x);
  }
  const long double end = std::ldexp(1.0L, type.bits - (type.kind == 's'));
  x = x != x ? 0 : std::clamp(x, type.kind == 's' ? -end : 0, end - 1);
  return type.kind == 's' ? static_cast<int64_t>(x) : static_cast<uint64_t>(x);
}

void convert(const Instruction& x, Register* all, Lanes lanes) {
  const Rounding rounding(x.rounding);
  map_lanes(x, all, lanes,
            [&](uint64_t a, uint64_t, uint64_t) { return converted(value_of(a, x.from), x.type); });
}

// Memory.

template <class T, class Access>
void access(const Instruction& x, Register* all, Lanes lanes, const Access& visit) {
  T* checked = nullptr;
  for_each(lanes, [&](int lane) {
    const uint64_t address = all[x.operands[0]].lanes[lane] + x.offset;
    T* const place = reinterpret_cast<T*>(address);
    if (place != checked) {
      if (address & (x.alignment - 1)) fail("an access is misaligned");
      if (__asan_region_is_poisoned && __asan_region_is_poisoned(place, sizeof(T))) {
        fail("an access is out of bounds");
      }
    }
    visit(*(checked = place), lane);
  });
}

template <class T>
const std::map<std::string, Run> kOnMemory = {
    {"load",
     [](const Instruction& x, Register* all, Lanes lanes) {
       access<T>(x, all, lanes,
                 [&](T& at, int lane) { all[x.to].lanes[lane] = extended(at, x.type); });
     }},
    {"store",
     [](const Instruction& x, Register* all, Lanes lanes) {
       access<T>(x, all, lanes, [&](T& at, int lane) { at = all[x.operands[1]].lanes[lane]; });
     }},
};

// Exchanges among the lanes of a warp. `values` has the first operand of each lane.

template <class Function>
void exchange(const Instruction& x, Register* all, Lanes lanes, const Function& function) {
  const Register values = all[x.operands[0]];
  for_each(lanes, [&](int lane) { all[x.to].lanes[lane] = function(values.lanes, lane); });
}

// The listing has worked out which lane each one reads.
void shuffle(const Instruction& x, Register* all, Lanes lanes) {
  exchange(x, all, lanes, [&](const uint64_t* values, int lane) {
    const int source = all[x.operands[1]].lanes[lane] % kLanes;
    if (!(lanes >> source & 1)) fail("a shuffle reads a lane outside its mask");
    return values[source];
  });
}

// The lanes whose first operand equals this lane's second.
void match(const Instruction& x, Register* all, Lanes lanes) {
  exchange(x, all, lanes, [&](const uint64_t* values, int lane) {
    const int64_t wanted = extended(all[x.operands[1]].lanes[lane], x.type);
    Lanes found = 0;
    for_each(lanes, [&](int k) { found |= Lanes{extended(values[k], x.type) == wanted} << k; });
    return found;
  });
}

const std::map<std::string, std::pair<Flow, Run>> kOthers = {
    {"branch", {Flow::kBranch, nullptr}},
    {"exit", {Flow::kExit, nullptr}},
    {"barrier", {Flow::kBarrier, nullptr}},
    {"wait", {Flow::kExchange, [](const Instruction&, Register*, Lanes) {}}},
    {"shuffle", {Flow::kExchange, shuffle}},
    {"match", {Flow::kExchange, match}},
    {"convert", {Flow::kOnward, convert}},
};

}  // namespace

void define(const std::string& operation, Instruction& x) {
  if (const auto other = kOthers.find(operation); other != kOthers.end()) {
    std::tie(x.flow, x.run) = other->second;
    return;
  }
  const int bits = x.type.bits;
  const auto& memory = bits == 8    ? kOnMemory<uint8_t>
                       : bits == 16 ? kOnMemory<uint16_t>
                       : bits == 32 ? kOnMemory<uint32_t>
                                    : kOnMemory<uint64_t>;
  const auto& reals = bits == 32 ? kOnReals<float> : kOnReals<double>;
  const auto& table = memory.count(operation) ? memory : x.type.kind == 'f' ? reals : kOnIntegers;
  if (!table.count(operation)) fail(("there is no instruction " + operation).c_str());
  x.flow = Flow::kOnward, x.run = table.at(operation);
}

}  // namespace simulated
