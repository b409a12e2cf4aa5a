// A space joins a warp's queries, a traversal and the metric. It hands a collector pairs in either
// of two shapes:
//
//   a query for each lane:  `each_step` gives each lane its distances to the same few points;
//   a query for the warp:   `own_pair(next(...))` gives each lane the distance to one point.
//
// A distance is NaN where there is no point, or a non-finite one.
#pragma once

#include "cuda/row_sums.cuh"
#include "cuda/traversal.cuh"

namespace pyg_knn {

// The points of a step.
inline constexpr int kPairStep = 8;

template <class T>
struct Pair {
  T distance;
  uint32_t id;
};

// Up to kMaxTreeDim coordinates, held in registers.
template <class T, int D, class Order = OnlyEuclid>
class Space {
  // The id comes first, so that a key is built in place in the registers that this is loaded to.
  struct alignas(16) Candidate {
    uint32_t id;
    Point<T, D> point;
  };

  static constexpr uint32_t kRing = kWarp + kPairStep;

 public:
  using Scalar = T;
  static constexpr bool kLean = sizeof(Point<T, D>) <= 16;  // it takes few registers
  static constexpr bool kMayBePeriodic = D == 3;
  static constexpr int kDim = D;

  struct Shared {
    Candidate ring[kRing];
    typename Walk<T, D, Order>::Shared walk;
  };

  __device__ __forceinline__ Space(const Search& search, const Tree& tree, uint32_t position,
                                   Shared& shared)
      : search_(search),
        has_tree_(tree.boxes),
        cosine_(D == kMaxTreeDim && search.cosine),
        position_(position),
        query_(Point<T, D>::load(search.y, position, search.dim)),
        shared_(shared),
        scan_({0, 0}),
        walk_(tree, cosine_, Order{search.p}, shared.walk) {}

  __device__ __forceinline__ bool query_is_finite() const { return query_.finite(); }
  __device__ __forceinline__ Vec3 query() const {
    return {{query_.at[0], query_.at[1], query_.at[2]}};
  }
  __device__ __forceinline__ bool in_index_order() const { return !has_tree_; }

  // Starts on the points of `span`, for the lanes that are `active`.
  template <bool QueryPerLane>
  __device__ __forceinline__ void start(Span span, bool active) {
    scan_ = Scan(span);
    walks_ = has_tree_ && span.size() > kLargestScan;
    if (!walks_) return;
    auto box = Box<T, D>::around(query_, 0, active);
    if constexpr (QueryPerLane) box = box.over_lanes();
    const uint32_t home = warp_min(active ? position_ : kNoIndex);
    walk_.start(span, box, search_.same ? home : kNoIndex);
  }

  template <class Wants>
  __device__ __forceinline__ Span next(Wants wants, T reach, bool eager = false) {
    return walks_ ? walk_.next(query_, wants, reach, eager) : scan_.next();
  }

  // Calls `step(pair)` for as long as the warp is `busy()`, where `pair(n)` is the lane's pair with
  // the n-th of kPairStep points. `wants_all` says that each lane wants every point within its
  // reach. A step may clear it, and may lower `reach`.
  template <class Wants, class Busy, class Step>
  __device__ __forceinline__ void each_step(Wants wants, const T& reach, const bool& wants_all,
                                            Busy busy, Step step) {
    // Points wait in a ring until they fill a step.
    uint32_t first = 0, waiting = 0;
    const Candidate* points = shared_.ring;
    const bool compact = wants_all && walks_ && walk_.is_compact(reach);
    for (bool more = true; more && busy();) {
      const Span tile = next(wants, reach, compact && wants_all);
      const Candidate candidate = load(tile);
      more = tile.size() > 0;
      // About half of a leaf's points are out of every query's reach. After the last leaf, NaNs
      // fill the step.
      const bool kept =
          more ? lane() < tile.size() && (!walks_ || walk_.bound_to(candidate.point) <= reach)
               : lane() < -waiting % kPairStep;
      const uint32_t lanes = ballot(kept), place = first + waiting + rank_among(lanes);
      __syncwarp();
      if (kept) shared_.ring[lesser(place, place - kRing)] = candidate;
      __syncwarp();
      waiting += __popc(lanes);
      for (; waiting >= kPairStep; waiting -= kPairStep) {
        step([&](int n) { return pair_with(points[n]); });
        first += kPairStep, points += kPairStep;
        if (first == kRing) first = 0, points -= kRing;
      }
    }
  }

  __device__ __forceinline__ Pair<T> own_pair(Span tile) const { return pair_with(load(tile)); }

 private:
  // Walking an example of this size would visit all of its leaves anyway.
  static constexpr uint32_t kLargestScan = 2 * kWarp;

  __device__ __forceinline__ Candidate load(Span tile) const {
    if (lane() >= tile.size()) return {kNoIndex, {kNaN<T>}};
    const uint32_t position = tile.begin + lane();
    return {search_.x.id(position), Point<T, D>::load(search_.x, position, search_.dim)};
  }

  __device__ __forceinline__ Pair<T> pair_with(Candidate candidate) const {
    const T sum = Order{search_.p}.template with<T>([&](auto metric) {
      T total = 0;
#pragma unroll
      for (int c = 0; c < D; ++c) total = metric.add(total, candidate.point.at[c] - query_.at[c]);
      return total;
    });
    return {cosine_ ? cosine_sum(sum, query_.at[0]) : sum, candidate.id};
  }

  const Search& search_;
  const bool has_tree_, cosine_;
  const uint32_t position_;
  const Point<T, D> query_;
  Shared& shared_;
  bool walks_;
  Scan scan_;
  Walk<T, D, Order> walk_;
};

// Any number of coordinates, always scanned. They pass through shared memory a slab at a time,
// which turns coalesced reads of rows into reads of one coordinate across 32 rows.
template <class T, class Order>
class Space<T, 0, Order> {
  static constexpr int kSlab = 16;
  static constexpr int kPitch = kWarp + 16 / sizeof(T);  // spreads banks, keeps rows aligned
  using Slab = T[kSlab][kPitch];

 public:
  using Scalar = T;
  static constexpr bool kLean = false, kMayBePeriodic = false;
  static constexpr int kDim = 0;

  struct Shared {
    union {
      struct {
        alignas(16) Slab points;
        Slab queries;
      };
      T sums[kWarp][kWarp];
      RowSums<T> rows;
    };
    uint32_t ids[kWarp];
  };

  __device__ __forceinline__ Space(const Search& search, const Tree&, uint32_t position,
                                   Shared& shared)
      : search_(search),
        query_(search.y.row<T>(position, search.dim)),
        queries_{from_lane(position, 0), from_lane(position, kWarp - 1) + 1},
        shared_(shared),
        scan_({0, 0}) {}

  __device__ __forceinline__ bool query_is_finite() const {
    return !any_non_finite(query_, search_.dim, {0, 1});
  }
  __device__ __forceinline__ bool in_index_order() const { return true; }

  template <bool QueryPerLane>
  __device__ __forceinline__ void start(Span span, bool) {
    scan_ = Scan(span);
  }

  template <class Wants>
  __device__ __forceinline__ Span next(Wants, T) {
    return scan_.next();
  }

  template <class Wants, class Busy, class Step>
  __device__ __forceinline__ void each_step(Wants, T, bool, Busy busy, Step step) {
    for (Span tile; busy() && (tile = scan_.next()).size() > 0;) {
      share(tile);
      for (int j = 0; j < tile.size(); j += kPairStep) {
        step([&](int n) { return Pair<T>{shared_.sums[j + n][lane()], shared_.ids[j + n]}; });
      }
    }
  }

  __device__ __forceinline__ Pair<T> own_pair(Span tile) {
    const T sum =
        shared_.rows.find(search_, query_, tile.begin + lane(), tile.size(), Order{search_.p});
    return {sum, own_id(tile)};
  }

 private:
  __device__ __forceinline__ void share(Span tile) {
    T sums[kWarp] = {};
    for (int first = 0; first < search_.dim; first += kSlab) {
      __syncwarp();
      stage(search_.x, tile, first, shared_.points);
      stage(search_.y, queries_, first, shared_.queries);
      __syncwarp();
      const int count = lesser(kSlab, search_.dim - first);
      Order{search_.p}.template with<T>([&](auto metric) {
#pragma unroll(std::is_same_v<Order, OnlyEuclid> ? 2 : 1)
        for (int c = 0; c < count; ++c) {
          const T coordinate = shared_.queries[c][lane()];
#pragma unroll
          for (int j = 0; j < kWarp; ++j) {
            sums[j] = metric.add(sums[j], shared_.points[c][j] - coordinate);
          }
        }
      });
    }
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kWarp; ++j) shared_.sums[j][lane()] = finish(sums[j]);
    shared_.ids[lane()] = own_id(tile);
    __syncwarp();
  }

  __device__ __forceinline__ void stage(const Cloud& cloud, Span rows, int first, Slab& slab) {
    constexpr int kRowsAtOnce = kWarp / kSlab;
    const int c = lane() % kSlab, row = lane() / kSlab;
    const T* source = cloud.row<T>(rows.begin + row, search_.dim) + first + c;
    const int count = first + c < search_.dim ? int(rows.size()) - row : 0;
    // All loads are under way before the first is needed.
    T values[kSlab];
#pragma unroll
    for (int n = 0; n < kSlab; ++n) {
      values[n] = kNaN<T>;
      if (n * kRowsAtOnce < count) values[n] = __ldg(source);
      source += int64_t{search_.dim} * kRowsAtOnce;
    }
#pragma unroll
    for (int n = 0; n < kSlab; ++n) slab[c][n * kRowsAtOnce + row] = poison_infinity(values[n]);
  }

  __device__ __forceinline__ T finish(T sum) const {
    return search_.cosine ? cosine_sum(sum, query_[0]) : sum;
  }

  __device__ __forceinline__ uint32_t own_id(Span tile) const {
    return lane() < tile.size() ? search_.x.id(tile.begin + lane()) : kNoIndex;
  }

  const Search& search_;
  const T* query_;
  const Span queries_;
  Shared& shared_;
  Scan scan_;
};

}  // namespace pyg_knn
