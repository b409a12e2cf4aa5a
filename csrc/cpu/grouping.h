// The groups of a reduction as a ptr, and the order of the rows that goes with it.
#pragma once

#include <memory>
#include <vector>

#include "core/reduction.h"
#include "cpu/threads.h"

namespace pyg_knn {

// Small jobs are done before another thread would wake.
inline int threads_for(int64_t values) {
  constexpr int64_t kValuesOfThread = 16384;
  return values < 2 * kValuesOfThread ? 1
                                      : lesser<int64_t>(thread_count(), values / kValuesOfThread);
}

inline Span share_of(uint32_t size, int64_t part, int64_t parts) {
  return {uint32_t(size * part / parts), uint32_t(size * (part + 1) / parts)};
}

bool is_in_range(const int64_t* index, uint32_t size, uint32_t limit);
bool has_right_ptr(const Groups& groups);

class Grouping {
 public:
  explicit Grouping(const Groups& groups)
      : groups_(groups), ptr_(new uint32_t[groups.count + size_t{1}]) {}

  // Serves a right ptr, and a sorted index in range. It soon gives up on anything else.
  bool try_in_place();

  // For an index in range. Rows ascend within a group.
  void sort();

  Span span_of(uint32_t group) const { return {ptr_[group], ptr_[group + 1]}; }
  const uint32_t* ptr() const { return ptr_.get(); }
  const uint32_t* order() const { return order_.get(); }  // null if position p is row p

 private:
  bool write_starts(Span rows, uint64_t last_group);

  Groups groups_;
  std::unique_ptr<uint32_t[]> ptr_, order_;
};

}  // namespace pyg_knn
