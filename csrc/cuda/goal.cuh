// A goal tells a list what to collect: which boxes and points to take, and by which key.
//
//   wants(least, worst)   whether a box may hold a key that beats the list's worst
//   sift(pair, take)      for a lane's list: calls `take(key)` for the pairs of a step to keep
//   reach()               for a lane's list: the largest sum that it takes
//   tighten(worst)        for a lane's list: tells it of a new worst key
//   holds(pair, worst)    for a warp's list: whether a pair whose key beats the worst is taken
#pragma once

#include "cuda/space.cuh"

namespace pyg_knn {

// The least (distance, index).
template <class T>
struct Nearest {
  static constexpr bool kByIndex = false;

  T limit;  // negative for a lane with no query

  __device__ __forceinline__ Key<T> key(Pair<T> pair) const { return {pair.distance, pair.id}; }
  __device__ __forceinline__ bool wants(Key<T> least, Key<T> worst) const { return least < worst; }
  __device__ __forceinline__ bool holds(Pair<T> pair, Key<T> worst) const {
    return pair.distance <= worst.distance();
  }
  __device__ __forceinline__ T reach() const { return limit; }
  __device__ __forceinline__ T reach(Key<T> worst) const { return worst.distance(); }
  __device__ __forceinline__ void tighten(Key<T> worst) { limit = worst.distance(); }

  template <class Pairs, class Take>
  __device__ __forceinline__ void sift(Pairs pair, Take take) const {
    Pair<T> pairs[kPairStep];
#pragma unroll
    for (int n = 0; n < kPairStep; ++n) pairs[n] = pair(n);
#pragma unroll
    for (int n = 0; n < kPairStep; ++n) {
      if (pairs[n].distance <= limit) take(key(pairs[n]));
    }
  }
};

// The lowest indices within a ball.
template <class Space>
struct Within {
  using T = typename Space::Scalar;
  static constexpr bool kByIndex = true;

  const Search& search;
  const Reach& extent;
  uint32_t position;  // of the query
  Ball<T> ball;
  Bits<T> band_width = 0;    // set by only_if
  uint32_t last = kNoIndex;  // only lower indices are of use

  static __device__ __forceinline__ Within of(const Search& search, const Reach& reach,
                                              const Space& space, uint32_t position,
                                              int64_t example, uint32_t row) {
    const bool asking = row != kNoIndex && space.query_is_finite();
    return {search, reach, position,
            asking ? Ball<T>::template of<Space::kMayBePeriodic>(search, reach, row, example,
                                                                 space.query())
                   : Ball<T>::empty()};
  }

  __device__ __forceinline__ Within only_if(bool active) const {
    const Ball<T> own = active ? ball : Ball<T>::empty();
    return {search, extent, position, {held(own.sure), held(own.outer)}, held(own.band_width())};
  }

  __device__ __forceinline__ Key<ByIndex> key(Pair<T> pair) const { return {pair.id}; }
  __device__ __forceinline__ bool wants(Key<T> least,
                                        Key<ByIndex> worst = no_key<ByIndex>()) const {
    return least.distance() <= ball.outer && least.index() < worst.index();
  }
  __device__ __forceinline__ bool holds(Pair<T> pair, Key<ByIndex> = {}) const {
    return pair.distance < ball.sure || (pair.distance <= ball.outer && settle(pair));
  }
  __device__ __forceinline__ T reach(Key<ByIndex> = {}) const { return ball.outer; }
  __device__ __forceinline__ void tighten(Key<ByIndex> worst) { last = worst.index(); }

  template <class Pairs, class Take>
  __device__ __forceinline__ void sift(Pairs pair, Take take) const {
    const auto take_if_sure = [&](Pair<T> own) {
      if ((own.distance < ball.sure) & (own.id < last)) take(key(own));
    };
    each_pair(pair, take_if_sure, [&](Pair<T> own) { take(key(own)); });
  }

  template <class Pairs>
  __device__ __forceinline__ void count(Pairs pair, uint32_t& count) const {
    const auto count_if_sure = [&](Pair<T> own) {
      // A float that a GPU has computed is never a negative NaN.
      count += sizeof(T) == 4 ? ball.depth(own.distance) >> 31 : own.distance < ball.sure;
    };
    each_pair(pair, count_if_sure, [&](Pair<T>) { ++count; });
  }

 private:
  // Calls `unless_banded` for each pair of a step in turn. If one of them may be in the band, it
  // calls `inside` instead, for those that are inside.
  template <class Pairs, class Quick, class Inside>
  __device__ __forceinline__ void each_pair(Pairs pair, Quick unless_banded, Inside inside) const {
    Pair<T> pairs[kPairStep];
    Bits<T> least_depth = ~Bits<T>{};
#pragma unroll
    for (int n = 0; n < kPairStep; ++n) {
      pairs[n] = pair(n);
      least_depth = lesser(least_depth, ball.depth(pairs[n].distance));
    }
    if (__builtin_expect(least_depth >= band_width, 1)) {
#pragma unroll
      for (int n = 0; n < kPairStep; ++n) unless_banded(pairs[n]);
      return;
    }
#pragma unroll 1
    for (int n = 0; n < kPairStep; ++n) {
      if (holds(pair(n))) inside(pair(n));
    }
  }

  // This is rare, so it looks its query up again to save registers.
  __device__ __forceinline__ bool settle(Pair<T> pair) const {
    return Ball<T>::template settle<Space::kMayBePeriodic>(
        search, extent, Centre::of(extent, search.y.id(position)), search.y.example_at(position),
        {pair.distance, pair.id});
  }
};

}  // namespace pyg_knn
