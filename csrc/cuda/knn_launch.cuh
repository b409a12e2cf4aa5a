// Picks the kernel for a search. Each knn_*.cu instantiates this for some spaces, so that they
// compile side by side.
#pragma once

#include "cuda/knn.cuh"
#include "cuda/knn_kernels.cuh"

namespace pyg_knn {

template <class T, int D, class Order>
void launch_knn(const Search& search, const Tree& tree, const Output& output, bool share_traversal,
                const bool* chosen, Stream stream) {
  using S = Space<T, D, Order>;
  const auto run = [&](auto kernel, int64_t warps, auto... rest) {
    launch(kernel, warps, kWarp, stream, search, tree, output, rest...);
  };
  // Every list size costs compile time, so only the commonest spaces get all of them.
  constexpr bool kCommon = S::kLean, kEuclid = std::is_same_v<Order, OnlyEuclid>;
  constexpr uint32_t kMost = most_lane_slots(sizeof(T) == 8, kEuclid);
  const uint32_t k = search.k;
  if (share_traversal) {
    const int64_t warps = lane_warps(search, tree);
    if constexpr (kCommon) {
      if (k <= 8) return run(knn_lanes_kernel<S, 8>, warps, chosen);
    }
    if constexpr (kEuclid) {
      if (k <= 16) return run(knn_lanes_kernel<S, 16>, warps, chosen);
    }
    if constexpr (kCommon) {
      if (k <= 24) return run(knn_lanes_kernel<S, 24>, warps, chosen);
    }
    if (k <= 32) return run(knn_lanes_kernel<S, 32>, warps, chosen);
    if constexpr (kCommon) {
      if (k <= 48) return run(knn_lanes_kernel<S, 48>, warps, chosen);
    }
    if (k <= kMost) return run(knn_lanes_kernel<S, kMost>, warps, chosen);
  }
  if constexpr (kCommon) {
    if (k <= 32) return run(knn_warps_kernel<S, 1>, search.y.size);
  }
  if (k <= 64 || !kEuclid) return run(knn_warps_kernel<S, 2>, search.y.size);
  if constexpr (kCommon) {
    if (k <= 128) return run(knn_warps_kernel<S, 4>, search.y.size);
  }
  if constexpr (kEuclid) run(knn_warps_kernel<S, 8>, search.y.size);
}

#define PYG_KNN_INSTANTIATE(T, D, Order)                                                 \
  template void launch_knn<T, D, Order>(const Search&, const Tree&, const Output&, bool, \
                                        const bool*, Stream)

}  // namespace pyg_knn
