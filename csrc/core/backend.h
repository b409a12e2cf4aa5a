// What a device's module provides. csrc/cpu and csrc/cuda each define all of it.
#pragma once

#include <optional>

#include "core/survey.h"

namespace pyg_knn {

// The CUDA stream to run on. The CPU ignores it.
using Stream = void*;

// The ways to run a search. All give the same result.
struct Path {
  bool tree;    // walk a tree, or else scan every point
  bool shared;  // on CUDA, 32 queries share a warp's traversal, or else each has a warp
};

// On CUDA, the survey reaches the host through `mailbox`: kMailboxBytes of pinned memory. Without
// one, nothing waits and nothing is returned, and an irregular input fails a device-side assert.
inline constexpr int kMailboxSlots = 128;
inline constexpr size_t kMailboxBytes = kMailboxSlots * sizeof(Survey);
std::optional<Survey> survey(const Search& search, int64_t last_example, void* mailbox,
                             Stream stream);

// lengths[query] = the length of its row, if all points are finite.
void row_lengths(const Search& search, int64_t* lengths, Stream stream);

void unit_vectors(const void* vectors, void* units, int64_t count, int dim, bool is_double,
                  Stream stream);

// The path that should be faster, given the survey's figures or upper bounds on them.
Path choose_path(const Search& search, uint64_t pairs, uint32_t largest);

size_t knn_scratch_bytes(const Search& search, Path path);

// Needs k > 0 and a regular input.
void knn(const Search& search, Path path, const Output& output, void* scratch, Stream stream);

}  // namespace pyg_knn
