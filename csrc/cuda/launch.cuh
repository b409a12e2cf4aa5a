// Checked kernel launches, and scratch memory carved from one allocation.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/backend.h"

namespace pyg_knn {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch_with_memory(void (*kernel)(Parameters...), int64_t blocks, dim3 threads,
                        size_t shared_bytes, Stream stream, const Arguments&... arguments) {
  if (blocks == 0) return;
  kernel<<<blocks, threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(arguments...);
  check(cudaGetLastError());
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, dim3 threads, Stream stream,
            const Arguments&... arguments) {
  launch_with_memory(kernel, blocks, threads, 0, stream, arguments...);
}

inline void wait_for(Stream stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

// Where kernels find pinned memory.
template <class T>
T* on_device(T* pinned) {
  T* address;
  check(cudaHostGetDevicePointer(&address, pinned, 0));
  return address;
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Where each query takes scratch, they go in equal rounds of a bounded size.
inline uint32_t queries_of_round(uint32_t queries, int64_t query_bytes) {
  constexpr int64_t kRoundBytes = 512 << 20;
  return ceil_div(queries, ceil_div(queries, greater<int64_t>(kRoundBytes / query_bytes, 1)));
}

// Over a null base it only measures, so one piece of code both sizes and lays out the scratch.
class Arena {
 public:
  explicit Arena(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(size_t count) {
    const uintptr_t address = base_ + used_;
    used_ += round_up(count * sizeof(T), 256);
    return reinterpret_cast<T*>(address);
  }

  size_t used() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

}  // namespace pyg_knn
