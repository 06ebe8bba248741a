// As much of the standard library as the kernels use. NVRTC has none, and is given this file for
// <cmath>, <cstdint> and <cstring>.
#pragma once

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

namespace std {
using ::exp;
using ::expm1;
using ::fabs;
using ::fmax;
using ::fmin;
using ::fmod;
using ::log;
using ::pow;
using ::sqrt;
}  // namespace std
