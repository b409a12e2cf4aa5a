// What the Minkowski distances need of SIMD vectors.
#pragma once

#include "cpu/columns.h"

namespace pyg_knn {

template <class V>
struct Maths<V, IfVector<V>> {
  using T = ScalarOf<V>;
  using Word = Pack<Bits<T>, count_of<V>()>;
  static constexpr Bits<T> kSign = Bits<T>{1} << (8 * sizeof(T) - 1);

  static PYG_KNN_INLINE V abs(V value) { return V(Word(value) & ~kSign); }

  static PYG_KNN_INLINE V sign(V value) {
    return abs(value) > 0 ? V((Word(value) & kSign) | Word(V{} + 1)) : V{};
  }

  static PYG_KNN_INLINE V sqrt(V value) {
#ifdef PYG_KNN_INTRINSIC
    if constexpr (sizeof(T) == 4) return PYG_KNN_INTRINSIC(sqrt_ps)(value);
    if constexpr (sizeof(T) == 8) return PYG_KNN_INTRINSIC(sqrt_pd)(value);
#endif
    for (int i = 0; i < count_of<V>(); ++i) value[i] = std::sqrt(value[i]);
    return value;
  }

  static PYG_KNN_INLINE V ratio(V a, V b) { return a / b; }

  static PYG_KNN_INLINE V multiply_add(V a, V b, V c) { return Columns<V>::multiply_add(a, b, c); }

  static __attribute__((noinline)) V pow(V base, T p) {
    const V exponent = log(base) * p, small = Columns<V>::exp(-abs(exponent));
    return exponent > 0 ? 1 / small : small;
  }

 private:
  // Of 2^n m, with m within a factor of root 2 from 1: the series in (m - 1) / (m + 1).
  static PYG_KNN_INLINE V log(V value) {
    using Signed = typename Columns<V>::Row;
    constexpr int kFraction = std::numeric_limits<T>::digits - 1, kTerms = sizeof(T) == 4 ? 5 : 11;
    const auto is_subnormal = value < std::numeric_limits<T>::min();
    const V lifted = is_subnormal ? value * T(0x1p64) : value;
    const Signed n = Signed(Word(lifted) - Word(V{} + T(M_SQRT1_2))) >> kFraction;
    const V m = V(Word(lifted) - (Word(n) << kFraction)), s = (m - 1) / (m + 1);
    V series{};
#pragma GCC unroll 16
    for (int i = kTerms - 1; i >= 0; --i)
      series = multiply_add(series, s * s, V{} + T(2) / (2 * i + 1));
    const V whole = __builtin_convertvector(n + (is_subnormal & -64), V);
    const V result = multiply_add(whole, V{} + T(M_LN2), series * s);
    return value == 0 ? V{} - kInfinity<T> : value < kInfinity<T> ? result : value;
  }
};

}  // namespace pyg_knn
