// The best keys of a query for each lane, for short rows.
//
// A lane's list is in registers. Candidates that may beat its worst key wait in shared memory until
// some lane has a batch of them; then all lanes sort and merge at once, so none idles through
// another's insertions. The worst key is stale in between, which only lets more candidates wait.
#pragma once

#include "core/network.h"
#include "cuda/space.cuh"

namespace pyg_knn {

template <class T, int Slots>
class LaneLists {
 public:
  static constexpr int kBatch = Slots <= 16 ? 8 : 16;
  static_assert(kPairStep <= kBatch, "one merge must leave less than a batch waiting");

  union Shared {
    Key<T> waiting[kBatch + kPairStep - 1][kWarp];
    Key<T> leaving[kBatch][kWarp + 1];
  };

  // Slots past `wanted` are never replaced, so the worst wanted key is always the first.
  __device__ __forceinline__ LaneLists(uint32_t wanted, uint32_t excluded, Shared& shared)
      : excluded_(excluded), shared_(shared), top_(&shared.waiting[0][lane()]) {
#pragma unroll
    for (int i = 0; i < Slots; ++i) keys_[i] = i < wanted ? no_key<T>() : least_key<T>();
  }

  __device__ __forceinline__ Key<T> worst() const { return keys_[0]; }

  __device__ __forceinline__ void add(Key<T> key) { top_.push(key); }
  __device__ __forceinline__ bool is_due() const { return any_waiting(kBatch); }

  __device__ __forceinline__ bool any_waiting(int count) const {
    return any_lane(top_.reaches(Top(shared_.waiting[count])));
  }

  __device__ __forceinline__ void merge() {
    const int waiting = top_.count_from(shared_.waiting[0]), count = lesser(waiting, kBatch);
    top_.pop(count);
    Key<T> fresh[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Key<T> key = shared_.waiting[waiting - count + i][lane()];
      fresh[i] = i < count && key.index() != excluded_ ? key : no_key<T>();
    }
    sort_keys<kBatch>(fresh);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) keep_lesser(keys_[i], fresh[i]);
    merge_bitonic<Slots, Direction::kDescending>(keys_);
  }

  // Calls `write(owner, slot, key)` for the first `slots` slots of every lane, and for a few more.
  // It transposes through shared memory, so that neighbouring lanes get neighbouring slots.
  template <class Write>
  __device__ __forceinline__ void drain(uint32_t slots, Write write) {
#pragma unroll
    for (int first = 0; first < Slots; first += kBatch) {
      if (first >= slots) break;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < lesser(kBatch, Slots - first); ++i) {
        shared_.leaving[i][lane()] = keys_[first + i];
      }
      __syncwarp();
      const int i = kBatch - 1 - lane() % kBatch;
#pragma unroll 2
      for (int owner = lane() / kBatch; owner < kWarp; owner += kWarp / kBatch) {
        write(owner, first + i, shared_.leaving[i][owner]);
      }
    }
  }

 private:
  using Top = SharedStack<T, kWarp * sizeof(Key<T>)>;

  const uint32_t excluded_;
  Shared& shared_;
  Top top_;
  Key<T> keys_[Slots];
};

// Takes the points of a started space into the lists of the `active` lanes.
template <class Space, class Lists, class Goal>
__device__ __forceinline__ void collect_lanes(Space& space, Lists& lists, Goal goal, bool active) {
  auto reach = warp_max_distance(goal.reach());
  const auto wants = [&](auto least) { return active && goal.wants(least, lists.worst()); };
  const auto busy = [&] {
    return !Goal::kByIndex || !space.in_index_order() ||
           any_lane(active && lists.worst().index() == kNoIndex);
  };
  bool wants_all = Goal::kByIndex;
  space.each_step(wants, reach, wants_all, busy, [&](auto pair) {
    goal.sift(pair, [&](auto key) { lists.add(key); });
    if (!lists.is_due()) return;
    lists.merge();
    wants_all = false;
    if (active) goal.tighten(lists.worst());
    if constexpr (!Goal::kByIndex) reach = warp_max_distance(goal.reach());
  });
}

}  // namespace pyg_knn
