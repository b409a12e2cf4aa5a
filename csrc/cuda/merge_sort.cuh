// Sorts rows of distinct keys that are too long for shared memory: in runs, which are then merged
// in pairs. A key's place in a merged pair is its own, plus the number before it in the other run.
#pragma once

#include "core/reduction.h"
#include "cuda/block_select.cuh"
#include "cuda/launch.cuh"

namespace pyg_knn {

// Additions to one cache line take turns.
struct alignas(128) Counter {
  uint32_t value;
};

template <class U>
struct KeyRows {
  Key<U>* keys;  // [rows, capacity]
  const Counter* counts;
  uint32_t capacity;
};

template <class U>
__global__ void __launch_bounds__(kSelectThreads) sort_runs_kernel(KeyRows<U> rows, uint32_t runs) {
  __shared__ BlockSelect<U> block;
  const uint32_t row = blockIdx.x / runs, first = blockIdx.x % runs * block.kRoom;
  if (first >= rows.counts[row].value) return;
  const uint32_t count = lesser(rows.counts[row].value - first, block.kRoom);
  Key<U>* keys = rows.keys + size_t{row} * rows.capacity + first;
  for (uint32_t n = threadIdx.x; n < count; n += kSelectThreads) block.keys[n] = keys[n];
  __syncthreads();
  block.sort(count);
  for (uint32_t n = threadIdx.x; n < count; n += kSelectThreads) keys[n] = block.keys[n];
}

// Without `merged`, this is the last merge, and it writes the selection's result.
template <class Raw>
__global__ void merge_runs_kernel(const __grid_constant__ Selection s, KeyRows<Rank<Raw>> rows,
                                  uint32_t run, uint32_t blocks_of_row, Key<Rank<Raw>>* merged) {
  const uint32_t number = blockIdx.x / blocks_of_row, count = rows.counts[number].value;
  const int64_t own = int64_t{blockIdx.x % blocks_of_row} * blockDim.x + threadIdx.x;
  const SelectedRow<Raw> row(s, number);
  if (!merged && row.wanted <= own && own < s.k) row.write(s, own, 0);
  if (own >= count) return;
  const auto* keys = rows.keys + size_t{number} * rows.capacity;
  const auto key = keys[own];
  const int64_t start = own & -int64_t{run}, other = start ^ run;
  const uint32_t size = greater<int64_t>(lesser<int64_t>(count - other, run), 0);
  const uint32_t place = lesser(start, other) + (own - start) +
                         count_under([&](uint32_t n) { return key < keys[other + n]; }, size, 1);
  if (merged) {
    merged[size_t{number} * rows.capacity + place] = key;
  } else if (place < row.wanted) {
    row.write(s, place, key.index());
  }
}

// The capacity is k or more, and more than one run. `spare` is as large as the rows.
template <class Raw>
void write_in_order(const Selection& s, KeyRows<Rank<Raw>> rows, Key<Rank<Raw>>* spare,
                    Stream stream) {
  constexpr int64_t kThreads = 256, kRun = BlockSelect<Rank<Raw>>::kRoom;
  const int64_t runs = ceil_div(rows.capacity, kRun), blocks = ceil_div(rows.capacity, kThreads);
  launch(sort_runs_kernel<Rank<Raw>>, s.rows * runs, kSelectThreads, stream, rows, runs);
  for (int64_t run = kRun; run < rows.capacity; run *= 2) {
    auto* merged = 2 * run < rows.capacity ? spare : nullptr;
    launch(merge_runs_kernel<Raw>, s.rows * blocks, kThreads, stream, s, rows, run, blocks, merged);
    std::swap(rows.keys, spare);
  }
}

}  // namespace pyg_knn
