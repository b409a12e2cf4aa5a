// Farthest point sampling of examples too large for a block, in rounds of three kernels:
//
//   update:    the whole GPU applies the last round's picks, leaf by leaf, where they can matter;
//   nominate:  each of several warps takes the 32 best points of its share of an example's leaves;
//   pick:      a block runs the serial algorithm among the nominees.
//
// A point that was not nominated ranks after its warp's last nominee, and only ever falls further.
// So the block's picks are the serial algorithm's for as long as they rank no later than all of
// those.
#pragma once

#include "cuda/fps_picks.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {

// Scattered wide points are slow to read, so fewer are nominated.
template <int D>
inline constexpr int kShares = D > 0 ? 32 : 4;

// There is a slot for every `window` positions. A large example is longer than that, so it covers
// the start of some slots, and the first of those is its own.
struct Slot {
  uint32_t owner;  // the slot of the large example that covers this one's start, or kNoIndex
  Span span;
  uint32_t start, quota;
  uint32_t applied, picked;
  int64_t* picks;
};

template <class T>
struct Rounds {
  Sites given, ordered;  // the latter as the tree has them, if there is one
  const void* leaves;    // their boxes, or null
  Key<T>* keys;          // in the order of the tree
  Key<T>* leaf_keys;     // the least of each leaf
  Key<T>* nominees;      // [slots, shares, kWarp], the best first
  Slot* slots;
  uint32_t window, slot_count;
};

template <class T>
__global__ void open_slots_kernel(Sampling sampling, Picks picks, Rounds<T> rounds) {
  const int64_t index = global_thread();
  if (index >= rounds.slot_count) return;
  const int64_t example = sampling.cloud.example_at(index * rounds.window);
  const Span span = sampling.cloud.span_of(example);
  const uint32_t owner =
      span.size() > rounds.window ? ceil_div(span.begin, rounds.window) : kNoIndex;
  const uint32_t quota = owner == index ? sampling.quota(example, span.size()) : 0;
  rounds.slots[index] = {owner,
                         span,
                         quota ? sampling.start<T>(example, span) : kNoIndex,
                         quota,
                         0,
                         0,
                         picks.of(example)};
}

// A warp for each leaf.
template <class T, int D>
__global__ void update_kernel(const __grid_constant__ Rounds<T> rounds, bool first_round) {
  const int64_t place = global_thread();
  const uint32_t leaf = place / kWarp, size = rounds.given.cloud.size;
  if (place - lane() >= size) return;
  const uint32_t position = lesser<int64_t>(place, size - 1);
  const auto site = Site<T, D>::load(rounds.ordered, position);
  Claim<T> claim = Claim<T>::of(no_key<T>());
  if (place < size) {
    claim = first_round
                ? Claim<T>::before_any_pick(rounds.ordered, site, rounds.ordered.cloud.id(position))
                : Claim<T>::of(rounds.keys[position]);
  }

  bool changed = first_round;
  uint32_t previous = kNoIndex;
  // A large example that reaches this leaf covers the start of its slot, or of the next.
  const uint32_t own_slot = position / rounds.window;
  for (uint32_t index = own_slot; index < lesser(own_slot + 2, rounds.slot_count); ++index) {
    const uint32_t owner = rounds.slots[index].owner;
    if (owner == kNoIndex || owner == previous) continue;
    const Slot slot = rounds.slots[previous = owner];
    const bool active = slot.span.holds(place);
    if (slot.picked == slot.quota || !any_lane(active)) continue;
    const T reach = warp_max_distance(active ? claim.sum : T(0));
    for (uint32_t first = slot.applied; first < slot.picked; first += kWarp) {
      const uint32_t pick = slot.picks[lesser(first + lane(), slot.picked - 1)];
      const auto pick_site = Site<T, D>::load(rounds.given, pick);
      const bool finite = pick_site.sum_with(rounds.given, pick_site) == 0;
      bool matters = first + lane() < slot.picked;
      if constexpr (D > 0) {
        // A non-finite pick lowers no sum, but is in no box, and must still be struck off.
        matters &= !finite || static_cast<const Box<T, D>*>(rounds.leaves)[leaf].bound(
                                  pick_site.point) <= reach;
      }
      for_each_lane(ballot(matters), [&](int source) {
        const uint32_t tag = from_lane(finite ? pick : pick | kNonFinite, source);
        const auto theirs = Site<T, D>::load(rounds.given, tag & ~kNonFinite);
        if (active) claim.yield_to(tag, site.sum_with(rounds.ordered, theirs));
        changed = true;
      });
    }
  }
  if (!changed) return;
  const Key<T> best = warp_min(claim.key());
  if (place < size) rounds.keys[position] = claim.key();
  if (lane() == 0) rounds.leaf_keys[leaf] = best;
}

inline constexpr int kSharesPerBlock = 4;

// A warp for each share of each slot. A share is every kShares-th leaf.
template <class T, int D>
__global__ void __launch_bounds__(kSharesPerBlock* kWarp)
    nominate_kernel(const __grid_constant__ Rounds<T> rounds) {
  constexpr int kAtOnce = 8;  // leaves whose loads overlap
  using List = WarpList<T, 1>;
  __shared__ Key<T> list_memory[kSharesPerBlock][List::kSharedKeys];
  const int64_t warp = global_thread() / kWarp;
  const Slot slot = rounds.slots[warp / kShares<D>];
  if (slot.picked == slot.quota) return;

  List list(kWarp, list_memory[threadIdx.x / kWarp]);
  Key<T> worst = no_key<T>();
  const uint32_t last_leaf = (slot.span.end - 1) / kWarp;
  for (uint32_t first = slot.span.begin / kWarp + warp % kShares<D>; first <= last_leaf;
       first += kWarp * kShares<D>) {
    const uint32_t leaf = first + lane() * kShares<D>;
    const Key<T> least = leaf <= last_leaf ? rounds.leaf_keys[leaf] : no_key<T>();
    for (uint32_t pending = ballot(least < worst); pending; pending &= ballot(least < worst)) {
      Key<T> keys[kAtOnce];
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        const uint32_t position = (first + (__ffs(pending) - 1) * kShares<D>)*kWarp + lane();
        keys[n] = pending && slot.span.holds(position) ? rounds.keys[position] : no_key<T>();
        pending &= pending - 1;
      }
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) {
        list.add(keys[n], keys[n] < worst);
        if (list.waiting() < kWarp) continue;
        list.merge();
        worst = list.worst();
      }
    }
  }
  if (list.waiting() > 0) list.merge();
  list.drain(kWarp, [&](uint32_t rank, Key<T> key) { rounds.nominees[warp * kWarp + rank] = key; });
}

template <class T, int D>
inline constexpr int kNomineeThreads = kShares<D> * kWarp / kHeld<T, D>;

// A block for each slot. If there is an `unfinished`, it is set where more rounds are needed.
template <class T, int D>
__global__ void __launch_bounds__(kNomineeThreads<T, D>)
    pick_nominees_kernel(const __grid_constant__ Rounds<T> rounds, int* unfinished) {
  const Slot slot = rounds.slots[blockIdx.x];
  if (slot.picked == slot.quota) return;
  const Key<T>* nominees = rounds.nominees + int64_t{blockIdx.x} * kShares<D> * kWarp;
  Contenders<T, D> contenders;
#pragma unroll
  for (int n = 0; n < kHeld<T, D>; ++n) {
    const Key<T> key = nominees[n * kNomineeThreads<T, D> + threadIdx.x];
    contenders.claims[n] = Claim<T>::of(key);
    contenders.sites[n] = Site<T, D>::load(
        rounds.given, key.index() == kNoIndex ? slot.span.begin : key.index() & ~kNonFinite);
  }
  const Key<T> last =
      warp_min(lane() < kShares<D> ? nominees[lane() * kWarp + kWarp - 1] : no_key<T>());
  __syncthreads();  // every thread has read the slot
  const uint32_t picked =
      slot.picked + contenders.pick(rounds.given, slot.picked == 0 ? slot.start : kNoIndex, last,
                                    slot.quota - slot.picked, slot.picks + slot.picked);
  if (threadIdx.x > 0) return;
  rounds.slots[blockIdx.x].applied = slot.picked;
  rounds.slots[blockIdx.x].picked = picked;
  if (unfinished && picked < slot.quota) *unfinished = 1;
}

}  // namespace pyg_knn
