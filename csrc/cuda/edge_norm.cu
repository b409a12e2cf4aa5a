// core/edge_norm.h on CUDA. A warp takes neighbouring channels of one node after another.
#include "core/edge_norm.h"
#include "cuda/parts.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {
namespace {

constexpr int kWarps = 8;

struct Grid {
  uint32_t tiles, parts;  // of channels and of nodes
  double *partial_sums, *sums;

  Grid(const EdgeNorm& job, Arena& arena) : tiles(ceil_div(job.channels, kWarp)) {
    const int64_t resident = 4 * current_device().multiprocessors;
    parts = lesser(greater<int64_t>(resident / tiles, 1), ceil_div(job.nodes, kWarps));
    partial_sums = arena.take<double>(size_t{parts} * kChannelSums * job.channels);
    sums = arena.take<double>(kChannelSums * job.channels);
  }

  __device__ uint32_t channel() const { return blockIdx.x % tiles * kWarp + threadIdx.x; }

  template <class Body>
  __device__ void each_node(const EdgeNorm& job, Body body) const {
    for (int64_t node = blockIdx.x / tiles * kWarps + threadIdx.y; node < job.nodes;
         node += parts * kWarps)
      body(node);
  }
};

template <class T, class Job>
__global__ void __launch_bounds__(kWarp* kWarps, 4)
    first_kernel(const __grid_constant__ Job job, const Grid grid) {
  __shared__ ChannelSums of_warps[kWarps][kWarp];
  const uint32_t c = grid.channel();
  ChannelSums sums{};
  if (c < job.channels) {
    if constexpr (std::is_same_v<Job, EdgeNormForward>) {
      grid.each_node(job, [&](int64_t node) { job.template first<T>(node, c, sums); });
    } else {
      const Norm<T> norm(job, c);
      grid.each_node(job, [&](int64_t node) { job.first(node, c, norm, sums); });
    }
  }
  of_warps[threadIdx.y][threadIdx.x] = sums;
  __syncthreads();
  if (threadIdx.y >= kChannelSums || c >= job.channels) return;
  double total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += of_warps[warp][threadIdx.x].at[threadIdx.y];
  grid.partial_sums[(size_t{blockIdx.x / grid.tiles} * kChannelSums + threadIdx.y) * job.channels +
                    c] = total;
}

template <class T, class Job>
__global__ void __launch_bounds__(kWarp* kWarps, 4)
    second_kernel(const __grid_constant__ Job job, const Grid grid) {
  const uint32_t c = grid.channel();
  if (c >= job.channels) return;
  const Norm<T> norm(job, c);
  if constexpr (std::is_same_v<Job, EdgeNormForward>) {
    grid.each_node(job, [&](int64_t node) { job.second(node, c, norm); });
  } else {
    ChannelSums sums;
    for (int n = 0; n < kChannelSums; ++n) sums.at[n] = grid.sums[n * job.channels + c];
    const auto add = [](T* address, T value) { atomicAdd(address, value); };
    grid.each_node(job, [&](int64_t node) { job.second(node, c, norm, sums, add); });
  }
}

template <class Job>
void run_steps(const Job& job, void* scratch, Stream stream) {
  Arena arena(scratch);
  const Grid grid(job, arena);
  double* sums = std::is_same_v<Job, EdgeNormForward> ? job.moments : grid.sums;
  with_scalar(job.is_double, [&](auto scalar) {
    using T = decltype(scalar);
    launch(first_kernel<T, Job>, grid.tiles * grid.parts, {kWarp, kWarps}, stream, job, grid);
    add_parts(grid.partial_sums, grid.parts, kChannelSums * job.channels, sums, stream);
    launch(second_kernel<T, Job>, grid.tiles * grid.parts, {kWarp, kWarps}, stream, job, grid);
  });
}

}  // namespace

size_t scratch_bytes(const EdgeNorm& job) {
  Arena arena(nullptr);
  Grid(job, arena);
  return arena.used();
}

void run(const EdgeNormForward& job, void* scratch, Stream stream) {
  run_steps(job, scratch, stream);
}
void run(const EdgeNormBackward& job, void* scratch, Stream stream) {
  run_steps(job, scratch, stream);
}

}  // namespace pyg_knn
