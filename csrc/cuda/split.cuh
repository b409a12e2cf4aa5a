// The fine order of the tree, and its boxes. One block takes a run of 1,024 points off the curve
// and halves it five times along the widest axis, as a k-d tree would. That gives tighter leaves
// than the curve does, and makes up for its coarse cells. No point leaves its example's span.
#pragma once

#include <cub/block/block_scan.cuh>

#include "cuda/curve.cuh"

namespace pyg_knn {

inline constexpr int kSplitThreads = 256;

template <class T, int D>
__global__ void __launch_bounds__(kSplitThreads)
    split_runs_kernel(Cloud cloud, int dim, Column curve_order, T* points, uint32_t* ids,
                      Box<T, D>* leaves, Box<T, D>* runs) {
  constexpr int kItems = kRun / kSplitThreads, kRunBits = 2 * kFanBits;
  constexpr int kPair = 2 * kWarp;  // the smallest part that is halved
  using Sum = cub::BlockScan<uint32_t, kSplitThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ float offsets[D][kRun];  // by item, which is a point's place on the curve
  __shared__ alignas(16) uint32_t bins[kRun];
  __shared__ alignas(8) uint16_t order[kRun];  // the item at each place
  __shared__ typename Sum::TempStorage sum_memory;
  __shared__ Box<float, D> pairs[kRun / kPair];
  __shared__ Box<T, D> leaf_boxes[kWarp];

  const uint32_t start = blockIdx.x * kRun, count = lesser<uint32_t>(kRun, cloud.size - start);
  curve_order.first = &curve_order[start];

  // Offsets from a point of the run keep survey coordinates apart in single precision.
  auto origin = Point<T, D>::load(cloud, curve_order[count / 2], dim);
  if (!origin.finite()) origin = {};
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const uint32_t i = n * kSplitThreads + threadIdx.x;
    const auto point = Point<T, D>::load(cloud, curve_order[lesser(i, count - 1)], dim);
#pragma unroll
    for (int c = 0; c < D; ++c) {
      offsets[c][i] = point.finite() ? float(point.at[c] - origin.at[c]) : kNaN<float>;
    }
  }

  // The places of each place's example. Those past the cloud's end count as one more example.
  const uint32_t first_place = threadIdx.x * kItems;
  Span examples[kItems], span{};
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const uint32_t place = order[first_place + n] = first_place + n;
    if (!span.holds(start + place)) {
      span = place < count ? cloud.span_of(cloud.example_at(start + place))
                           : Span{cloud.size, start + kRun};
    }
    examples[n] = {greater(span.begin, start) - start, span.end - start};
  }
  __syncthreads();

  for (int part_bits = kRunBits; part_bits > kFanBits; --part_bits) {
    auto box = Box<float, D>::empty();
    uint32_t items[kItems];
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      items[n] = order[first_place + n];
      bins[first_place + n] = 0;
      Point<float, D> point;
#pragma unroll
      for (int c = 0; c < D; ++c) point.at[c] = offsets[c][items[n]];
      box.extend(Box<float, D>::around(point, 0, true));  // fmin and fmax pass over NaN
    }
    box = box.template over_lanes<kPair / kItems>();
    if (first_place % kPair == 0) pairs[first_place / kPair] = box;
    __syncthreads();
    const uint32_t part = first_place >> part_bits << part_bits;
    const uint32_t part_end = part + (1 << part_bits);
    for (uint32_t i = part / kPair; i < part_end / kPair; ++i) box.extend(pairs[i]);

    int axis = 0;
    float low = 0, extent = 0;
#pragma unroll
    for (int c = 0; c < D; ++c) {
      if (box.high[c] - box.low[c] > extent) {
        axis = c, low = box.low[c], extent = box.high[c] - box.low[c];
      }
    }

    // A counting sort. The places that a part shares with an example are their points' bins.
    const float scale = 1 / extent;
    uint32_t bin[kItems], arrival[kItems], starts[kItems];
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      const Span own{greater(part, examples[n].begin), lesser(part_end, examples[n].end)};
      const float fraction = (offsets[axis][items[n]] - low) * scale;
      bin[n] = own.begin + uint32_t(fmaxf(fminf(fraction * own.size(), own.size() - 1), 0));
      if (extent == 0) bin[n] = first_place + n;  // equal points stay in index order, which prunes
      arrival[n] = atomicAdd(&bins[bin[n]], 1);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kItems; ++n) starts[n] = bins[first_place + n];
    Sum(sum_memory).ExclusiveSum(starts, starts);
#pragma unroll
    for (int n = 0; n < kItems; ++n) bins[first_place + n] = starts[n];
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kItems; ++n) order[bins[bin[n]] + arrival[n]] = items[n];
    __syncthreads();
  }

#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const uint32_t place = n * kSplitThreads + threadIdx.x;
    auto box = Box<T, D>::empty();
    if (place < count) {
      const uint32_t source = curve_order[order[place]], id = cloud.id(source);
      const auto point = Point<T, D>::load(cloud, source, dim);
#pragma unroll
      for (int c = 0; c < D; ++c) {
        if (c < dim) points[int64_t{start + place} * dim + c] = point.at[c];
      }
      ids[start + place] = id;
      box = Box<T, D>::around(point, id, point.finite());
    }
    box = box.over_lanes();
    if (lane() == 0) leaf_boxes[place / kWarp] = box;
  }
  __syncthreads();
  if (leaves && threadIdx.x < kWarp) {
    const auto leaf = leaves[blockIdx.x * kWarp + lane()] = leaf_boxes[lane()];
    const auto run = leaf.over_lanes();
    if (lane() == 0) runs[blockIdx.x] = run;
  }
}

// One warp for each parent.
template <class T, int D>
__global__ void parent_boxes_kernel(const Box<T, D>* children, uint32_t count, Box<T, D>* parents) {
  const int64_t child = global_thread();
  const auto box = (child < count ? children[child] : Box<T, D>::empty()).over_lanes();
  if (lane() == 0) parents[blockIdx.x] = box;
}

}  // namespace pyg_knn
