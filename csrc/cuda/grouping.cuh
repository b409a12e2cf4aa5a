// The groups of a reduction, laid out for its kernel.
#pragma once

#include "cuda/packs.cuh"

namespace pyg_knn {

inline constexpr uint32_t kNoGroup = 0xffffffff;
inline constexpr int kOwnerShift = 7;

// Only the device knows which holds.
enum class Arrangement : uint32_t {
  kInPlace,  // position p is row p
  kSorted,   // positions lead to rows through `sorted`, and rows ascend within a group
  kSummed,   // there is no ptr, but each group has its sum and its count
};

struct Grouping {
  Arrangement* arrangement;
  uint32_t* ptr;       // into positions
  uint32_t* owners;    // the group of each position that is a multiple of 2^kOwnerShift
  uint32_t* counters;  // zeros, for the reduction's own use
  uint32_t counter_count;

  // For an index.
  uint2 *sorted, *spare;
  uint32_t* tallies;
  double* sums;  // in place of the sort
  bool may_be_atomic;
  bool sorts_sources;  // in place of the rows, where nothing else is needed of a row

  Grouping(const Reduction& reduction, uint32_t counter_count, Arena& arena);

  __device__ uint32_t label_at(uint32_t position) const { return sorted[position].y; }
  __device__ uint32_t* counts() const { return ptr; }
};

// One launch, which reads nothing back.
void arrange(const Reduction& reduction, const Grouping& grouping, Stream stream);

// owners[i] = the group of row `i << shift` under a ptr, or kNoGroup.
void find_owners(const Groups& groups, int shift, uint32_t* owners, Stream stream);

}  // namespace pyg_knn
