// Sorting networks of any length, over keys in memory: one value for each SIMD lane on the CPU, and
// a lane's column of shared memory on a GPU.
#pragma once

#include "core/network.h"

namespace pyg_knn {

// Networks run in registers on blocks of this many keys, and through memory between blocks. Every
// count here is a multiple of it.
#ifdef __CUDACC__
inline constexpr int kBlock = 16;
#define PYG_KNN_ROLLED _Pragma("unroll 1")
#else
inline constexpr int kBlock = 8;
#define PYG_KNN_ROLLED
#endif

// Everywhere here, keys are Pitch apart.
template <int Pitch, class K, class Count, class Network>
PYG_KNN_INLINE void each_block(K* keys, Count count, Network network) {
  PYG_KNN_ROLLED
  for (K* const end = keys + count * Pitch; keys < end; keys += kBlock * Pitch) {
    K block[kBlock];
    for (int i = 0; i < kBlock; ++i) block[i] = keys[i * Pitch];
    network(block);
    for (int i = 0; i < kBlock; ++i) keys[i * Pitch] = block[i];
  }
}

// Orders two blocks pair by pair. Several pairs are loaded before the first is stored.
template <Direction Way, int FirstPitch, int Pitch, class K>
PYG_KNN_INLINE void order_blocks(K* first, K* second) {
  constexpr int kPairs = kBlock / 2;
  for (int half = 0; half < 2; ++half, first += kPairs * FirstPitch, second += kPairs * Pitch) {
    K pairs[2 * kPairs];
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = first[i * FirstPitch], pairs[kPairs + i] = second[i * Pitch];
    }
    order_pairs<Way, 0, kPairs, 1, kPairs>(pairs);
    for (int i = 0; i < kPairs; ++i) {
      first[i * FirstPitch] = pairs[i], second[i * Pitch] = pairs[kPairs + i];
    }
  }
}

// Sorts each aligned bitonic sequence of 2 * gap keys. Keys past `count` would sort last, so
// their comparisons are left out.
template <Direction Way, int Pitch = 1, class K, class Count>
PYG_KNN_INLINE void merge_sequences(K* keys, Count count, Count gap) {
  PYG_KNN_ROLLED
  for (; gap >= kBlock; gap /= 2) {
    PYG_KNN_ROLLED
    for (Count i = 0; i + gap < count; i += kBlock, i += i & gap) {
      order_blocks<Way, Pitch, Pitch>(keys + i * Pitch, keys + (i + gap) * Pitch);
    }
  }
  each_block<Pitch>(keys, count, [](K* block) { merge_bitonic<kBlock, Way>(block); });
}

template <int Pitch = 1, class K, class Count>
PYG_KNN_INLINE void sort_blocks(K* keys, Count count) {
  each_block<Pitch>(keys, count, [](K* block) { sort_keys<kBlock>(block); });
  PYG_KNN_ROLLED
  for (Count half = kBlock; half < count; half *= 2) {
    // Meeting the other half back to front makes two ascending halves into two bitonic ones.
    PYG_KNN_ROLLED
    for (Count i = half; i < count; i += kBlock, i |= half) {
      order_blocks<Direction::kAscending, -Pitch, Pitch>(keys + (i ^ (2 * half - 1)) * Pitch,
                                                         keys + i * Pitch);
    }
    merge_sequences<Direction::kAscending, Pitch>(keys, count, half / 2);
  }
}

}  // namespace pyg_knn
