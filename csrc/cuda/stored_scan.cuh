// A scan in two steps, for one round of queries at a time. Warps that each take 32 queries and a
// part of their points store the exact sums, and then a warp for each query selects from them.
// It shares each point among 32 queries however long the rows are, and spreads a few queries over
// the whole GPU.
#pragma once

#include "core/search.h"
#include "cuda/launch.cuh"

namespace pyg_knn {

struct StoredScan {
  uint32_t pitch;  // from one query's sums to the next's
  uint32_t most_queries;
  void* sums;

  StoredScan(const Search& search, uint32_t largest, Arena& arena);

  void run(const Search& search, const Output& output, Stream stream) const;
};

}  // namespace pyg_knn
