// Rows laid out for a matrix product, or for any other sum over the coordinates of pairs: a few
// rows of the other side meet a few vectors of these in registers.
#pragma once

#include <vector>

#include "cpu/maths.h"

namespace pyg_knn {

// Between them they fill the registers.
inline constexpr int kStripRows = 6, kPanelVectors = kVectorBytes == 64 ? 4 : 2;

template <class T>
class Panels {
  using V = Vector<T>;

 public:
  static constexpr int kPanelRows = kPanelVectors * kLanes<T>;

  // Zeros fill up the last vector.
  void resize(int64_t rows, int dim) {
    dim_ = dim;
    vectors_.resize(ceil_div(rows, kLanes<T>) * dim);
    std::fill(vectors_.end() - dim, vectors_.end(), V{});
  }

  void set(int64_t row, const T* values) {
    T* target = reinterpret_cast<T*>(vectors_.data() + row / kLanes<T> * dim_) + row % kLanes<T>;
    for (int64_t c = 0, dim = dim_; c < dim; ++c) target[c * kLanes<T>] = values[c];
  }

  // Meets `strip` with the rows from `begin`, a multiple of the lanes, to `end`. Each sum is
  // `start(first_row)`, then `add(sum, own, theirs)`, and goes to `take(i, first_row, sum)`.
  template <class Start, class Add, class Take>
  PYG_KNN_INLINE void meet(const T* const (&strip)[kStripRows], int64_t begin, int64_t end,
                           Start start, Add add, Take take) const {
    for (; end - begin > kPanelRows - kLanes<T>; begin += kPanelRows) {
      meet_some<kPanelVectors>(strip, begin, start, add, take);
    }
    for (; begin < end; begin += kLanes<T>) meet_some<1>(strip, begin, start, add, take);
  }

 private:
  template <int Count, class Start, class Add, class Take>
  PYG_KNN_INLINE void meet_some(const T* const (&strip)[kStripRows], int64_t first, Start start,
                                Add add, Take take) const {
    V sums[kStripRows * Count];
    add_up<Count>(sums, strip, first, start, add);
#pragma GCC unroll 32
    for (int n = 0; n < kStripRows * Count; ++n)
      take(n / Count, first + n % Count * kLanes<T>, sums[n]);
  }

  // The sums are a copy, which stays in registers whatever the caller does with `results`.
  template <int Count, class Start, class Add>
  PYG_KNN_INLINE void add_up(V* results, const T* const (&strip)[kStripRows], int64_t first,
                             Start start, Add add) const {
    const int64_t dim = dim_;
    const V* panel = vectors_.data() + first / kLanes<T> * dim;
    V sums[kStripRows * Count];
#pragma GCC unroll 32
    for (int n = 0; n < kStripRows * Count; ++n) sums[n] = start(first + n % Count * kLanes<T>);
    int64_t c = 0;
    do {
#pragma GCC unroll 32
      for (int n = 0; n < kStripRows * Count; ++n) {
        sums[n] = add(sums[n], broadcast(strip[n / Count][c]), panel[n % Count * dim + c]);
      }
    } while (++c < dim);
#pragma GCC unroll 32
    for (int n = 0; n < kStripRows * Count; ++n) results[n] = sums[n];
  }

  std::vector<V> vectors_;  // [rows / lanes][dim]
  int dim_;
};

// Rows `first ...` of `count`. The last stands in for any that are missing.
template <class T>
PYG_KNN_INLINE void point_at_strip(const T* (&strip)[kStripRows], const T* rows, int64_t first,
                                   int64_t count, int dim) {
  for (int i = 0; i < kStripRows; ++i) strip[i] = rows + lesser(first + i, count - 1) * dim;
}

}  // namespace pyg_knn
