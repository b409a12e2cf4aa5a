// The tree is implicit. Points are reordered so that near positions are near in space, each example
// within its own span. Every 32 positions are a leaf, and every 32 nodes have a parent. Nodes
// ignore the borders between examples: a walk masks what lies outside its span.
#pragma once

#include "core/search.h"
#include "cuda/launch.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn {

inline constexpr int kFanBits = 5;
inline constexpr int kMaxLevels = 6;  // the top one has at most 32 nodes
inline constexpr int kMaxTreeDim = 8;

// Turns infinity into NaN. A non-finite point's distances then pass no test, while a distance that
// merely overflowed still does.
template <class T>
__device__ __forceinline__ T poison_infinity(T coordinate) {
  return fma(coordinate, T(0), coordinate);
}

// D coordinates, the last of them zero if the cloud has fewer.
template <class T, int D>
struct Point {
  T at[D];

  static __device__ __forceinline__ Point load(const Cloud& cloud, uint32_t position, int dim) {
    const T* row = cloud.row<T>(position, dim);
    Point point;
#pragma unroll
    for (int c = 0; c < D; ++c) point.at[c] = c < dim ? poison_infinity(row[c]) : 0;
    return point;
  }

  __device__ __forceinline__ bool finite() const {
    bool all = true;
#pragma unroll
    for (int c = 0; c < D; ++c) all &= at[c] == at[c];
    return all;
  }
};

// Bounds the finite points below a node. With their lowest index it bounds their keys too, which
// is what prunes among equal distances.
template <class T, int D>
struct alignas(16) Box {
  T low[D], high[D];
  uint32_t lowest_id;

  static __device__ __forceinline__ Box around(const Point<T, D>& point, uint32_t id, bool valid) {
    Box box;
#pragma unroll
    for (int c = 0; c < D; ++c) {
      box.low[c] = valid ? point.at[c] : kInfinity<T>;
      box.high[c] = valid ? point.at[c] : -kInfinity<T>;
    }
    box.lowest_id = valid ? id : kNoIndex;
    return box;
  }

  static __device__ __forceinline__ Box empty() { return around({}, 0, false); }

  __device__ __forceinline__ void extend(const Box& other) {
#pragma unroll
    for (int c = 0; c < D; ++c) {
      low[c] = fmin(low[c], other.low[c]);
      high[c] = fmax(high[c], other.high[c]);
    }
    lowest_id = lesser(lowest_id, other.lowest_id);
  }

  // The union over each aligned group of `Lanes` lanes.
  template <int Lanes = kWarp>
  __device__ __forceinline__ Box over_lanes() const {
    Box box;
#pragma unroll
    for (int c = 0; c < D; ++c) {
      box.low[c] = reduce_lanes<Lanes>(low[c], [](T a, T b) { return fmin(a, b); });
      box.high[c] = reduce_lanes<Lanes>(high[c], [](T a, T b) { return fmax(a, b); });
    }
    box.lowest_id =
        reduce_lanes<Lanes>(lowest_id, [](uint32_t a, uint32_t b) { return lesser(a, b); });
    return box;
  }

  // No pair of points from the two boxes has a smaller sum.
  template <class Order = OnlyEuclid>
  __device__ __forceinline__ T bound(const Box& other, Order order = {}) const {
    return order.template with<T>([&](auto metric) {
      T sum = 0;
#pragma unroll
      for (int c = 0; c < D; ++c) {
        sum = metric.add(sum, gap(low[c], high[c], other.low[c], other.high[c]));
      }
      return metric.bound(sum);
    });
  }

  template <class Order = OnlyEuclid>
  __device__ __forceinline__ T bound(const Point<T, D>& point, Order order = {}) const {
    return bound(around(point, 0, true), order);
  }
};

struct Tree {
  void* boxes;                       // Box<T, D>, level by level from the leaves; null for a scan
  uint32_t level_start[kMaxLevels];  // where each level's boxes begin
};

// Calls `body` with the scalar and the padded dimension that serve a search, or 0 past
// kMaxTreeDim. Only the widest one knows other metrics, to keep them out of the others' inner
// loops.
template <class Body>
auto with_space(bool is_double, int dim, bool is_euclid, Body body) {
  return with_scalar(is_double, [&](auto scalar) {
    if (dim > kMaxTreeDim) return body(scalar, std::integral_constant<int, 0>{});
    if (is_euclid) {
      if (dim <= 3) return body(scalar, std::integral_constant<int, 3>{});
      if constexpr (sizeof(scalar) == 4) {
        if (dim == 4) return body(scalar, std::integral_constant<int, 4>{});
      }
    }
    return body(scalar, std::integral_constant<int, kMaxTreeDim>{});
  });
}

template <class Body>
auto with_space(const Search& search, Body body) {
  return with_space(search.is_double, search.dim, !search.cosine && search.p == 2, body);
}

// Reorders the clouds of `search` into scratch, points it at them, and returns the tree over x.
Tree build_tree(Search& search, void* scratch, Stream stream);
size_t tree_scratch_bytes(const Search& search);

}  // namespace pyg_knn
