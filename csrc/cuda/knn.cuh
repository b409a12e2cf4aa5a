#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

// The longest list that fits in one lane's registers.
constexpr uint32_t most_lane_slots(bool is_double) { return is_double ? 32 : 64; }

// Defined in cuda/knn_launch.cuh.
template <class T, int D>
void launch_knn(const Search& search, const Tree& tree, const Output& output, bool share_traversal,
                Stream stream);

}  // namespace pyg_knn
