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

// The points of each thread. Few warps with many each have less to tell each other.
template <class T, int D>
inline constexpr int kHeld = D > 0 && sizeof(Site<T, D>) <= 24 ? 8 : 4;

template <class T, int D>
inline constexpr int kMostPickThreads = (sizeof(Site<T, D>) <= 24 ? 4096 : 1024) / kHeld<T, D>;

// Combines Count values in a tree, whose depth is what a lone warp waits for.
template <int Count, int First = 0, class Value, class Combine>
__device__ __forceinline__ auto fold(Value value, Combine combine) {
  if constexpr (Count == 1) {
    return value(First);
  } else {
    return combine(fold<Count / 2, First>(value, combine),
                   fold<Count / 2, First + Count / 2>(value, combine));
  }
}

template <class T, int D>
struct Contenders {
  static constexpr int kCount = kHeld<T, D>;

  Site<T, D> sites[kCount];
  Claim<T> claims[kCount];

  // Makes up to `wanted` picks, from `start` unless that is kNoIndex, for as long as the winner's
  // key is not past `limit`. Returns how many.
  __device__ __forceinline__ uint32_t pick(const Sites& cloud, uint32_t start, Key<T> limit,
                                           uint32_t wanted, int64_t* picks) {
    // Up to this many warps, each thread reads all their keys sooner than a warp reduces them.
    constexpr int kFew = 4;
    return blockDim.x <= kFew * kWarp ? run<kFew>(cloud, start, limit, wanted, picks)
                                      : run<kWarp>(cloud, start, limit, wanted, picks);
  }

 private:
  template <int MostWarps>
  __device__ __forceinline__ uint32_t run(const Sites& cloud, uint32_t start, Key<T> limit,
                                          uint32_t wanted, int64_t* picks) {
    // Two sides, so that the next pick's entries need not wait for all to have read these.
    __shared__ alignas(16) Key<T> of_warps[2][MostWarps];
    if (threadIdx.x < MostWarps) of_warps[0][threadIdx.x] = of_warps[1][threadIdx.x] = no_key<T>();
    __syncthreads();
    uint32_t done = 0;
    const auto apply = [&](uint32_t tag, const Site<T, D> site) {
#pragma unroll
      for (int n = 0; n < kCount; ++n) claims[n].yield_to(tag, sites[n].sum_with(cloud, site));
      if (threadIdx.x == 0) picks[done] = tag & ~kNonFinite;
      ++done;
    };
    if (start != kNoIndex) apply(start, Site<T, D>::load(cloud, start));
    while (done < wanted) {
      Key<T>* const keys = of_warps[done % 2];
      const Key<T> best = warp_min(own_best());
      if (lane() == 0) keys[threadIdx.x / kWarp] = best;
      __syncthreads();
      Key<T> winner;
      if constexpr (MostWarps == kWarp) {
        winner = warp_min(keys[lane()]);
      } else {
        winner = fold<MostWarps>([&](int i) { return keys[i]; },
                                 [](Key<T> a, Key<T> b) { return lesser(a, b); });
      }
      if (limit < winner) break;
      // The block has loaded this point before, so it is in the nearest cache.
      apply(winner.index(), Site<T, D>::load(cloud, winner.index() & ~kNonFinite));
    }
    return done;
  }

  // The tag is not needed until the warp has compared the sums.
  __device__ __forceinline__ Key<T> own_best() const {
    const auto bits = [&](int n) { return bit_cast<Bits<T>>(claims[n].sum); };
    const auto most = fold<kCount>(bits, [](auto a, auto b) { return greater(a, b); });
    const auto tag = [&](int n) { return bits(n) == most ? claims[n].tag : kNoIndex; };
    return {reversed(bit_cast<T>(most)),
            fold<kCount>(tag, [](auto a, auto b) { return lesser(a, b); })};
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
  for (int n = 0; n < kHeld<T, D>; ++n) {
    const uint32_t place = span.begin + n * blockDim.x + threadIdx.x;
    const auto site = contenders.sites[n] = Site<T, D>::load(sites, lesser(place, span.end - 1));
    contenders.claims[n] = place < span.end ? Claim<T>::before_any_pick(sites, site, place)
                                            : Claim<T>::of(no_key<T>());
  }
  contenders.pick(sites, sampling.start<T>(example, span), no_key<T>(), quota, picks.of(example));
}

}  // namespace pyg_knn
