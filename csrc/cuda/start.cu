#include "cuda/start.cuh"

namespace pyg_knn {
namespace {

__global__ void empty_kernel() {}

}  // namespace

const Device& current_device() {
  thread_local Device last;
  Device device;
  check(cudaGetDevice(&device.index));
  if (device.index == last.index) return last;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, empty_kernel));
  check(cudaDeviceGetAttribute(&device.multiprocessors, cudaDevAttrMultiProcessorCount,
                               device.index));
  device.starts_early = attributes.ptxVersion >= 90;
  device.is_hopper = attributes.ptxVersion == 90 && attributes.binaryVersion == 90;
  return last = device;
}

}  // namespace pyg_knn
