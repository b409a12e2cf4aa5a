// The k best values of each row. A value becomes an unsigned rank, lower for better ones, which
// joins its index in a key. Keys are all different, so every algorithm chooses the same ones.
#pragma once

#include "core/key.h"

namespace pyg_knn {

// Values are handled as signed integers of their size, whatever their type.
template <class Raw>
using Rank = std::conditional_t<sizeof(Raw) == 8, uint64_t, uint32_t>;

template <class Body>
auto with_raw(int bytes, Body body) {
  return bytes == 8 ? body(int64_t{}) : bytes == 4 ? body(int32_t{}) : body(int16_t{});
}

// The two zeros are equal, and every NaN is the largest value.
template <class Raw>
struct Ranking {
  using Signed = std::make_signed_t<Rank<Raw>>;
  static constexpr int kShift = 8 * (sizeof(Signed) - sizeof(Raw));
  static constexpr Signed kMost = kLargest<Signed>, kLeast = -kMost - 1;

  Signed infinity;  // a larger magnitude is a NaN
  Signed zero;      // lower bits are a sign and a magnitude
  Signed flip;

  // `V` is Signed, or on the CPU a vector of them, and so is the result, to be read as unsigned.
  template <class V>
  PYG_KNN_INLINE V operator()(V widened) const {
    const V bits = widened * (Signed{1} << kShift), magnitude = bits & kMost;
    return (magnitude > infinity ? V{} + kMost : bits < zero ? -magnitude : bits) ^ flip;
  }

  PYG_KNN_INLINE Key<Rank<Raw>> key(const Raw* row, uint32_t index) const {
    return {Rank<Raw>((*this)(Signed{row[index]})), index};
  }
};

// No size is zero but `length`, and that only with a ptr.
struct Selection {
  const void* values;
  const int64_t* ptr;  // [rows + 1], or null for rows of one length
  int64_t rows;
  uint32_t length;  // of a row, or with a ptr of all values
  uint32_t k;
  int bytes;          // of a value
  int fraction_bits;  // of a float; zero for integers
  bool is_unsigned, largest;
  void* best;        // [rows, k], padded with zero
  int64_t* indices;  // [rows, k], padded with -1; with a ptr, into all values

  template <class Raw>
  PYG_KNN_INLINE Ranking<Raw> ranking() const {
    using R = Ranking<Raw>;
    const int low_bits = fraction_bits ? fraction_bits + R::kShift : 0;
    return {R::kMost >> low_bits << low_bits, fraction_bits ? 0 : R::kLeast,
            (is_unsigned ? 0 : R::kLeast) ^ -typename R::Signed{largest}};
  }

  PYG_KNN_INLINE bool has_row(int64_t row) const {
    return !ptr || (0 <= ptr[row] && ptr[row] <= ptr[row + 1] && ptr[row + 1] <= length);
  }
};

template <class Raw>
struct SelectedRow {
  const Raw* values;
  uint32_t size, wanted;
  int64_t number, first_index;

  // A row that a bad ptr gives is empty.
  PYG_KNN_INLINE SelectedRow(const Selection& s, int64_t row) : number(row) {
    const bool is_right = s.has_row(row);
    first_index = s.ptr && is_right ? s.ptr[row] : 0;
    values = static_cast<const Raw*>(s.values) + (s.ptr ? first_index : row * s.length);
    size = !s.ptr ? s.length : is_right ? s.ptr[row + 1] - first_index : 0;
    wanted = lesser(s.k, size);
  }

  // `index` is ignored in the slots past `wanted`.
  PYG_KNN_INLINE void write(const Selection& s, uint32_t slot, uint32_t index) const {
    const int64_t at = number * s.k + slot;
    static_cast<Raw*>(s.best)[at] = slot < wanted ? values[index] : 0;
    s.indices[at] = slot < wanted ? first_index + index : -1;
  }

  // For tiny rows: each pass finds the next key. Earlier keys wrap around, and so come last.
  PYG_KNN_INLINE void select_by_passes(const Selection& s) const {
    using Word = typename Key<Rank<Raw>>::Word;
    const auto ranking = s.ranking<Raw>();
    Word next = 0;
    for (uint32_t slot = 0; slot < s.k; ++slot) {
      Word least = ~Word{0};
      for (uint32_t i = 0; i < size; ++i) least = lesser(least, ranking.key(values, i).bits - next);
      write(s, slot, Key<Rank<Raw>>(next + least).index());
      next += least + 1;
    }
  }
};

}  // namespace pyg_knn
