// A scan in two steps, for one round of queries at a time. Register tiles store the exact sums, and
// then a warp or a block for each query selects from them. It shares each point among many queries
// however long the rows are, and spreads a few queries over the whole GPU.
#pragma once

#include "core/search.h"
#include "cuda/launch.cuh"

namespace pyg_knn {

struct StoredScan {
  uint32_t pitch;  // from one query's sums to the next's
  uint32_t most_queries;
  void* sums;

  StoredScan(const Search& search, uint32_t largest, Arena& arena);

  // Whether a block can sort a row. If not, warps select whatever `in_blocks` says.
  static bool fits_block(const Search& search);

  void run(const Search& search, bool in_blocks, const Output& output, Stream stream) const;
};

}  // namespace pyg_knn
