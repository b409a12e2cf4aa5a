// The best keys of a query for each warp: for long rows, and for queries too few or too far apart
// to share a traversal. The list is spread over the lanes, and candidates wait in shared memory
// until there is a list's worth of them. A row longer than the list is found in several passes,
// each of which takes only the keys after the last pass's worst.
#pragma once

#include "core/network.h"
#include "cuda/goal.cuh"

namespace pyg_knn {

// Lane l holds slots [l * PerLane, (l + 1) * PerLane).
template <class T, int PerLane>
class WarpList {
 public:
  static constexpr int kSlots = kWarp * PerLane;
  static constexpr int kSharedKeys = kSlots + kWarp;

  // Slots past `wanted` are never replaced, so the worst wanted key is always the first.
  __device__ __forceinline__ WarpList(uint32_t wanted, Key<T>* shared) : shared_(shared) {
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      keys_[i] = lane() * PerLane + i < wanted ? no_key<T>() : least_key<T>();
    }
  }

  __device__ __forceinline__ Key<T> worst() const { return from_lane(keys_[0], 0); }
  __device__ __forceinline__ int waiting() const { return waiting_; }

  __device__ __forceinline__ void add(Key<T> key, bool taken) {
    const uint32_t lanes = ballot(taken);
    if (taken) shared_[waiting_ + rank_among(lanes)] = key;
    waiting_ += __popc(lanes);
  }

  __device__ __forceinline__ void merge() {
    const int end = waiting_;
    waiting_ = greater(end - kSlots, 0);
    Key<T> fresh[PerLane];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PerLane; ++i) {
      const int at = waiting_ + i * kWarp + lane();
      fresh[i] = at < end ? shared_[at] : no_key<T>();
    }
    __syncwarp();

    sort_keys<PerLane>(fresh);
#pragma unroll 1
    for (int half = 1; half < kWarp; half *= 2) {
      // Meeting the other half back to front makes two ascending halves into two bitonic ones.
      Key<T> mirrored[PerLane];
#pragma unroll
      for (int i = 0; i < PerLane; ++i) {
        mirrored[i] = from_lane(fresh[PerLane - 1 - i], lane() ^ (2 * half - 1));
      }
#pragma unroll
      for (int i = 0; i < PerLane; ++i) keep(fresh[i], mirrored[i], lane() & half);
      merge_lanes<Direction::kAscending>(fresh, half);
    }
#pragma unroll
    for (int i = 0; i < PerLane; ++i) keep_lesser(keys_[i], fresh[i]);
    merge_lanes<Direction::kDescending>(keys_, kWarp);
  }

  // Calls `write(rank, key)` for the first `count` slots.
  template <class Write>
  __device__ __forceinline__ void drain(uint32_t count, Write write) {
    const auto padded = [](int slot) { return slot + slot / kWarp; };  // spreads the banks
#pragma unroll
    for (int i = 0; i < PerLane; ++i) shared_[padded(lane() * PerLane + i)] = keys_[i];
    __syncwarp();
    for (uint32_t i = lane(); i < count; i += kWarp) {
      write(i, shared_[padded(count - 1 - i)]);
    }
    __syncwarp();
  }

 private:
  static __device__ __forceinline__ void keep(Key<T>& mine, Key<T> theirs, bool the_greater) {
    if ((theirs < mine) != the_greater) mine = theirs;
  }

  // Sorts the bitonic sequence that each aligned group of `lanes` lanes holds.
  template <Direction Way>
  static __device__ __forceinline__ void merge_lanes(Key<T> (&keys)[PerLane], int lanes) {
#pragma unroll 1
    for (int mask = lanes / 2; mask > 0; mask /= 2) {
      const bool the_greater = bool(lane() & mask) == (Way == Direction::kAscending);
#pragma unroll
      for (int i = 0; i < PerLane; ++i) {
        keep(keys[i], from_lane(keys[i], lane() ^ mask), the_greater);
      }
    }
    merge_bitonic<PerLane, Way>(keys);
  }

  Key<T>* const shared_;
  int waiting_ = 0;
  Key<T> keys_[PerLane];
};

// Finds the `length` best keys of the warp's query, and calls `write(rank, key)` for each. The
// first `reserved` ranks are left to least_key.
template <class T, int PerLane, class Space, class Goal, class Write>
__device__ __forceinline__ void collect_warp(Space& space, Span span, const Goal& goal, bool active,
                                             uint32_t length, uint32_t reserved, uint32_t excluded,
                                             Key<T>* memory, Write write) {
  using List = WarpList<T, PerLane>;
  Key<T> found = least_key<T>();  // the last key of the pass before
  for (uint32_t first = 0; first < length; first += List::kSlots) {
    const uint32_t count = lesser<uint32_t>(List::kSlots, length - first);
    List list(count - (first == 0 ? reserved : 0), memory);
    Key<T> worst = list.worst();
    bool more = active && found < no_key<T>();
    if (more) space.template start<false>(span, true);
    while (more) {
      const Span tile =
          space.next([&](auto least) { return goal.wants(least, worst); }, goal.reach(worst));
      more = tile.size() > 0;
      if (more) {
        const auto pair = space.own_pair(tile);
        const Key<T> key = goal.key(pair);
        list.add(key, key < worst && pair.id != excluded && (first == 0 || found < key) &&
                          goal.holds(pair, worst));
      }
      if (list.waiting() >= (more ? List::kSlots : 1)) {
        list.merge();
        worst = list.worst();
      }
    }
    list.drain(count, [&](uint32_t rank, Key<T> key) { write(first + rank, key); });
    found = worst;
  }
}

// Finds and writes a row of a kNN search.
template <class T, int PerLane, class Space>
__device__ __forceinline__ void collect_row(const Search& search, const Output& output, Row row,
                                            Space& space, Span span, bool is_finite,
                                            Key<T>* memory) {
  collect_warp<T, PerLane>(
      space, span, Nearest<T>{}, is_finite, row.length, is_finite && search.self == Self::kFirst,
      search.excluded(row.query), memory,
      [&](uint32_t rank, Key<T> key) { output.write(search, row, rank, key); });
}

}  // namespace pyg_knn
