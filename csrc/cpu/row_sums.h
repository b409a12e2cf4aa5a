// The formula of core/metric.h on rows that lie apart, a row to a lane.
#pragma once

#include "cpu/simd.h"

namespace pyg_knn {

// The exact sums between a query and a point for each lane.
template <class T>
Vector<T> exact_sums(const T* query, const T* const* points, int dim) {
  constexpr int kSize = kLanes<T>;
  Vector<T> sum{};
  int c = 0;
  for (; c + kSize <= dim; c += kSize) {
    Vector<T> square[kSize];
#pragma GCC unroll 16
    for (int i = 0; i < kSize; ++i) square[i] = load<Vector<T>>(points[i] + c);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kSize; ++i) sum = add_term(sum, square[i] - query[c + i]);
  }
  for (; c < dim; ++c) {
    Vector<T> coordinates;
#pragma GCC unroll 16
    for (int i = 0; i < kSize; ++i) coordinates[i] = points[i][c];
    sum = add_term(sum, coordinates - query[c]);
  }
  return sum;
}

// Of `count` consecutive rows, into whole vectors. D is the dimension, or 0 if only `dim` knows it.
template <int D, class T>
PYG_KNN_INLINE void sum_rows(const T* query, const T* rows, int count, int dim,
                             T* __restrict sums) {
  if constexpr (D > 0) {
    for (int i = 0; i < count; ++i) {
      T sum = 0;
      for (int c = 0; c < D; ++c) sum = add_term(sum, rows[i * D + c] - query[c]);
      sums[i] = sum;
    }
  } else {
    for (int first = 0; first < count; first += kLanes<T>) {
      const T* points[kLanes<T>];
      for (int i = 0; i < kLanes<T>; ++i)
        points[i] = rows + int64_t{lesser(first + i, count - 1)} * dim;
      store(sums + first, exact_sums(query, points, dim));
    }
  }
}

}  // namespace pyg_knn
