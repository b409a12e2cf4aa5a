// The k best keys of up to kLeaf queries, a query to a SIMD lane. Candidates wait until a query has
// about as many as it keeps; then its group of lanes is sorted and merged by networks, which have
// no branches to mispredict. The worst key is stale in between, which only lets more of them wait.
//
// A list of one key is its own worst, and needs none of that.
#pragma once

#include <vector>

#include "core/sort.h"
#include "cpu/tree.h"

namespace pyg_knn {

inline constexpr int kGroup = kLanes<double>;

// One key for each query of a group.
template <class T>
struct Keys;

// The bits of a Key<float> are also a finite double, in the same order.
template <>
struct Keys<float> {
  Vector<double> bits;

  static Keys all(Key<float> key) { return {broadcast(bit_cast<double>(key))}; }
  Key<float> get(int lane) const { return load<Key<float>>(address(lane)); }
  void set(int lane, Key<float> key) { *address(lane) = bit_cast<double>(key); }
  double* address(int lane) const { return (double*)&bits + lane; }

  friend PYG_KNN_INLINE void order(Keys& low, Keys& high) {
    const auto a = low.bits, b = high.bits;
    low.bits = lesser(a, b);
    high.bits = greater(a, b);
  }
};

template <>
struct Keys<double> {
  Vector<double> distance, index;

  static Keys all(Key<double> key) {
    return {broadcast(key.distance()), broadcast<double>(key.index())};
  }
  Key<double> get(int lane) const { return {distance[lane], uint32_t(index[lane])}; }
  void set(int lane, Key<double> key) {
    ((double*)&distance)[lane] = key.distance();
    ((double*)&index)[lane] = key.index();
  }

  friend PYG_KNN_INLINE void order(Keys& low, Keys& high) {
    const Keys a = low, b = high;
    const auto swap =
        (b.distance < a.distance) | ((b.distance == a.distance) & (b.index < a.index));
    low = {lesser(a.distance, b.distance), swap ? b.index : a.index};
    high = {greater(a.distance, b.distance), swap ? a.index : b.index};
  }
};

template <class T>
class NearestLists {
 public:
  static constexpr bool kNearFirst = true;

  // Each list keeps `wanted` keys, and has least_key in its further slots up to `length`.
  void reset(int queries, uint32_t wanted, uint32_t length) {
    const Key<T> worst = wanted ? no_key<T>() : least_key<T>();
    std::fill_n(worst_distance_, kLeaf, worst.distance());
    std::fill_n(worst_index_, kLeaf, worst.index());
    due_ = 0;
    leaves_met_ = 0;
    if ((is_single_ = wanted <= 1)) return;
    slots_ = round_up(length, kBlock);
    batch_ = greater<int64_t>(wanted, kBlock);
    pitch_ = slots_ + round_up(batch_ + kLeaf, kBlock);
    const int groups = ceil_div(queries, kGroup);
    if (keys_.size() < size_t(groups * pitch_)) keys_.resize(groups * pitch_);
    for (int group = 0; group < groups; ++group) {
      std::fill_n(list(group), pitch_, Keys<T>::all(no_key<T>()));
      std::fill(list(group) + wanted, list(group) + slots_, Keys<T>::all(least_key<T>()));
    }
    std::fill_n(waiting_, kLeaf, 0);
  }

  int64_t leaves_met() const { return leaves_met_; }  // by all queries together

  const T* worst_distances() const { return worst_distance_; }

  // Of the queries `within` reach of a node, some of them `tied` with its bound, those that may
  // want a point of it.
  PYG_KNN_INLINE uint32_t wanting(uint32_t within, uint32_t tied, uint32_t lowest_id) const {
    for_each_bit(within & tied,
                 [&](int query) { within ^= uint32_t{lowest_id >= worst_index_[query]} << query; });
    return within;
  }

  // Adds the points of a leaf that have a bit in `chosen`.
  PYG_KNN_INLINE void add(int query, uint32_t chosen, const T* distances, const uint32_t* ids) {
    ++leaves_met_;
    if (is_single_) return chosen ? keep_best(query, chosen, distances, ids) : void();
    Keys<T>* top = list(query / kGroup) + slots_ + waiting_[query];
    const int64_t waiting = waiting_[query] += __builtin_popcount(chosen);
    due_ |= uint32_t{waiting >= batch_} << (query / kGroup);
    for_each_bit(chosen, [&](int i) { top++->set(query % kGroup, {distances[i], ids[i]}); });
  }

  // To be called after each leaf.
  PYG_KNN_INLINE void merge_due() {
    for_each_bit(due_, [&](int group) { merge(group); });
    due_ = 0;
  }

  void merge_all(int queries) {
    for (int group = 0; !is_single_ && group * kGroup < queries; ++group) merge(group);
  }

  // Writes the rows of the `chosen` queries, whose lists have `length` slots and are all merged.
  void write(const Search& given_search, const Output& given_output, uint32_t chosen,
             const uint32_t* ids, uint32_t length) const {
    // Local copies, or every store to the output would force them to be read again.
    const Search search = given_search;
    const Output output = given_output;
    for (; chosen; chosen &= chosen - 1) {
      const uint32_t query = __builtin_ctz(chosen);
      const Row row = output.row(search, ids[query]);
      const Keys<T>* keys = keys_.data() + query / kGroup * pitch_;
      for (uint32_t rank = 0; is_single_ && rank < length; ++rank) {
        const Key<T> best(worst_distance_[query], worst_index_[query]);
        output.write(search, row, rank, rank + 1 < length ? least_key<T>() : best);
      }
      for (uint32_t rank = 0; !is_single_ && rank < length; ++rank) {
        output.write(search, row, rank, keys[length - 1 - rank].get(query % kGroup));
      }
      if (length < row.length) pad(given_search, given_output, row, length);
    }
  }

  static void pad(const Search& search, const Output& output, Row row, uint32_t first) {
    for (uint32_t rank = first; rank < row.length; ++rank)
      output.write(search, row, rank, no_key<T>());
  }

 private:
  // A group's slots, followed by its waiting keys and then by no_key.
  Keys<T>* list(int group) { return keys_.data() + group * pitch_; }

  __attribute__((noinline)) void keep_best(int query, uint32_t chosen, const T* distances,
                                           const uint32_t* ids) {
    Key<T> best(worst_distance_[query], worst_index_[query]);
    for_each_bit(chosen, [&](int i) { keep_lesser(best, {distances[i], ids[i]}); });
    worst_distance_[query] = best.distance(), worst_index_[query] = best.index();
  }

  void merge(int group) {
    uint32_t* waiting = waiting_ + group * kGroup;
    const int64_t count = round_up(*std::max_element(waiting, waiting + kGroup), kBlock);
    if (count == 0) return;
    Keys<T>*kept = list(group), *fresh = kept + slots_;
    sort_blocks(fresh, count);
    for (int64_t i = 0; i < lesser(count, slots_); ++i) order(kept[i], fresh[i]);
    std::fill_n(fresh, count, Keys<T>::all(no_key<T>()));
    merge_sequences<Direction::kDescending>(kept, slots_,
                                            int64_t{1} << (63 - __builtin_clzll(slots_ - 1)));
    for (int lane = 0; lane < kGroup; ++lane) {
      const Key<T> worst = kept->get(lane);
      worst_distance_[group * kGroup + lane] = worst.distance();
      worst_index_[group * kGroup + lane] = worst.index();
      waiting[lane] = 0;
    }
  }

  std::vector<Keys<T>> keys_;
  int64_t slots_, batch_, pitch_ = 0, leaves_met_;
  bool is_single_ = true;
  uint32_t due_;  // a bit for each group that has a batch waiting
  uint32_t waiting_[kLeaf];
  T worst_distance_[kLeaf];
  uint32_t worst_index_[kLeaf];
};

}  // namespace pyg_knn
