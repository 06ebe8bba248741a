// The CPU kernels, and what they share: the choice of instruction set and the split into tasks.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu_loop.h"
#include "lookup.h"
#include "program.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define KO_AVX2 __attribute__((target("avx2,f16c")))
#define KO_AVX512 __attribute__((target("avx2,f16c,avx512f,avx512vl,avx512bw,avx512dq")))
#endif

namespace ko::cpu {

void measure(const std::vector<Measured>& gradients, const Buffer& result, Executor executor);
void update_dense(const Update& update, Executor executor);
void sum_dense(const Update& sums, const Buffer& result, Executor executor);
void tabulate_dense(const Table& table, const Buffer& result, Executor executor);
void update_rows(const Update& update, Executor executor);
void look_up(const Lookup& lookup, Executor executor);

struct CompiledLoop {
  bool is_float64;
  unsigned small_slots;
  void (*function)();
};

// The compiled loops that were registered for this element program or row program.
std::vector<CompiledLoop> loops_for(const Program& program);

// The loop that computes in T with these small slots, or null if it was not compiled.
template <class Function, class T>
Function find_loop(const std::vector<CompiledLoop>& loops, unsigned small_slots = 0) {
  for (const CompiledLoop& each : loops) {
    if (each.is_float64 == std::is_same_v<T, double> && each.small_slots == small_slots) {
      return reinterpret_cast<Function>(each.function);
    }
  }
  return nullptr;
}

void count_interpreted_chunk();

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// The instruction set in use. It starts as the widest that this CPU has, and tests lower it.
InstructionSet& instruction_set();

// Compilers vectorize everything else by themselves, but not float16 conversions.
struct Baseline {
  static void widen_float16(const uint16_t* from, int64_t n, float* to) {
    for (int64_t i = 0; i < n; ++i) to[i] = from_float16(from[i]);
  }
  static void round_to_float16(const float* from, int64_t n, uint16_t* to) {
    for (int64_t i = 0; i < n; ++i) to[i] = to_float16(from[i]);
  }
};

#if defined(__x86_64__)
struct F16c {
  KO_AVX2 static void widen_float16(const uint16_t* from, int64_t n, float* to) {
    for (; n >= 8; n -= 8, from += 8, to += 8) {
      _mm256_storeu_ps(to,
                       _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
    }
    for (int64_t i = 0; i < n; ++i) to[i] = _cvtsh_ss(from[i]);
  }
  KO_AVX2 static void round_to_float16(const float* from, int64_t n, uint16_t* to) {
    for (; n >= 8; n -= 8, from += 8, to += 8) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                       _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT));
    }
    for (int64_t i = 0; i < n; ++i) to[i] = _cvtss_sh(from[i], _MM_FROUND_TO_NEAREST_INT);
  }
};

// `flatten` inlines the whole body, so that it is compiled for each target. Products are never
// contracted into fused multiply-adds (see the build flags), so all targets give the same bits. g++
// does not flatten through a KO_INLINE function, so the functions that one calls may be compiled
// for the baseline target.
template <class Body>
KO_AVX512 __attribute__((flatten)) void run_avx512(const Body& body) {
  body(F16c{});
}
template <class Body>
KO_AVX2 __attribute__((flatten)) void run_avx2(const Body& body) {
  body(F16c{});
}
#endif

// Calls body(conversions), compiled for the instruction set in use.
template <class Body>
void vectorized(const Body& body) {
#if defined(__x86_64__)
  if (instruction_set() == InstructionSet::kAvx512) return run_avx512(body);
  if (instruction_set() == InstructionSet::kAvx2) return run_avx2(body);
#endif
  body(Baseline{});
}

// Part of one tensor. Chunk sizes do not depend on the thread count, so results do not either.
struct Chunk {
  size_t item;
  int64_t begin, end;
};

class Chunks {
 public:
  static constexpr int64_t kValuesPerChunk = 1 << 16;

  // Adds `count` units of `values_each` values: elements, or rows.
  void add(size_t item, int64_t count, int64_t values_each = 1) {
    if (values_each == 0) return;
    const int64_t stride = std::max<int64_t>(kValuesPerChunk / values_each, 1);
    for (int64_t begin = 0; begin < count; begin += stride) {
      chunks_.push_back({item, begin, std::min(begin + stride, count)});
    }
    values_ += count * values_each;
  }

  // Adds `count` elements as one chunk.
  void add_whole(size_t item, int64_t begin, int64_t count) {
    chunks_.push_back({item, begin, begin + count});
    values_ += count;
  }

  const std::vector<Chunk>& all() const { return chunks_; }

  // Calls visit(chunk, its index).
  template <class Visit>
  void run(Executor executor, const Visit& visit) const {
    auto task = [&](int64_t index) { visit(chunks_[index], index); };
    const int64_t count = chunks_.size();
    // Run a small job on this thread, because waking another costs more than a few chunks.
    if (values_ < 3 * kValuesPerChunk || !executor.parallel_for) {
      for (int64_t index = 0; index < count; ++index) task(index);
      return;
    }
    const Task call = [](void* f, int64_t index) { (*static_cast<decltype(task)*>(f))(index); };
    executor.parallel_for(executor.context, count, call, &task);
  }

 private:
  std::vector<Chunk> chunks_;
  int64_t values_ = 0;
};

}  // namespace ko::cpu
