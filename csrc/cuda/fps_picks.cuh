// The serial heart of farthest point sampling: one block holds some points in registers, and makes
// pick after pick among them with one barrier each.
#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

// A point's tag is its position, with this bit if it is not finite, or kNoIndex once it is picked.
// Those two have a sum of zero.
inline constexpr uint32_t kNonFinite = 1u << 31;

// Reverses the order of sums, and undoes itself. The least Key(reversed(sum), tag) is picked next,
// and a picked point has no_key.
template <class T>
__device__ __forceinline__ T reversed(T sum) {
  return bit_cast<T>(bit_cast<Bits<T>>(kInfinity<T>) - bit_cast<Bits<T>>(sum));
}

// The cloud, as sampling reads it. Wide points are stored a coordinate at a time, so that
// neighbouring threads read neighbouring values.
struct Sites {
  Cloud cloud;
  int dim;
};

template <class T, int D>
struct Site {
  Point<T, D> point;

  static __device__ __forceinline__ Site load(const Sites& sites, uint32_t position) {
    return {Point<T, D>::load(sites.cloud, position, sites.dim)};
  }

  // NaN if either is not finite.
  __device__ __forceinline__ T sum_with(const Sites&, const Site& other) const {
    T sum = 0;
#pragma unroll
    for (int c = 0; c < D; ++c) sum = add_term(sum, point.at[c] - other.point.at[c]);
    return sum;
  }
};

template <class T>
struct Site<T, 0> {
  const T* first;

  static __device__ __forceinline__ Site load(const Sites& sites, uint32_t position) {
    return {static_cast<const T*>(sites.cloud.points) + position};
  }

  __device__ __forceinline__ T sum_with(const Sites& sites, const Site& other) const {
    T sum = 0;
#pragma unroll 8
    for (int64_t c = 0; c < sites.dim; ++c) {
      sum = add_term(
          sum, __ldg(first + c * sites.cloud.size) - __ldg(other.first + c * sites.cloud.size));
    }
    return sum;
  }
};

// A point's standing.
template <class T>
struct Claim {
  T sum;
  uint32_t tag;

  template <int D>
  static __device__ __forceinline__ Claim before_any_pick(const Sites& sites,
                                                          const Site<T, D>& site,
                                                          uint32_t position) {
    return site.sum_with(sites, site) == 0 ? Claim{kInfinity<T>, position}
                                           : Claim{0, position | kNonFinite};
  }

  static __device__ __forceinline__ Claim of(Key<T> key) {
    return {reversed(key.distance()), key.index()};
  }
  __device__ __forceinline__ Key<T> key() const { return {reversed(sum), tag}; }

  __device__ __forceinline__ void yield_to(uint32_t pick_tag, T sum_with_pick) {
    sum = fmin(sum, sum_with_pick);
    if (tag == pick_tag) tag = kNoIndex;
  }
};

inline constexpr int kHeld = 4;  // points for each thread

template <class T, int D>
inline constexpr int kMostPickThreads = sizeof(Site<T, D>) <= 24 ? 1024 : 256;

template <class T, int D>
struct Contenders {
  Site<T, D> sites[kHeld];
  Claim<T> claims[kHeld];

  // Makes up to `wanted` picks, from `start` unless that is kNoIndex, for as long as the winner's
  // key is not past `limit`. Returns how many.
  __device__ __forceinline__ uint32_t pick(const Sites& cloud, uint32_t start, Key<T> limit,
                                           uint32_t wanted, int64_t* picks) {
    // Two of each, so that the next pick's entries need not wait for all to have read these.
    __shared__ Key<T> best_keys[2][kWarp];
    __shared__ Site<T, D> best_sites[2][kWarp];
    const int warp = threadIdx.x / kWarp;
    const bool has_warp = lane() < blockDim.x / kWarp;
    uint32_t done = 0;
    const auto apply = [&](uint32_t tag, const Site<T, D> site) {
      if (threadIdx.x == 0) picks[done] = tag & ~kNonFinite;
      ++done;
#pragma unroll
      for (int n = 0; n < kHeld; ++n) claims[n].yield_to(tag, sites[n].sum_with(cloud, site));
    };
    if (start != kNoIndex) apply(start, Site<T, D>::load(cloud, start));
    while (done < wanted) {
      const int side = done % 2;
      Key<T> keys[kHeld];
#pragma unroll
      for (int n = 0; n < kHeld; ++n) keys[n] = claims[n].key();
      Site<T, D> site = sites[0];
      Key<T> own = keys[0];
#pragma unroll
      for (int n = 1; n < kHeld; ++n) {
        if (keys[n] < own) own = keys[n], site = sites[n];
      }
      const Key<T> best = warp_min(own);
      if (best.index() == kNoIndex ? lane() == 0 : own.index() == best.index()) {
        best_keys[side][warp] = own;
        best_sites[side][warp] = site;
      }
      __syncthreads();
      const Key<T> theirs = has_warp ? best_keys[side][lane()] : no_key<T>();
      const Key<T> winner = warp_min(theirs);
      if (limit < winner) break;
      apply(
          winner.index(),
          best_sites[side][warp_min(theirs.index() == winner.index() ? uint32_t(lane()) : kWarp)]);
    }
    return done;
  }
};

// A block for each example of up to `most` points, which it holds whole.
template <class T, int D>
__global__ void __launch_bounds__(kMostPickThreads<T, D>)
    pick_whole_kernel(const __grid_constant__ Sampling sampling,
                      const __grid_constant__ Sites sites, const __grid_constant__ Picks picks,
                      uint32_t most) {
  const int64_t example = blockIdx.x;
  const Span span = sampling.cloud.span_of(example);
  const uint32_t quota = sampling.quota(example, span.size());
  if (quota == 0 || span.size() > most) return;
  Contenders<T, D> contenders;
#pragma unroll
  for (int n = 0; n < kHeld; ++n) {
    const uint32_t place = span.begin + n * blockDim.x + threadIdx.x;
    const auto site = contenders.sites[n] = Site<T, D>::load(sites, lesser(place, span.end - 1));
    contenders.claims[n] = place < span.end ? Claim<T>::before_any_pick(sites, site, place)
                                            : Claim<T>::of(no_key<T>());
  }
  contenders.pick(sites, sampling.start<T>(example, span), no_key<T>(), quota, picks.of(example));
}

}  // namespace pyg_knn
