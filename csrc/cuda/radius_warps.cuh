// The radius search's two passes with a query for each warp. They write the rows that the lanes
// leave.
#pragma once

#include "cuda/goal.cuh"
#include "cuda/radius_output.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {

// A tree moves the images, so that the atoms' own are no longer where Reach::homes says.
PYG_KNN_INLINE bool has_homes(const RadiusTask& task) {
  return task.reach.homes && !task.tree.boxes;
}

PYG_KNN_INLINE uint32_t query_count(const RadiusTask& task) {
  return has_homes(task) ? task.reach.rows : task.search.y.size;
}

// Many queries may turn out to need no warp, so a warp looks at up to 32 of them.
inline int64_t query_warps(const RadiusTask& task) {
  constexpr int64_t kEnoughWarps = 1 << 15;
  return greater(ceil_div(query_count(task), kWarp),
                 lesser<int64_t>(query_count(task), kEnoughWarps));
}

// For a grid of query_warps() blocks. Calls `body(space, within, centre, span)` for each query
// whose row is `needed`.
template <class Space, class Needed, class Body>
__device__ __forceinline__ void each_warp_query(const RadiusTask& task, Needed needed, Body body) {
  __shared__ typename Space::Shared space_memory;
  const Search& search = task.search;
  const int64_t place = blockIdx.x + int64_t{lane()} * gridDim.x;
  uint32_t own = place, row = kNoIndex;
  if (place < query_count(task)) {
    if (has_homes(task)) own = task.reach.homes[place];
    row = Centre::of(task.reach, search.y.id(own)).query;
  }
  for_each_lane(ballot(row != kNoIndex && needed(row)), [&](int source) {
    const uint32_t position = from_lane(own, source);
    const int64_t example = search.y.example_at(position);
    const Centre centre = Centre::of(task.reach, search.y.id(position));
    Space space(search, task.tree, position, space_memory);
    body(space, Within<Space>::of(search, task.reach, space, position, example, centre.query),
         centre, warp_span_of(search.x, example));
  });
}

// Meets the points inside the ball, until there are `most` or a few more. For each tile it calls
// `take(id, lanes that are inside, count so far)` in every lane. Returns the count.
template <class Space, class Take>
__device__ __forceinline__ uint32_t meet_points(Space& space, const Within<Space>& goal, Span span,
                                                uint32_t most, uint32_t excluded, Take take) {
  if (goal.ball.is_empty()) return 0;
  space.template start<false>(span, true);
  uint32_t count = 0;
  while (count < most) {
    const Span tile = space.next([&](auto least) { return goal.wants(least); }, goal.reach());
    if (tile.size() == 0) break;
    const auto pair = space.own_pair(tile);
    const uint32_t lanes = ballot(pair.id != excluded && goal.holds(pair));
    take(pair.id, lanes, count);
    count += __popc(lanes);
  }
  return count;
}

template <class Space>
__global__ void __launch_bounds__(kWarp)
    count_warps_kernel(const __grid_constant__ RadiusTask task,
                       const __grid_constant__ Counting counting) {
  const Search& search = task.search;
  uint64_t edges = 0;
  uint32_t widest = 0;
  if (is_past_limit(counting)) return;
  each_warp_query<Space>(
      task, [](uint32_t) { return true; },
      [&](Space& space, const auto& goal, const Centre& centre, Span span) {
        const uint32_t length = length_from(
            search, meet_points(space, goal, span, full_count(search), kNoIndex, [](auto...) {}));
        if (lane() == 0) counting.lengths[centre.query] = length;
        edges += length;
        widest = greater(widest, length);
      });
  add_to_tally(counting, edges, widest);
}

// Writes the rows that are longer than `written`, from a scan: it meets the points in order.
template <class Space>
__global__ void __launch_bounds__(kWarp)
    write_scans_kernel(const __grid_constant__ RadiusTask task,
                       const __grid_constant__ RadiusOutput output, uint32_t written) {
  const Search& search = task.search;
  const auto is_long = [&](uint32_t row) { return output.row(search, row).length > written; };
  each_warp_query<Space>(
      task, is_long, [&](Space& space, const auto& goal, const Centre& centre, Span span) {
        const Row row = output.row(search, centre.query);
        // Points wait here until there is one for every lane to write.
        __shared__ uint32_t waiting[2 * kWarp];
        __syncwarp();
        uint32_t rank = lane();
        const auto write = [&](uint32_t found) {
          __syncwarp();
          const uint32_t id = rank < found ? waiting[rank % (2 * kWarp)] : kNoIndex;
          __syncwarp();
          if (rank < row.length) {
            write_slot<Space>(task, output, centre, goal.position, row.begin + rank, id);
          }
          rank += kWarp;
        };
        const auto take = [&](uint32_t id, uint32_t lanes, uint32_t count) {
          if (lanes >> lane() & 1) waiting[(count + rank_among(lanes)) % (2 * kWarp)] = id;
          if (count % kWarp + __popc(lanes) >= kWarp) write(kNoIndex);
        };
        const uint32_t found = meet_points(space, goal, span, row.length,
                                           search.excluded(search.y.id(goal.position)), take);
        while (rank - lane() < row.length) write(found);
      });
}

// The same from a tree, whose rows need sorting.
template <class Space>
__global__ void __launch_bounds__(kWarp)
    write_walks_kernel(const __grid_constant__ RadiusTask task,
                       const __grid_constant__ RadiusOutput output, uint32_t written) {
  constexpr int kLong = kRowPerPass / kWarp, kShort = kLong / 4;
  __shared__ Key<ByIndex> list_memory[WarpList<ByIndex, kLong>::kSharedKeys];
  const Search& search = task.search;
  const auto is_long = [&](uint32_t row) { return output.row(search, row).length > written; };
  each_warp_query<Space>(task, is_long,
                         [&](Space& space, const auto& goal, const Centre& centre, Span span) {
                           const Row row = output.row(search, centre.query);
                           const auto collect = [&](auto per_lane) {
                             collect_warp<ByIndex, decltype(per_lane)::value>(
                                 space, span, goal, !goal.ball.is_empty(), row.length, 0,
                                 search.excluded(search.y.id(goal.position)), list_memory,
                                 [&](uint32_t rank, Key<ByIndex> key) {
                                   write_slot<Space>(task, output, centre, goal.position,
                                                     row.begin + rank, key.index());
                                 });
                           };
                           if (row.length <= kShort * kWarp)
                             return collect(std::integral_constant<int, kShort>{});
                           collect(std::integral_constant<int, kLong>{});
                         });
}

}  // namespace pyg_knn
