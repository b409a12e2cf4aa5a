// Neighbouring columns of a row in one SIMD vector: conversions, ragged ends and the exponential.
#pragma once

#include "core/reducers.h"
#include "cpu/simd.h"

namespace pyg_knn {

template <class T, int Count>
using Pack = Vector<T, Count * sizeof(T)>;

template <class V>
using IfVector = std::enable_if_t<!std::is_arithmetic_v<V>>;

template <class V>
struct Columns<V, IfVector<V>> {
  using Scalar = std::decay_t<decltype(V{}[0])>;
  using Row = decltype(V{} < V{});
  static constexpr int kCount = sizeof(V) / sizeof(Scalar);

  // Fused only where that is fast.
  static PYG_KNN_INLINE V multiply_add(V a, V b, V c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    if constexpr (sizeof(V) == kVectorBytes) return pyg_knn::Arithmetic<V>::fma(a, b, c);
#endif
    return a * b + c;
  }

  // For values that are not positive: 2^n exp(rest), with Taylor's series for |rest| < 0.35.
  static PYG_KNN_INLINE V exp(V value) {
    using Arithmetic = std::numeric_limits<Scalar>;
    constexpr bool kSingle = sizeof(Scalar) == 4;
    constexpr int kFraction = Arithmetic::digits - 1, kTerms = kSingle ? 7 : 13;
    // Adding this rounds to an integer, and leaves it in the low bits.
    constexpr Scalar kRounder = 3 * Scalar(int64_t{1} << (kFraction - 1));
    constexpr Scalar kLog2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42ffp-1;
    constexpr Scalar kLog2Low = 0.693147180559945309417232121458176568L - kLog2High;
    constexpr Scalar kUnderflow = kSingle ? -104 : -746;

    const V bounded = value < kUnderflow ? V{} : value;
    const V shifted = multiply_add(bounded, V{} + Scalar(M_LOG2E), V{} + kRounder);
    const V n = shifted - kRounder;
    const V rest = multiply_add(n, V{} - kLog2Low, multiply_add(n, V{} - kLog2High, bounded));
    constexpr auto kFactors = [] {
      std::array<Scalar, kTerms + 1> factors{1};
      for (int i = 1; i <= kTerms; ++i) factors[i] = factors[i - 1] / i;
      return factors;
    }();
    V series = V{} + kFactors[kTerms];
#pragma GCC unroll 16
    for (int i = kTerms - 1; i >= 0; --i) series = multiply_add(series, rest, V{} + kFactors[i]);
    // In two factors, so that the result may be subnormal.
    constexpr int kLift = 64;
    using Word = Pack<Bits<Scalar>, kCount>;
    const V power = V((Word(shifted) + (Arithmetic::max_exponent - 1 + kLift)) << kFraction);
    return value < kUnderflow ? V{} : series * power * Scalar(0x1p-64);
  }
};

template <class V>
constexpr int count_of() {
  if constexpr (std::is_arithmetic_v<V>) {
    return 1;
  } else {
    return Columns<V>::kCount;
  }
}

template <class T>
using Raw = std::conditional_t<std::is_arithmetic_v<T>, T, uint16_t>;

template <class V, class T, int Count = count_of<V>()>
PYG_KNN_INLINE V widen(Pack<Raw<T>, Count> raw) {
  if constexpr (std::is_arithmetic_v<T>) {
    return __builtin_convertvector(raw, V);
  } else {
#ifdef __F16C__
    if constexpr (!std::is_same_v<T, BFloat>) {
      if constexpr (Count == 4) return _mm_cvtph_ps(__m128i{bit_cast<int64_t>(raw)});
      if constexpr (Count == 8) return _mm256_cvtph_ps(__m128i(raw));
      if constexpr (Count == 16) return V(_mm512_cvtph_ps(__m256i(raw)));
    }
#endif
    using Word = Pack<uint32_t, Count>;
    const Word bits = __builtin_convertvector(raw, Word) << 16;
    if constexpr (std::is_same_v<T, BFloat>) return V(bits);
    // As a float32 it is 2^112 too small, subnormal or not.
    const Word size = bits << 1 >> 4;
    const Word scaled = size >= 31 << 23 ? size | 255 << 23 : Word(V(size) * 0x1p112f);
    return V(scaled | bits >> 31 << 31);
  }
}

// Rounds to the nearest, and ties to even.
template <class T, class V, int Count = count_of<V>()>
PYG_KNN_INLINE Pack<Raw<T>, Count> narrow(V value) {
  using Result = Pack<Raw<T>, Count>;
  if constexpr (std::is_arithmetic_v<T>) {
    return __builtin_convertvector(value, Result);
  } else {
#ifdef __F16C__
    if constexpr (!std::is_same_v<T, BFloat>) {
      constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT;
      if constexpr (Count == 4) return bit_cast<Result>(_mm_cvtps_ph(value, kNearest)[0]);
      if constexpr (Count == 8) return Result(_mm256_cvtps_ph(value, kNearest));
      if constexpr (Count == 16) return Result(_mm512_cvtps_ph(value, kNearest));
    }
#endif
    using Word = Pack<uint32_t, Count>;
    const auto drop = [](Word word, int bits) {
      return (word + ((1u << (bits - 1)) - 1) + (word >> bits & 1)) >> bits;
    };
    Word bits;
    if constexpr (std::is_same_v<T, BFloat>) {
      bits = drop(Word(value), 16);
    } else {
      const V size = V(Word(value) << 1 >> 1);
      // Beside 0.5, a float32 has the steps of a subnormal half.
      bits = size < 0x1p-14f ? Word(size + 0.5f) & 0x7ff : drop(Word(size) - (112 << 23), 13);
      bits = (size < 0x1p16f ? bits : 31 << 10) | Word(value) >> 31 << 15;
    }
    return __builtin_convertvector(value == value ? bits : 0x7fff, Result);
  }
}

// Loads whole vectors, so lanes past a row's end hold the next row, or zero past the array's end.
template <class V, int Count, class T>
PYG_KNN_INLINE void load_columns(V (&vectors)[Count], const T* address, const T* array_end) {
  if constexpr (std::is_arithmetic_v<V>) {
    vectors[0] = *address;
  } else {
    Raw<T> last[Count * count_of<V>()];
    if (__builtin_expect(array_end - address < Count * count_of<V>(), false)) {
      // A call to memcpy would make the compiler keep the caller's vectors in memory.
      volatile Raw<T>* copy = last;
      for (int i = 0; i < Count * count_of<V>(); ++i) {
        copy[i] = i < array_end - address ? load<Raw<T>>(address + i) : 0;
      }
      address = reinterpret_cast<const T*>(last);
    }
#pragma GCC unroll 4
    for (int k = 0; k < Count; ++k) {
      vectors[k] = widen<V, T>(load<Pack<Raw<T>, count_of<V>()>>(address + k * count_of<V>()));
    }
  }
}

// Stores the first `count` lanes, which is positive and may be more than there are.
template <class T, class V>
PYG_KNN_INLINE void store_columns(T* address, V value, int64_t count) {
  if constexpr (std::is_arithmetic_v<V>) {
    *address = value;
  } else {
    const auto raw = narrow<T>(value);
    if (count >= count_of<V>()) return store(address, raw);
#ifdef __AVX512BW__
    const uint64_t bytes = _bzhi_u64(~uint64_t{0}, count * sizeof(T));
    if constexpr (sizeof(raw) == 64) return _mm512_mask_storeu_epi8(address, bytes, __m512i(raw));
    if constexpr (sizeof(raw) == 32) return _mm256_mask_storeu_epi8(address, bytes, __m256i(raw));
    if constexpr (sizeof(raw) == 16) return _mm_mask_storeu_epi8(address, bytes, __m128i(raw));
#endif
    Raw<T> lanes[count_of<V>()];
    store(lanes, raw);
    constexpr int kCount = count_of<V>();
#pragma GCC unroll 16
    for (int i = 0; i < kCount - 1; ++i) {
      if (i < count) store(address + i, lanes[i]);
    }
  }
}

// The others are zero.
template <class V>
PYG_KNN_INLINE V first_lanes(V vector, int32_t count) {
  typename Columns<V>::Row lanes{};
  for (int i = 0; i < count_of<V>(); ++i) lanes[i] = i;
  return lanes < count ? vector : V{};
}

template <class V>
PYG_KNN_INLINE V sum_of_lanes(V vector) {
  return across_lanes(vector, [](V a, V b) { return a + b; });
}

// An array of rows of `width` columns.
template <class T>
struct Matrix {
  const T *values, *end;
  int64_t width;

  Matrix(const void* array, int64_t rows, int64_t width)
      : values(static_cast<const T*>(array)),
        end(values + (array ? rows * width : 0)),
        width(width) {}

  PYG_KNN_INLINE const T* at(int64_t row, int64_t column) const {
    return values + row * width + column;
  }

  template <class V>
  PYG_KNN_INLINE V get(int64_t row, int64_t column) const {
    V vector[1];
    load_columns(vector, at(row, column), end);
    return vector[0];
  }
};

// One value, in every lane.
template <class V, class T>
PYG_KNN_INLINE V load_scalar(const T* address) {
  if constexpr (std::is_arithmetic_v<T>) {
    return ScalarOf<V>(*address) - V{};
  } else {
    return widen<V, T>(Pack<uint16_t, count_of<V>()>{} + address->bits);
  }
}

// Calls `body(V{})` with the vector that suits rows of this width.
template <class T, class Body>
auto with_vector(int64_t width, Body body) {
  if (width * sizeof(Wide<T>) <= 16) return body(Vector<Wide<T>, 16>{});
  return body(Vector<Wide<T>>{});
}

}  // namespace pyg_knn
