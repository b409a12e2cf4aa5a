// The radius search's two passes, each with a query for each lane and with a query for each warp.
// When writing, the lanes take the rows that fit their lists and the warps take the rest. Each
// radius_*.cu instantiates this for some spaces, so that they compile side by side.
#pragma once

#include "cuda/goal.cuh"
#include "cuda/lane_lists.cuh"
#include "cuda/lane_query.cuh"
#include "cuda/lane_rows.cuh"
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
  return counting.tally && any_lane(*static_cast<volatile unsigned long long*>(
                                        &counting.tally->edges) > counting.most_edges);
}

__device__ __forceinline__ void add_to_tally(const Counting& counting, uint64_t edges,
                                             uint32_t widest) {
  if (!counting.tally || lane() > 0 || edges == 0) return;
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
    const uint32_t full = active ? full_count(search) : 0;
    space.each_step([&](auto least) { return count < full && goal.wants(least); }, reach, true,
                    [&] { return any_lane(count < full); },
                    [&](auto pair) { goal.count(pair, count); });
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

// All that a slot needs from memory, so that the loads of several can be under way at once.
template <class Space, bool MayBePeriodic = Space::kMayBePeriodic, bool MayMeasure = true>
struct Slot {
  using T = typename Space::Scalar;

  Image neighbour;
  T sum;

  static __device__ __forceinline__ Slot of(const RadiusTask& task, const RadiusOutput& output,
                                            const Centre& centre, uint32_t position, uint32_t id) {
    Slot slot{centre.neighbour<MayBePeriodic>(task.reach, id)};
    if (!MayMeasure || !output.distances) return slot;
    const int64_t example =
        MayBePeriodic && task.reach.images ? task.search.y.example_at(position) : 0;
    slot.sum =
        centre.sum_with<T, MayBePeriodic, Space::kDim>(task.reach, task.search.dim, example, id);
    return slot;
  }

  __device__ __forceinline__ void write(const RadiusOutput& output, const Centre& centre,
                                        int64_t place) const {
    centre.write<T, MayBePeriodic>(output, place, neighbour);
    if (MayMeasure && output.distances)
      static_cast<T*>(output.distances)[place] = Centre::distance(output, sum);
  }
};

template <class Space>
__device__ __forceinline__ void write_slot(const RadiusTask& task, const RadiusOutput& output,
                                           const Centre& centre, uint32_t position, int64_t place,
                                           uint32_t id) {
  Slot<Space>::of(task, output, centre, position, id).write(output, centre, place);
}

// Calls `body` with two constants: whether there are shifts to write, and distances.
template <class Space, class Body>
__device__ __forceinline__ void with_outputs(const RadiusTask& task, const RadiusOutput& output,
                                             Body body) {
  const auto with_distances = [&](auto periodic) {
    output.distances ? body(periodic, std::true_type{}) : body(periodic, std::false_type{});
  };
  if constexpr (Space::kMayBePeriodic) {
    if (task.reach.images) return with_distances(std::true_type{});
  }
  with_distances(std::false_type{});
}

// Takes lane_warps() blocks with the memory of their LaneRows.
template <class Space>
__global__ void __launch_bounds__(kWarp, Space::kLean ? 16 : 1)
    write_lanes_kernel(const __grid_constant__ RadiusTask task,
                       const __grid_constant__ RadiusOutput output, LaneShare share) {
  __shared__ typename Space::Shared space_memory;
  const Search& search = task.search;
  const LaneQuery own = LaneQuery::of(search, task.tree);
  const uint32_t id = search.y.id(own.position);
  const Centre centre = Centre::of(task.reach, id);
  Row row = own.mine && centre.query != kNoIndex ? output.row(search, centre.query) : Row{};
  if (row.length > share.widest) row = {};
  if (!any_lane(row.length > 0)) return;

  Space space(search, task.tree, own.position, space_memory);
  const auto within = Within<Space>::of(search, task.reach, space, own.position, own.example,
                                        row.length ? row.query : kNoIndex);
  LaneRows rows(share.widest, share.spare, row.length, search.excluded(id), space.in_index_order());
  own.each_example(space, !within.ball.is_empty(), [&](bool active) {
    collect_lanes(space, rows, within.only_if(active), active);
  });
  rows.merge();
  __syncwarp();

  // Half a warp to a row leaves fewer lanes idle than a whole one would.
  constexpr int kTeam = 16;
  const uint32_t size = rows.size();
  with_outputs<Space>(task, output, [&](auto periodic, auto measured) {
    constexpr bool kPeriodic = decltype(periodic)::value, kMeasured = decltype(measured)::value;
    constexpr int kAtOnce = kPeriodic != kMeasured && Space::kDim > 0 ? 4 : 1;
    using OwnSlot = Slot<Space, kPeriodic, kMeasured>;
#pragma unroll 1
    for (int owner = lane() / kTeam; owner < kWarp; owner += kWarp / kTeam) {
      const Centre theirs = from_lane(centre, owner, kPeriodic);
      const int64_t begin = from_lane(row.begin, owner);
      const uint32_t length = from_lane(row.length, owner), found = from_lane(size, owner);
      const uint32_t position = kPeriodic && kMeasured ? from_lane(own.position, owner) : 0;
      const Key<ByIndex>* const keys = LaneRows::column(owner);
#pragma unroll 1
      for (uint32_t first = lane() % kTeam; first < length; first += kAtOnce * kTeam) {
        OwnSlot slots[kAtOnce];
#pragma unroll
        for (uint32_t n = 0, i = first; n < kAtOnce; ++n, i += kTeam) {
          slots[n] = OwnSlot::of(task, output, theirs, position,
                                 i < found ? keys[i * LaneRows::kPitch].index() : kNoIndex);
        }
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          if (first + n * kTeam < length)
            slots[n].write(output, theirs, (begin + first) + n * kTeam);
        }
      }
    }
  });
}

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
        uint32_t rank = lane();
        const auto write = [&](uint32_t found) {
          __syncwarp();
          const uint32_t id = rank < found ? waiting[rank % (2 * kWarp)] : kNoIndex;
          __syncwarp();
          if (rank < row.length)
            write_slot<Space>(task, output, centre, goal.position, row.begin + rank, id);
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
    launch(count_warps_kernel<Space<T, D>>, query_warps(task), kWarp, stream, task, counting);
  }
}

template <class T, int D>
void RadiusKernels<T, D>::write(const RadiusTask& task, const RadiusOutput& output, LaneShare lanes,
                                Stream stream) {
  using S = Space<T, D>;
  constexpr int kMostSlots = LaneRows::slots_for(LaneShare::kWidest, LaneShare::kMostSpare);
  static_assert(kMostSlots * LaneRows::kSlotBytes + sizeof(typename S::Shared) <= 48 * 1024,
                "what every GPU gives a block unasked");
  if (lanes.widest > 0) {
    const int slots = LaneRows::slots_for(lanes.widest, lanes.spare);
    launch_with_memory(write_lanes_kernel<S>, lane_warps(task.search, task.tree), kWarp,
                       slots * LaneRows::kSlotBytes, stream, task, output, lanes);
  }
  if (task.search.k <= lanes.widest) return;
  auto kernel = write_scans_kernel<S>;
  if constexpr (D > 0) {
    if (task.tree.boxes) kernel = write_walks_kernel<S>;
  }
  launch(kernel, query_warps(task), kWarp, stream, task, output, lanes.widest);
}

}  // namespace pyg_knn
