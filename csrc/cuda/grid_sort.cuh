// A stable radix sort inside a running cooperative kernel. CUB's device-wide sorts are launched by
// the host, which here does not know whether one is needed.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn {
#ifdef STAMPS
__shared__ long long stamps[64];
__shared__ int stamp_count;
#define STAMP if (global_thread() == 0 && stamp_count < 64) stamps[stamp_count++] = clock64()
#else
#define STAMP
#endif

__device__ inline void sync_grid() {
  gridDim.x == 1 ? __syncthreads() : cooperative_groups::this_grid().sync();
}

// Each block takes a run of the items, and each of its threads looks after one digit.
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

  // Keys are `stride` apart. Without `rows`, an item's row is its position.
  __device__ void pass(const uint32_t* keys, int stride, const uint32_t* rows, Digits digits,
                       uint32_t* sorted_keys, uint32_t* sorted_rows) const {
    __shared__ Shared shared;
    const auto key_at = [&](uint32_t i) { return keys[size_t{i} * stride]; };
    // Each tile is loaded while the one before is ranked.
    uint32_t next_keys[kItems], next_rows[kItems];
    const auto load_tile = [&](uint32_t tile) {
      for (int k = 0; k < kItems; ++k) {
        const uint32_t i = tile + (threadIdx.x / kWarp * kItems + k) * kWarp + lane();
        next_keys[k] = i < run_.end ? key_at(i) : ~0u;
        next_rows[k] = rows && i < run_.end ? rows[i] : i;
      }
    };
    load_tile(run_.begin);
    uint32_t next = first_place(shared, key_at, digits);
    STAMP;
    for (uint32_t tile = run_.begin; tile < run_.end; tile += kTile) {
      uint32_t own_keys[kItems], own_rows[kItems];
      for (int k = 0; k < kItems; ++k) {
        own_keys[k] = next_keys[k];
        own_rows[k] = next_rows[k];
      }
      load_tile(tile + kTile);
      int ranks[kItems], start[1];
      __syncthreads();
      Rank(shared.rank).RankKeys(own_keys, ranks, digits, start);
      __syncthreads();
      STAMP;
      for (int k = 0; k < kItems; ++k) shared.items[ranks[k]] = {own_keys[k], own_rows[k]};
      shared.counts[threadIdx.x] = start[0];
      shared.offsets[threadIdx.x] = next - start[0];
      __syncthreads();
      next += (threadIdx.x + 1 < kThreads ? shared.counts[threadIdx.x + 1] : kTile) - start[0];
      for (int k = 0; k < kItems; ++k) {
        const uint32_t i = k * kThreads + threadIdx.x;
        const uint2 item = shared.items[i];
        const uint32_t place = shared.offsets[digits.Digit(item.x)] + i;
        if (tile + i >= run_.end) continue;
        sorted_keys[place] = item.x;
        sorted_rows[place] = item.y;
      }
      STAMP;
    }
    sync_grid();
    STAMP;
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
  template <class KeyAt>
  __device__ uint32_t first_place(Shared& shared, KeyAt key_at, Digits digits) const {
    shared.counts[threadIdx.x] = 0;
    __syncthreads();
    for (uint32_t first = run_.begin + threadIdx.x; first < run_.end; first += 2 * kTile) {
      uint32_t keys[2 * kItems];
      for (int k = 0; k < 2 * kItems; ++k) {
        keys[k] = key_at(lesser(first + k * kThreads, run_.end - 1));
      }
      for (int k = 0; k < 2 * kItems; ++k) {
        if (first + k * kThreads < run_.end) atomicAdd(&shared.counts[digits.Digit(keys[k])], 1);
      }
    }
    __syncthreads();
    tallies_[blockIdx.x * kThreads + threadIdx.x] = shared.counts[threadIdx.x];
    STAMP;
    sync_grid();
    STAMP;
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
