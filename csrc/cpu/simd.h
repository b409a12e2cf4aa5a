// Vectors as wide as the instruction set that this module is compiled for. The compiler's vector
// types do most of it; intrinsics supply the few operations that they cannot spell.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include <array>
#include <utility>

#include "core/minkowski.h"

namespace pyg_knn {

#if defined(__AVX512F__)
#define PYG_KNN_INTRINSIC(name) _mm512_##name
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
#define PYG_KNN_INTRINSIC(name) _mm256_##name
inline constexpr int kVectorBytes = 32;
#else
#if defined(__SSE2__)
#define PYG_KNN_INTRINSIC(name) _mm_##name
#endif
inline constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};

template <class T, int Bytes = kVectorBytes>
using Vector = typename VectorOf<T, Bytes>::Type;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class V>
PYG_KNN_INLINE V load(const void* address) {
  V vector;
  memcpy(&vector, address, sizeof(V));
  return vector;
}

template <class V>
PYG_KNN_INLINE void store(void* address, V vector) {
  memcpy(address, &vector, sizeof(V));
}

// Subtracting zero is exact even for -0, so it compiles to the broadcast alone.
template <class T>
PYG_KNN_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

#ifdef PYG_KNN_INTRINSIC
PYG_KNN_INLINE Vector<double> lesser(Vector<double> a, Vector<double> b) {
  return PYG_KNN_INTRINSIC(min_pd)(a, b);
}
PYG_KNN_INLINE Vector<double> greater(Vector<double> a, Vector<double> b) {
  return PYG_KNN_INTRINSIC(max_pd)(a, b);
}
PYG_KNN_INLINE Vector<float> lesser(Vector<float> a, Vector<float> b) {
  return PYG_KNN_INTRINSIC(min_ps)(a, b);
}
PYG_KNN_INLINE Vector<float> greater(Vector<float> a, Vector<float> b) {
  return PYG_KNN_INTRINSIC(max_ps)(a, b);
}
#endif

template <class T>
struct VectorArithmetic {
  using V = Vector<T>;

  static PYG_KNN_INLINE V max(V a, V b) { return greater(a, b); }

  static PYG_KNN_INLINE V fma(V a, V b, V c) {
#ifdef __FMA__
    if constexpr (sizeof(T) == 4) {
      return PYG_KNN_INTRINSIC(fmadd_ps)(a, b, c);
    } else {
      return PYG_KNN_INTRINSIC(fmadd_pd)(a, b, c);
    }
#else
    for (int i = 0; i < kLanes<T>; ++i) c[i] = std::fma(a[i], b[i], c[i]);
    return c;
#endif
  }
};

template <>
struct Arithmetic<Vector<float>> : VectorArithmetic<float> {};
template <>
struct Arithmetic<Vector<double>> : VectorArithmetic<double> {};

// A bit for each lane where a <= b.
template <class V>
PYG_KNN_INLINE uint32_t lanes_at_most(V a, V b) {
  constexpr bool kSingle = sizeof(a[0]) == 4;
#if defined(__AVX512F__)
  if constexpr (kSingle) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
  } else {
    return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ);
  }
#elif defined(PYG_KNN_INTRINSIC)
  if constexpr (kSingle) {
    return PYG_KNN_INTRINSIC(movemask_ps)(V(a <= b));
  } else {
    return PYG_KNN_INTRINSIC(movemask_pd)(V(a <= b));
  }
#else
  uint32_t bits = 0;
  for (int i = 0; i < kVectorBytes / (kSingle ? 4 : 8); ++i) bits |= uint32_t{a[i] <= b[i]} << i;
  return bits;
#endif
}

// A bit for each lane where a < b.
PYG_KNN_INLINE uint32_t lanes_under(Vector<int32_t> a, Vector<int32_t> b) {
#if defined(__AVX512F__)
  return _mm512_cmplt_epi32_mask(__m512i(a), __m512i(b));
#elif defined(PYG_KNN_INTRINSIC)
  return PYG_KNN_INTRINSIC(movemask_ps)(Vector<float>(a < b));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes<int32_t>; ++i) bits |= uint32_t{a[i] < b[i]} << i;
  return bits;
#endif
}

// A bit for each of a vector of unsigned values that does not pass `bound`.
template <class U>
PYG_KNN_INLINE uint32_t lanes_up_to(const U* values, U bound) {
  const auto vector = load<Vector<U>>(values), bounds = Vector<U>{} + bound;
#if defined(__AVX512F__)
  if constexpr (sizeof(U) == 4) return _mm512_cmple_epu32_mask(__m512i(vector), __m512i(bounds));
  return _mm512_cmple_epu64_mask(__m512i(vector), __m512i(bounds));
#elif defined(PYG_KNN_INTRINSIC)
  if constexpr (sizeof(U) == 4)
    return PYG_KNN_INTRINSIC(movemask_ps)(Vector<float>(vector <= bounds));
  return PYG_KNN_INTRINSIC(movemask_pd)(Vector<double>(vector <= bounds));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes<U>; ++i) bits |= uint32_t{vector[i] <= bounds[i]} << i;
  return bits;
#endif
}

// A bit for each lane where a != b.
PYG_KNN_INLINE uint32_t lanes_unequal(Vector<int64_t> a, Vector<int64_t> b) {
#if defined(__AVX512F__)
  return _mm512_cmpneq_epi64_mask(__m512i(a), __m512i(b));
#elif defined(__AVX2__)
  return _mm256_movemask_pd(Vector<double>(a != b));
#else
  return (a[0] != b[0]) | (a[1] != b[1]) << 1;
#endif
}

template <int Mask, class V, size_t... Lanes>
PYG_KNN_INLINE V swap_lanes(V vector, std::index_sequence<Lanes...>) {
  return V{vector[Lanes ^ Mask]...};
}

// Combines all lanes, into every one.
template <class V, int Mask = 1, class Combine>
PYG_KNN_INLINE V across_lanes(V vector, Combine combine) {
  constexpr int kCount = sizeof(V) / sizeof(vector[0]);
  if constexpr (Mask == kCount) {
    return vector;
  } else {
    return across_lanes<V, 2 * Mask>(
        combine(vector, swap_lanes<Mask>(vector, std::make_index_sequence<kCount>{})), combine);
  }
}

template <class V>
PYG_KNN_INLINE V greatest_lane(V vector) {
  return across_lanes(vector, [](V a, V b) { return greater(a, b); });
}

// Lanes past the first vector's are the second's.
template <int... Lanes, class V>
PYG_KNN_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lanes...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Lanes...});
#endif
}

template <int Mask, class V, size_t... Lanes>
PYG_KNN_INLINE void exchange_blocks(V& a, V& b, std::index_sequence<Lanes...>) {
  constexpr int kCount = sizeof...(Lanes);
  const auto first = shuffle<(Lanes & Mask ? kCount + Lanes - Mask : Lanes)...>(a, b);
  b = shuffle<(Lanes & Mask ? kCount + Lanes : Lanes + Mask)...>(a, b);
  a = first;
}

// Of as many vectors as one has lanes.
template <int Mask = 1, class V, int Count>
PYG_KNN_INLINE void transpose(V (&square)[Count]) {
  if constexpr (Mask < Count) {
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) {
      if (!(i & Mask)) {
        exchange_blocks<Mask>(square[i], square[i + Mask], std::make_index_sequence<Count>{});
      }
    }
    transpose<2 * Mask>(square);
  }
}

// The sums of several vectors of pairs, where `difference(c, i)` is for the lanes from i on.
template <class V, int Count, class Difference, class Metric = Euclid>
PYG_KNN_INLINE void sum_up(V (&sums)[Count], int dim, Difference difference, Metric metric = {}) {
  for (V& sum : sums) sum = V{};
  for (int c = 0; c < dim; ++c) {
#pragma GCC unroll 16
    for (int v = 0; v < Count; ++v) {
      sums[v] = metric.add(sums[v], difference(c, v * int{sizeof(V) / sizeof(sums[0][0])}));
    }
  }
}

// Appends those of kLanes<uint32_t> values that have a bit in `chosen`. It may write a whole
// vector.
PYG_KNN_INLINE uint32_t* append_chosen(uint32_t* end, const uint32_t* values, uint32_t chosen) {
#if defined(__AVX512F__)
  store(end, _mm512_maskz_compress_epi32(chosen, load<__m512i>(values)));
  return end + __builtin_popcount(chosen);
#elif defined(__AVX2__)
  // For each mask, the places of its bits, a byte to each.
  static constexpr auto kPlaces = [] {
    std::array<uint64_t, 256> places{};
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 7; bit >= 0; --bit) {
        if (mask >> bit & 1) places[mask] = places[mask] << 8 | bit;
      }
    }
    return places;
  }();
  const __m256i places = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kPlaces[chosen]));
  store(end, _mm256_permutevar8x32_epi32(load<__m256i>(values), places));
  return end + __builtin_popcount(chosen);
#else
  for (int i = 0; i < kLanes<uint32_t>; ++i) {
    *end = values[i];
    end += chosen >> i & 1;
  }
  return end;
#endif
}

PYG_KNN_INLINE constexpr uint32_t first_bits(int count) { return (uint64_t{1} << count) - 1; }

template <class Body>
PYG_KNN_INLINE void for_each_bit(uint32_t bits, Body body) {
  for (; bits; bits &= bits - 1) body(__builtin_ctz(bits));
}

}  // namespace pyg_knn
