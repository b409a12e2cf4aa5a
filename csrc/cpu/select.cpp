// Top-k on the CPU. A row becomes ranks a stretch at a time, and those that reach a bound are kept.
// The bound comes from the keys so far, or from the stretch itself where that would keep too many.
#include <algorithm>

#include "core/backend.h"
#include "cpu/grouping.h"
#include "cpu/kth.h"
#include "cpu/pages.h"
#include "cpu/quicksort.h"

namespace pyg_knn {
namespace {

// One thread's buffers, reused from row to row.
template <class Raw>
class Selector {
  using U = Rank<Raw>;
  using Word = typename Key<U>::Word;
  static constexpr int64_t kStretch = 2048;

 public:
  std::vector<Word> keys;

  explicit Selector(const Selection& selection)
      : selection_(selection), ranking_(selection.ranking<Raw>()) {}

  // Leaves the best keys of a part of the row in `keys`, perhaps with others.
  void collect(const SelectedRow<Raw>& row, Span span) {
    keys.clear();
    const size_t wanted = row.wanted;
    U bound = kLargest<U>;
    for (int64_t first = span.begin; first < span.end; first += kStretch) {
      const int64_t count = lesser(kStretch, span.end - first);
      to_ranks(row.values + first, count);
      const size_t too_many = greater<size_t>(2 * wanted, 16);
      size_t hits = bound == kLargest<U> ? count : places_up_to(ranks_, count, bound, places_);
      U own = bound;
      if (hits > too_many) own = lesser(own, bound_from_groups(ranks_, count, wanted, groups_));
      if (own < bound || bound == kLargest<U>) hits = places_up_to(ranks_, count, own, places_);
      const size_t before = keys.size();
      keys.resize(before + hits);
      for (size_t i = 0; i < hits; ++i)
        keys[before + i] = Key<U>(ranks_[places_[i]], first + places_[i]).bits;
      if (first + count == span.end) return;
      if (keys.size() > too_many) {
        move_first<false>(keys.data(), keys.size(), wanted);
        keys.resize(wanted);
        own = Key<U>(*std::max_element(keys.begin(), keys.end())).distance();
      } else if (own == bound) {
        continue;
      }
      // There are enough keys up to it now, and later ties lose to them.
      if (own == 0) return;
      bound = own - 1;
    }
  }

  void write(const SelectedRow<Raw>& row) {
    move_first<true>(keys.data(), keys.size(), row.wanted);
    for (uint32_t slot = 0; slot < row.wanted; ++slot)
      row.write(selection_, slot, Key<U>(keys[slot]).index());
    const int64_t first = row.number * selection_.k + row.wanted;
    std::fill_n(static_cast<Raw*>(selection_.best) + first, selection_.k - row.wanted, 0);
    std::fill_n(selection_.indices + first, selection_.k - row.wanted, -1);
  }

 private:
  void to_ranks(const Raw* __restrict values, int64_t count) {
    const Ranking<Raw> ranking = ranking_;
    constexpr int64_t kStep = 4 * kLine / sizeof(Raw);
    int64_t first = 0;
    for (; first + kStep <= count; first += kStep) {
      for (int line = 0; line < 4; ++line)
        prefetch_soon(values + first, kBytesAhead + line * kLine);
      for (int64_t i = 0; i < kStep; ++i)
        ranks_[first + i] = ranking(std::make_signed_t<U>{values[first + i]});
    }
    for (; first < count; ++first) ranks_[first] = ranking(std::make_signed_t<U>{values[first]});
  }

  const Selection& selection_;
  const Ranking<Raw> ranking_;
  std::vector<U> groups_;
  alignas(kLine) U ranks_[kStretch] = {};
  uint32_t places_[kStretch + kLanes<uint32_t>] = {};
};

template <class Raw>
void select(const Selection& s) {
  const int64_t values = s.ptr ? s.length : s.rows * s.length;
  const int threads = threads_for(values + s.rows * s.k);
  // All threads share a row that is more than one's share, unless its sort takes most of the time.
  const auto is_long = [&](const SelectedRow<Raw>& row) {
    return threads > 1 && row.size > values / threads && row.size / threads > 16 * size_t{s.k};
  };
  constexpr int64_t kValuesOfTask = 8192, kMostPassWork = 128, kMostPasses = 16;
  prefer_huge_pages(s.best, s.rows * s.k * sizeof(Raw));
  prefer_huge_pages(s.indices, s.rows * s.k * sizeof(int64_t));
  run_workers(
      s.rows, threads,
      [&](Tasks& tasks) {
        Selector<Raw> selector(s);
        tasks.each([&](int64_t number) {
          const SelectedRow<Raw> row(s, number);
          if (s.k <= kMostPasses && uint64_t{row.size} * s.k <= kMostPassWork) {
            return row.select_by_passes(s);
          }
          if (is_long(row)) return;
          selector.collect(row, {0, row.size});
          selector.write(row);
        });
      },
      kValuesOfTask * s.rows / (values + 1) + 1);

  for (int64_t number = 0; threads > 1 && number < (s.ptr || s.rows < threads ? s.rows : 0);
       ++number) {
    const SelectedRow<Raw> row(s, number);
    if (!is_long(row)) continue;
    std::vector<Selector<Raw>> parts(threads, Selector<Raw>(s));
    parallel_for(threads, threads,
                 [&](int64_t i) { parts[i].collect(row, share_of(row.size, i, threads)); });
    auto& keys = parts[0].keys;
    for (int i = 1; i < threads; ++i)
      keys.insert(keys.end(), parts[i].keys.begin(), parts[i].keys.end());
    parts[0].write(row);
  }
}

}  // namespace

size_t scratch_bytes(const Selection&) { return 0; }

bool run(const Selection& selection, void*, Stream) {
  for (int64_t row = 0; selection.ptr && row < selection.rows; ++row) {
    if (!selection.has_row(row)) return false;
  }
  with_raw(selection.bytes, [&](auto raw) { select<decltype(raw)>(selection); });
  return true;
}

}  // namespace pyg_knn
