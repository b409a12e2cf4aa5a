// A ragged batch of points. Examples are consecutive ranges of positions, given by a sorted batch
// vector or by offsets. Both are searched in place, so neither is converted to the other and the
// number of examples need not be known.
#pragma once

#include "core/portable.h"

namespace pyg_knn {

// Positions [begin, end). A cloud has fewer than 2^31 points.
struct Span {
  uint32_t begin, end;

  PYG_KNN_INLINE uint32_t size() const { return end - begin; }
  PYG_KNN_INLINE bool holds(uint32_t position) const { return position - begin < size(); }
};

// Where `value` stands among sorted values. The two searches share a loop so that their loads
// overlap. Unsorted values give a meaningless range, but are never read out of bounds.
PYG_KNN_INLINE Span equal_range(const int64_t* values, uint32_t length, int64_t value) {
  if (length == 0) return {0, 0};
  if (values[0] == value && values[length - 1] == value) return {0, length};
  uint32_t begin = 0, end = 0;
  while (length > 1) {
    const uint32_t half = length / 2;
    begin += values[begin + half - 1] < value ? half : 0;
    end += values[end + half - 1] <= value ? half : 0;
    length -= half;
  }
  return {begin + (values[begin] < value), end + (values[end] <= value)};
}

struct Cloud {
  const void* points;    // [size, dim], row-major
  const uint32_t* ids;   // the caller's index of each position, or null where they are equal
  const int64_t* batch;  // [size] or null
  const int64_t* ptr;    // [ptr_size] or null; with neither, all points are example 0
  uint32_t size;
  uint32_t ptr_size;

  template <class T>
  PYG_KNN_INLINE const T* row(uint32_t position, int dim) const {
    return static_cast<const T*>(points) + int64_t{position} * dim;
  }

  PYG_KNN_INLINE uint32_t id(uint32_t position) const { return ids ? ids[position] : position; }

  PYG_KNN_INLINE int64_t example_at(uint32_t position) const {
    if (batch) return batch[position];
    return ptr ? int64_t{equal_range(ptr, ptr_size, position).end} - 1 : 0;
  }

  // Whether a position is in an example that `example_at` has given, without a search.
  PYG_KNN_INLINE bool is_in(uint32_t position, int64_t example) const {
    return batch ? batch[position] == example : span_of(example).holds(position);
  }

  // An example that this cloud does not have is empty.
  PYG_KNN_INLINE Span span_of(int64_t example) const {
    if (batch) return equal_range(batch, size, example);
    if (!ptr) return {0, example == 0 ? size : 0};
    if (example < 0 || example >= int64_t{ptr_size} - 1) return {0, 0};
    return {uint32_t(ptr[example]), uint32_t(ptr[example + 1])};
  }
};

// The spans of ascending examples. The CPU gallops on from the last, which many small ones need.
class Spans {
 public:
  PYG_KNN_INLINE explicit Spans(const Cloud& cloud) : cloud_(cloud) {}

  PYG_KNN_INLINE Span of(int64_t example) {
#ifndef __CUDA_ARCH__
    if (const int64_t* batch = cloud_.batch) {
      const uint32_t begin = end_ = first_past(batch, [&](int64_t own) { return own >= example; });
      return {begin, end_ = first_past(batch, [&](int64_t own) { return own > example; })};
    }
#endif
    return cloud_.span_of(example);
  }

 private:
  template <class Test>
  uint32_t first_past(const int64_t* batch, Test is_past) const {
    int64_t low = end_, step = 1;
    for (; low + step <= cloud_.size && !is_past(batch[low + step - 1]); step *= 2) low += step;
    while (step /= 2)
      low += low + step <= cloud_.size && !is_past(batch[low + step - 1]) ? step : 0;
    return low;
  }

  const Cloud& cloud_;
  uint32_t end_ = 0;
};

}  // namespace pyg_knn
