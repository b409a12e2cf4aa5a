// Adds up the partial sums that blocks leave, in a fixed order.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn {

// A team takes neighbouring values, and the teams of a block share out the parts.
template <class T>
__global__ void add_parts_kernel(const T* parts, uint32_t count, int64_t size, T* output) {
  __shared__ T totals[kWarp * kWarp];
  const int64_t i = global_thread();
  T total = 0;
#pragma unroll 8
  for (uint32_t part = threadIdx.y; i < size && part < count; part += blockDim.y)
    total += parts[part * size + i];
  totals[threadIdx.y * blockDim.x + threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y > 0 || i >= size) return;
  for (uint32_t team = 1; team < blockDim.y; ++team)
    total += totals[team * blockDim.x + threadIdx.x];
  output[i] = total;
}

// `parts` is [count, size].
template <class T>
void add_parts(const T* parts, uint32_t count, int64_t size, void* output, Stream stream) {
  const int teams = lesser<int64_t>(ceil_div(count, 8), kWarp);
  const dim3 threads(greater(8 / teams, 1) * kWarp, teams);
  launch(add_parts_kernel<T>, ceil_div(size, threads.x), threads, stream, parts, count, size,
         static_cast<T*>(output));
}

}  // namespace pyg_knn
