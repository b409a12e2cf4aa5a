// Picks the kernels for a radius search. Each radius_*.cu instantiates this for some spaces, so
// that they compile side by side.
#pragma once

#include "cuda/radius_lanes.cuh"
#include "cuda/radius_warps.cuh"

namespace pyg_knn {

template <class T, int D>
void RadiusKernels<T, D>::count(const RadiusTask& task, const Counting& counting,
                                bool share_traversal, Stream stream) {
  if (share_traversal) {
    launch(count_lanes_kernel<Space<T, D>>, lane_warps(task.search, task.tree), kWarp, stream, task,
           counting);
  } else {
    launch(count_warps_kernel<Space<T, D>>, query_warps(task), kWarp, stream, task, counting);
  }
}

template <class T, int D>
void RadiusKernels<T, D>::write(const RadiusTask& task, const RadiusOutput& output, LaneShare lanes,
                                Stream stream) {
  using S = Space<T, D>;
  constexpr int kMostSlots = LaneRows::slots_for(LaneShare::kWidest, LaneShare::kMostSpare);
  static_assert(kMostSlots * LaneRows::kSlotBytes + sizeof(typename S::Shared) <= 48 * 1024,
                "what every GPU gives a block unasked");
  if (lanes.widest > 0) {
    const int slots = LaneRows::slots_for(lanes.widest, lanes.spare);
    launch_with_memory(write_lanes_kernel<S>, lane_warps(task.search, task.tree), kWarp,
                       slots * LaneRows::kSlotBytes, stream, task, output, lanes);
  }
  if (task.search.k <= lanes.widest) return;
  const auto kernel = task.tree.boxes ? write_walks_kernel<S> : write_scans_kernel<S>;
  launch(kernel, query_warps(task), kWarp, stream, task, output, lanes.widest);
}

}  // namespace pyg_knn
