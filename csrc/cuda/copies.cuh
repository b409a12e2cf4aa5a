// Copies from global to shared memory that pass no register, on GPUs that have them.
#pragma once

#include "cuda/packs.cuh"

namespace pyg_knn {

// Unless `present`, it writes zeros and reads nothing.
template <class V>
__device__ __forceinline__ void start_copy(V* shared, const V* global, bool present = true) {
#if __CUDA_ARCH__ >= 800
  const uint32_t target = __cvta_generic_to_shared(shared), bytes = present ? sizeof(V) : 0;
  if constexpr (sizeof(V) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(global),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target),
                 "l"(global), "n"(sizeof(V)), "r"(bytes)
                 : "memory");
  }
#else
  *shared = present ? *global : V{};
#endif
}

// Of this thread. Others see them after a barrier.
__device__ __forceinline__ void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// What one instruction loads from shared memory.
template <class T>
inline constexpr int kChunkSize = 16 / sizeof(T);
template <class T>
using Chunk = Pack<T, kChunkSize<T>>;

}  // namespace pyg_knn
