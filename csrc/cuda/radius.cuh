#pragma once

#include "cuda/offsets.cuh"
#include "cuda/tree.cuh"

namespace pyg_knn {

// The longest row that one pass of a warp finds in a tree.
inline constexpr uint32_t kRowPerPass = 512;

// What every kernel of a radius search is given.
struct RadiusTask {
  Search search;
  Tree tree;
  Reach reach;
};

struct Counting {
  uint32_t* lengths;
  Tally* tally;  // zero at first; or null, and then there is no limit
  uint64_t most_edges;
};

// Turns the rows' lengths into their places.
struct RowLayout {
  uint32_t rows;
  Tally* tally;
  uint32_t* lengths;
  int64_t* row_ptr;
  void* sum_scratch;

  RowLayout() = default;
  RowLayout(uint32_t rows, Arena& arena)
      : rows(rows),
        tally(arena.take<Tally>(1)),
        lengths(arena.take<uint32_t>(size_t{rows} + 1)),
        row_ptr(arena.take<int64_t>(size_t{rows} + 1)),
        sum_scratch(arena.take<char>(offsets_scratch_bytes(rows))) {}

  // As RadiusSearch::count, around `count_rows(counting)`.
  template <class CountRows>
  Tally count(uint32_t cap, uint64_t most_edges, void* mailbox, cudaStream_t stream,
              CountRows count_rows) const {
    if (rows <= kMostShortSum && uint64_t{rows} * cap <= most_edges) {
      count_rows(Counting{lengths, nullptr, most_edges});
      return *receive<Tally>(mailbox, 1, stream, [&](Tally* slot) {
        sum_offsets(lengths, rows, row_ptr, nullptr, slot, stream);
      });
    }
    check(cudaMemsetAsync(tally, 0, sizeof(Tally), stream));
    count_rows(Counting{lengths, tally, most_edges});
    check(cudaMemcpyAsync(mailbox, tally, sizeof(Tally), cudaMemcpyDeviceToHost, stream));
    sum_offsets(lengths, rows, row_ptr, sum_scratch, nullptr, stream);
    wait_for(stream);
    return *static_cast<const Tally*>(mailbox);
  }
};

// For more than kMaxTreeDim dimensions.
std::unique_ptr<RadiusSearch> wide_radius_search(const Search& search, const Reach& reach,
                                                 uint64_t pairs, uint32_t largest, Stream stream);

// The rows that a warp writes 32 at a time. It takes the longer ones singly.
struct LaneShare {
  static constexpr uint32_t kWidest = 255, kMostSpare = 32;

  uint32_t widest;
  uint32_t spare;  // how far past that a row may grow before it is cut back
};

// Defined in cuda/radius_launch.cuh.
template <class T, int D>
struct RadiusKernels {
  static void count(const RadiusTask& task, const Counting& counting, bool share_traversal,
                    Stream stream);
  // No row is longer than the search's k.
  static void write(const RadiusTask& task, const RadiusOutput& output, LaneShare lanes,
                    Stream stream);
};

}  // namespace pyg_knn
