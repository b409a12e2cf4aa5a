// Faulting in a fresh result 4 KB at a time can take as long as the search that fills it.
#pragma once

#include <sys/mman.h>

#include <vector>

#include "core/search.h"

namespace pyg_knn {

// Only a hint, for memory that is about to be written in full.
inline void prefer_huge_pages(const void* start, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t begin = round_up(address, kHugePage);
  const uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (start && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class T>
void assign_on_huge_pages(std::vector<T>& values, size_t size, T value) {
  values.clear();
  values.reserve(size);
  prefer_huge_pages(values.data(), size * sizeof(T));
  values.resize(size, value);
}

// GCC drops a function or a loop that does nothing but prefetch, unless it has the empty statement.
PYG_KNN_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

inline constexpr int kLine = 64;

// How far ahead to ask for a stream of reads. The hardware's own prefetch stops at each page's end.
inline constexpr int kBytesAhead = 4096;

// Into the nearest cache. The offset may lead out of the array.
PYG_KNN_INLINE void prefetch_soon(const void* address, int bytes) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + bytes), 0, 3);
  asm volatile("");
}

// Asks for the start of a range that is about to be written. The hardware takes it from there.
template <class V>
PYG_KNN_INLINE void prefetch(const V* begin, size_t count) {
  constexpr size_t kMostBytes = 1024;
  const auto address = reinterpret_cast<uintptr_t>(begin);
  const uintptr_t end = address + lesser(count * sizeof(V), kMostBytes);
  for (uintptr_t line = address / kLine * kLine; line < end; line += kLine) {
    prefetch(reinterpret_cast<void*>(line));
  }
}

// Returns the number of slots.
template <class T>
size_t prefer_huge_pages(const Output& output, const Search& search, uint32_t rows) {
  const size_t slots = output.row_ptr ? output.row_ptr[rows] : size_t{rows} * search.k;
  prefer_huge_pages(output.neighbours, slots * sizeof(int64_t));
  prefer_huge_pages(output.centres, slots * sizeof(int64_t));
  prefer_huge_pages(output.distances, slots * sizeof(T));
  return slots;
}

}  // namespace pyg_knn
