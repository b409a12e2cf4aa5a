// core/screen.h on CUDA, for one round of queries at a time:
//
//   pack    frames points and queries as float16, the points shuffled within each example
//   sample  the best score of each query in each of 64 groups of points to a part
//   limit   from the k-th best of those, the least score that a neighbour may have
//   sift    lists the points that reach it
//   rank    tightens the limit over the list, and ranks what is left by exact sums
//
// A query with no limit, or with more than its list holds, is unserved. Before `rank`, `rescan`
// then lists the exact best of each slice of its example. If many are unserved, they share a scan
// instead.
#pragma once

#include "core/screen.h"
#include "cuda/knn.cuh"
#include "cuda/launch.cuh"
#include "cuda/product.cuh"

namespace pyg_knn {

inline constexpr int kPartGroups = 64;

struct alignas(16) Probe {
  float square;  // infinite for a query that is out of the frame
  float scale;
  Span span;  // empty for a query that is not finite
};

struct alignas(8) Candidate {
  float score;
  uint32_t place;  // from a rescan, the position itself
};

struct Screen {
  TileProduct product;
  Margin margin;
  uint32_t witnesses;
  uint32_t stride;    // the sample has no fewer than one tile in this many
  uint32_t parts;     // blocks that share the tiles of the same queries
  uint32_t capacity;  // of a list
  uint32_t slices;    // warps that share a rescan
  uint32_t most_queries;
  Span round;

  // For each place among the shuffled points.
  float* biases;
  uint32_t* positions;

  // For each query of the round.
  Probe* probes;
  float* least_scores;
  uint32_t* counts;  // past `capacity` if it is unserved
  Candidate* lists;  // before the sift, its groups' scores
  void* sums;        // of its list, if its row takes several passes

  uint32_t* unserved;  // how many in this round, and then which
  bool* left;          // or null; for each 32 queries, whether they are left to a shared scan

  Screen(const Search& search, uint32_t largest, bool may_leave, Arena& arena);

  __device__ __forceinline__ Candidate* list(uint32_t query) const {
    return lists + size_t{query} * capacity;
  }

  __device__ __forceinline__ void give_up(uint32_t query) const {
    unserved[1 + atomicAdd(unserved, 1)] = query;
  }

  // The limit that follows from `count` scores of different points, for each team of `Lanes` lanes.
  // They fall into groups, and `best` gets the best of each.
  template <int Lanes = kWarp, int Groups, class Score>
  __device__ __forceinline__ float limit(Probe probe, uint32_t count, Score score,
                                         float (&best)[Groups]) const {
#pragma unroll
    for (float& value : best) value = -kInfinity<float>;
    for (uint32_t first = lane() % Lanes; first < count; first += Groups * Lanes) {
#pragma unroll
      for (int n = 0; n < Groups; ++n) {
        if (first + n * Lanes < count) best[n] = fmaxf(best[n], score(first + n * Lanes));
      }
    }
    uint32_t sums[Groups];
#pragma unroll
    for (int n = 0; n < Groups; ++n) sums[n] = bit_cast<uint32_t>(rough_sum(best[n], probe.square));
    return margin.limit(bit_cast<float>(warp_kth<Lanes>(sums, witnesses)), probe.square,
                        probe.scale);
  }

  // The same for a warp, with no groups: for more witnesses than registers would hold groups for.
  template <class Score>
  __device__ __forceinline__ float long_limit(Probe probe, uint32_t count, Score score) const {
    const auto each = [&](auto take) {
      for (uint32_t n = lane(); n < count; n += kWarp) {
        take(bit_cast<uint32_t>(rough_sum(fmaxf(score(n), -kInfinity<float>), probe.square)));
      }
    };
    return margin.limit(bit_cast<float>(warp_kth_of<uint32_t>(each, witnesses)), probe.square,
                        probe.scale);
  }
};

// The points go with the first round.
void pack(const Search& search, const Screen& screen, Stream stream);
void shortlist(const Screen& screen, Stream stream);
void rank(const Search& search, const Screen& screen, const Output& output, Stream stream);

}  // namespace pyg_knn
