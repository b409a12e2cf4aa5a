// Launches whose blocks start in a special way.
#pragma once

#include "cuda/launch.cuh"

namespace pyg_knn {

struct Device {
  int index = -1;
  int multiprocessors;
  bool starts_early;  // the code that it runs was compiled for sm_90 or later
};

const Device& current_device();

enum class Start {
  kPlain,
  kTogether,  // all at once, so that they can wait for each other
  kEarly,     // while the kernel before ends; each thread first calls wait_for_kernel_before
};

template <class... Parameters, class... Arguments>
void launch_as(Start start, void (*kernel)(Parameters...), int64_t blocks, dim3 threads,
               Stream stream, const Arguments&... arguments) {
  cudaLaunchAttribute attribute{};
  cudaLaunchConfig_t config{dim3(blocks), threads, 0, cudaStream_t(stream), &attribute, 1};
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

}  // namespace pyg_knn
