// Sorting networks over any type with `order(low, high)`: one key in a GPU thread, or one key for
// each SIMD lane on the CPU. Every index is a constant, so the keys stay in registers.
//
// All collectors use them alike. A list is kept descending, its worst key first. Fresh keys are
// sorted ascending, and each slot keeps the lesser of the two. That leaves the best keys of both,
// rising and then falling, which one bitonic merge puts back in descending order.
#pragma once

#include "core/portable.h"

namespace pyg_knn {

enum class Direction { kAscending, kDescending };

// Orders keys[i] and keys[i + Gap] for i = First, First + Step, ... below Last.
template <Direction Way, int First, int Last, int Step, int Gap, class K>
PYG_KNN_INLINE void order_pairs(K* keys) {
  if constexpr (First < Last) {
    if constexpr (Way == Direction::kAscending) {
      order(keys[First], keys[First + Gap]);
    } else {
      order(keys[First + Gap], keys[First]);
    }
    order_pairs<Way, First + Step, Last, Step, Gap>(keys);
  }
}

// Batcher's merge of the two sorted halves of every Step-th key.
template <int N, int Step, class K>
PYG_KNN_INLINE void odd_even_merge(K* keys) {
  if constexpr (2 * Step < N) {
    odd_even_merge<N, 2 * Step>(keys);
    odd_even_merge<N, 2 * Step>(keys + Step);
    order_pairs<Direction::kAscending, Step, N - Step, 2 * Step, Step>(keys);
  } else {
    order(keys[0], keys[Step]);
  }
}

// Sorts ascending. N is a power of two.
template <int N, class K>
PYG_KNN_INLINE void sort_keys(K* keys) {
  if constexpr (N > 1) {
    sort_keys<N / 2>(keys);
    sort_keys<N / 2>(keys + N / 2);
    odd_even_merge<N, 1>(keys);
  }
}

// Sorts a bitonic sequence. If N is no power of two, the sequence must stay bitonic when the keys
// that would sort last are appended to it.
template <int N, Direction Way, class K>
PYG_KNN_INLINE void merge_bitonic(K* keys) {
  if constexpr (N > 1) {
    constexpr int kHalf = 1 << (bit_width(N - 1) - 1);
    order_pairs<Way, 0, N - kHalf, 1, kHalf>(keys);
    merge_bitonic<kHalf, Way>(keys);
    merge_bitonic<N - kHalf, Way>(keys + kHalf);
  }
}

}  // namespace pyg_knn
