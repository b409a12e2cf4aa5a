// How a reduction is shared out over blocks, and the figures that steer it, from an H100.
#pragma once

#include "cuda/grouping.cuh"

namespace pyg_knn {

inline constexpr int kReduceThreads = 128;
inline constexpr int kMostTilePacks = 32;
// Gathered rows go one narrow tile after another, so that more of a tile stays in the L2 cache.
inline constexpr int kMostGatheredPacks = 8;
inline constexpr int kMostLongBlocks = 1024;
inline constexpr int kLeastStretchValues = 16384;
inline constexpr int kIndirectLoads = 4;
inline constexpr int kMostTurns = 8, kBlocksOfTurn = 4096;
static_assert(kReduceThreads / kMostTilePacks > 2, "merge_lanes needs it");

// For each thread: as many as its registers hold.
PYG_KNN_INLINE constexpr int loads_in_flight(int pack_bytes, int state_bytes) {
  if (pack_bytes == 16) return state_bytes > 16 ? 4 : 6;
  return pack_bytes == 8 ? (state_bytes > 16 ? 8 : 12) : 16;
}

constexpr int resident_blocks(int value_bytes, int reducer_bytes) {
  return reducer_bytes > 16 ? 4 : value_bytes == 8 ? 6 : 8;
}

struct Schedule {
  Tiles tiles;
  bool tile_by_tile;
  int team_shift = 0;  // a team has 2^this lanes
  uint32_t lanes;
  uint32_t turns = 1;    // short groups that a team takes one after another
  uint32_t stretch;      // a multiple of longest()
  uint32_t stretches;    // for each outer index
  uint32_t long_blocks;  // for each tile
  uint32_t blocks;       // likewise, and with those

  Schedule(const Reduction& r, int pack_size)
      : tiles(r.width / pack_size, r.input.source ? kMostGatheredPacks : kMostTilePacks),
        tile_by_tile(r.input.source) {
    const int64_t rows = r.groups.rows, groups = r.groups.count;
    const int least_rows_of_lane = r.width < 16 ? 8 : 16;
    const uint32_t most_lanes = kReduceThreads / tiles.packs;
    while (2u << team_shift <= most_lanes &&
           (least_rows_of_lane * groups << (team_shift + 1)) <= rows) {
      ++team_shift;
    }
    lanes = most_lanes >> team_shift << team_shift;
    const int64_t cuts = lesser(ceil_div(kMostLongBlocks, r.outer * tiles.count),
                                rows * tiles.packs * pack_size / kLeastStretchValues + 1);
    stretch = round_up(ceil_div(rows + 1, cuts), longest());
    stretches = rows > longest() ? ceil_div(rows, stretch) : 0;
    long_blocks = stretches * r.outer;
    const int64_t sets = ceil_div(r.outer * groups, lanes >> team_shift);
    // A thread with only a few values to read would take longer to start than to work.
    if (pack_size == 1 && rows < 8 * groups) {
      turns = lesser<int64_t>(ceil_div(sets * tiles.count, kBlocksOfTurn), kMostTurns);
    }
    blocks = long_blocks + ceil_div(sets, turns);
  }

  // Of the short groups. So a long one has a position that is a multiple of it.
  PYG_KNN_INLINE uint32_t longest() const { return 1u << (kOwnerShift + team_shift); }

  uint32_t counters() const { return stretches > 1 ? long_blocks * tiles.count : 0; }
};

}  // namespace pyg_knn
