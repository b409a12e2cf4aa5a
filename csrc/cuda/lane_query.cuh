// A query for each lane, in blocks of one warp. The 32 queries are close together, so they share
// one traversal and each point is loaded once for all of them.
#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

// A warp whose queries straddle two examples would scan both, and the whole grid would wait for it.
// So a scan has a spare warp for each window of queries. If an example at least that long starts in
// the window, and inside another warp, the spare one takes over its queries from there.
inline constexpr uint32_t kWindow = 256;

inline int64_t lane_warps(const Search& search, const Tree& tree) {
  return ceil_div(search.y.size, kWarp) + (tree.boxes ? 0 : search.y.size / kWindow);
}

struct LaneQuery {
  bool mine;  // if not, the rest is that of some other warp's query
  uint32_t position;
  int64_t example;
  Span points;

  // For a grid of lane_warps() blocks.
  static __device__ __forceinline__ LaneQuery of(const Search& search, const Tree& tree) {
    const int64_t window = blockIdx.x - ceil_div(search.y.size, kWarp);
    const bool spare = window >= 0;
    uint32_t place = global_thread();
    if (spare) {
      const uint32_t begin =
          search.y.span_of(search.y.example_at((window + 1) * kWindow - 1)).begin;
      if (begin / kWindow != window) return {};
      place = begin / kWarp * kWarp + lane();
    }
    const uint32_t position = lesser(place, search.y.size - 1);
    const int64_t example = search.y.example_at(position);
    const Span points = search.x.span_of(example);
    const Span peers = search.same || tree.boxes ? points : search.y.span_of(example);
    const bool taken_over = !tree.boxes && peers.size() >= kWindow && peers.begin > place - lane();
    return {place == position && taken_over == spare, position, example, points};
  }

  // A quick test for a scan, of whether a flag is set for any aligned run of 32 queries that this
  // warp could take.
  static __device__ __forceinline__ bool may_be_chosen(const Search& search, const bool* chosen) {
    constexpr uint32_t kRuns = kWindow / kWarp;
    const int64_t window = blockIdx.x - ceil_div(search.y.size, kWarp);
    return any_lane(chosen[window < 0 ? blockIdx.x : window * kRuns + lane() % kRuns]);
  }

  // The queries that are `asking` may belong to several examples, which take turns. For each, this
  // starts the space and calls `body(active)`.
  template <class Space, class Body>
  __device__ __forceinline__ void each_example(Space& space, bool asking, Body body) const {
    for (bool pending = mine && asking && points.size() > 0; any_lane(pending);) {
      const Span span{warp_min(pending ? points.begin : kNoIndex),
                      warp_min(pending ? points.end : kNoIndex)};
      const bool active = pending && points.begin == span.begin;
      pending &= !active;
      space.template start<true>(span, active);
      body(active);
    }
  }
};

}  // namespace pyg_knn
