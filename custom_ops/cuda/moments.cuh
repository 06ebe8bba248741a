// A lane's values of a slot, which may be stored wide, in bfloat16 or in 8 bits.
#pragma once

#include "values.cuh"

namespace ko::cuda {

// Each slot class reads its kBuffers buffers from the start of `state`.
template <class Stored, int kCount>
class SlotPack {
 public:
  static constexpr int kBuffers = 1;

  KO_DEVICE explicit SlotPack(void* const* state) : data_(static_cast<Stored*>(state[0])) {}
  KO_DEVICE bool is_aligned() const { return Run<kCount>::is_aligned(data_); }

  template <Loading kHow>
  KO_DEVICE void fetch(Run<kCount> run) {
    fetched_ = load<Stored, kHow>(data_, run);
  }

 protected:
  Stored* const data_;
  Pack<Stored, kCount> fetched_;
};

template <class T, int kCount>
struct WideSlot : SlotPack<T, kCount> {
  using SlotPack<T, kCount>::SlotPack;

  KO_DEVICE T operator[](int i) const { return this->fetched_[i]; }
  KO_DEVICE void put(Run<kCount> run, const Pack<T, kCount>& values, Noise) const {
    store(this->data_, run, values);
  }
};

KO_DEVICE uint16_t small_moment(float x, int64_t position, DType format, Noise noise) {
  return to_small_moment(x, noise.strided(position, dropped_bits(format)));
}

template <class T, int kCount>
struct Bfloat16Slot : SlotPack<uint16_t, kCount> {
  using SlotPack<uint16_t, kCount>::SlotPack;

  KO_DEVICE T operator[](int i) const { return from_bfloat16(this->fetched_[i]); }

  KO_DEVICE void put(Run<kCount> run, const Pack<T, kCount>& values, Noise noise) const {
    Pack<uint16_t, kCount> moments;
    KO_EACH(i, kCount) moments.put(i, small_moment(values[i], run.at + i, DType::kBfloat16, noise));
    store(this->data_, run, moments);
  }
};

template <class T, int kCount, bool kSigned>
class Int8Slot : public SlotPack<int8_t, kCount> {
  using Codes = SlotPack<int8_t, kCount>;

 public:
  static constexpr int kBuffers = 2;

  KO_DEVICE explicit Int8Slot(void* const* state)
      : Codes(state), tops_(static_cast<uint16_t*>(state[1])) {}

  template <Loading kHow>
  KO_DEVICE void fetch(Run<kCount> run) {
    Codes::template fetch<kHow>(run);
    const uint16_t* const top = tops_ + static_cast<uint64_t>(run.at) / int8::kBlock;
    top_ = kHow == kWhole ? __ldcs(top) : run.count ? *top : 0;
  }

  KO_DEVICE T operator[](int i) const {
    return from_bfloat16(int8::decode<kSigned>(this->fetched_[i], top_));
  }

  // All lanes must call this, also those past the end of the tensor.
  KO_DEVICE void put(Run<kCount> run, const Pack<T, kCount>& values, Noise noise) const {
    uint16_t moments[kCount];
    int32_t top = 0;
    KO_EACH(i, kCount) {
      moments[i] = small_moment(values[i], run.at + i, DType::kInt8, noise);
      if (i < run.count && int8::level_of(moments[i]) > top) top = int8::level_of(moments[i]);
    }
    for (int distance = kLanesPerBlock / 2; distance; distance /= 2) {
      const int32_t other = __shfl_xor_sync(kAllLanes, top, distance);
      if (other > top) top = other;
    }
    Pack<int8_t, kCount> codes;
    KO_EACH(i, kCount) codes.put(i, int8::encode<kSigned>(moments[i], top));
    store(this->data_, run, codes);
    __syncwarp();  // every lane has read the old top level
    if (run.count && lane() % kLanesPerBlock == 0) tops_[run.at / int8::kBlock] = top;
  }

 private:
  static constexpr int kLanesPerBlock = int8::kBlock / kCount;
  static_assert(kLanes % kLanesPerBlock == 0, "a block's top level must belong to one warp");

  uint16_t* const tops_;
  uint16_t top_;
};

// A variable's slots. `each` calls `visit` with each slot and its index.
template <class... Kinds>
struct Slots {
  static constexpr int kCount = 0, kBuffers = 0;

  KO_DEVICE explicit Slots(void* const*) {}
  template <class Visit>
  KO_DEVICE void each(const Visit&, int = 0) {}
};

template <class First, class... Others>
struct Slots<First, Others...> {
  static constexpr int kCount = 1 + sizeof...(Others),
                       kBuffers = First::kBuffers + Slots<Others...>::kBuffers;
  First first;
  Slots<Others...> others;

  KO_DEVICE explicit Slots(void* const* state) : first(state), others(state + First::kBuffers) {}

  template <class Visit>
  KO_DEVICE void each(const Visit& visit, int k = 0) {
    visit(first, k);
    others.each(visit, k + 1);
  }
};

}  // namespace ko::cuda
