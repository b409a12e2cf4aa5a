// Bounds on the k-th least of unsigned values, in loops that the compiler turns into SIMD.
#pragma once

#include <vector>

#include "core/key.h"
#include "cpu/simd.h"

namespace pyg_knn {

template <class U>
U kth_least(const U* values, int64_t count, uint32_t wanted) {
  U low = kLargest<U>, high = 0, found = 0;
  for (int64_t i = 0; i < count; ++i) low = lesser(low, values[i]), high = greater(high, values[i]);
  const U bound = bisect(
      low, high, wanted,
      [&](U middle) {
        U total = 0;
        for (int64_t i = 0; i < count; ++i) total += values[i] <= middle;
        return total;
      },
      [](bool open) { return open; });
  for (int64_t i = 0; i < count; ++i) found = greater(found, values[i] & -U(values[i] <= bound));
  return found;
}

// The `wanted`-th least of the least values of about three times as many groups. No fewer than
// `wanted` values reach it, and seldom a quarter more. `groups` is scratch.
template <class U>
U bound_from_groups(const U* values, int64_t count, uint32_t wanted, std::vector<U>& groups) {
  const int64_t size = round_up(3 * int64_t{wanted}, kLanes<U>);
  if (count <= size) return kth_least(values, count, wanted);
  groups.assign(values, values + size);
  U* __restrict least = groups.data();
  for (int64_t first = size; first < count; first += size) {
    for (int64_t i = 0, end = lesser(size, count - first); i < end; ++i) {
      least[i] = lesser(least[i], values[first + i]);
    }
  }
  return kth_least(least, size, wanted);
}

// Writes the places of the values that reach `bound` to `places`, and returns how many there are.
// Both arrays have room up to a multiple of 64, and `places` for a vector more.
template <class U>
int64_t places_up_to(const U* values, int64_t count, U bound, uint32_t* places) {
  constexpr int kSize = kLanes<uint32_t>, kStep = 64;
  uint32_t* end = places;
  for (int64_t first = 0; first < count; first += kStep) {
    uint64_t hits = 0;
#pragma GCC unroll 32
    for (int i = 0; i < kStep; i += kLanes<U>) {
      hits |= uint64_t{lanes_up_to(values + first + i, bound)} << i;
    }
    if (count - first < kStep) hits &= ~(~uint64_t{0} << (count - first));
    if (!hits) continue;
#pragma GCC unroll 32
    for (int i = 0; i < kStep; i += kSize) {
      uint32_t own[kSize];
      for (int n = 0; n < kSize; ++n) own[n] = first + i + n;
      end = append_chosen(end, own, hits >> i & first_bits(kSize));
    }
  }
  return end - places;
}

}  // namespace pyg_knn
