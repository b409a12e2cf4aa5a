// A space, as cuda/space.cuh has them, of sums that are already in memory. The several passes of a
// long row then read one value for each point, and not all its coordinates.
#pragma once

#include "cuda/space.cuh"

namespace pyg_knn {

// `id_of(n)` names the point of the n-th sum.
template <class T, class IdOf>
class StoredSums {
 public:
  __device__ __forceinline__ StoredSums(const T* sums, uint32_t count, IdOf id_of)
      : sums_(sums), count_(count), id_of_(id_of) {}

  template <bool QueryPerLane>
  __device__ __forceinline__ void start(Span, bool) {
    end_ = wanted_ = 0;
  }

  // It looks at several tiles at once, and skips those that are out of reach.
  template <class Wants>
  __device__ __forceinline__ Span next(Wants, T reach) {
    for (; !wanted_ && end_ < count_; end_ += kTiles * kWarp) {
      T own[kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n) own[n] = at(end_ + n * kWarp + lane());
#pragma unroll
      for (int n = 0; n < kTiles; ++n) wanted_ |= uint32_t{any_lane(own[n] <= reach)} << n;
    }
    if (!wanted_) return {0, 0};
    const uint32_t first = end_ - (kTiles + 1 - __ffs(wanted_)) * kWarp;
    wanted_ &= wanted_ - 1;
    return {first, lesser(first + kWarp, count_)};
  }

  __device__ __forceinline__ Pair<T> own_pair(Span tile) const {
    const uint32_t n = tile.begin + lane();
    return {at(n), n < count_ ? id_of_(n) : kNoIndex};
  }

 private:
  static constexpr int kTiles = 16;

  __device__ __forceinline__ T at(uint32_t n) const { return n < count_ ? sums_[n] : kNaN<T>; }

  const T* const sums_;
  const uint32_t count_;
  const IdOf id_of_;
  uint32_t end_;     // of the tiles last looked at
  uint32_t wanted_;  // a bit for each of those that is still to come
};

}  // namespace pyg_knn
