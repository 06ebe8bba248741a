#include "stream.cuh"

#include <stdexcept>
#include <string>

namespace ko::cuda {
namespace {

// Tables travel as kernel arguments, which a launch copies at once and a graph keeps. A memcpy
// node would keep only the address of host memory that is gone when the graph runs.
template <int kWords>
struct Parcel {
  uint64_t* to;
  int count;
  uint64_t words[kWords];
};

// A launch copies the whole parcel, so short tables get a small one.
constexpr int kSmallParcel = 256, kLargeParcel = 4000;
static_assert(sizeof(Parcel<kLargeParcel>) <= 32764, "the limit on arguments since CUDA 12.1");

template <int kWords>
__global__ void unpack(const __grid_constant__ Parcel<kWords> parcel) {
  const int i = thread_index();
  if (i < parcel.count) parcel.to[i] = parcel.words[i];
}

template <int kWords>
void send_parcel(const Stream& stream, const uint64_t* words, int count, uint64_t* to) {
  Parcel<kWords> parcel{to, count, {}};
  std::copy_n(words, count, parcel.words);
  stream.launch(unpack<kWords>, divide_up(count, kLanes), parcel);
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // else CUB would report it again in the next call
  throw std::runtime_error(std::string(cudaGetErrorString(status)) + " (" +
                           cudaGetErrorName(status) + ")");
}

void* Stream::allocate_bytes(int64_t bytes) const {
  if (bytes == 0) return nullptr;
  if (void* memory = executor_.allocate(executor_.context, bytes)) return memory;
  throw std::runtime_error("the device has no room for " + std::to_string(bytes) +
                           " bytes of scratch memory");
}

void Stream::send(const std::vector<uint64_t>& words, uint64_t* to) const {
  for (size_t at = 0; at < words.size(); at += kLargeParcel) {
    const int count = static_cast<int>(std::min<size_t>(words.size() - at, kLargeParcel));
    if (count <= kSmallParcel) {
      send_parcel<kSmallParcel>(*this, words.data() + at, count, to + at);
    } else {
      send_parcel<kLargeParcel>(*this, words.data() + at, count, to + at);
    }
  }
}

}  // namespace ko::cuda
