// A lane's four moments, which may be stored wide, in bfloat16 or in 8 bits.
#pragma once

#include "values.cuh"

namespace ko::cuda {

constexpr int kLanesPerInt8Block = int8::kBlock / kQuad;
static_assert(kTile % int8::kBlock == 0, "a block's top level must belong to one warp");

template <class T>
struct FetchedMoment {
  Quad<T> wide{};
  uint64_t small = 0;  // four bfloat16, or four codes with their top level above them

  KO_DEVICE void fetch(const Slot& slot, Run run) {
    if (slot.dtype == DType::kBfloat16) {
      Packed<uint16_t> halves;
      halves.load(slot.data, run);
      small = halves.word;
    } else if (slot.dtype == DType::kInt8) {
      Packed<uint8_t> codes;
      codes.load(slot.data, run);
      const int32_t top = run.count ? slot.tops[run.at / int8::kBlock] : 0;
      small = codes.word | static_cast<uint64_t>(top) << 32;
    } else {
      wide = load<T>(slot.data, run);
    }
  }

  KO_DEVICE Quad<T> widened(DType dtype, bool is_signed) const {
    Quad<T> quad = wide;
    if (dtype == DType::kBfloat16) {
      KO_EACH_OF_QUAD(i) quad[i] = from_bfloat16(Packed<uint16_t>{small}[i]);
    } else if (dtype == DType::kInt8) {
      const int32_t top = static_cast<int32_t>(small >> 32);
      KO_EACH_OF_QUAD(i) {
        const auto code = static_cast<int8_t>(Packed<uint8_t>{static_cast<uint32_t>(small)}[i]);
        quad[i] = from_bfloat16(is_signed ? int8::decode<true>(code, top)
                                          : int8::decode<false>(code, top));
      }
    }
    return quad;
  }
};

// All lanes must call this, also those past the end of the tensor.
KO_DEVICE void store_int8(const Slot& slot, bool is_signed, Run run, Packed<uint16_t> moments) {
  int32_t top = 0;
  KO_EACH_OF_QUAD(i) {
    if (i < run.count && int8::level_of(moments[i]) > top) top = int8::level_of(moments[i]);
  }
  for (int distance = kLanesPerInt8Block / 2; distance; distance /= 2) {
    const int32_t other = __shfl_xor_sync(kAllLanes, top, distance);
    if (other > top) top = other;
  }
  Packed<uint8_t> codes;
  KO_EACH_OF_QUAD(i) {
    codes.put(
        i, is_signed ? int8::encode<true>(moments[i], top) : int8::encode<false>(moments[i], top));
  }
  codes.store(slot.data, run);
  __syncwarp();  // every lane has read the old top level
  if (run.count && lane() % kLanesPerInt8Block == 0) slot.tops[run.at / int8::kBlock] = top;
}

template <class T>
KO_DEVICE void store_moment(const Slot& slot, bool is_signed, Run run, const Quad<T>& moments,
                            Noise noise) {
  if (slot.dtype != DType::kBfloat16 && slot.dtype != DType::kInt8) {
    return store(slot.data, run, moments);
  }
  Packed<uint16_t> halves;
  KO_EACH_OF_QUAD(i) {
    halves.put(i, to_small_moment(moments[i], noise.strided(run.at + i, dropped_bits(slot.dtype))));
  }
  if (slot.dtype == DType::kInt8) return store_int8(slot, is_signed, run, halves);
  halves.store(slot.data, run);
}

}  // namespace ko::cuda
