// The two ways to go through an example's points, 32 at a time: all of them in turn, or a walk down
// the tree that takes near boxes first and skips those that no query of the warp can use.
//
// A traversal knows nothing of collectors. It asks each lane whether it `wants` a box, given a key
// that no point in the box precedes in distance or in index.
#pragma once

#include "cuda/tree.cuh"

namespace pyg_knn {

class Scan {
 public:
  __device__ __forceinline__ explicit Scan(Span span) : rest_(span) {}

  // The next points, or an empty span at the end.
  __device__ __forceinline__ Span next() {
    const Span tile{rest_.begin, lesser(rest_.begin + kWarp, rest_.end)};
    rest_.begin = tile.end;
    return tile;
  }

 private:
  Span rest_;
};

template <class T, int D, class Order>
class Walk {
 public:
  // An unvisited child of a node on the current path. Each lane holds one for each level.
  struct Child {
    float bound;  // to the box around the queries, rounded down; NaN once there is nothing to visit
    uint32_t turn;  // the lowest goes first; its last bits are the lane
  };

  struct Shared {
    Child path[kMaxLevels][kWarp];
  };

  __device__ __forceinline__ Walk(const Tree& tree, bool cosine, Order order, Shared& shared)
      : tree_(tree), cosine_(cosine), order_(order), shared_(shared) {}

  // `home` is a position in `span` that is known to be close to the queries, or kNoIndex.
  __device__ __forceinline__ void start(Span span, const Box<T, D>& queries, uint32_t home) {
    span_ = span;
    queries_ = queries;
    home_ = home;
    for (top_ = 0; node_at(span.end - 1, top_) - node_at(span.begin, top_) >= kWarp;) ++top_;
    open(top_, node_at(span.begin, top_));
  }

  // No lane wants a sum past `reach`. If `eager`, they want about every leaf within it, unasked.
  template <class Wants>
  __device__ __forceinline__ Span next(const Point<T, D>& query, Wants wants, T reach, bool eager) {
    for (;;) {
      const uint32_t turn = warp_min(child_.bound <= reach ? child_.turn : kNoIndex);
      if (turn == kNoIndex) {
        if (level_ == top_) return {0, 0};
        child_ = shared_.path[++level_][lane()];
        first_ = level_ == top_ ? node_at(span_.begin, top_) : first_ / kWarp / kWarp * kWarp;
        continue;
      }
      if (child_.turn == turn) child_.bound = kNaN<float>;
      const uint32_t node = first_ + turn % kWarp;
      if (level_ > 0 || !eager) {
        const Box<T, D> box = box_of(node);
        T bound = box.bound(query, order_);
        if (cosine_) bound = cosine_bound(bound, query.at[0]);
        if (!any_lane(wants(Key<T>(bound, box.lowest_id)))) continue;
      }
      if (level_ == 0) {
        return {greater(node * kWarp, span_.begin), lesser(node * kWarp + kWarp, span_.end)};
      }
      shared_.path[level_][lane()] = child_;
      open(level_ - 1, node * kWarp);
    }
  }

  // Whether the queries lie so close together that a leaf within reach of their box is likely to be
  // within reach of one of them.
  __device__ __forceinline__ bool is_compact(T reach) const {
    constexpr T kSquaredRadii = 16;
    T diagonal = 0;
#pragma unroll
    for (int c = 0; c < D; ++c) diagonal = add_term(diagonal, queries_.high[c] - queries_.low[c]);
    return diagonal < kSquaredRadii * reach;
  }

  // No query's sum with a point or a box is smaller.
  template <class Shape>
  __device__ __forceinline__ T bound_to(const Shape& shape) const {
    const T bound = queries_.bound(shape, order_);
    return cosine_ ? cosine_bound(bound, T(0)) : bound;
  }

 private:
  static __device__ __forceinline__ uint32_t node_at(uint32_t position, int level) {
    return position >> kFanBits >> (kFanBits * level);
  }

  __device__ __forceinline__ Box<T, D> box_of(uint32_t node) const {
    return static_cast<const Box<T, D>*>(tree_.boxes)[tree_.level_start[level_] + node];
  }

  __device__ __forceinline__ void open(int level, uint32_t first) {
    level_ = level;
    first_ = first;
    const uint32_t node = first + lane();
    child_ = {kNaN<float>, kNoIndex};
    if (node < node_at(span_.begin, level) || node > node_at(span_.end - 1, level)) return;
    const Box<T, D> box = box_of(node);
    const T bound = bound_to(box);
    // Many boxes touch the queries' box. The distance between centres tells those apart.
    T apart = 0;
#pragma unroll
    for (int c = 0; c < D; ++c) {
      apart = add_term(apart, (box.low[c] - queries_.low[c]) + (box.high[c] - queries_.high[c]));
    }
    const float lateness = node == node_at(home_, level) ? 0 : fma(apart, T(kCentreWeight), bound);
    child_.bound = sizeof(T) == 4 ? bound : __double2float_rd(bound);
    child_.turn = (bit_cast<uint32_t>(lateness) & 0x7fffffe0) | lane();
  }

  static constexpr float kCentreWeight = 1.0f / 32;

  const Tree& tree_;
  const bool cosine_;
  const Order order_;
  Shared& shared_;
  Span span_;
  Box<T, D> queries_;
  uint32_t home_;
  int top_, level_;
  uint32_t first_;  // the node that lane 0 holds
  Child child_;
};

}  // namespace pyg_knn
