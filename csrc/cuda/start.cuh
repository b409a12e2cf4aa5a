// Launches whose blocks start in a special way.
#pragma once

#include "cuda/launch.cuh"

namespace pyg_knn {

struct Device {
  int index = -1;
  int multiprocessors;
  bool starts_early;  // the code that it runs was compiled for sm_90 or later
  bool is_hopper;     // and runs code compiled for Hopper
};

const Device& current_device();

enum class Start {
  kPlain,
  kTogether,  // all at once, so that they can wait for each other
  kEarly,     // while the kernel before ends; each thread first calls wait_for_kernel_before
};

template <class... Parameters, class... Arguments>
void launch_with_memory_as(Start start, void (*kernel)(Parameters...), int64_t blocks, dim3 threads,
                           size_t shared_bytes, Stream stream, const Arguments&... arguments) {
  cudaLaunchAttribute attribute{};
  cudaLaunchConfig_t config{dim3(blocks),         threads,    shared_bytes,
                            cudaStream_t(stream), &attribute, 1};
  if (start == Start::kTogether) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else if (start == Start::kEarly && current_device().starts_early) {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  } else {
    config.numAttrs = 0;
  }
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class... Parameters, class... Arguments>
void launch_as(Start start, void (*kernel)(Parameters...), int64_t blocks, dim3 threads,
               Stream stream, const Arguments&... arguments) {
  launch_with_memory_as(start, kernel, blocks, threads, 0, stream, arguments...);
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ inline void wait_for_kernel_before() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// In a chain of short kernels, each is then ready to run as the one before ends.
__device__ inline void take_turn() {
  wait_for_kernel_before();
  let_next_kernel_start();
}

}  // namespace pyg_knn
