// The collectors of a radius search, for up to kLeaf queries: one counts, and one keeps the lowest
// indices. A row grows by compressing a leaf's indices onto its end, and rows are sorted a group at
// a time, one to a SIMD lane.
#pragma once

#include <vector>

#include "core/radius.h"
#include "cpu/sort.h"
#include "cpu/tree.h"

namespace pyg_knn {

// The balls around one leaf of queries.
template <class T>
class Balls {
 public:
  static constexpr bool kNearFirst = false;

  // Returns a bit for each query that has a row.
  template <int D>
  uint32_t aim(const Search& search, const Reach& reach, int64_t example, const Tree<T, D>& queries,
               const typename Tree<T, D>::Node& leaf) {
    search_ = &search, reach_ = &reach, example_ = example;
    const T* coordinates = queries.coordinates(leaf);
    uint32_t asking = banded_ = 0;
    std::fill_n(outer_, kLeaf, Ball<T>::empty().outer);
    for (uint32_t i = 0; i < leaf.size; ++i) {
      centres_[i] = Centre::of(reach, queries.ids(leaf)[i]);
      if (centres_[i].query == kNoIndex) continue;
      Vec3 point{};
      for (int c = 0; c < 3 && reach.images; ++c) point.at[c] = coordinates[c * leaf.size + i];
      const auto ball = Ball<T>::of(search, reach, centres_[i].query, example, point);
      sure_[i] = ball.sure, outer_[i] = ball.outer;
      asking |= 1u << i;
      banded_ |= uint32_t{ball.has_band()} << i;
    }
    return asking;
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

template <class T>
class RowCounts : public Balls<T> {
 public:
  void reset(uint32_t cap) {
    cap_ = cap;
    full_ = 0;
    std::fill_n(counts_, kLeaf, 0);
  }

  uint32_t length(int query) const { return lesser(counts_[query], cap_); }

  PYG_KNN_INLINE uint32_t wanting(uint32_t within, uint32_t, uint32_t) const {
    return within & ~full_;
  }

  PYG_KNN_INLINE void add(int query, uint32_t chosen, const T* distances, const uint32_t* ids) {
    counts_[query] += __builtin_popcount(this->inside(query, chosen, distances, ids));
    full_ |= uint32_t{counts_[query] >= cap_} << query;
  }

  void merge_due() {}

 private:
  uint32_t cap_, full_;
  uint32_t counts_[kLeaf];
};

template <class T>
class LowestRows : public Balls<T> {
  static constexpr int kGroup = kLanes<uint32_t>;

  struct Indices {
    Vector<uint32_t> lanes;

    friend PYG_KNN_INLINE void order(Indices& low, Indices& high) {
      const auto a = low.lanes, b = high.lanes;
      low.lanes = lesser(a, b);
      high.lanes = greater(a, b);
    }
  };

 public:
  // If the points come `in_order` of index, nothing needs sorting.
  void reset(uint32_t cap, bool in_order) {
    cap_ = cap;
    in_order_ = in_order;
    most_ = in_order ? cap : 2 * size_t{cap} + kLeaf;
    limited_ = false;
    due_ = 0;
    if (rows_.empty()) rows_.resize(kLeaf * pitch_);
    std::fill_n(lengths_, kLeaf, 0);
    std::fill_n(last_, kLeaf, kNoLimit);
  }

  PYG_KNN_INLINE uint32_t wanting(uint32_t within, uint32_t, uint32_t lowest_id) const {
    if (!limited_) return within;
    uint32_t wanting = 0;
#pragma GCC unroll 16
    for (int first = 0; first < kLeaf; first += kGroup) {
      wanting |=
          lanes_under(int32_t(lowest_id) - Vector<int32_t>{}, load<Vector<int32_t>>(last_ + first))
          << first;
    }
    return within & wanting;
  }

  PYG_KNN_INLINE void add(int query, uint32_t chosen, const T* distances, const uint32_t* ids) {
    chosen = this->inside(query, chosen, distances, ids);
    if (limited_) {
      uint32_t lower = 0;
#pragma GCC unroll 16
      for (int first = 0; first < kLeaf; first += kGroup) {
        lower |= lanes_under(load<Vector<int32_t>>(ids + first), last_[query] - Vector<int32_t>{})
                 << first;
      }
      chosen &= lower;
    }
    uint32_t* end = row(query) + lengths_[query];
    const size_t length = lengths_[query] += __builtin_popcount(chosen);
    due_ |= uint32_t{length >= lesser(most_, pitch_ - 2 * kLeaf)} << query;
#pragma GCC unroll 16
    for (int first = 0; first < kLeaf; first += kGroup) {
      end = append_chosen(end, ids + first, chosen >> first & first_bits(kGroup));
    }
  }

  // To be called after each leaf.
  PYG_KNN_INLINE void merge_due() {
    if (due_) make_room();
  }

  // Sorts the rows of these queries, and cuts them to the cap.
  void finish(uint32_t queries) {
    int group[kGroup], count = 0;
    for_each_bit(queries, [&](int query) {
      if (in_order_ || lengths_[query] < 2) return;
      group[count++] = query;
      if (count == kGroup) sort_rows(group, std::exchange(count, 0));
    });
    if (count) sort_rows(group, count);
    for_each_bit(queries, [&](int query) { lengths_[query] = lesser(lengths_[query], cap_); });
  }

  uint32_t length(int query) const { return lengths_[query]; }
  uint32_t* row(int query) { return rows_.data() + query * pitch_; }

 private:
  static constexpr int32_t kNoLimit = 0x7fffffff;

  // Cuts long rows back to the cap, which also tells what indices they can still use. Where the cap
  // leaves a row too long, the rows get more space.
  __attribute__((noinline)) void make_room() {
    uint32_t over = 0, longest = 0;
    bool cuts = false;
    for (int query = 0; query < kLeaf; ++query) {
      over |= uint32_t{lengths_[query] >= cap_} << query;
      cuts |= lengths_[query] >= most_;
    }
    if (cuts) {
      finish(over);
      for_each_bit(over, [&](int query) { last_[query] = row(query)[cap_ - 1]; });
      limited_ = true;
    }
    for (uint32_t length : lengths_) longest = greater(longest, length);
    if (longest >= pitch_ - 2 * kLeaf) {
      const size_t pitch = 2 * pitch_ + kGroup;
      std::vector<uint32_t> rows(kLeaf * pitch);
      for (int query = 0; query < kLeaf; ++query)
        std::copy_n(row(query), lengths_[query], &rows[query * pitch]);
      rows_.swap(rows);
      pitch_ = pitch;
    }
    due_ = 0;
  }

  void sort_rows(const int* queries, int count) {
    uint32_t longest = 0;
    for (int lane = 0; lane < count; ++lane) longest = greater(longest, lengths_[queries[lane]]);
    const int64_t slots = round_up(longest, kBlock);
    sorting_.assign(slots, {kNoIndex - Vector<uint32_t>{}});
    uint32_t* const flat = reinterpret_cast<uint32_t*>(sorting_.data());
    for (int lane = 0; lane < count; ++lane) {
      const uint32_t* from = row(queries[lane]);
      for (size_t i = 0, end = lengths_[queries[lane]]; i < end; ++i)
        flat[i * kGroup + lane] = from[i];
    }
    sort_blocks(sorting_.data(), slots);
    for (int lane = 0; lane < count; ++lane) {
      uint32_t* to = row(queries[lane]);
      for (size_t i = 0, end = lesser(lengths_[queries[lane]], cap_); i < end; ++i)
        to[i] = flat[i * kGroup + lane];
    }
  }

  uint32_t cap_, due_;
  size_t most_, pitch_ = 3 * kLeaf + kGroup;
  bool in_order_, limited_;
  uint32_t lengths_[kLeaf];
  int32_t last_[kLeaf];  // only lower indices can still get into the row; all are under 2^31
  std::vector<uint32_t> rows_;
  std::vector<Indices> sorting_;
};

}  // namespace pyg_knn
