// The Minkowski distances. Each is `root` of a sum that `add` builds over the coordinates in order,
// from zero. Zero differences add nothing, and a NaN stays. Searches rank by the sum.
//
//   bound(sum)                              makes a sum of gaps no larger than any of differences
//   pull(total, difference, weight, scale)  adds a coordinate's derivative to `total`, given
//                                           weight(gradient, distance) and scale(distance)
//
// Where a derivative does not exist it is torch's: zero at a kink, and whole for each tied maximum.
#pragma once

#include "core/metric.h"

namespace pyg_knn {

// Specialised by cpu/maths.h for vectors. No base is negative, no exponent is zero, and a
// divisor is a square root.
template <class V, class = void>
struct Maths {
  static PYG_KNN_INLINE V abs(V value) { return std::fabs(value); }
  static PYG_KNN_INLINE V sqrt(V value) { return std::sqrt(value); }
  static PYG_KNN_INLINE V sign(V value) { return std::copysign(V(abs(value) > 0), value); }
  static PYG_KNN_INLINE V multiply_add(V a, V b, V c) { return std::fma(a, b, c); }
#ifdef __CUDA_ARCH__
  static __device__ __forceinline__ float pow(float base, float p) {
    return exp2f(p * __log2f(base));
  }
  static __device__ __forceinline__ float ratio(float a, float b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
  }
  static __device__ __forceinline__ double ratio(double a, double b) { return a / b; }
  static __device__ __noinline__ double pow(double base, double p) {
    constexpr int kMostFactors = 8;
    const int factors = p;
    if (factors != p || factors < 1 || factors > kMostFactors) return ::pow(base, p);
    double product = base;
    for (int n = 1; n < factors; ++n) product *= base;
    return product;
  }
#else
  static PYG_KNN_INLINE V ratio(V a, V b) { return a / b; }
  static PYG_KNN_INLINE V pow(V base, V p) { return std::pow(base, p); }
#endif
};

struct PlainSum {
  static constexpr bool kUsesDistance = false, kUsesScale = false;

  template <class V>
  PYG_KNN_INLINE V root(V sum) const {
    return sum;
  }
  template <class V>
  PYG_KNN_INLINE V bound(V sum) const {
    return sum;
  }
  template <class V>
  PYG_KNN_INLINE V weight(V gradient, V) const {
    return gradient;
  }
  template <class V>
  PYG_KNN_INLINE V scale(V distance) const {
    return distance;
  }
};

// p = 2
struct Euclid : PlainSum {
  static constexpr bool kUsesDistance = true;

  template <class V>
  PYG_KNN_INLINE V add(V sum, V difference) const {
    return add_term(sum, difference);
  }
  template <class V>
  PYG_KNN_INLINE V root(V sum) const {
    return Maths<V>::sqrt(sum);
  }
  template <class V>
  PYG_KNN_INLINE V weight(V gradient, V distance) const {
    return distance == 0 ? V{} : Maths<V>::ratio(gradient, distance);
  }
  template <class V>
  PYG_KNN_INLINE V pull(V total, V difference, V weight, V) const {
    return Maths<V>::multiply_add(difference, weight, total);
  }
};

// p = 1
struct Taxicab : PlainSum {
  template <class V>
  PYG_KNN_INLINE V add(V sum, V difference) const {
    return sum + Maths<V>::abs(difference);
  }
  template <class V>
  PYG_KNN_INLINE V pull(V total, V difference, V weight, V) const {
    return Maths<V>::multiply_add(Maths<V>::sign(difference), weight, total);
  }
};

// p = infinity
struct Chebyshev : PlainSum {
  static constexpr bool kUsesDistance = true, kUsesScale = true;

  template <class V>
  PYG_KNN_INLINE V add(V sum, V difference) const {
    const V size = Maths<V>::abs(difference);
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(V) == 4) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(sum) : "f"(size));
      return sum;
    }
#endif
    return size == size ? greater(size, sum) : size;
  }
  template <class V>
  PYG_KNN_INLINE V pull(V total, V difference, V weight, V scale) const {
    const V own = Maths<V>::abs(difference) == scale ? weight : V{};
    return Taxicab{}.pull(total, difference, own, scale);
  }
};

// p = 0: how many coordinates differ.
struct Hamming : PlainSum {
  template <class V>
  PYG_KNN_INLINE V add(V sum, V difference) const {
    const V size = Maths<V>::abs(difference);
    return sum + (size > 0 ? V{} + 1 : size);
  }
  template <class V>
  PYG_KNN_INLINE V pull(V total, V, V, V) const {
    return total;
  }
};

// Any other p. Its powers are approximate, differ between devices, and may not be monotone.
template <class T>
struct Power : PlainSum {
  static constexpr bool kUsesDistance = true, kUsesScale = true;

  T p;

  template <class V>
  PYG_KNN_INLINE V add(V sum, V difference) const {
    return sum + Maths<V>::pow(Maths<V>::abs(difference), p);
  }
  template <class V>
  PYG_KNN_INLINE V root(V sum) const {
    return Maths<V>::pow(sum, 1 / p);
  }
  template <class V>
  PYG_KNN_INLINE V bound(V sum) const {
    return lesser(V{} + kLargest<T>, sum) * T(0.99);
  }
  template <class V>
  PYG_KNN_INLINE V scale(V distance) const {
    return distance == 0 ? V{} : 1 / distance;
  }
  template <class V>
  PYG_KNN_INLINE V pull(V total, V difference, V weight, V scale) const {
    const V share = Maths<V>::abs(difference) * scale;
    const V own = share == 0 ? V{} : weight * Maths<V>::pow(share, p - 1);
    return Taxicab{}.pull(total, difference, own, scale);
  }
};

// The two ways to hold a p. `with<T>(body)` calls `body` with its metric.
struct OnlyEuclid {
  OnlyEuclid() = default;
  PYG_KNN_INLINE explicit OnlyEuclid(double) {}

  PYG_KNN_EITHER_SIDE
  template <class T, class Body>
  PYG_KNN_INLINE auto with(Body body) const {
    return body(Euclid{});
  }
};

struct AnyOrder {
  double p;

  PYG_KNN_EITHER_SIDE
  template <class T, class Body>
  PYG_KNN_INLINE auto with(Body body) const {
    // A p that float32 cannot tell from one of these is that one.
    const T order = p;
    if (order == 2) return body(Euclid{});
    if (order == 1) return body(Taxicab{});
    if (order == 0) return body(Hamming{});
    if (order == kInfinity<T>) return body(Chebyshev{});
    return body(Power<T>{{}, order});
  }
};

}  // namespace pyg_knn
