// Partial sorts of distinct unsigned words. Unlike the standard library's, they do not branch on a
// comparison, which on random keys would be mispredicted half the time.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace pyg_knn {

// Around the median of three that stand at no regular places. Returns how many come first, which
// is neither none nor all. Needs six words.
template <class Word>
size_t partition_words(Word* words, size_t count) {
  const uint64_t mixed = (uint64_t(words[0]) + count) * 0x9e3779b97f4a7c15, third = count / 3;
  const auto sample = [&](int n) {
    return words[n * third + ((mixed >> (48 - 16 * n) & 0xffff) * third >> 16)];
  };
  const Word a = sample(0), b = sample(1), c = sample(2);
  const Word pivot = greater(lesser(a, b), lesser(greater(a, b), c));
  size_t first = 0;
  for (size_t i = 0; i < count; ++i) {
    const Word word = words[i];
    words[i] = words[first];
    words[first] = word;
    first += word < pivot;
  }
  return first;
}

// A word's place is the number of words before it.
inline constexpr size_t kMostCounted = 8 * kLanes<uint64_t>;

inline void sort_few(uint64_t* words, size_t count) {
  uint64_t copy[kMostCounted + kLanes<uint64_t>];
  for (size_t i = 0; i < count; ++i) copy[i] = words[i];
  store(copy + count, ~Vector<uint64_t>{});
  for (size_t i = 0; i < count; ++i) {
    int place = -1;
    for (size_t j = 0; j < count; j += kLanes<uint64_t>)
      place += __builtin_popcount(lanes_up_to(copy + j, copy[i]));
    words[place] = copy[i];
  }
}

inline void sort_few(unsigned __int128* words, size_t count) { std::sort(words, words + count); }

// Moves the `wanted` least to the front, and if `Sorts`, in order. No word has all its bits set.
template <bool Sorts, class Word>
void move_first(Word* words, size_t count, size_t wanted) {
  while (count > kMostCounted && wanted > 0) {
    const size_t first = partition_words(words, count);
    if (first > wanted) {
      count = first;
      continue;
    }
    if constexpr (Sorts) move_first<true>(words, first, first);
    words += first, count -= first, wanted -= first;
  }
  if (wanted > 0) sort_few(words, count);
}

}  // namespace pyg_knn
