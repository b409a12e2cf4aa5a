// Farthest point sampling on the CPU. The leaves of an example's tree are stacked kLeaf to a
// parent, and every entry of a node knows the next pick below it. A pick bounds all of a node's
// boxes at once, and goes down only into those where it could lower a sum.
#include "cpu/examples.h"
#include "cpu/fps_direct.h"
#include "cpu/tree.h"

namespace pyg_knn {
namespace {

template <class T, int D>
class Sampler {
  using V = Vector<T>;
  static constexpr int kVectors = kLeaf / kLanes<T>;
  static constexpr T kGone = -1;  // the sum of a picked point, and of an empty entry

  struct Best {
    T sum;
    uint32_t id, place;  // its place among the leaves' entries
  };

  // Node n has entries [n * kLeaf, (n + 1) * kLeaf), and is entry n of the level above.
  struct Level {
    std::vector<T> low, high;  // [node][dim][kLeaf]; a leaf's points are its `low`
    std::vector<T> sums;
    std::vector<uint32_t> ids, places;
  };

 public:
  Sampler(const Sampling& sampling, const Picks& picks, std::optional<bool> tree)
      : sampling_(sampling), picks_(picks), forced_(tree), tree_(sampling.dim) {}

  void run(const Example& example, int threads) {
    // Cutting space costs about as much as this many picks without it.
    constexpr uint32_t kPicksPerBuild = 64;
    const uint32_t quota = sampling_.quota(example.number, example.points.size());
    if (quota == 0) return;
    const Span span = example.points;
    const uint32_t start = sampling_.start<T>(example.number, span);
    int64_t* const picks = picks_.of(example.number);
    if (quota <= kMostDirect && !forced_.value_or(false) &&
        !any_non_finite(sampling_.cloud.row<T>(span.begin, sampling_.dim),
                        int64_t{span.size()} * sampling_.dim, {0, 1})) {
      return pick_directly<T, D>(sampling_, span, start == kNoIndex ? span.begin : start, quota,
                                 picks, direct_sums_);
    }
    tree_.build(sampling_.cloud, span, forced_.value_or(quota > kPicksPerBuild), threads);
    const uint32_t finite = lesser(quota, tree_.root().size);
    std::copy_n(tree_.non_finite_ids().begin(), quota - finite, picks + finite);
    if (finite == 0) return;

    stack_leaves();
    const std::vector<uint32_t>& ids = levels_[0].ids;
    Best best = best_of(top_, 0);
    if (start != kNoIndex) {
      best = {0, start, uint32_t(std::find(ids.begin(), ids.end(), start) - ids.begin())};
    }
    is_large_ = levels_[0].low.size() > 1 << 20;
    const uint32_t check_mask = is_large_ ? 15 : 1023;  // a pick may meet every coordinate
    for (uint32_t i = 0; i < finite; ++i) {
      if ((i & check_mask) == check_mask) stop_if_asked();
      picks[i] = best.id;
      levels_[0].sums[best.place] = kGone;
      pick_ = &levels_[0].low[best.place / kLeaf * stride() + best.place % kLeaf];
      best = apply(top_, 0, best.place);
    }
  }

 private:
  static constexpr int kFanBits = bit_width(kLeaf - 1);
  static constexpr int kMaxLevels = 7;
  static constexpr uint32_t kMostDirect = 12;  // picks

  size_t stride() const { return size_t{kLeaf} * tree_.dim(); }

  void clear(int level, size_t nodes) {
    Level& own = levels_[level];
    assign_on_huge_pages(own.low, nodes * stride(), T(0));
    own.high.assign(level ? nodes * stride() : 0, 0);
    assign_on_huge_pages(own.sums, nodes * kLeaf, kGone);
    assign_on_huge_pages(own.ids, nodes * kLeaf, kNoIndex);
    own.places.assign(level ? nodes * kLeaf : 0, 0);
  }

  void stack_leaves() {
    leaves_.clear();
    Tree<T, D>::list_leaves(tree_.root(), leaves_);
    // Small leaves that follow each other share a node.
    sizes_.clear();
    for (const auto* leaf : leaves_) {
      if (sizes_.empty() || sizes_.back() + leaf->size > kLeaf) sizes_.push_back(0);
      sizes_.back() += leaf->size;
    }
    clear(0, sizes_.size());
    size_t node = 0, first = 0;
    for (const auto* leaf : leaves_) {
      if (first == sizes_[node]) ++node, first = 0;
      for (int c = 0; c < tree_.dim(); ++c) {
        std::copy_n(tree_.coordinates(*leaf) + c * leaf->size, leaf->size,
                    &levels_[0].low[node * stride() + c * kLeaf + first]);
      }
      std::copy_n(tree_.ids(*leaf), leaf->size, &levels_[0].ids[node * kLeaf + first]);
      std::fill_n(&levels_[0].sums[node * kLeaf + first], leaf->size, kInfinity<T>);
      first += leaf->size;
    }

    size_t nodes = sizes_.size();
    for (top_ = 0; nodes > 1; nodes = ceil_div(nodes, kLeaf)) {
      const Level& below = levels_[top_];
      clear(++top_, ceil_div(nodes, kLeaf));
      Level& level = levels_[top_];
      for (size_t n = 0; n < nodes; ++n) {
        const T* sums = &below.sums[n * kLeaf];
        const int64_t size = std::find(sums, sums + kLeaf, kGone) - sums;
        for (int c = 0; c < tree_.dim(); ++c) {
          const T* low = &below.low[n * stride() + c * kLeaf];
          const T* high = top_ == 1 ? low : &below.high[n * stride() + c * kLeaf];
          const size_t at = n / kLeaf * stride() + c * kLeaf + n % kLeaf;
          level.low[at] =
              std::accumulate(low, low + size, *low, [](T a, T b) { return lesser(a, b); });
          level.high[at] =
              std::accumulate(high, high + size, *high, [](T a, T b) { return greater(a, b); });
        }
        note(level, n, best_of(top_ - 1, n));
      }
    }
  }

  static PYG_KNN_INLINE void note(Level& level, size_t entry, Best best) {
    level.sums[entry] = best.sum, level.ids[entry] = best.id, level.places[entry] = best.place;
  }

  PYG_KNN_INLINE Best best_among(int level, size_t node, const V (&sums)[kVectors]) const {
    V most = sums[0];
    for (int v = 1; v < kVectors; ++v) most = greater(most, sums[v]);
    most = greatest_lane(most);
    uint32_t tied = 0;
    for (int v = 0; v < kVectors; ++v) tied |= lanes_at_most(most, sums[v]) << (v * kLanes<T>);
    const Level& own = levels_[level];
    const uint32_t* ids = &own.ids[node * kLeaf];
    int best = __builtin_ctz(tied);
    if (most[0] != kGone) {
      for_each_bit(tied & (tied - 1), [&](int i) { best = ids[i] < ids[best] ? i : best; });
    }
    const uint32_t entry = node * kLeaf + best;
    return {most[0], ids[best], level ? own.places[entry] : entry};
  }

  PYG_KNN_INLINE Best best_of(int level, size_t node) const {
    V sums[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = load<V>(&levels_[level].sums[node * kLeaf + v * kLanes<T>]);
    }
    return best_among(level, node, sums);
  }

  PYG_KNN_INLINE Best apply_to_leaf(size_t node) {
    const T* points = &levels_[0].low[node * stride()];
    T* const kept = &levels_[0].sums[node * kLeaf];
    V sums[kVectors];
    sum_up(sums, tree_.dim(), [&](int c, int first) {
      return load<V>(points + c * kLeaf + first) - pick_[c * kLeaf];
    });
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = lesser(sums[v], load<V>(kept + v * kLanes<T>));
      store(kept + v * kLanes<T>, sums[v]);
    }
    return best_among(0, node, sums);
  }

  // Applies the pick, which is at `place`, below a node. Returns the next pick there.
  Best apply(int level, size_t node, uint64_t place) {
    if (level == 0) return apply_to_leaf(node);
    Level& own = levels_[level];
    const T *low = &own.low[node * stride()], *high = &own.high[node * stride()];
    V bounds[kVectors];
    sum_up(bounds, tree_.dim(), [&](int c, int first) {
      const V pick = broadcast(pick_[c * kLeaf]);
      return gap(load<V>(low + c * kLeaf + first), load<V>(high + c * kLeaf + first), pick, pick);
    });
    uint32_t unmoved = 0;
    for (int v = 0; v < kVectors; ++v) {
      unmoved |= lanes_at_most(load<V>(&own.sums[node * kLeaf + v * kLanes<T>]), bounds[v])
                 << (v * kLanes<T>);
    }
    // The way to the pick itself is taken even if no sum falls.
    const uint64_t entry = place >> (kFanBits * level);
    const uint32_t moved = ~unmoved | uint32_t{entry / kLeaf == node} << entry % kLeaf;
    if (level == 1 && is_large_) {
      for_each_bit(moved, [&](int i) {
        const size_t child = node * kLeaf + i;
        prefetch(&levels_[0].low[child * stride()], stride());
        prefetch(&levels_[0].sums[child * kLeaf], kLeaf);
        prefetch(&levels_[0].ids[child * kLeaf], kLeaf);
      });
    }
    for_each_bit(moved, [&](int i) {
      const size_t child = node * kLeaf + i;
      note(own, child, level == 1 ? apply_to_leaf(child) : apply(level - 1, child, place));
    });
    return best_of(level, node);
  }

  const Sampling& sampling_;
  const Picks& picks_;
  const std::optional<bool> forced_;
  Tree<T, D> tree_;
  std::vector<const typename Tree<T, D>::Node*> leaves_;
  std::vector<uint32_t> sizes_;
  std::vector<T> direct_sums_;
  Level levels_[kMaxLevels];
  int top_;
  bool is_large_;  // for the cache
  const T* pick_;  // its coordinates are kLeaf apart
};

}  // namespace

size_t fps_scratch_bytes(const Sampling&, uint32_t, std::optional<bool>) { return 0; }

void fps(const Sampling& sampling, const Picks& picks, std::optional<bool> tree, void*, void*,
         Stream) {
  with_space(sampling.is_double, sampling.dim, [&](auto scalar, auto width) {
    // Picks follow one another, so threads help a lone example only to build its tree.
    Schedule schedule(sampling.cloud, sampling.cloud, sampling.dim);
    std::vector<Example>& examples = schedule.large;
    examples.insert(examples.end(), schedule.small.begin(), schedule.small.end());
    run_workers(examples.size(), schedule.threads, [&](Tasks& tasks) {
      Sampler<decltype(scalar), width()> sampler(sampling, picks, tree);
      tasks.each([&](int64_t i) {
        sampler.run(examples[i], examples.size() == 1 ? schedule.threads : 1);
      });
    });
  });
}

}  // namespace pyg_knn
