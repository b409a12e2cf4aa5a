// The sums between two runs of rows, by direct differences in register tiles. A warp has a few rows
// of `own` and its lanes have neighbouring rows of `other`. Slabs of coordinates are copied to
// shared memory while the slab before is in use.
#pragma once

#include "cuda/copies.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn::tiles {

inline constexpr int kWarps = 8, kThreads = kWarps * kWarp, kChunks = 4;

// A thread has 4 * Each rows of `own` and Each of `other`, and a block a square of this side.
template <int Each>
inline constexpr int kSide = Each * kWarp;
template <int Each>
inline constexpr int kOwn = kSide<Each> / kWarps;

template <class T, int Each>
using Slab = Chunk<T>[kSide<Each>][kChunks + 1];  // the spare chunk spreads the banks

// Zeros follow the last coordinate to its chunk's end. Coordinate c goes to place c ^ Swap: with
// neighbours swapped on one side, the operands of a difference come from different register banks.
template <class T, int Each, int Swap>
__device__ __forceinline__ void stage(Slab<T, Each>& slab, const T* rows, uint32_t count, int dim,
                                      int first) {
  constexpr int kSize = kChunks * kChunkSize<T>, kRowsAtOnce = kThreads / kSize;
  const int c = threadIdx.x % kSize, row = threadIdx.x / kSize;
  if (first + c / kChunkSize<T> * kChunkSize<T> >= dim) return;
  const T* source = rows + int64_t{row} * dim + first + c;
#pragma unroll
  for (int n = 0; n < kSide<Each>; n += kRowsAtOnce, source += int64_t{kRowsAtOnce} * dim) {
    start_copy(reinterpret_cast<T*>(slab[row + n]) + (c ^ Swap), source,
               row + n < count && first + c < dim);
  }
}

template <int Each>
__device__ __forceinline__ int first_row_of_warp() {
  return threadIdx.x / kWarp * kOwn<Each>;
}

// For a whole block. Adds to `sums[i][j]` the terms of row `first_row_of_warp() + i` and column
// `j * kWarp + lane()`, unless this warp `is_idle`. Two calls need a barrier between them.
template <class T, int Each, class Metric>
__device__ __forceinline__ void add_sums(T (&sums)[kOwn<Each>][Each], const T* own,
                                         uint32_t own_rows, const T* other, uint32_t other_rows,
                                         int dim, bool is_idle, Metric metric) {
  constexpr int kSize = kChunks * kChunkSize<T>;
  __shared__ Slab<T, Each> own_slabs[2], other_slabs[2];
  const auto start = [&](int buffer, int first) {
    stage<T, Each, 1>(own_slabs[buffer], own, own_rows, dim, first);
    stage<T, Each, 0>(other_slabs[buffer], other, other_rows, dim, first);
  };
  const int first_row = first_row_of_warp<Each>();
  start(0, 0);
  for (int first = 0, buffer = 0; first < dim; first += kSize, buffer ^= 1) {
    finish_copies();
    __syncthreads();
    start(buffer ^ 1, first + kSize);
    if (is_idle) continue;
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks && first + chunk * kChunkSize<T> < dim; ++chunk) {
      Chunk<T> theirs[Each];
#pragma unroll
      for (int j = 0; j < Each; ++j) theirs[j] = other_slabs[buffer][j * kWarp + lane()][chunk];
#pragma unroll
      for (int i = 0; i < kOwn<Each>; ++i) {
        const Chunk<T> mine = own_slabs[buffer][first_row + i][chunk];
#pragma unroll
        for (int c = 0; c < kChunkSize<T>; ++c) {
          // A power costs too much to be spent on padding.
          if (std::is_same_v<Metric, Power<T>> && first + chunk * kChunkSize<T> + c >= dim) break;
#pragma unroll
          for (int j = 0; j < Each; ++j)
            sums[i][j] = metric.add(sums[i][j], mine.at[c ^ 1] - theirs[j].at[c]);
        }
      }
    }
  }
}

}  // namespace pyg_knn::tiles
