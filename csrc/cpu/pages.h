// Faulting in a fresh result 4 KB at a time can take as long as the search that fills it.
#pragma once

#include <sys/mman.h>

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
