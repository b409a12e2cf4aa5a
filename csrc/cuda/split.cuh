// The fine order of the tree, and its boxes. One block takes a run of 1,024 points off the curve
// and halves it five times along the widest axis, as a k-d tree would. That gives tighter leaves
// than the curve does, and makes up for its coarse cells. No point leaves its example's span.
#pragma once

#include <cub/block/block_radix_sort.cuh>

#include "cuda/curve.cuh"

namespace pyg_knn {

inline constexpr int kSplitThreads = 256;

template <class T, int D>
__global__ void __launch_bounds__(kSplitThreads)
    split_runs_kernel(Cloud cloud, int dim, const uint32_t* curve_order, T* points, uint32_t* ids,
                      Box<T, D>* leaves, Box<T, D>* runs) {
  constexpr int kItems = kRun / kSplitThreads, kRunBits = 2 * kFanBits;
  constexpr int kPair = 2 * kWarp;  // the smallest part that is halved
  using Sort = cub::BlockRadixSort<uint32_t, kSplitThreads, kItems, cub::NullType, D <= 4 ? 5 : 4>;
  __shared__ float offsets[D][kRun];
  __shared__ union {
    typename Sort::TempStorage sort;
    Box<float, D> pairs[kRun / kPair];
    struct {
      uint16_t order[kRun];
      Box<T, D> leaves[kWarp];
    } done;
  } shared;

  const uint32_t start = blockIdx.x * kRun, count = lesser<uint32_t>(kRun, cloud.size - start);
  curve_order += start;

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

  // A fence is where a place's example starts in the run. The places past the cloud's end are
  // fenced off in the same way.
  const bool fenced =
      count < kRun || cloud.example_at(start) != cloud.example_at(start + count - 1);
  const uint32_t first_place = threadIdx.x * kItems;
  uint32_t items[kItems], fences[kItems];
  Span span{};
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const uint32_t place = items[n] = first_place + n;
    if (fenced && place < count && !span.holds(start + place)) {
      span = cloud.span_of(cloud.example_at(start + place));
    }
    fences[n] = place < count ? greater(span.begin, start) - start : count;
  }
  __syncthreads();

  for (int part_bits = kRunBits; part_bits > kFanBits; --part_bits) {
    auto box = Box<float, D>::empty();
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      Point<float, D> point;
#pragma unroll
      for (int c = 0; c < D; ++c) point.at[c] = offsets[c][items[n]];
      box.extend(Box<float, D>::around(point, 0, true));  // fmin and fmax pass over NaN
    }
    box = box.template over_lanes<kPair / kItems>();
    if (first_place % kPair == 0) shared.pairs[first_place / kPair] = box;
    __syncthreads();
    const uint32_t part = first_place >> part_bits << part_bits;
    for (int i = 0; i < (1 << part_bits) / kPair; ++i) box.extend(shared.pairs[part / kPair + i]);
    __syncthreads();

    int axis = 0;
    float low = 0, extent = 0;
#pragma unroll
    for (int c = 0; c < D; ++c) {
      if (box.high[c] - box.low[c] > extent) {
        axis = c, low = box.low[c], extent = box.high[c] - box.low[c];
      }
    }

    // From the top: the part or fence, the coordinate in as many steps as the part has points,
    // and the item, which the sort only carries along.
    const int step_bits = fenced ? kRunBits : part_bits;
    const float last_step = (1 << step_bits) - 1, scale = last_step / extent;
#pragma unroll
    for (int n = 0; n < kItems; ++n) {
      const uint32_t step = fminf((offsets[axis][items[n]] - low) * scale, last_step);
      const uint32_t group = fenced ? greater(part, fences[n]) << kRunBits : part;
      items[n] |= (group | step) << kRunBits;
    }
    Sort(shared.sort).Sort(items, kRunBits, (fenced ? 3 : 2) * kRunBits);
#pragma unroll
    for (int n = 0; n < kItems; ++n) items[n] %= kRun;
    __syncthreads();
  }

#pragma unroll
  for (int n = 0; n < kItems; ++n) shared.done.order[first_place + n] = items[n];
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const uint32_t place = n * kSplitThreads + threadIdx.x;
    auto box = Box<T, D>::empty();
    if (place < count) {
      const uint32_t source = curve_order[shared.done.order[place]], id = cloud.id(source);
      const auto point = Point<T, D>::load(cloud, source, dim);
#pragma unroll
      for (int c = 0; c < D; ++c) {
        if (c < dim) points[int64_t{start + place} * dim + c] = point.at[c];
      }
      ids[start + place] = id;
      box = Box<T, D>::around(point, id, point.finite());
    }
    box = box.over_lanes();
    if (lane() == 0) shared.done.leaves[place / kWarp] = box;
  }
  __syncthreads();
  if (leaves && threadIdx.x < kWarp) {
    const auto leaf = leaves[blockIdx.x * kWarp + lane()] = shared.done.leaves[lane()];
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
