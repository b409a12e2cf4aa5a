// A candidate neighbour as one ordered value: by distance, then by index. Ties then need no code.
// Distances are never negative or NaN here, so their bits order as they do.
#pragma once

#include "core/portable.h"

namespace pyg_knn {

inline constexpr uint32_t kNoIndex = 0xffffffff;

// For the unsigned ranks of core/selection.h, which stand in for the distance.
template <class T>
struct Key {
  using Word = std::conditional_t<sizeof(T) == 4, uint64_t, unsigned __int128>;
  Word bits;

  Key() = default;
  PYG_KNN_INLINE explicit Key(Word word) : bits(word) {}
  PYG_KNN_INLINE Key(T rank, uint32_t index) : bits(Word{rank} << 32 | index) {}
  PYG_KNN_INLINE T distance() const { return T(bits >> 32); }
  PYG_KNN_INLINE uint32_t index() const { return uint32_t(bits); }
  PYG_KNN_INLINE bool operator<(Key other) const { return bits < other.bits; }
};

template <>
struct Key<float> {
  uint64_t bits;

  Key() = default;
  PYG_KNN_INLINE Key(float distance, uint32_t index)
      : bits(uint64_t{bit_cast<uint32_t>(distance)} << 32 | index) {}
  PYG_KNN_INLINE float distance() const { return bit_cast<float>(uint32_t(bits >> 32)); }
  PYG_KNN_INLINE uint32_t index() const { return uint32_t(bits); }

  PYG_KNN_INLINE bool operator<(Key other) const {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
    // These bits are also a finite double. Where doubles are fast, their idle unit compares in one
    // instruction what takes the busy integer unit two.
    return bit_cast<double>(bits) < bit_cast<double>(other.bits);
#else
    return bits < other.bits;
#endif
  }
};

template <>
struct Key<double> {
  double distance_;
  uint32_t index_;

  Key() = default;
  PYG_KNN_INLINE Key(double distance, uint32_t index) : distance_(distance), index_(index) {}
  PYG_KNN_INLINE double distance() const { return distance_; }
  PYG_KNN_INLINE uint32_t index() const { return index_; }

  PYG_KNN_INLINE bool operator<(Key other) const {
    const auto mine = bit_cast<uint64_t>(distance_), theirs = bit_cast<uint64_t>(other.distance_);
    return mine < theirs + (index_ < other.index_);
  }
};

// A key of the index alone, for the rows of a radius search.
struct ByIndex;

template <>
struct Key<ByIndex> {
  uint32_t index_;

  PYG_KNN_INLINE uint32_t index() const { return index_; }
  PYG_KNN_INLINE bool operator<(Key other) const { return index_ < other.index_; }
};

// An empty slot. It follows every real key, even one whose distance overflowed.
template <class T>
PYG_KNN_INLINE Key<T> no_key() {
  if constexpr (std::is_same_v<T, ByIndex>) {
    return {kNoIndex};
  } else {
    return {std::is_integral_v<T> ? kLargest<T> : kInfinity<T>, kNoIndex};
  }
}

// No key precedes this one. It fills the slots of a list that are not to be searched for.
template <class T>
PYG_KNN_INLINE Key<T> least_key() {
  return Key<T>{};
}

template <class T>
PYG_KNN_INLINE void keep_lesser(Key<T>& kept, Key<T> other) {
  if (other < kept) kept = other;
}

template <class T>
PYG_KNN_INLINE void order(Key<T>& low, Key<T>& high) {
  const Key<T> a = low, b = high;
  const bool swap = b < a;
  low = swap ? b : a;
  high = swap ? a : b;
}

PYG_KNN_INLINE void order(Key<ByIndex>& low, Key<ByIndex>& high) {
  const uint32_t a = low.index(), b = high.index();
  low = {lesser(a, b)};
  high = {greater(a, b)};
}

// A value from `low` to `high` that exactly `wanted` values do not pass, or if ties forbid that,
// the least that more do not. `any(open)` lets searches that run side by side end together.
PYG_KNN_EITHER_SIDE
template <class Unsigned, class Count, class Any>
PYG_KNN_INLINE Unsigned bisect(Unsigned low, Unsigned high, uint32_t wanted, Count count_up_to,
                               Any any) {
  while (any(low < high)) {
    const Unsigned middle = low + (high - low) / 2;
    const uint32_t count = count_up_to(middle);
    high = count >= wanted ? middle : high;
    low = count > wanted ? low : middle + (count < wanted);
  }
  return high;
}

}  // namespace pyg_knn
