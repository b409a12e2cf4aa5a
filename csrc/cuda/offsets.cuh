// From the lengths of rows to their offsets.
#pragma once

#include "cuda/mailbox.cuh"

namespace pyg_knn {

// Up to here the sum takes no scratch, and can report its tally.
inline constexpr uint32_t kMostShortSum = 1 << 16;

// CUB needs a few bytes for each thousand rows, and fails cleanly if it gets too few.
inline size_t offsets_scratch_bytes(uint32_t rows) { return rows > kMostShortSum ? rows : 0; }

// Both arrays have rows + 1 entries, and the last length is ignored. `mailbox` is a slot to post
// to, or null.
void sum_offsets(const uint32_t* lengths, uint32_t rows, int64_t* offsets, void* scratch,
                 Tally* mailbox, Stream stream);

}  // namespace pyg_knn
