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
  uint32_t* lengths;
  Tally* tally;  // zero at first; or null, and then there is no limit
  uint64_t most_edges;
};

// The rows that a warp writes 32 at a time. It takes the longer ones singly.
struct LaneShare {
  static constexpr uint32_t kWidest = 255, kMostSpare = 32;

  uint32_t widest;
  uint32_t spare;  // how far past that a row may grow before it is cut back
};

// Defined in cuda/radius_launch.cuh.
template <class T, int D>
struct RadiusKernels {
  static void count(const RadiusTask& task, const Counting& counting, bool share_traversal,
                    Stream stream);
  // No row is longer than the search's k.
  static void write(const RadiusTask& task, const RadiusOutput& output, LaneShare lanes,
                    Stream stream);
};

}  // namespace pyg_knn
