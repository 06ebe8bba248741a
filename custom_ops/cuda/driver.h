// The part of NVIDIA's driver that the core calls. It is declared here, so that building needs no
// CUDA, and tests/gpu/headers.py checks it against NVIDIA's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ko::cuda {

using Handle = void*;  // of a context, a stream or a kernel

#define KO_DRIVER_FUNCTIONS(F)                                                              \
  F(cuGetErrorName, int error, const char** name)                                           \
  F(cuStreamGetCtx, Handle stream, Handle* context)                                         \
  F(cuDevicePrimaryCtxRetain, Handle* context, int device)                                  \
  F(cuDevicePrimaryCtxRelease_v2, int device)                                               \
  F(cuCtxPushCurrent_v2, Handle context)                                                    \
  F(cuCtxPopCurrent_v2, Handle* context)                                                    \
  F(cuCtxGetDevice, int* device)                                                            \
  F(cuMemHostAlloc, void** memory, size_t bytes, unsigned flags)                            \
  F(cuMemcpyDtoHAsync_v2, void* to, uint64_t from, size_t bytes, Handle stream)             \
  F(cuLaunchKernel, Handle kernel, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z, \
    unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,      \
    Handle stream, void** arguments, void** extra)

// Each entry is (our name, value, name in NVIDIA's header).
#define KO_DRIVER_CONSTANTS(F)                         \
  F(kLaunchEnd, 0, CU_LAUNCH_PARAM_END)                \
  F(kLaunchBuffer, 1, CU_LAUNCH_PARAM_BUFFER_POINTER)  \
  F(kLaunchBufferSize, 2, CU_LAUNCH_PARAM_BUFFER_SIZE) \
  F(kLastDefaultStream, 2, CU_STREAM_PER_THREAD)       \
  F(kPinnedForAllDevices, 1, CU_MEMHOSTALLOC_PORTABLE)

#define KO_DEFINE(name, value, original) constexpr uintptr_t name = value;
KO_DRIVER_CONSTANTS(KO_DEFINE)
#undef KO_DEFINE

struct Driver {
#define KO_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  KO_DRIVER_FUNCTIONS(KO_DECLARE)
#undef KO_DECLARE
};

// Both throw std::runtime_error.
const Driver& driver();
void check(int status);

// Makes a stream's context the thread's current one, and restores the old one on destruction.
class StreamContext {
 public:
  StreamContext(Handle stream, int device_of_default_stream);
  StreamContext(const StreamContext&) = delete;
  ~StreamContext();

  int device() const;

 private:
  int retained_device_ = -1;
};

}  // namespace ko::cuda
