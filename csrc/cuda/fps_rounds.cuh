// Farthest point sampling of examples too large for a block. Nothing in it is serial.
//
// A point's ball has its sum as the squared radius. If no better point is inside, no earlier pick
// can lower that sum, so the point is sure to be picked with the key that it has now. All such
// points are taken at once, and each lowers sums only inside its ball, where every point comes
// after it. The serial algorithm's keys ascend, so sorting these picks gives its order.
//
// A round is three kernels:
//
//   update:    applies the last round's picks, leaf by leaf, where they can matter;
//   nominate:  each of several warps takes the 32 best points of its share of an example;
//   elect:     a warp for each nominee looks for a better one in its ball.
//
// The best of the shares' last nominees is the round's limit: every point up to it is a nominee.
// Once the quota is met the limit stays, and the first round that elects none is the last.
#pragma once

#include "cuda/fps_picks.cuh"
#include "cuda/start.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {

inline constexpr int kLeastShares = 8, kMostShares = 128;
inline constexpr int kRoundThreads = 128;

// A large example. Its picks go to a log, which takes the start of its span.
template <class T>
struct Seat {
  Span span;
  uint32_t start;  // drawn, and left out of all below; or kNoIndex
  uint32_t quota;
  int64_t* picks;
  uint32_t logged;
  // Both are the log's length before the last election. No kernel reads the one that it writes.
  uint32_t applied, before;
  Key<T> limit;
};

template <class T, int D>
struct Nominee {
  Key<T> key;
  Site<T, D> site;
};

// What a round's picks lie between. Both only ever get worse.
template <class T>
struct Range {
  Key<T> best, limit;
};

template <class T, int D>
struct Rounds {
  Sites given, ordered;  // the latter as the tree has them, if there is one
  const void* leaves;    // their boxes, or null
  uint32_t* places;      // of each given point in the tree
  Key<T>* keys;          // in the order of the tree
  Key<T>* leaf_keys;     // the least of each leaf, or least_key once it has lost a point
  Key<T>* log;
  Range<T>* ranges;         // of the round that wrote each 32nd position of the log
  Nominee<T, D>* nominees;  // [seats, kWarp, shares], the best of each share first
  Nominee<T, D>* elected;   // as large, for the last round's picks
  Seat<T>* seats;
  // A large example is longer than a window, so it covers the start of one.
  uint32_t* owners;  // the seat of the example that does, or kNoIndex
  uint32_t window, window_count;
  uint32_t seat_count;  // one for each example or for each window, whichever are fewer
  uint32_t shares;      // a power of two

  PYG_KNN_INLINE uint32_t nominees_of_seat() const { return shares * kWarp; }

  // Calls `body(index, seat)` for the large examples that have points in a leaf.
  template <class Body>
  __device__ __forceinline__ void for_each_seat(uint32_t leaf, Body body) const {
    const uint32_t first = leaf * kWarp / window;
    const uint32_t own = owners[first], next = owners[lesser(first + 1, window_count - 1)];
    for (uint32_t index = own;; index = next) {
      if (index != kNoIndex) {
        const Seat<T> seat = seats[index];
        if (seat.span.begin / kWarp <= leaf && leaf * kWarp < seat.span.end) body(index, seat);
      }
      if (index == next) return;
    }
  }
};

template <class T, int D>
__global__ void open_seats_kernel(Sampling sampling, Picks picks, Rounds<T, D> rounds) {
  const int64_t index = global_thread();
  if (index >= rounds.window_count) return;
  const bool by_example = rounds.seat_count < rounds.window_count;
  const auto seat_of = [&](int64_t example, Span span) -> uint32_t {
    if (span.size() <= rounds.window) return kNoIndex;
    return by_example ? example : ceil_div(span.begin, rounds.window);
  };
  const int64_t owner = sampling.cloud.example_at(index * rounds.window);
  rounds.owners[index] = seat_of(owner, sampling.cloud.span_of(owner));
  if (index >= rounds.seat_count) return;

  const int64_t example = by_example ? index : owner;
  const Span span = sampling.cloud.span_of(example);
  Seat<T> seat{span, kNoIndex, 0, picks.of(example), 0, 0, kNoIndex, no_key<T>()};
  if (seat_of(example, span) == index) seat.quota = sampling.quota(example, span.size());
  if (seat.quota > 0) seat.start = sampling.start<T>(example, span);
  if (seat.start != kNoIndex) *seat.picks++ = seat.start, --seat.quota;
  rounds.seats[index] = seat;
}

// A warp for each leaf.
template <class T, int D>
__global__ void __launch_bounds__(kRoundThreads, D == 3 && sizeof(T) == 4 ? 8 : 4)
    update_kernel(const __grid_constant__ Rounds<T, D> rounds, bool first_round) {
  take_turn();
  const int64_t place = global_thread();
  const uint32_t leaf = place / kWarp, size = rounds.given.cloud.size;
  if (place - lane() >= size) return;
  const uint32_t position = lesser<int64_t>(place, size - 1);
  const auto site = Site<T, D>::load(rounds.ordered, position);
  Claim<T> claim = Claim<T>::of(no_key<T>());
  if (place < size && first_round) {
    const uint32_t id = rounds.ordered.cloud.id(position);
    claim = Claim<T>::before_any_pick(rounds.ordered, site, id);
    rounds.places[id] = position;
  } else if (place < size) {
    claim = Claim<T>::of(rounds.keys[position]);
  }

  bool changed = first_round || !(least_key<T>() < rounds.leaf_keys[leaf]);
  rounds.for_each_seat(leaf, [&](uint32_t index, const Seat<T>& seat) {
    const bool active = seat.span.holds(place);
    if (first_round && active && seat.start != kNoIndex) {
      claim.yield_to(seat.start,
                     site.sum_with(rounds.ordered, Site<T, D>::load(rounds.given, seat.start)));
    }
    const T reach = warp_max_distance(active ? claim.sum : T(0));
    const auto* picks = rounds.elected + size_t{index} * rounds.nominees_of_seat();
    const uint32_t count = reach > 0 ? seat.logged - seat.applied : 0;
    const auto pick_at = [&](uint32_t i) { return picks[lesser(i, count - 1)]; };
    const auto yield_to = [&](Key<T> pick, T sum) {
      if (active && sum < Claim<T>::of(pick).sum) claim.sum = lesser(claim.sum, sum);
      changed = true;
    };
    if constexpr (D == 0) {
      constexpr int kAtOnce = 8;
      for (uint32_t first = 0; first < count; first += kAtOnce) {
        T sums[kAtOnce];
        Site<T, D>::sum_pairs(
            rounds.given, [&](int) { return site; }, [&](int n) { return pick_at(first + n).site; },
            sums);
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) yield_to(pick_at(first + n).key, sums[n]);
      }
    } else {
      constexpr int kAtOnce = 4;  // loads that overlap
      const auto& box = static_cast<const Box<T, D>*>(rounds.leaves)[leaf];
      for (uint32_t first = 0; first < count; first += kAtOnce * kWarp) {
        uint32_t matter[kAtOnce];
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const uint32_t own = first + n * kWarp + lane();
          const auto pick = pick_at(own);
          const T radius = lesser(reach, Claim<T>::of(pick.key).sum);
          matter[n] = ballot(own < count && box.bound(pick.site.point) < radius);
        }
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          for_each_lane(matter[n], [&](int source) {
            const auto pick = picks[first + n * kWarp + source];
            yield_to(pick.key, site.sum_with(rounds.ordered, pick.site));
          });
        }
      }
    }
  });
  if (!changed) return;
  const Key<T> best = warp_min(claim.key());
  if (place < size) rounds.keys[position] = claim.key();
  if (lane() == 0) rounds.leaf_keys[leaf] = best;
}

// A warp for each share of each seat. The best points lie together, so a share takes only a part of
// each of its leaves, or one leaf would set a limit that few others reach.
template <class T, int D>
__global__ void __launch_bounds__(kRoundThreads)
    nominate_kernel(const __grid_constant__ Rounds<T, D> rounds) {
  take_turn();
  constexpr int kParts = 4, kPart = kWarp / kParts;
  using List = WarpList<T, 1>;
  __shared__ Key<T> list_memory[kRoundThreads / kWarp][List::kSharedKeys];
  const uint32_t shares = rounds.shares, warp = global_thread() / kWarp, share = warp % shares;
  Seat<T>& seat = rounds.seats[warp / shares];
  const Span span = seat.span;
  if (seat.quota == 0 || seat.logged == seat.before) return;
  if (share == 0 && lane() == 0) seat.applied = seat.logged;

  List list(kWarp, list_memory[threadIdx.x / kWarp]);
  Key<T> worst = no_key<T>();
  const uint32_t last_leaf = (span.end - 1) / kWarp;
  const uint32_t step = shares / kParts, offset = share % kParts * kPart + lane() % kPart;
  const auto leaf_key = [&](uint32_t first) {
    const uint32_t leaf = first + lane() * step;
    return leaf <= last_leaf ? rounds.leaf_keys[leaf] : no_key<T>();
  };
  uint32_t first = span.begin / kWarp + share / kParts;
  for (Key<T> coming = leaf_key(first); first <= last_leaf; first += kWarp * step) {
    const uint32_t pending = ballot(coming < worst);
    coming = leaf_key(first + kWarp * step);
    if (!pending) continue;
    Key<T> keys[kPart];
#pragma unroll
    for (int n = 0; n < kPart; ++n) {
      const uint32_t source = n * kParts + lane() / kPart;
      const uint32_t position = (first + source * step) * kWarp + offset;
      keys[n] = pending >> source & 1 && span.holds(position) ? rounds.keys[position] : no_key<T>();
    }
#pragma unroll
    for (int n = 0; n < kPart; ++n) {
      list.add(keys[n], keys[n] < worst);
      if (list.waiting() < kWarp) continue;
      list.merge();
      worst = list.worst();
    }
  }
  if (list.waiting() > 0) list.merge();
  list.drain(kWarp, [&](uint32_t rank, Key<T> key) {
    const uint32_t id = key.index() == kNoIndex ? span.begin : key.index() & ~kNonFinite;
    rounds.nominees[size_t{warp - share} * kWarp + rank * shares + share] = {
        key, Site<T, D>::load(rounds.given, id)};
  });
}

// A warp for each nominee. If there is an `unfinished`, it is set where more rounds are needed.
template <class T, int D>
__global__ void __launch_bounds__(kRoundThreads)
    elect_kernel(const __grid_constant__ Rounds<T, D> rounds, int* unfinished) {
  take_turn();
  const uint32_t shares = rounds.shares, count = rounds.nominees_of_seat();
  const uint32_t warp = global_thread() / kWarp, own = warp % count;
  Seat<T>& seat = rounds.seats[warp / count];
  const uint32_t quota = seat.quota, applied = seat.applied;
  if (quota == 0) return;
  const auto* nominees = rounds.nominees + (warp - own);
  const auto best_of_row = [&](int row) {
    Key<T> best = no_key<T>();
    for (uint32_t i = lane(); i < shares; i += kWarp) {
      keep_lesser(best, nominees[row * shares + i].key);
    }
    return warp_min(best);
  };
  const auto nominee = nominees[own];
  // Field by field, as a copy would read padding that nothing has written.
  const Key<T> limit =
      applied < quota ? best_of_row(kWarp - 1) : Key<T>(seat.limit.distance(), seat.limit.index());
  if (own == 0 && lane() == 0) {
    seat.before = applied;
    if (applied < quota) seat.limit = limit;
  }
  if (limit < nominee.key || nominee.key.index() == kNoIndex) return;

  // Whole rows at a time, so that none after them is better unless one of them is.
  const T radius = Claim<T>::of(nominee.key).sum;
  bool has_better = radius > 0;
  for (uint32_t first = 0; first < count && any_lane(has_better); first += kMostShares) {
    bool is_beaten = has_better = false;
#pragma unroll
    for (int i = 0; i < kMostShares; i += kWarp) {
      const auto rival = nominees[first + i + lane()];
      const bool is_better = rival.key < nominee.key;
      has_better |= is_better;
      is_beaten |= is_better && rival.site.sum_with(rounds.given, nominee.site) < radius;
    }
    if (any_lane(is_beaten)) return;
  }

  const uint32_t place = rounds.places[nominee.key.index() & ~kNonFinite];
  const uint32_t turn = from_lane(lane() == 0 ? atomicAdd(&seat.logged, 1) : 0, 0);
  const uint32_t entry = seat.span.begin + turn;
  const Key<T> best = entry % kWarp == 0 ? best_of_row(0) : limit;
  if (lane() > 0) return;
  if (entry % kWarp == 0) rounds.ranges[entry / kWarp] = {best, limit};
  rounds.log[entry] = nominee.key;
  rounds.elected[warp - own + turn - applied] = nominee;
  rounds.keys[place] = no_key<T>();
  rounds.leaf_keys[place / kWarp] = least_key<T>();
  if (unfinished && turn == applied) *unfinished = 1;
}

// Sorts the logs by counting. A pick is out of order only with those of the rounds around its own.
template <class T, int D>
__global__ void __launch_bounds__(kRoundThreads)
    order_kernel(const __grid_constant__ Rounds<T, D> rounds) {
  const int64_t entry = global_thread();
  if (entry - lane() >= rounds.given.cloud.size) return;
  const uint32_t row = entry / kWarp;
  rounds.for_each_seat(row, [&](uint32_t, const Seat<T>& seat) {
    const Span log{seat.span.begin, seat.span.begin + seat.logged};
    const bool active = log.holds(entry);
    if (!any_lane(active)) return;
    const Key<T> key = rounds.log[active ? entry : log.begin];
    uint32_t low = row, high = row + 1;
    while (low * kWarp > log.begin && any_lane(active && !(rounds.ranges[low].limit < key))) --low;
    while (high * kWarp < log.end && any_lane(active && !(key < rounds.ranges[high].best))) ++high;
    const Span near{greater(low * kWarp, log.begin), lesser(high * kWarp, log.end)};
    uint32_t rank = near.begin - log.begin;
#pragma unroll 16
    for (uint32_t i = near.begin; i < near.end; ++i) rank += rounds.log[i] < key;
    if (active && rank < seat.quota) seat.picks[rank] = key.index() & ~kNonFinite;
  });
}

}  // namespace pyg_knn
