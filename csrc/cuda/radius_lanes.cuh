// The radius search's two passes with a query for each lane. They write the rows that fit LaneRows.
#pragma once

#include "cuda/goal.cuh"
#include "cuda/lane_lists.cuh"
#include "cuda/lane_query.cuh"
#include "cuda/lane_rows.cuh"
#include "cuda/radius_output.cuh"

namespace pyg_knn {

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
          if (first + n * kTeam < length) {
            slots[n].write(output, theirs, (begin + first) + n * kTeam);
          }
        }
      }
    }
  });
}

}  // namespace pyg_knn
