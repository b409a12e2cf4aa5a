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

}  // namespace pyg_knn
