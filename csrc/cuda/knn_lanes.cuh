// kNN with a query for each lane, for small k. The 32 queries of a warp are close together, so they
// share one traversal and each point is loaded once for all of them.
//
// A lane's list is in registers. Candidates within its worst distance wait in shared memory until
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
      : excluded_(excluded), shared_(shared), top_(lane() * sizeof(Key<T>)) {
#pragma unroll
    for (int i = 0; i < Slots; ++i) keys_[i] = i < wanted ? no_key<T>() : least_key<T>();
  }

  __device__ __forceinline__ Key<T> worst() const { return keys_[0]; }

  __device__ __forceinline__ void add(Pair<T> pair) {
    waiting_at(top_) = {pair.distance, pair.id};
    top_ += kPitch;
  }

  __device__ __forceinline__ bool any_waiting(int count) const {
    return any_lane(top_ >= count * kPitch);
  }

  __device__ __forceinline__ void merge() {
    const int count = lesser<int>(top_ / kPitch, kBatch);
    top_ -= count * kPitch;
    Key<T> fresh[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Key<T> key = waiting_at(top_ + i * kPitch);
      fresh[i] = i < count && key.index() != excluded_ ? key : no_key<T>();
    }
    sort_keys<kBatch>(fresh);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) keep_lesser(keys_[i], fresh[i]);
    merge_bitonic<Slots, Direction::kDescending>(keys_);
  }

  // Transposes through shared memory, so that neighbouring lanes write neighbouring slots.
  __device__ __forceinline__ void write(const Search& search, const Output& output, Row row) {
#pragma unroll
    for (int first = 0; first < Slots; first += kBatch) {
      if (first >= search.k) break;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < lesser(kBatch, Slots - first); ++i) {
        shared_.leaving[i][lane()] = keys_[first + i];
      }
      __syncwarp();
      const int i = kBatch - 1 - lane() % kBatch;
      const uint32_t rank = search.k - 1 - (first + i);  // wraps around for the unused slots
#pragma unroll 2
      for (int owner = lane() / kBatch; owner < kWarp; owner += kWarp / kBatch) {
        const Row theirs{from_lane(row.begin, owner), from_lane(row.length, owner),
                         from_lane(row.query, owner)};
        if (rank < theirs.length) output.write(search, theirs, rank, shared_.leaving[i][owner]);
      }
    }
  }

 private:
  static constexpr uint32_t kPitch = kWarp * sizeof(Key<T>);

  __device__ __forceinline__ Key<T>& waiting_at(uint32_t offset) const {
    return *reinterpret_cast<Key<T>*>(reinterpret_cast<char*>(shared_.waiting) + offset);
  }

  const uint32_t excluded_;
  Shared& shared_;
  uint32_t top_;  // in bytes, which makes `add` a store and one addition
  Key<T> keys_[Slots];
};

// The warps that a multiprocessor should hold. For these, trading a few spills for them pays.
constexpr int least_warps(bool lean, int slots) {
#if __CUDA_ARCH__ >= 890  // earlier GPUs may hold only 16 blocks
  if (lean && slots <= 16) return 20;
#endif
  return lean && slots == 48 ? 12 : 1;
}

// A warp whose queries straddle two examples would scan both, and the whole grid would wait for it.
// So a scan has a spare warp for each window of queries. If an example at least that long starts in
// the window, and inside another warp, the spare one takes over its queries from there.
inline constexpr uint32_t kWindow = 256;

inline int64_t lane_warps(const Search& search, const Tree& tree) {
  return ceil_div(search.y.size, kWarp) + (tree.boxes ? 0 : search.y.size / kWindow);
}

// Takes lane_warps() blocks. Needs k <= Slots.
template <class Space, int Slots>
__global__ void __launch_bounds__(kWarp, least_warps(Space::kLean, Slots))
    knn_lanes_kernel(const __grid_constant__ Search search, const __grid_constant__ Tree tree,
                     const __grid_constant__ Output output) {
  using T = typename Space::Scalar;
  using Lists = LaneLists<T, Slots>;
  __shared__ typename Space::Shared space_memory;
  __shared__ typename Lists::Shared list_memory;

  const int64_t window = blockIdx.x - ceil_div(search.y.size, kWarp);
  const bool spare = window >= 0;
  uint32_t place = global_thread();
  if (spare) {
    const uint32_t begin = search.y.span_of(search.y.example_at((window + 1) * kWindow - 1)).begin;
    if (begin / kWindow != window) return;
    place = begin / kWarp * kWarp + lane();
  }
  const uint32_t position = lesser(place, search.y.size - 1);
  const int64_t example = search.y.example_at(position);
  const Span own_span = search.x.span_of(example);
  const Span peers = search.same || tree.boxes ? own_span : search.y.span_of(example);
  const bool taken_over = !tree.boxes && peers.size() >= kWindow && peers.begin > place - lane();
  const bool mine = place == position && taken_over == spare;
  if (!any_lane(mine)) return;

  const uint32_t query = search.y.id(position);
  Space space(search, tree, position, space_memory);
  const bool finite = space.query_is_finite();
  Lists lists(search.k - (finite && search.self == Self::kFirst), search.excluded(query),
              list_memory);

  // The queries may belong to several examples, which take turns.
  for (bool pending = mine && finite && own_span.size() > 0; any_lane(pending);) {
    const Span span{warp_min(pending ? own_span.begin : kNoIndex),
                    warp_min(pending ? own_span.end : kNoIndex)};
    const bool active = pending && own_span.begin == span.begin;
    pending &= !active;

    space.template start<true>(span, active);
    T limit = active ? kInfinity<T> : -1, reach = kInfinity<T>;
    for (;;) {
      const Span tile = space.next(active ? lists.worst() : least_key<T>(), reach);
      if (tile.size() == 0) break;
      const int count = space.share(tile, reach);
      for (int j = 0; j < count; j += kPairStep) {
        Pair<T> pairs[kPairStep];
#pragma unroll
        for (int n = 0; n < kPairStep; ++n) pairs[n] = space.shared_pair(j + n);
#pragma unroll
        for (int n = 0; n < kPairStep; ++n) {
          if (pairs[n].distance <= limit) lists.add(pairs[n]);
        }
        if (lists.any_waiting(Lists::kBatch)) {
          lists.merge();
          if (active) limit = lists.worst().distance();
          reach = warp_max_distance(limit);
        }
      }
    }
  }
  if (lists.any_waiting(1)) lists.merge();
  lists.write(search, output, mine ? output.row(search, query) : Row{});
}

}  // namespace pyg_knn
