// The distances between all rows of two dense batches, and their derivative.
#pragma once

#include "core/minkowski.h"

namespace pyg_knn {

// Where the value for row i of `own` and row j of `other` is stored. In the order of the constants
// in pyg_knn/ops/pairwise.py.
enum class Layout {
  kByOwn,     // [batches, own, other]
  kByOther,   // [batches, other, own]
  kTriangle,  // both are the same rows, and only i < j is stored, row after row
};

// No size is zero.
struct Pairs {
  const void *own, *other;  // [batches, rows, dim]
  int64_t batches;
  uint32_t own_rows, other_rows;
  int dim;
  bool is_double;
  double p;
  Layout layout;

  template <class T>
  PYG_KNN_INLINE const T* own_of(int64_t batch) const {
    return static_cast<const T*>(own) + batch * own_rows * dim;
  }

  template <class T>
  PYG_KNN_INLINE const T* other_of(int64_t batch) const {
    return static_cast<const T*>(other) + batch * other_rows * dim;
  }

  // Values lie in lines, one for each row of the side that comes first. This is where a line's
  // place 0 is, or would be.
  PYG_KNN_INLINE int64_t line(int64_t batch, uint32_t row) const {
    const uint32_t halves = layout == Layout::kTriangle;
    const uint32_t length = halves                     ? 2 * own_rows - 3
                            : layout == Layout::kByOwn ? other_rows
                                                       : own_rows;
    return batch * own_rows * other_rows - halves +
           (uint64_t{row} * (length - row * halves) >> halves);
  }

  PYG_KNN_INLINE bool own_comes_first(uint32_t i, uint32_t j) const {
    return layout == Layout::kTriangle ? i < j : layout == Layout::kByOwn;
  }

  PYG_KNN_INLINE int64_t offset(int64_t batch, uint32_t i, uint32_t j) const {
    const bool by_own = own_comes_first(i, j);
    return line(batch, by_own ? i : j) + (by_own ? j : i);
  }

  PYG_KNN_INLINE bool has(uint32_t i, uint32_t j) const {
    return i < own_rows && j < other_rows && (layout != Layout::kTriangle || i != j);
  }
};

// The layout is not kByOther.
struct Distances : Pairs {
  void* output;
};

// The gradient of `own`, from that of the distances.
struct Pull : Pairs {
  const void *gradients, *distances;
  bool one_gradient;  // it stands for all pairs
  void* output;
};

}  // namespace pyg_knn
