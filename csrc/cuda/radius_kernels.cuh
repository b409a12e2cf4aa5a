// The radius search's two passes, each with a query for each lane and with a query for each warp.
// When writing, the lanes take the rows that fit their lists and the warps take the rest. Each
// radius_*.cu instantiates this for some spaces, so that they compile side by side.
#pragma once

#include "cuda/goal.cuh"
#include "cuda/lane_lists.cuh"
#include "cuda/lane_query.cuh"
#include "cuda/radius.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {

// A query is inside its own ball, so counts take it in and drop it at the end.
__device__ __forceinline__ uint32_t full_count(const Search& search) {
  return search.k + (search.self == Self::kSkipped);
}

__device__ __forceinline__ uint32_t length_from(const Search& search, uint32_t count) {
  return lesser(count - (count > 0 && search.self == Self::kSkipped), search.k);
}

__device__ __forceinline__ bool is_past_limit(const Counting& counting) {
  return any_lane(*static_cast<volatile unsigned long long*>(&counting.tally->edges) >
                  counting.most_edges);
}

__device__ __forceinline__ void add_to_tally(const Counting& counting, uint64_t edges,
                                             uint32_t widest) {
  if (lane() > 0 || edges == 0) return;
  atomicAdd(&counting.tally->edges, static_cast<unsigned long long>(edges));
  atomicMax(&counting.tally->widest, widest);
}

// Takes lane_warps() blocks.
template <class Space>
__global__ void __launch_bounds__(kWarp)
    count_lanes_kernel(const __grid_constant__ RadiusTask task,
                       const __grid_constant__ Counting counting) {
  __shared__ typename Space::Shared space_memory;
  const Search& search = task.search;
  const LaneQuery own = LaneQuery::of(search, task.tree);
  if (!any_lane(own.mine) || is_past_limit(counting)) return;
  const uint32_t row =
      own.mine ? Centre::of(task.reach, search.y.id(own.position)).query : kNoIndex;
  Space space(search, task.tree, own.position, space_memory);
  const auto within = Within<Space>::of(search, task.reach, space, own.position, own.example, row);

  uint32_t count = 0;
  own.each_example(space, !within.ball.is_empty(), [&](bool active) {
    const auto goal = within.only_if(active);
    const auto reach = warp_max_distance(goal.reach());
    while (any_lane(active && count < full_count(search))) {
      const Span tile = space.next(
          [&](auto least) { return count < full_count(search) && goal.wants(least); }, reach);
      if (tile.size() == 0) break;
      const int shared = space.share(tile, reach);
      for (int j = 0; j < shared; j += kPairStep)
        goal.template sift<false>(space, j, [&](auto) { ++count; });
    }
  });
  const uint32_t length = length_from(search, count);
  if (row != kNoIndex) counting.lengths[row] = length;
  add_to_tally(counting,
               reduce_lanes(uint64_t{length}, [](uint64_t a, uint64_t b) { return a + b; }),
               warp_max(length));
}

__device__ __forceinline__ Centre from_lane(const Centre& centre, int source, bool periodic) {
  Centre theirs{from_lane(centre.query, source), {}};
  for (int a = 0; a < 3 && periodic; ++a) theirs.shift[a] = from_lane(centre.shift[a], source);
  return theirs;
}

template <class Space>
__device__ __forceinline__ void write_slot(const RadiusTask& task, const RadiusOutput& output,
                                           const Centre& centre, uint32_t position, int64_t slot,
                                           uint32_t id) {
  using T = typename Space::Scalar;
  centre.write<T, Space::kMayBePeriodic>(task.reach, output, slot, id);
  if (!output.distances) return;
  const int64_t example = task.reach.images ? task.search.y.example_at(position) : 0;
  static_cast<T*>(output.distances)[slot] =
      centre.distance<T, Space::kMayBePeriodic>(task.reach, task.search.dim, example, id);
}

// Takes lane_warps() blocks, and writes the rows of up to Slots.
template <class Space, int Slots>
__global__ void __launch_bounds__(kWarp)
    write_lanes_kernel(const __grid_constant__ RadiusTask task,
                       const __grid_constant__ RadiusOutput output) {
  using Lists = LaneLists<ByIndex, Slots>;
  __shared__ typename Space::Shared space_memory;
  __shared__ typename Lists::Shared list_memory;
  const Search& search = task.search;
  const LaneQuery own = LaneQuery::of(search, task.tree);
  const uint32_t id = search.y.id(own.position);
  const auto own_row = [&](const Centre& centre) {
    const Row row = own.mine && centre.query != kNoIndex ? output.row(search, centre.query) : Row{};
    return row.length <= Slots ? row : Row{};
  };
  const Row wanted = own_row(Centre::of(task.reach, id));
  if (!any_lane(wanted.length > 0)) return;

  Space space(search, task.tree, own.position, space_memory);
  const auto within = Within<Space>::of(search, task.reach, space, own.position, own.example,
                                        wanted.length ? wanted.query : kNoIndex);
  Lists lists(wanted.length, search.excluded(id), list_memory);
  own.each_example(space, !within.ball.is_empty(), [&](bool active) {
    collect_lanes(space, lists, within.only_if(active), active);
  });
  if (lists.any_waiting(1)) lists.merge();

  const Centre centre = Centre::of(task.reach, id);
  const bool periodic = Space::kMayBePeriodic && task.reach.images;
  const int64_t last_slot = wanted.begin + wanted.length - 1;
  lists.drain(warp_max(wanted.length), [&](int owner, uint32_t slot, const Key<ByIndex>& key) {
    const uint32_t length = from_lane(wanted.length, owner);
    if (slot / kWarp * kWarp >= length) return;
    const Centre theirs = from_lane(centre, owner, periodic);
    const int64_t last = from_lane(last_slot, owner);
    const uint32_t position = periodic ? from_lane(own.position, owner) : 0;
    if (slot < length) write_slot<Space>(task, output, theirs, position, last - slot, key.index());
  });
}

// Many queries may turn out to need no warp, so a warp looks at up to 32 of them.
inline int64_t query_warps(const Search& search) {
  constexpr int64_t kEnoughWarps = 1 << 15;
  return greater(ceil_div(search.y.size, kWarp), lesser<int64_t>(search.y.size, kEnoughWarps));
}

// For a grid of query_warps() blocks. Calls `body(space, within, centre, span)` for each query
// whose row is `needed`.
template <class Space, class Needed, class Body>
__device__ __forceinline__ void each_warp_query(const RadiusTask& task, Needed needed, Body body) {
  __shared__ typename Space::Shared space_memory;
  const Search& search = task.search;
  const auto position_of = [](int source) { return blockIdx.x + int64_t{source} * gridDim.x; };
  const int64_t own = position_of(lane());
  const uint32_t row =
      own < search.y.size ? Centre::of(task.reach, search.y.id(own)).query : kNoIndex;
  for_each_lane(ballot(row != kNoIndex && needed(row)), [&](int source) {
    const uint32_t position = position_of(source);
    const int64_t example = search.y.example_at(position);
    const Centre centre = Centre::of(task.reach, search.y.id(position));
    Space space(search, task.tree, position, space_memory);
    body(space, Within<Space>::of(search, task.reach, space, position, example, centre.query),
         centre, search.x.span_of(example));
  });
}

// Calls `take(id, rank)` for the points inside the ball in the order that they are met, until there
// are `most`, and for a few more. Returns how many it took.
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
    const bool inside = pair.id != excluded && goal.holds(pair);
    const uint32_t lanes = ballot(inside);
    if (inside) take(pair.id, count + rank_among(lanes));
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
        const uint32_t length =
            length_from(search, meet_points(space, goal, span, full_count(search), kNoIndex,
                                            [](uint32_t, uint32_t) {}));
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
        const auto write = [&](uint32_t id, uint32_t rank) {
          if (rank < row.length)
            write_slot<Space>(task, output, centre, goal.position, row.begin + rank, id);
        };
        const uint32_t found = meet_points(space, goal, span, row.length,
                                           search.excluded(search.y.id(goal.position)), write);
        for (uint32_t rank = found + lane(); rank < row.length; rank += kWarp)
          write(kNoIndex, rank);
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
  each_warp_query<Space>(
      task, is_long, [&](Space& space, const auto& goal, const Centre& centre, Span span) {
        const Row row = output.row(search, centre.query);
        const auto collect = [&](auto per_lane) {
          collect_warp<ByIndex, decltype(per_lane)::value>(
              space, span, goal, !goal.ball.is_empty(), row.length, 0,
              search.excluded(search.y.id(goal.position)), list_memory,
              [&](uint32_t rank, Key<ByIndex> key) {
                write_slot<Space>(task, output, centre, goal.position, row.begin + rank,
                                  key.index());
              });
        };
        row.length <= kShort* kWarp ? collect(std::integral_constant<int, kShort>{})
                                    : collect(std::integral_constant<int, kLong>{});
      });
}

template <class T, int D>
void RadiusKernels<T, D>::count(const RadiusTask& task, const Counting& counting,
                                bool share_traversal, Stream stream) {
  if (share_traversal) {
    launch(count_lanes_kernel<Space<T, D>>, lane_warps(task.search, task.tree), kWarp, stream, task,
           counting);
  } else {
    launch(count_warps_kernel<Space<T, D>>, query_warps(task.search), kWarp, stream, task,
           counting);
  }
}

template <class T, int D>
void RadiusKernels<T, D>::write(const RadiusTask& task, const RadiusOutput& output, uint32_t widest,
                                bool share_traversal, Stream stream) {
  using S = Space<T, D>;
  uint32_t written = 0;
  const auto run_lanes = [&](auto slots) {
    written = slots();
    launch(write_lanes_kernel<S, slots()>, lane_warps(task.search, task.tree), kWarp, stream, task,
           output);
  };
  if (share_traversal) {
    // Every list size costs compile time, so only three dimensions get all of them.
    if constexpr (D == 3) {
      if (widest <= 32) run_lanes(std::integral_constant<int, 32>{});
      if (widest > 64) run_lanes(std::integral_constant<int, 96>{});
    }
    if (written == 0) run_lanes(std::integral_constant<int, 64>{});
  }
  if (widest <= written) return;
  if constexpr (D > 0) {
    if (task.tree.boxes)
      return launch(write_walks_kernel<S>, query_warps(task.search), kWarp, stream, task, output,
                    written);
  }
  launch(write_scans_kernel<S>, query_warps(task.search), kWarp, stream, task, output, written);
}

}  // namespace pyg_knn
