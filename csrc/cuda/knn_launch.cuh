// Picks the kernel for a search. Each knn_*.cu instantiates this for some spaces, so that they
// compile side by side.
#pragma once

#include "cuda/knn.cuh"
#include "cuda/knn_lanes.cuh"
#include "cuda/knn_warps.cuh"

namespace pyg_knn {

template <class T, int D>
void launch_knn(const Search& search, const Tree& tree, const Output& output, bool share_traversal,
                Stream stream) {
  using S = Space<T, D>;
  const auto run = [&](auto kernel, int queries_per_warp) {
    launch(kernel, ceil_div(search.y.size, queries_per_warp), kWarp, stream, search, tree, output);
  };
  // Every list size costs compile time, so only the commonest spaces get all of them.
  constexpr bool kSingle = sizeof(T) == 4, kCommon = S::kLean;
  const uint32_t k = search.k;
  if (share_traversal) {
    if constexpr (kCommon) {
      if (k <= 8) return run(knn_lanes_kernel<S, 8>, kWarp);
    }
    if (k <= 16) return run(knn_lanes_kernel<S, 16>, kWarp);
    if constexpr (kCommon) {
      if (k <= 24) return run(knn_lanes_kernel<S, 24>, kWarp);
    }
    if (k <= 32) return run(knn_lanes_kernel<S, 32>, kWarp);
    if constexpr (kCommon) {
      if (k <= 48) return run(knn_lanes_kernel<S, 48>, kWarp);
    }
    if constexpr (kSingle) {
      if (k <= kMostLaneSlots) return run(knn_lanes_kernel<S, kMostLaneSlots>, kWarp);
    }
  }
  if constexpr (kCommon) {
    if (k <= 32) return run(knn_warps_kernel<S, 1>, 1);
  }
  if (k <= 64) return run(knn_warps_kernel<S, 2>, 1);
  if constexpr (kCommon) {
    if (k <= 128) return run(knn_warps_kernel<S, 4>, 1);
  }
  run(knn_warps_kernel<S, 8>, 1);
}

}  // namespace pyg_knn
