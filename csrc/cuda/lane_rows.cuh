// The lowest indices of a query for each lane.
//
// A lane appends what it finds to its own column of shared memory, and all lanes sort at once at
// the end. Only a row that overruns its cap makes them sort earlier, to cut it back. Lists in
// registers would need unrolled networks, which overflow the instruction cache at these lengths.
#pragma once

#include "core/sort.h"
#include "cuda/space.cuh"

namespace pyg_knn {

class LaneRows {
 public:
  // From one of a lane's keys to its next. The odd one out spreads a row over the banks.
  static constexpr int kPitch = kWarp + 1;
  static constexpr int kSlotBytes = kPitch * sizeof(Key<ByIndex>);

  // For rows of up to `widest`, that may run `spare` past it before they are cut back. Without a
  // spare, a lane must meet no more than its row and the excluded point.
  static PYG_KNN_INLINE constexpr int slots_for(uint32_t widest, uint32_t spare) {
    return round_up(widest + (spare ? spare + kPairStep : 1), kBlock);
  }

  // The block has slots_for(widest, spare) of dynamic shared memory.
  __device__ __forceinline__ LaneRows(uint32_t widest, uint32_t spare, uint32_t wanted,
                                      uint32_t excluded, bool in_order)
      : wanted_(wanted),
        excluded_(excluded),
        in_order_(in_order),
        top_(column(lane())),
        full_(top_.above(spare ? slots_for(widest, spare) - kPairStep + 1 : kNever)) {}

  __device__ __forceinline__ Key<ByIndex> worst() const { return worst_; }
  __device__ __forceinline__ void add(Key<ByIndex> key) { top_.push(key); }
  __device__ __forceinline__ bool is_due() const { return any_lane(top_.reaches(full_)); }

  // Sorts the rows and cuts them to what is wanted.
  __device__ __forceinline__ void merge() {
    Key<ByIndex>* const own = column(lane());
    const uint32_t count = size(), longest = round_up(warp_max(count), kBlock);
    uint32_t kept = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < longest; first += kBlock) {
      Key<ByIndex> keys[kBlock];
#pragma unroll
      for (int i = 0; i < kBlock; ++i) {
        keys[i] = own[(first + i) * kPitch];
        own[(first + i) * kPitch] = no_key<ByIndex>();
      }
#pragma unroll
      for (int i = 0; i < kBlock; ++i) {
        if (first + i < count && keys[i].index() != excluded_) own[kept++ * kPitch] = keys[i];
      }
    }
    if (!in_order_) sort_blocks<kPitch>(own, longest);
    if (kept >= wanted_ && wanted_ > 0) worst_ = own[(wanted_ - 1) * kPitch];
    top_ = Top(own + lesser(kept, wanted_) * kPitch);
  }

  __device__ __forceinline__ uint32_t size() const { return top_.count_from(column(0)); }

  // Any lane may read a row after the last merge and a __syncwarp.
  static __device__ __forceinline__ Key<ByIndex>* column(int owner) {
    extern __shared__ Key<ByIndex> row_memory[];
    return row_memory + owner;
  }

 private:
  using Top = SharedStack<ByIndex, kSlotBytes>;

  static constexpr int kNever = 1 << 16;

  const uint32_t wanted_, excluded_;
  const bool in_order_;
  Key<ByIndex> worst_ = no_key<ByIndex>();
  Top top_;
  const Top full_;  // a row this long has no room for another step
};

}  // namespace pyg_knn
