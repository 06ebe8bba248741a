#include "stream.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <stdexcept>

#include "driver.h"

namespace ko::cuda {
namespace {

// The kernels that Python has compiled and loaded, by device, name and variant.
std::mutex lock;
std::map<std::tuple<int, std::string, Variant>, Handle> registered;

Handle find_kernel(int device, const std::string& name, const Variant& variant) {
  const std::lock_guard<std::mutex> guard(lock);
  const auto found = registered.find({device, name, variant});
  if (found != registered.end()) return found->second;
  throw std::runtime_error("no " + name + " is loaded for GPU " + std::to_string(device) +
                           ". `python -m keras_opt` says why");
}

}  // namespace

std::vector<int> deal(const std::vector<Work>& tensors, int64_t least_values_per_warp,
                      int most_warps) {
  int64_t values = 0;
  for (const Work& work : tensors) values += work.units * work.cost;
  const int64_t per_warp = std::max(least_values_per_warp, divide_up(values, most_warps));
  std::vector<int> starts{0};
  for (const Work& work : tensors) {
    const int64_t warps = std::min(work.units, divide_up(work.units * work.cost, per_warp));
    starts.push_back(starts.back() + static_cast<int>(warps));
  }
  return starts;
}

void* Stream::allocate_bytes(int64_t bytes) const {
  if (bytes == 0) return nullptr;
  if (void* memory = executor_.allocate(executor_.context, bytes)) return memory;
  throw std::runtime_error("the device has no room for " + std::to_string(bytes) +
                           " bytes of scratch memory");
}

void Stream::send(const std::vector<uint64_t>& words, uint64_t* to) {
  for (size_t at = 0; at < words.size(); at += Parcel::kWords) {
    Parcel parcel{
        to + at, static_cast<int>(std::min<size_t>(words.size() - at, Parcel::kWords)), {}};
    std::copy_n(words.data() + at, parcel.count, parcel.words);
    launch("ko_unpack", divide_up(parcel.count, kLanes), parcel);
  }
}

void Stream::submit() {
  const StreamContext context(executor_.stream, executor_.device);
  const int device = context.device();
  std::vector<Handle> kernels;
  for (const Launch& each : launches_)
    kernels.push_back(find_kernel(device, each.kernel, each.variant));
  for (size_t i = 0; i < kernels.size(); ++i) {
    Launch& each = launches_[i];
    // Pass the size too, so that the driver refuses a struct that NVRTC laid out differently.
    size_t size = each.arguments.size();
    void* extra[] = {reinterpret_cast<void*>(kLaunchBuffer), each.arguments.data(),
                     reinterpret_cast<void*>(kLaunchBufferSize), &size,
                     reinterpret_cast<void*>(kLaunchEnd)};
    const auto blocks = static_cast<unsigned>(divide_up(each.warps * kLanes, kThreadsPerBlock));
    check(driver().cuLaunchKernel(kernels[i], blocks, 1, 1, kThreadsPerBlock, 1, 1, 0,
                                  executor_.stream, nullptr, extra));
  }
}

}  // namespace ko::cuda

// `kernel` must never be unloaded.
KO_EXPORT void ko_register_kernel(int device, const char* name, const char* rule,
                                  const double* numbers, int count, ko::cuda::Handle kernel) {
  const std::lock_guard<std::mutex> guard(ko::cuda::lock);
  ko::cuda::registered[{device, name, {rule, {numbers, numbers + count}}}] = kernel;
}
