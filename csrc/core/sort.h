// Sorting networks of any length, over keys that hold one value for each SIMD lane.
#pragma once

#include "core/network.h"

namespace pyg_knn {

// Networks run in registers on blocks of this many keys, and through memory between blocks. Every
// count here is a multiple of it.
inline constexpr int kBlock = 8;

template <class K, class Network>
PYG_KNN_INLINE void each_block(K* keys, int64_t count, Network network) {
  for (K* end = keys + count; keys < end; keys += kBlock) network(keys);
}

// Sorts each aligned bitonic sequence of 2 * gap keys. Keys past `count` would sort last, so
// their comparisons are left out.
template <Direction Way, class K>
PYG_KNN_INLINE void merge_sequences(K* keys, int64_t count, int64_t gap) {
  for (; gap >= kBlock; gap /= 2) {
    for (int64_t i = 0; i + gap < count; i += kBlock, i += i & gap) {
      for (int j = 0; j < kBlock; ++j) {
        K &a = keys[i + j], &b = keys[i + j + gap];
        Way == Direction::kAscending ? order(a, b) : order(b, a);
      }
    }
  }
  each_block(keys, count, [](K* block) { merge_bitonic<kBlock, Way>(block); });
}

template <class K>
PYG_KNN_INLINE void sort_blocks(K* keys, int64_t count) {
  each_block(keys, count, [](K* block) { sort_keys<kBlock>(block); });
  for (int64_t half = kBlock; half < count; half *= 2) {
    // Meeting the other half back to front makes two ascending halves into two bitonic ones.
    for (int64_t middle = half; middle < count; middle += 2 * half) {
      for (int64_t i = 0; i < lesser(half, count - middle); i += kBlock) {
        for (int j = 0; j < kBlock; ++j) order(keys[middle - 1 - i - j], keys[middle + i + j]);
      }
    }
    merge_sequences<Direction::kAscending>(keys, count, half / 2);
  }
}

}  // namespace pyg_knn
