// Takes one leaf of queries through a tree together. A node is loaded once and bounded for all of
// them in SIMD; a bit mask carries on those that can still use it. The collector says how far each
// query reaches. If it is kNearFirst, each query meets the children of a node in its own best
// order; otherwise the lower indices come first.
#pragma once

#include "cpu/maths.h"
#include "cpu/tree.h"

namespace pyg_knn {

template <class T, int D, class Collector, class Metric = Euclid>
class Walk {
  using Node = typename Tree<T, D>::Node;
  using V = Vector<T>;
  static constexpr int kVectors = kLeaf / kLanes<T>;
  // A long sum waits for its own terms, unless about eight run side by side.
  static constexpr int kTeam = greater(8 / kVectors, 1), kLeastTeamDim = 8;

 public:
  Walk(const Search& search, const Tree<T, D>& points, const Tree<T, D>& queries, const Node& leaf,
       Collector& collector, Metric metric = {})
      : points_(points),
        home_(search.self == Self::kOrdinary ? nullptr : &leaf),
        queries_(queries.coordinates(leaf)),
        count_(leaf.size),
        cosine_(search.cosine),
        collector_(collector),
        metric_(metric) {}

  // `active` has a bit for each query that is to take part.
  void run(uint32_t active) {
    if (points_.root().size > 0) visit(points_.root(), active);
  }

 private:
  bool cosine() const { return D == 0 && cosine_; }

  PYG_KNN_INLINE V query_lanes(int c, int first) const {
    return load<V>(queries_ + int64_t{c} * count_ + first);
  }

  PYG_KNN_INLINE uint32_t who_can_use(const Node& node, uint32_t active) const {
    V bounds[kVectors];
    sum_up(
        bounds, points_.dim(),
        [&](int c, int first) {
          const V query = query_lanes(c, first);
          return gap(broadcast(node.low()[c]), broadcast(node.high()[c]), query, query);
        },
        metric_);
    uint32_t within = 0, beyond_or_tied = 0;
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const int first = v * kLanes<T>;
      const V bound =
          cosine() ? cosine_bound(bounds[v], query_lanes(0, first)) : metric_.bound(bounds[v]);
      const V worst = load<V>(collector_.worst_distances() + first);
      within |= lanes_at_most(bound, worst) << first;
      beyond_or_tied |= lanes_at_most(worst, bound) << first;
    }
    return collector_.wanting(active & within, beyond_or_tied, node.lowest_id);
  }

  void visit(const Node& node, uint32_t active) {
    active = who_can_use(node, active);
    if (!active) return;
    if constexpr (!Collector::kNearFirst) return descend(node, active);
    if (!node.children) return scan(node, active);
    uint32_t nearer_first = 0;
#pragma GCC unroll 16
    for (int first = 0; first < kLeaf; first += kLanes<T>) {
      nearer_first |= lanes_at_most(query_lanes(node.axis, first), broadcast(node.cut)) << first;
    }
    if (active & nearer_first) visit(node.children[0], active & nearer_first);
    visit(node.children[1], active);
    if (active & ~nearer_first) visit(node.children[0], active & ~nearer_first);
  }

  // Where no query's reach shrinks, both children can be bounded at once.
  void descend(const Node& node, uint32_t active) {
    if (!node.children) return scan(node, active);
    const bool swapped = node.children[1].lowest_id < node.children[0].lowest_id;
    const Node &first = node.children[swapped], &second = node.children[!swapped];
    const uint32_t of_first = who_can_use(first, active), of_second = who_can_use(second, active);
    if (of_first) descend(first, of_first);
    if ((active = collector_.wanting(of_second, 0, second.lowest_id))) descend(second, active);
  }

  void scan(const Node& leaf, uint32_t active) {
    if constexpr (D == 0 && kTeam > 1 && std::is_same_v<Metric, Euclid>) {
      while (points_.dim() >= kLeastTeamDim && __builtin_popcount(active) >= kTeam) {
        active = scan_for<kTeam>(leaf, active);
      }
    }
    while (active) active = scan_for<1>(leaf, active);
    collector_.merge_due();
  }

  // Serves the first `Count` queries, and returns the others.
  template <int Count>
  PYG_KNN_INLINE uint32_t scan_for(const Node& leaf, uint32_t active) {
    const T* coordinates = points_.coordinates(leaf);
    const int64_t size = leaf.size;
    int team[Count];
    for (int& query : team) query = __builtin_ctz(active), active &= active - 1;
    V sums[Count * kVectors];
    sum_up(
        sums, points_.dim(),
        [&](int c, int lane) {
          return load<V>(coordinates + c * size + lane % kLeaf) -
                 queries_[int64_t{c} * count_ + team[lane / kLeaf]];
        },
        metric_);
#pragma GCC unroll 4
    for (int n = 0; n < Count; ++n) {
      const int query = team[n];
      const V worst = broadcast(collector_.worst_distances()[query]);
      uint32_t chosen = 0;
      T distances[kLeaf];
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) {
        const V own = sums[n * kVectors + v];
        const V sum = cosine() ? cosine_sum(own, broadcast(queries_[query])) : own;
        chosen |= lanes_at_most(sum, worst) << (v * kLanes<T>);
        store(distances + v * kLanes<T>, sum);
      }
      chosen &= first_bits(size) & ~(uint32_t{&leaf == home_} << query);
      collector_.add(query, chosen, distances, points_.ids(leaf));
    }
    return active;
  }

  const Tree<T, D>& points_;
  const Node* const home_;  // the leaf where each query is to leave itself out, or null
  const T* const queries_;
  const int count_;
  const bool cosine_;
  Collector& collector_;
  const Metric metric_;
};

}  // namespace pyg_knn
