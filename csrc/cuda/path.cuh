// Which traversal a search takes, and whether a warp takes 32 queries or one. The figures are
// nanoseconds, fitted on an H100, and only steer between exact paths.
#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

// What a scan costs beyond the work that a walk does too.
struct ScanCost {
  double per_point;  // for one warp on its own
  double per_pair;   // with the GPU full
};

struct Choice : Path {
  double cost;  // of a walk, only its tree
};

// Only `queries` of the points in y ask for a row.
inline Choice choose_path(const Search& search, uint32_t queries, uint64_t pairs, uint32_t largest,
                          bool fits_lanes, ScanCost shared_scan, ScanCost own_scan) {
  constexpr double kTreeFixed = 90'000, kTreePerPoint = 0.4;
  // With fewer queries than this, a warp for each is faster.
  constexpr uint32_t kQueriesToShareScan = 6144, kQueriesToShareWalk = 16384;
  // With more points to a query than this, 32 queries have too few leaves in common.
  constexpr uint32_t kPointsToShareWalk = 7;
  // With more idle lanes to a query than this, too little of a scan is shared.
  constexpr uint32_t kLanesToShareScan = 3;

  // A warp takes its lanes' examples one after another.
  constexpr uint32_t kLeastQueriesOfExample = 3;

  const uint32_t points = search.x.size;
  const bool may_share = pairs >= uint64_t{kLeastQueriesOfExample} * points;
  const Path scan{false,
                  may_share && fits_lanes &&
                      queries >= greater(kQueriesToShareScan, search.y.size / kLanesToShareScan)};
  const Path walk{
      true, may_share && queries >= greater(kQueriesToShareWalk, points / kPointsToShareWalk)};
  const ScanCost cost = scan.shared ? shared_scan : own_scan;
  const double scanning = greater(largest * cost.per_point, pairs * cost.per_pair);
  const double building = kTreeFixed * (search.same ? 1 : 1.6) + points * kTreePerPoint;
  return search.dim <= kMaxTreeDim && building < scanning ? Choice{walk, building}
                                                          : Choice{scan, scanning};
}

}  // namespace pyg_knn
