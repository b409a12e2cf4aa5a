// A stable radix sort inside a running cooperative kernel. CUB's device-wide sorts are launched by
// the host, which here does not know whether one is needed.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn {

__device__ inline void sync_grid() {
  gridDim.x == 1 ? __syncthreads() : cooperative_groups::this_grid().sync();
}

// Sorts pairs of a key `x` and a label `y`. Each block takes a run of them, and each of its threads
// looks after one digit.
class GridSort {
 public:
  static constexpr int kBits = 9, kThreads = 1 << kBits;

  struct Digits {
    int shift;
    __device__ uint32_t Digit(uint32_t key) const { return key >> shift & (kThreads - 1); }
  };

  // `tallies` has kThreads entries for each block.
  __device__ GridSort(uint32_t size, uint32_t* tallies) : tallies_(tallies) {
    const uint64_t share = round_up(ceil_div(size, gridDim.x), kWarp);
    run_ = {uint32_t(lesser<uint64_t>(share * blockIdx.x, size)),
            uint32_t(lesser<uint64_t>(share * (blockIdx.x + 1), size))};
  }

  // The first pass gives each item its entry of `labels`, capped to 32 bits, or else its position.
  __device__ void pass(int number, const uint2* items, const int64_t* labels, uint2* sorted) const {
    __shared__ Shared shared;
    const Digits digits{number * kBits};
    // Each tile is loaded while the one before is ranked.
    uint2 coming[kItems];
    const auto place_in = [](uint32_t tile, int k) {
      return tile + (threadIdx.x / kWarp * kItems + k) * kWarp + lane();
    };
    const auto load_tile = [&](uint32_t tile) {
      for (int k = 0; k < kItems; ++k) {
        coming[k] = place_in(tile, k) < run_.end ? items[place_in(tile, k)] : uint2{~0u, 0};
      }
      if (number > 0) return;
      for (int k = 0; k < kItems; ++k) {
        const uint32_t i = place_in(tile, k);
        coming[k].y = labels && i < run_.end ? lesser<uint64_t>(labels[i], ~0u) : i;
      }
    };
    load_tile(run_.begin);
    uint32_t next = first_place(shared, items, digits);
    for (uint32_t tile = run_.begin; tile < run_.end; tile += kTile) {
      uint32_t keys[kItems], own_labels[kItems];
      for (int k = 0; k < kItems; ++k) {
        keys[k] = coming[k].x;
        own_labels[k] = coming[k].y;
      }
      load_tile(tile + kTile);
      int ranks[kItems], start[1];
      __syncthreads();
      Rank(shared.rank).RankKeys(keys, ranks, digits, start);
      __syncthreads();
      for (int k = 0; k < kItems; ++k) shared.items[ranks[k]] = {keys[k], own_labels[k]};
      shared.counts[threadIdx.x] = start[0];
      shared.offsets[threadIdx.x] = next - start[0];
      __syncthreads();
      next += (threadIdx.x + 1 < kThreads ? shared.counts[threadIdx.x + 1] : kTile) - start[0];
      for (int k = 0; k < kItems; ++k) {
        const uint32_t i = k * kThreads + threadIdx.x;
        const uint2 item = shared.items[i];
        const uint32_t place = shared.offsets[digits.Digit(item.x)] + i;
        if (tile + i < run_.end) sorted[place] = item;
      }
    }
    sync_grid();
  }

 private:
  static constexpr int kItems = 8, kTile = kItems * kThreads;
  using Rank = cub::BlockRadixRankMatch<kThreads, kBits, false>;
  using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    union {
      Rank::TempStorage rank;
      Scan::TempStorage scan;
      uint2 items[kTile];
    };
    uint32_t counts[kThreads], offsets[kThreads];
  };

  // Where the block's first item with this thread's digit goes.
  __device__ uint32_t first_place(Shared& shared, const uint2* items, Digits digits) const {
    constexpr int kUnroll = 20;
    shared.counts[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t first = run_.begin + threadIdx.x; first < run_.end; first += kUnroll * kThreads) {
      uint32_t keys[kUnroll];
      const auto exists = [&](int k) { return k * kThreads < run_.end - first; };
      for (int k = 0; k < kUnroll; ++k) keys[k] = exists(k) ? (items + first)[k * kThreads].x : 0;
      for (int k = 0; k < kUnroll; ++k) {
        if (exists(k)) atomicAdd(&shared.counts[digits.Digit(keys[k])], 1);
      }
    }
    __syncthreads();
    tallies_[blockIdx.x * kThreads + threadIdx.x] = shared.counts[threadIdx.x];
    sync_grid();
    uint32_t before = 0, total = 0;
#pragma unroll 32
    for (uint32_t block = 0; block < gridDim.x; ++block) {
      const uint32_t tally = tallies_[block * kThreads + threadIdx.x];
      total += tally;
      before += block < blockIdx.x ? tally : 0;
    }
    Scan(shared.scan).ExclusiveSum(total, total);
    return total + before;
  }

  Span run_;
  uint32_t* tallies_;
};

}  // namespace pyg_knn
