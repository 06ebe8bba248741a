// The kernels that are the same for every rule.
#pragma once

#include "lookup.cuh"
#include "measure.cuh"
#include "sort.cuh"
#include "tally.cuh"

namespace ko::cuda {

KO_KERNEL(ko_unpack, Parcel) {
  const int i = thread_index();
  if (i < arguments.count) arguments.to[i] = arguments.words[i];
}

}  // namespace ko::cuda
