// The Euclidean formula: from zero, sum = fma(difference, difference, sum) over the coordinates
// in order. Padding with zero coordinates changes nothing. A box's bound runs the same formula on
// gaps that are no larger than any difference; rounding is monotone, so it needs no epsilon.
//
// Cosine search is the same sum between unit vectors, which is 2 - 2 cos without the cancellation.
// `V` is a scalar or, on the CPU, a SIMD vector of them.
#pragma once

#include <type_traits>

#include "core/portable.h"

namespace pyg_knn {

// Specialised by cpu/simd.h for vectors.
template <class V>
struct Arithmetic {
  static PYG_KNN_INLINE V fma(V a, V b, V c) { return std::fma(a, b, c); }
#ifdef __CUDA_ARCH__
  static PYG_KNN_INLINE V max(V a, V b) { return std::fmax(a, b); }
#else
  static PYG_KNN_INLINE V max(V a, V b) { return greater(a, b); }
#endif
};

template <class V>
PYG_KNN_INLINE V add_term(V sum, V difference) {
  return Arithmetic<V>::fma(difference, difference, sum);
}

// How far apart two intervals are along one axis.
template <class V>
PYG_KNN_INLINE V gap(V a_low, V a_high, V b_low, V b_high) {
  return Arithmetic<V>::max(Arithmetic<V>::max(a_low - b_high, b_low - a_high), V{});
}

// A zero vector has no direction. It is stored this far along the first axis, so that any sum
// with it is recognised: sums between unit vectors end at 4, and those with it start at 49.
inline constexpr int kZeroVectorMark = 8;

// Gives pairs with a zero vector the sum of a right angle. NaN stays NaN.
template <class V>
PYG_KNN_INLINE V cosine_sum(V sum, V query_first) {
  const V marked = query_first > 2 ? sum + 32 : sum;
  return marked > 16 ? V{} + 2 : sum;
}

// Any box may hold a zero vector, so none is known to be further than a right angle.
template <class V>
PYG_KNN_INLINE V cosine_bound(V sum, V query_first) {
  return lesser(cosine_sum(sum, query_first), V{} + 2);
}

// A team shares out a vector's coordinates, a member to each of kSize in a row. This one is alone.
struct Solo {
  static constexpr int kSize = 1;

  PYG_KNN_INLINE int member() const { return 0; }
  PYG_KNN_INLINE double largest(double own) const { return own; }
  PYG_KNN_INLINE double add_terms(double sum, double own) const { return add_term(sum, own); }
};

// Dividing by the largest coordinate first avoids overflow, and gives parallel vectors the same
// unit vector bit for bit. A non-finite vector stays non-finite.
PYG_KNN_EITHER_SIDE
template <class T, class Team = Solo>
PYG_KNN_INLINE void to_unit_vector(const T* vector, int dim, T* unit, Team team = {}) {
  double largest = 0, sum = 0;
  for (int c = team.member(); c < dim; c += Team::kSize) {
    largest = is_finite(vector[c]) ? greater<double>(std::fabs(vector[c]), largest) : kNaN<double>;
  }
  largest = team.largest(largest);
  if (largest == 0) {
    for (int c = team.member(); c < dim; c += Team::kSize) unit[c] = c == 0 ? kZeroVectorMark : 0;
    return;
  }
  for (int c = team.member(); c - team.member() < dim; c += Team::kSize) {
    sum = team.add_terms(sum, c < dim ? vector[c] / largest : 0);
  }
  const double norm = std::sqrt(sum);
  for (int c = team.member(); c < dim; c += Team::kSize) unit[c] = T(vector[c] / largest / norm);
}

}  // namespace pyg_knn
