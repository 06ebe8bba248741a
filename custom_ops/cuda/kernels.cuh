// The three passes. Each only puts work on the stream.
#pragma once

#include "stream.cuh"

namespace ko::cuda {

void measure(std::vector<Measured> gradients, const Buffer& result, const Stream& stream);
void update_dense(const Update& update, const Stream& stream);
void update_rows(const Update& update, const Stream& stream);

}  // namespace ko::cuda
