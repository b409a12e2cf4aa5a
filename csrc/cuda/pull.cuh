// What the two kernels for the derivative of all distances share.
#pragma once

#include "cuda/parts.cuh"

namespace pyg_knn {

inline constexpr int kNarrowDim = 4;

inline bool is_narrow(const Pull& job) { return !job.is_double && job.dim <= kNarrowDim; }
size_t narrow_scratch_bytes(const Pull& job);
void pull_narrow(const Pull& job, void* scratch, Stream stream);

}  // namespace pyg_knn
