#include "cpu/grouping.h"

#include <algorithm>

#include "core/backend.h"
#include "cpu/pages.h"
#include "cpu/simd.h"

namespace pyg_knn {

bool is_in_range(const int64_t* index, uint32_t size, uint32_t limit) {
  const int threads = threads_for(size / 4);
  std::atomic<bool> is_right{true};
  parallel_for(threads, threads, [&](int64_t part) {
    const Span span = share_of(size, part, threads);
    int64_t signs = 0;
    for (size_t i = span.begin; i < span.end; ++i) {
      signs |= index[i] | (limit - uint64_t{1} - index[i]);
    }
    if (signs < 0) is_right = false;
  });
  return is_right;
}

bool has_right_ptr(const Groups& groups) {
  bool is_right = true;
  for (uint32_t group = 0; group <= groups.count; ++group) is_right &= groups.has_offset_at(group);
  return is_right;
}

bool write_ptr(const Groups& groups, int64_t* ptr, void*, Stream) {
  Grouping grouping(groups);
  if (!grouping.try_in_place()) return false;
  std::copy_n(grouping.ptr(), groups.count + size_t{1}, ptr);
  return true;
}

bool write_index(const Groups& groups, int64_t* index, void*, Stream) {
  const int64_t* ptr = groups.ptr;
  if (ptr[0] != 0 || ptr[groups.count] != groups.rows || !has_right_ptr(groups)) return false;
  prefer_huge_pages(index, groups.rows * sizeof(int64_t));
  const int threads = threads_for(groups.rows / 4);
  parallel_for(threads, threads, [&](int64_t part) {
    const Span span = share_of(groups.rows, part, threads);
    int64_t group = std::upper_bound(ptr, ptr + groups.count, span.begin) - ptr - 1;
    for (int64_t row = span.begin; row < span.end; ++group) {
      const int64_t end = lesser<int64_t>(ptr[group + 1], span.end);
      // Whole vectors spare short groups a branch. The next group writes over the excess.
      for (const int64_t last = int64_t{span.end} - kLanes<int64_t>; row <= last;) {
        store(index + row, Vector<int64_t>{} + group);
        if ((row += kLanes<int64_t>) >= end) break;
      }
      for (; row < end; ++row) index[row] = group;
      row = end;
    }
  });
  return true;
}

// Of the groups past that of the row before, up to that of the last row.
bool Grouping::write_starts(Span rows, uint64_t last_group) {
  const int64_t* index = groups_.index;
  uint32_t* ptr = ptr_.get();
  // A mask of the rows that start a group spares a mispredicted branch for each.
  for (size_t first = rows.begin; first < rows.end; first += 64) {
    const int size = lesser<size_t>(64, rows.end - first);
    uint64_t starts = 0;
    if (size == 64) {
      for (int i = 0; i < 64; i += kLanes<int64_t>) {
        const auto at = [&](size_t row) { return load<Vector<int64_t>>(index + row); };
        prefetch_soon(index + first + i, kBytesAhead);
        starts |= uint64_t{lanes_unequal(at(first + i), at(first + i - 1))} << i;
      }
    } else {
      for (int i = 0; i < size; ++i) {
        starts |= uint64_t{index[first + i] != index[first + i - 1]} << i;
      }
    }
    for (; starts; starts &= starts - 1) {
      const size_t row = first + __builtin_ctzll(starts);
      const uint64_t before = index[row - 1], group = index[row];
      if (before > group || group > last_group) return false;
      ptr[group] = row;
      for (uint64_t empty = before + 1; empty < group; ++empty) ptr[empty] = row;
    }
  }
  return true;
}

bool Grouping::try_in_place() {
  const auto [index, given, rows, count] = groups_;
  uint32_t* ptr = ptr_.get();
  if (given) {
    std::copy_n(given, count + size_t{1}, ptr);
    return has_right_ptr(groups_);
  }
  if (rows == 0) return std::fill_n(ptr, count + size_t{1}, 0);
  const int threads = threads_for(rows / 2);
  // Each part must keep below the next one's first group, or two could write one entry.
  std::vector<uint64_t> bounds(threads + 1);
  for (int part = 0; part <= threads; ++part) {
    bounds[part] = index[share_of(rows - 1, part, threads).begin];
  }
  if (!std::is_sorted(bounds.begin(), bounds.end()) || bounds.back() >= count) return false;
  std::atomic<bool> is_sorted{true};
  parallel_for(threads, threads, [&](int64_t part) {
    const Span span = share_of(rows - 1, part, threads);
    if (!write_starts({span.begin + 1, span.end + 1}, bounds[part + 1])) is_sorted = false;
  });
  std::fill_n(ptr, bounds[0] + 1, 0);
  std::fill(ptr + bounds.back() + 1, ptr + count + 1, rows);
  return is_sorted;
}

// A counting sort, in which each thread has counts of its own.
void Grouping::sort() {
  const int64_t* index = groups_.index;
  const uint32_t rows = groups_.rows;
  const size_t count = groups_.count;
  const int parts = lesser<int64_t>(threads_for(rows), rows / count + 1);
  std::vector<uint32_t> places(parts * count);
  const auto each_row = [&](auto body) {
    parallel_for(parts, parts, [&](int64_t part) {
      const Span span = share_of(rows, part, parts);
      uint32_t* own = &places[part * count];
      for (uint32_t row = span.begin; row < span.end; ++row) body(own[index[row]], row);
    });
  };
  each_row([](uint32_t& tally, uint32_t) { ++tally; });
  uint32_t next = 0;
  for (size_t group = 0; group < count; ++group) {
    ptr_[group] = next;
    for (int part = 0; part < parts; ++part) {
      next += std::exchange(places[part * count + group], next);
    }
  }
  ptr_[count] = rows;
  order_.reset(new uint32_t[rows]);
  prefer_huge_pages(order_.get(), rows * sizeof(uint32_t));
  each_row([order = order_.get()](uint32_t& place, uint32_t row) { order[place++] = row; });
}

}  // namespace pyg_knn
