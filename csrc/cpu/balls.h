// What both collectors of a radius search know about one leaf of queries.
#pragma once

#include "core/radius.h"
#include "cpu/tree.h"

namespace pyg_knn {

template <class T>
class Balls {
 public:
  static constexpr bool kNearFirst = false;

  // Returns a bit for each query that has a row.
  uint32_t find_centres(const Reach& reach, const uint32_t* ids, uint32_t size) {
    uint32_t asking = 0;
    for (uint32_t i = 0; i < size; ++i) {
      centres_[i] = Centre::of(reach, ids[i]);
      asking |= uint32_t{centres_[i].query != kNoIndex} << i;
    }
    return asking;
  }

  // Comes after find_centres, and before a walk. `low` and `high` are the leaf's box.
  void aim(const Search& search, const Reach& reach, int64_t example, const T* low, const T* high,
           uint32_t asking) {
    search_ = &search, reach_ = &reach, example_ = example;
    banded_ = 0;
    std::fill_n(outer_, kLeaf, Ball<T>::empty().outer);
    // A ball's band only widens with the distance from the origin, so the leaf's farthest corner
    // serves all its queries.
    Vec3 corner{};
    for (int c = 0; c < 3 && reach.images; ++c) corner.at[c] = greater(-low[c], high[c]);
    const auto ball_of = [&](int i) {
      return Ball<T>::of(search, reach, centres_[i].query, example, corner);
    };
    const bool differ = search.radii || reach.farthest;
    Ball<T> ball = ball_of(__builtin_ctz(asking));
    for_each_bit(asking, [&](int i) {
      if (differ) ball = ball_of(i);
      sure_[i] = ball.sure, outer_[i] = ball.outer;
      banded_ |= uint32_t{ball.has_band()} << i;
    });
  }

  const Centre& centre(int query) const { return centres_[query]; }
  const T* worst_distances() const { return outer_; }

 protected:
  // Of the `chosen` points of a leaf, which are not past `outer`, those that are inside.
  PYG_KNN_INLINE uint32_t inside(int query, uint32_t chosen, const T* distances,
                                 const uint32_t* ids) const {
    if (!banded_) return chosen;
    uint32_t unsure = 0;
#pragma GCC unroll 16
    for (int first = 0; first < kLeaf; first += kLanes<T>) {
      unsure |= lanes_at_most(broadcast(sure_[query]), load<Vector<T>>(distances + first)) << first;
    }
    return chosen & unsure ? chosen ^ rejects(query, chosen & unsure, distances, ids) : chosen;
  }

 private:
  __attribute__((noinline)) uint32_t rejects(int query, uint32_t unsure, const T* distances,
                                             const uint32_t* ids) const {
    for_each_bit(unsure, [&](int i) {
      const Key<T> key(distances[i], ids[i]);
      unsure ^= uint32_t{Ball<T>::settle(*search_, *reach_, centres_[query], example_, key)} << i;
    });
    return unsure;
  }

  const Search* search_;
  const Reach* reach_;
  int64_t example_;
  uint32_t banded_;
  Centre centres_[kLeaf];
  T sure_[kLeaf], outer_[kLeaf];
};

}  // namespace pyg_knn
