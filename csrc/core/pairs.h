// The distances between all rows of two dense batches, and their derivative.
#pragma once

#include "core/minkowski.h"

namespace pyg_knn {

// Where the value for row i of `own` and row j of `other` is stored.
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

struct Distances : Pairs {
  void* output;
};

// The gradients of the rows, from that of the distances. Either output may be null, and in a
// triangle the second is.
struct Pull : Pairs {
  const void *gradients, *distances;
  bool one_gradient;  // it stands for all pairs
  void *output, *other_output;

  // Calls `body` with a job for each side that is wanted, which has that side as `own`.
  template <class Body>
  void each_side(Body body) const {
    if (output) body(*this);
    const Pairs turned{other, own,       batches, other_rows,      own_rows,
                       dim,   is_double, p,       Layout::kByOther};
    if (other_output) body(Pull{turned, gradients, distances, one_gradient, other_output, nullptr});
  }
};

}  // namespace pyg_knn
