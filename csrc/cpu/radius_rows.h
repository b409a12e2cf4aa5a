// The collector that keeps the lowest indices within each of up to kLeaf balls. A row grows by
// compressing a leaf's indices onto its end, and rows are sorted a group at a time, one to a lane.
#pragma once

#include <vector>

#include "core/sort.h"
#include "cpu/balls.h"

namespace pyg_knn {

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
    append(query, this->inside(query, chosen, distances, ids), ids);
  }

  PYG_KNN_INLINE void append(int query, uint32_t chosen, const uint32_t* ids) {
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
      for (int query = 0; query < kLeaf; ++query) {
        std::copy_n(row(query), lengths_[query], &rows[query * pitch]);
      }
      rows_.swap(rows);
      pitch_ = pitch;
    }
    due_ = 0;
  }

  void sort_rows(const int* queries, int count) {
    uint32_t longest = 0;
    for (int lane = 0; lane < count; ++lane) longest = greater(longest, lengths_[queries[lane]]);
    if (sorting_.size() < pitch_) sorting_.resize(pitch_);
    Vector<uint32_t> square[kGroup], lengths{}, none = kNoIndex - lengths;
    uint32_t* starts[kGroup];
    for (int lane = 0; lane < kGroup; ++lane) {
      // Spare lanes repeat the last row.
      const int query = queries[lesser(lane, count - 1)];
      starts[lane] = row(query), lengths[lane] = lengths_[query];
    }
    for (uint32_t first = 0; first < round_up(longest, kBlock); first += kGroup) {
#pragma GCC unroll 16
      for (int i = 0; i < kGroup; ++i) square[i] = load<Vector<uint32_t>>(starts[i] + first);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kGroup; ++i) {
        sorting_[first + i] = {first + i < lengths ? square[i] : none};
      }
    }
    sort_blocks(sorting_.data(), round_up(longest, kBlock));
    for (uint32_t first = 0; first < lesser(longest, cap_); first += kGroup) {
#pragma GCC unroll 16
      for (int i = 0; i < kGroup; ++i) square[i] = sorting_[first + i].lanes;
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kGroup; ++i) store(starts[i] + first, square[i]);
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
