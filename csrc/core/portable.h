// What lets one definition serve the host and the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#define PYG_KNN_INLINE __host__ __device__ __forceinline__
// For a template whose callback may be for the host alone, or for the device.
#define PYG_KNN_EITHER_SIDE _Pragma("nv_exec_check_disable")
#else
#define PYG_KNN_INLINE inline __attribute__((always_inline))
#define PYG_KNN_EITHER_SIDE
#endif

namespace pyg_knn {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();
template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

// An unsigned integer as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <class To, class From>
PYG_KNN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
PYG_KNN_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
PYG_KNN_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

PYG_KNN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

PYG_KNN_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The number of bits that `value` takes.
PYG_KNN_INLINE constexpr int bit_width(uint64_t value) {
  int bits = 0;
  for (; value; value >>= 1) ++bits;
  return bits;
}

template <class T>
PYG_KNN_INLINE bool is_finite(T value) {
  return std::fabs(value) < kInfinity<T>;
}

}  // namespace pyg_knn
