// Farthest point sampling of a small example: one block holds it in registers, and makes pick after
// pick with one barrier each.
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

// The cloud, as sampling reads it. Wide points also have a copy that is stored a coordinate at a
// time, so that neighbouring threads read neighbouring values.
struct Sites {
  Cloud cloud;
  int dim;
  const void* columns;
};

template <class T, int D>
struct Site {
  Point<T, D> point;

  static __device__ __forceinline__ Site load(const Sites& sites, uint32_t position) {
    return {Point<T, D>::load(sites.cloud, position, sites.dim)};
  }

  // Not finite if either is not.
  __device__ __forceinline__ T sum_with(const Sites&, const Site& other) const {
    T sum = 0;
#pragma unroll
    for (int c = 0; c < D; ++c) sum = add_term(sum, point.at[c] - other.point.at[c]);
    return sum;
  }

  // sums[n] is that of `own(n)` with `shared(n)`, which all lanes have alike.
  template <int N, class Own, class Shared>
  static __device__ __forceinline__ void sum_pairs(const Sites& sites, Own own, Shared shared,
                                                   T (&sums)[N]) {
#pragma unroll
    for (int n = 0; n < N; ++n) sums[n] = own(n).sum_with(sites, shared(n));
  }
};

template <class T>
struct Site<T, 0> {
  uint32_t position;

  static __device__ __forceinline__ Site load(const Sites&, uint32_t position) {
    return {position};
  }

  __device__ __forceinline__ T sum_with(const Sites& sites, const Site& other) const {
    const T *own = row(sites), *theirs = other.row(sites);
    T sums[1];
    add_up<8>(sites.dim, [&](int, int c) { return own[c] - theirs[c]; }, sums);
    return sums[0];
  }

  template <int N, class Own, class Shared>
  static __device__ __forceinline__ void sum_pairs(const Sites& sites, Own own, Shared shared,
                                                   T (&sums)[N]) {
    const T *columns = static_cast<const T*>(sites.columns), *rows[N];
#pragma unroll
    for (int n = 0; n < N; ++n) rows[n] = shared(n).row(sites);
    const auto difference = [&](int n, int c) {
      return (columns + size_t{sites.cloud.size} * c)[own(n).position] - rows[n][c];
    };
    add_up<4>(sites.dim, difference, sums);
  }

  // Takes `Step` coordinates of all pairs at a time, so that their loads overlap.
  template <int Step, int N, class Difference>
  static __device__ __forceinline__ void add_up(int dim, Difference difference, T (&sums)[N]) {
#pragma unroll
    for (T& sum : sums) sum = 0;
    int c = 0;
#pragma unroll 1
    for (; c + Step <= dim; c += Step) {
      T differences[Step * N];
#pragma unroll
      for (int i = 0; i < Step * N; ++i) differences[i] = difference(i % N, c + i / N);
#pragma unroll
      for (int i = 0; i < Step * N; ++i) sums[i % N] = add_term(sums[i % N], differences[i]);
    }
#pragma unroll 1
    for (; c < dim; ++c) {
#pragma unroll
      for (int n = 0; n < N; ++n) sums[n] = add_term(sums[n], difference(n, c));
    }
  }

  __device__ __forceinline__ const T* row(const Sites& sites) const {
    return sites.cloud.row<T>(position, sites.dim);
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

  // Makes `wanted` picks, from `start` unless that is kNoIndex.
  __device__ __forceinline__ void pick(const Sites& cloud, uint32_t start, uint32_t wanted,
                                       int64_t* picks) {
    // Up to this many warps, each thread reads all their keys sooner than a warp reduces them.
    constexpr int kFew = 4;
    return blockDim.x <= kFew * kWarp ? run<kFew>(cloud, start, wanted, picks)
                                      : run<kWarp>(cloud, start, wanted, picks);
  }

 private:
  template <int MostWarps>
  __device__ __forceinline__ void run(const Sites& cloud, uint32_t start, uint32_t wanted,
                                      int64_t* picks) {
    // Two sides, so that the next pick's entries need not wait for all to have read these.
    __shared__ alignas(16) Key<T> of_warps[2][MostWarps];
    if (threadIdx.x < MostWarps) of_warps[0][threadIdx.x] = of_warps[1][threadIdx.x] = no_key<T>();
    __syncthreads();
    uint32_t done = 0;
    const auto apply = [&](uint32_t tag, const Site<T, D> site) {
      T sums[kCount];
      Site<T, D>::sum_pairs(
          cloud, [&](int n) { return sites[n]; }, [&](int) { return site; }, sums);
#pragma unroll
      for (int n = 0; n < kCount; ++n) claims[n].yield_to(tag, sums[n]);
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
      // The block has loaded this point before, so it is in the nearest cache.
      apply(winner.index(), Site<T, D>::load(cloud, winner.index() & ~kNonFinite));
    }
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
template <class T, int D, int MostThreads>
__global__ void __launch_bounds__(MostThreads, 1)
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
  contenders.pick(sites, sampling.start<T>(example, span), quota, picks.of(example));
}

}  // namespace pyg_knn
