// The collector that counts the points within each of up to kLeaf balls. It also leaves a trail, a
// bit for each point that it counted, from which the rows can be written without a second walk.
#pragma once

#include "cpu/balls.h"

namespace pyg_knn {

// In a trail, each step is followed by a word for each of its queries, with a bit for each point.
// A step without queries ends it.
struct __attribute__((packed)) Step {
  const uint32_t* ids;  // of a leaf
  uint32_t queries;
};

inline constexpr int kStepWords = sizeof(Step) / sizeof(uint32_t);

template <class Rows>
PYG_KNN_INLINE void follow_trail(const uint32_t* trail, Rows& rows) {
  for (Step step; (step = load<Step>(trail)).queries; rows.merge_due()) {
    trail += kStepWords;
    for (uint32_t rest = step.queries; rest; rest &= rest - 1) {
      rows.append(__builtin_ctz(rest), *trail++, step.ids);
    }
  }
}

// Keeps trails for as long as its memory lasts. Threads may share it.
class Trails {
 public:
  explicit Trails(size_t words) : words_(new uint32_t[words]), capacity_(words) {
    prefer_huge_pages(words_.get(), words * sizeof(uint32_t));
  }

  // Memory that one thread has to itself.
  struct Share {
    size_t begin = 0, end = 0;
  };

  // Returns the copy, or null.
  const uint32_t* keep(const uint32_t* trail, size_t words, Share& share) {
    if (share.end - share.begin < words) {
      const size_t size = greater(words, lesser<size_t>(capacity_ / 64, 1 << 15));
      if (used_.load(std::memory_order_relaxed) + size > capacity_) return nullptr;
      const size_t begin = used_.fetch_add(size, std::memory_order_relaxed);
      if (begin + size > capacity_) return nullptr;
      share = {begin, begin + size};
    }
    uint32_t* const copy = &words_[share.begin];
    share.begin += words;
    std::copy_n(trail, words, copy);
    return copy;
  }

 private:
  const std::unique_ptr<uint32_t[]> words_;
  const size_t capacity_;
  std::atomic<size_t> used_{0};
};

template <class T>
class RowCounts : public Balls<T> {
 public:
  uint64_t unreported = 0;  // edges, for its owner to keep track of

  // A trail of more than `longest` words is given up. That is the same in every call.
  // Stopping spoils the trail, so a row may run to twice `enough`, which is no less than the cap.
  void reset(uint32_t cap, uint32_t enough, size_t longest) {
    if (!trail_) trail_.reset(new uint32_t[longest + kStepWords + kLeaf]);
    cap_ = cap, enough_ = enough;
    full_ = queries_ = 0;
    is_whole_ = true;
    step_ = trail_.get(), top_ = step_ + kStepWords, last_step_ = step_ + longest;
    std::fill_n(counts_, kLeaf, 0);
  }

  uint32_t length(int query) const { return lesser(counts_[query], cap_); }

  PYG_KNN_INLINE uint32_t wanting(uint32_t within, uint32_t, uint32_t) const {
    return within & ~full_;
  }

  PYG_KNN_INLINE void add(int query, uint32_t chosen, const T* distances, const uint32_t* ids) {
    chosen = this->inside(query, chosen, distances, ids);
    const uint32_t count = counts_[query] += __builtin_popcount(chosen);
    if (__builtin_expect(count / 2 >= enough_, 0)) full_ |= 1u << query;
    queries_ |= uint32_t{chosen != 0} << query;
    ids_ = ids;
    *top_ = chosen;
    top_ += chosen != 0;
  }

  // To be called after each leaf.
  PYG_KNN_INLINE void merge_due() {
    store(step_, Step{ids_, queries_});
    step_ = std::exchange(queries_, 0) ? top_ : step_;
    if (step_ > last_step_) step_ = trail_.get(), is_whole_ = false;
    top_ = step_ + kStepWords;
  }

  // Null if the trail does not have every point of every row.
  const uint32_t* keep_trail(Trails& trails) {
    store(step_, Step{});
    return is_whole_ && !full_ ? trails.keep(trail_.get(), top_ - trail_.get(), share_) : nullptr;
  }

 private:
  Trails::Share share_;
  uint32_t cap_, enough_, full_, queries_;
  bool is_whole_;
  const uint32_t* ids_;
  uint32_t *step_, *top_, *last_step_;
  uint32_t counts_[kLeaf];
  std::unique_ptr<uint32_t[]> trail_;
};

}  // namespace pyg_knn
