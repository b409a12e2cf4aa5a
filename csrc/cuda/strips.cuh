// A scan in the register tiles of cuda/tiles.cuh. A strip is a run of queries against all points of
// their examples, and its blocks take turns at its tiles.
#pragma once

#include "core/search.h"
#include "cuda/launch.cuh"
#include "cuda/tiles.cuh"

namespace pyg_knn {

// Those of one round of queries.
struct Strips {
  Span round;
  uint32_t splits;  // the blocks of each
  int64_t blocks;

  Strips(const Search& search, Span round, uint32_t largest, int each) : round(round) {
    constexpr int kEnoughBlocks = 4096;
    const int64_t side = each * kWarp, count = ceil_div(round.size(), side);
    splits = lesser(ceil_div(kEnoughBlocks, count),
                    ceil_div(search.x.size, count * side) + ceil_div(largest, side) + 1);
    blocks = count * splits;
  }
};

// The `Each` of a search's tiles. Small ones take longer for a pair, but waste less and spread
// further.
inline int tile_size(const Search& search, uint64_t pairs) {
  const uint64_t width = pairs / greater(search.x.size, search.y.size);
  if (!search.is_double && pairs >= 1 << 24 && width >= 4 * tiles::kSide<4>) return 4;
  return pairs >= 1 << 19 && width >= tiles::kSide<2> ? 2 : 1;
}

// Calls `body` with a value of the coordinates' type, and `each` as a constant.
template <class Body>
auto with_tile_size(const Search& search, int each, Body body) {
  if (each == 4) return body(float{}, std::integral_constant<int, 4>{});
  return with_scalar(search.is_double, [&](auto scalar) {
    return each == 2 ? body(scalar, std::integral_constant<int, 2>{})
                     : body(scalar, std::integral_constant<int, 1>{});
  });
}

// A block's share. All its threads make every call.
template <class T, int Each>
struct Strip {
  static constexpr int kSide = tiles::kSide<Each>, kOwn = tiles::kOwn<Each>;
  using Sums = T[kOwn][Each];

  const Search& search;
  const uint32_t splits;
  const uint32_t top, rows;  // the position of the first query, and their number
  const uint32_t first_row = tiles::first_row_of_warp<Each>();
  Span points;  // of all rows
  Span span;    // in lane i, the points of the warp's row i

  // It ends with a barrier.
  __device__ __forceinline__ Strip(const Search& search, const Strips& strips)
      : search(search),
        splits(strips.splits),
        top(strips.round.begin + blockIdx.x / splits * kSide),
        rows(lesser<uint32_t>(strips.round.end - top, kSide)) {
    __shared__ Span spans[kSide];
    if (threadIdx.x < rows) {
      spans[threadIdx.x] = search.x.span_of(search.y.example_at(top + threadIdx.x));
    }
    __syncthreads();
    span = lane() < kOwn && first_row + lane() < rows ? spans[first_row + lane()] : Span{};
    // The last queries may be of examples that the points lack, whose spans are at zero.
    uint32_t end = 0;
    for (uint32_t i = lane(); i < rows; i += kWarp) end = greater(end, spans[i].end);
    points = {spans[0].begin, ~warp_min(~end)};
  }

  // Each warp calls `take(left, sums)` for the tiles of its rows, while one of them `wants_more()`.
  // `left` is the position of a tile's first point, and a multiple of kWarp.
  template <class Metric, class WantsMore, class Take>
  __device__ __forceinline__ void each_tile(Metric metric, WantsMore wants_more, Take take) const {
    for (int64_t left = points.begin / kWarp * kWarp + int64_t{blockIdx.x % splits} * kSide;
         left < points.end; left += int64_t{splits} * kSide) {
      const bool goes_on = wants_more() && left < span.end;
      if (!__syncthreads_or(goes_on)) return;
      const bool is_idle = !any_lane(goes_on && span.begin < left + kSide);
      if (__syncthreads_and(is_idle)) continue;
      Sums sums = {};
      tiles::add_sums<T, Each>(sums, search.y.row<T>(top, search.dim), rows,
                               search.x.row<T>(left, search.dim), points.end - left, search.dim,
                               is_idle, metric);
      if (!is_idle) take(left, sums);
    }
  }
};

}  // namespace pyg_knn
