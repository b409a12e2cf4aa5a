#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

// The longest list that fits in one lane's registers.
constexpr uint32_t most_lane_slots(bool is_double, bool is_euclid) {
  return is_double || !is_euclid ? 32 : 64;
}

inline bool fits_lanes(const Search& search) {
  return search.k <= most_lane_slots(search.is_double, search.p == 2);
}

// The longest row that a warp finds in one pass.
inline constexpr uint32_t kMostOfPass = 256;

// Defined in cuda/knn_launch.cuh. `chosen` is for a shared traversal; see knn_lanes_kernel.
template <class T, int D, class Order>
void launch_knn(const Search& search, const Tree& tree, const Output& output, bool share_traversal,
                const bool* chosen, Stream stream);

}  // namespace pyg_knn
