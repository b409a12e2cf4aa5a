// A stretch of a row as ranks in a warp's registers, of which few will be wanted.
#pragma once

#include "core/selection.h"
#include "cuda/warp.cuh"

namespace pyg_knn {

template <class Raw>
class RankTile {
  using U = Rank<Raw>;

 public:
  static constexpr int kEach = 128 / sizeof(U), kSize = kEach * kWarp;

  __device__ __forceinline__ RankTile(const SelectedRow<Raw>& row, Ranking<Raw> ranking,
                                      uint32_t first)
      : values_(row.values), ranking_(ranking), first_(first) {
    const Raw* own = row.values + first + lane();
    const int count = (lesser<uint32_t>(row.size - first, kSize) + kWarp - 1 - lane()) / kWarp;
    hits_ = (uint64_t{1} << count) - 1;
    if (row.size - first >= kSize) {
#pragma unroll
      for (int n = 0; n < kEach; ++n) ranks_[n] = own[n * kWarp];
#pragma unroll
      for (U& rank : ranks_) rank = ranking(std::make_signed_t<U>(rank));
    } else {
#pragma unroll
      for (int n = 0; n < kEach; ++n) ranks_[n] = n < count ? own[n * kWarp] : 0;
#pragma unroll
      for (int n = 0; n < kEach; ++n) {
        ranks_[n] = n < count ? ranking(std::make_signed_t<U>(ranks_[n])) : kLargest<U>;
      }
    }
  }

  __device__ __forceinline__ uint32_t kept() const { return warp_sum(__popc(hits_)); }

  // Keeps the keys up to `last`, and if that is in this tile, its ties too.
  __device__ __forceinline__ void keep_up_to(Key<U> last) {
    const bool ties_lose = last.index() < first_;
    if (ties_lose && last.distance() == 0) hits_ = 0;
    keep_ranks_up_to(last.distance() - ties_lose);
  }

  // Keeps at least the `wanted` best, with `Groups` groups to a lane.
  template <int Groups>
  __device__ __forceinline__ void thin_out(uint32_t wanted) {
    if (kept() <= greater<uint32_t>(2 * wanted, kWarp)) return;
    U least[Groups];
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      least[n % Groups] = n < Groups ? ranks_[n] : lesser(least[n % Groups], ranks_[n]);
    }
    keep_ranks_up_to(warp_kth(least, wanted));
  }

  // Calls `take(key)` in all lanes until none has any left. Those without pass no_key.
  template <class Take>
  __device__ __forceinline__ void each_kept(Take take) {
    // Reading a value again costs less than choosing among registers.
    for (; any_lane(hits_); hits_ &= hits_ - 1) {
      take(hits_ ? ranking_.key(values_, first_ + (__ffs(hits_) - 1) * kWarp + lane())
                 : no_key<U>());
    }
  }

 private:
  __device__ __forceinline__ void keep_ranks_up_to(U bound) {
    if (bound == kLargest<U>) return;
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      if (ranks_[n] > bound) hits_ &= ~(1u << n);
    }
  }

  const Raw* const values_;
  const Ranking<Raw> ranking_;
  const uint32_t first_;
  uint32_t hits_;
  U ranks_[kEach];
};

}  // namespace pyg_knn
