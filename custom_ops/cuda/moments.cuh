// A lane's four values of a slot, which may be stored wide, in bfloat16 or in 8 bits.
#pragma once

#include "values.cuh"

namespace ko::cuda {

// Each slot class reads its kBuffers buffers from the start of `state`.
template <class T>
class WideSlot {
 public:
  static constexpr int kBuffers = 1;

  KO_DEVICE explicit WideSlot(void* const* state) : data_(state[0]) {}
  KO_DEVICE void fetch(Run run) { fetched_ = load<T>(data_, run); }
  KO_DEVICE T operator[](int i) const { return fetched_[i]; }
  KO_DEVICE void put(Run run, const Quad<T>& values, Noise) const { store(data_, run, values); }

 private:
  void* const data_;
  Quad<T> fetched_;
};

template <class T>
KO_DEVICE Quad<uint16_t> small_moments(Run run, const Quad<T>& values, DType format, Noise noise) {
  Quad<uint16_t> halves;
  KO_EACH(i, kQuad) {
    halves[i] = to_small_moment(static_cast<float>(values[i]),
                                noise.strided(run.at + i, dropped_bits(format)));
  }
  return halves;
}

template <class T>
class Bfloat16Slot {
 public:
  static constexpr int kBuffers = 1;

  KO_DEVICE explicit Bfloat16Slot(void* const* state) : data_(state[0]) {}
  KO_DEVICE void fetch(Run run) { fetched_ = load<uint16_t>(data_, run); }
  KO_DEVICE T operator[](int i) const { return from_bfloat16(fetched_[i]); }

  KO_DEVICE void put(Run run, const Quad<T>& values, Noise noise) const {
    store(data_, run, small_moments(run, values, DType::kBfloat16, noise));
  }

 private:
  void* const data_;
  Quad<uint16_t> fetched_;
};

template <class T, bool kSigned>
class Int8Slot {
 public:
  static constexpr int kBuffers = 2;

  KO_DEVICE explicit Int8Slot(void* const* state)
      : data_(state[0]), tops_(static_cast<int16_t*>(state[1])) {}

  KO_DEVICE void fetch(Run run) {
    codes_ = load<int8_t>(data_, run);
    top_ = run.count ? tops_[run.at / int8::kBlock] : 0;
  }

  KO_DEVICE T operator[](int i) const {
    return from_bfloat16(int8::decode<kSigned>(codes_[i], top_));
  }

  // All lanes must call this, also those past the end of the tensor.
  KO_DEVICE void put(Run run, const Quad<T>& values, Noise noise) const {
    const Quad<uint16_t> moments = small_moments(run, values, DType::kInt8, noise);
    int32_t top = 0;
    KO_EACH(i, kQuad) {
      if (i < run.count && int8::level_of(moments[i]) > top) top = int8::level_of(moments[i]);
    }
    for (int distance = kLanesPerBlock / 2; distance; distance /= 2) {
      const int32_t other = __shfl_xor_sync(kAllLanes, top, distance);
      if (other > top) top = other;
    }
    Quad<int8_t> codes;
    KO_EACH(i, kQuad) codes[i] = int8::encode<kSigned>(moments[i], top);
    store(data_, run, codes);
    __syncwarp();  // every lane has read the old top level
    if (run.count && lane() % kLanesPerBlock == 0) tops_[run.at / int8::kBlock] = top;
  }

 private:
  static constexpr int kLanesPerBlock = int8::kBlock / kQuad;
  static_assert(kTile % int8::kBlock == 0, "a block's top level must belong to one warp");

  void* const data_;
  int16_t* const tops_;
  Quad<int8_t> codes_;
  int16_t top_;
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
