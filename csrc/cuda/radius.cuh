#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

// The longest row that one pass of a warp finds in a tree.
inline constexpr uint32_t kRowPerPass = 512;

// What every kernel of a radius search is given.
struct RadiusTask {
  Search search;
  Tree tree;
  Reach reach;
};

struct Counting {
  int64_t* lengths;  // zero at first, as is the tally
  Tally* tally;
  uint64_t most_edges;
};

// Defined in cuda/radius_kernels.cuh.
template <class T, int D>
struct RadiusKernels {
  static void count(const RadiusTask& task, const Counting& counting, bool share_traversal,
                    Stream stream);
  static void write(const RadiusTask& task, const RadiusOutput& output, uint32_t widest,
                    bool share_traversal, Stream stream);
};

}  // namespace pyg_knn
