// kNN with a query for each lane, and with a query for each warp.
#pragma once

#include "cuda/goal.cuh"
#include "cuda/lane_lists.cuh"
#include "cuda/lane_query.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {

// The warps that a multiprocessor should hold. For these, trading a few spills for them pays.
constexpr int least_warps(bool lean, int slots) {
#if __CUDA_ARCH__ >= 890  // earlier GPUs may hold only 16 blocks
  if (lean && slots <= 16) return 20;
#endif
  return lean && slots == 48 ? 12 : 1;
}

// Takes lane_warps() blocks. Needs k <= Slots. Unless `chosen` is null, it says which aligned runs
// of 32 queries to serve.
template <class Space, int Slots>
__global__ void __launch_bounds__(kWarp, least_warps(Space::kLean, Slots))
    knn_lanes_kernel(const __grid_constant__ Search search, const __grid_constant__ Tree tree,
                     const __grid_constant__ Output output, const bool* chosen) {
  using T = typename Space::Scalar;
  using Lists = LaneLists<T, Slots>;
  __shared__ typename Space::Shared space_memory;
  __shared__ typename Lists::Shared list_memory;

  if (chosen && !LaneQuery::may_be_chosen(search, chosen)) return;
  const LaneQuery own = LaneQuery::of(search, tree);
  if (!any_lane(own.mine && (!chosen || chosen[own.position / kWarp]))) return;
  const uint32_t query = search.y.id(own.position);
  Space space(search, tree, own.position, space_memory);
  const bool finite = space.query_is_finite();
  Lists lists(search.k - (finite && search.self == Self::kFirst), search.excluded(query),
              list_memory);
  own.each_example(space, finite, [&](bool active) {
    collect_lanes(space, lists, Nearest<T>{active ? kInfinity<T> : -1}, active);
  });
  if (lists.any_waiting(1)) lists.merge();

  const Row row = own.mine ? output.row(search, query) : Row{};
  lists.drain(search.k, [&](int owner, uint32_t slot, const Key<T>& key) {
    const Row theirs{from_lane(row.begin, owner), from_lane(row.length, owner),
                     from_lane(row.query, owner)};
    const uint32_t rank = search.k - 1 - slot;  // wraps around for the unused slots
    if (rank < theirs.length) output.write(search, theirs, rank, key);
  });
}

template <class Space, int PerLane>
__global__ void __launch_bounds__(kWarp)
    knn_warps_kernel(const __grid_constant__ Search search, const __grid_constant__ Tree tree,
                     const __grid_constant__ Output output) {
  using T = typename Space::Scalar;
  __shared__ typename Space::Shared space_memory;
  __shared__ Key<T> list_memory[WarpList<T, PerLane>::kSharedKeys];

  const uint32_t position = blockIdx.x;
  const Row row = output.row(search, search.y.id(position));
  const Span span = warp_span_of(search.x, search.y.example_at(position));
  Space space(search, tree, position, space_memory);
  collect_row<T, PerLane>(search, output, row, space, span, space.query_is_finite(), list_memory);
}

}  // namespace pyg_knn
