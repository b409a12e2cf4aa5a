// What a device's module provides. csrc/cpu and csrc/cuda each define all of it.
#pragma once

#include <memory>
#include <optional>

#include "core/fps.h"
#include "core/pairs.h"
#include "core/radius.h"
#include "core/reduction.h"
#include "core/selection.h"
#include "core/voxels.h"

namespace pyg_knn {

// The CUDA stream to run on. The CPU ignores it.
using Stream = void*;

// The ways to run a search. All give the same result.
struct Path {
  bool tree;            // walk a tree, or else scan every point
  bool shared;          // on CUDA, 32 queries share a warp's traversal, or else each has a warp
  bool screen = false;  // for kNN, core/screen.h serves the queries that it can
  // For kNN on CUDA, the scan is that of cuda/stored_scan.cuh. If `shared`, a block selects each
  // row.
  bool stored = false;
};

// Of a Search, a Tiling or a Sampling. On CUDA, the survey reaches the host through `mailbox`:
// kMailboxBytes of pinned memory. Without one, nothing waits and nothing is returned, and an
// irregular or faulty input fails a device-side assert.
inline constexpr int kMailboxSlots = 128;
inline constexpr size_t kMailboxBytes = kMailboxSlots * sizeof(Extent<double>);
static_assert(sizeof(Survey) <= sizeof(Extent<double>));
template <class Subject>
std::optional<Survey> survey(const Subject& subject, int64_t last_example, void* mailbox,
                             Stream stream);

// lengths[query] = the length of its row, if all points are finite.
void row_lengths(const Search& search, int64_t* lengths, Stream stream);

void unit_vectors(const void* vectors, void* units, int64_t count, int dim, bool is_double,
                  Stream stream);

// The path that should be faster, given the survey's figures or upper bounds on them.
Path choose_knn_path(const Search& search, uint64_t pairs, uint32_t largest);

size_t knn_scratch_bytes(const Search& search, Path path, uint32_t largest);

// Needs k > 0 and a regular input.
void knn(const Search& search, Path path, uint32_t largest, const Output& output, void* scratch,
         Stream stream);

// A radius search on a regular input, with k > 0. It keeps its index from the count to the write.
class RadiusSearch {
 public:
  RadiusSearch(const Search& search, const Reach& reach) : search_(search), reach_(reach) {}
  virtual ~RadiusSearch() = default;

  virtual size_t scratch_bytes() const = 0;

  // Comes first. The scratch must last until the write is under way.
  virtual void prepare(void* scratch) = 0;

  // Sets Reach::farthest. After a count, it must leave each row what was counted.
  void shrink(const void* farthest) { reach_.farthest = farthest; }

  // Lays the rows out one after another, and waits for the device. Gives up past `most_edges`.
  virtual Tally count(uint64_t most_edges, void* mailbox) = 0;

  // Writes the counted rows, or else a padded table of a `width` from 1 to k.
  virtual void write(RadiusOutput output, std::optional<uint32_t> width) = 0;

 protected:
  Search search_;
  Reach reach_;
};

// `pairs` and `largest` are as for choose_knn_path, and choose the path unless one is given.
std::unique_ptr<RadiusSearch> radius_search(const Search& search, const Reach& reach,
                                            uint64_t pairs, uint32_t largest,
                                            std::optional<Path> path, Stream stream);

// The counts are the survey's, and not zero.
void write_images(const Tiling& tiling, const TilingOutput& output, uint32_t images,
                  uint32_t widest, Stream stream);

// quotas[example] = its number of picks.
void fps_quotas(const Sampling& sampling, int64_t* quotas, uint32_t examples, Stream stream);

// `tree` forces the path that suits large examples, or the one for small examples as far as it
// goes. On CUDA, the former waits for the device through `mailbox`.
size_t fps_scratch_bytes(const Sampling& sampling, uint32_t largest, std::optional<bool> tree);
void fps(const Sampling& sampling, const Picks& picks, std::optional<bool> tree, void* scratch,
         void* mailbox, Stream stream);

// For a cloud that has points. The first waits for the device through `mailbox`.
Extent<double> extent_of(const Axes& axes, void* mailbox, Stream stream);
void run(const VoxelGrid& grid, Stream stream);

// Each gives the other form of groups that are in order and hold every row, or else is false. On
// CUDA they wait through `mailbox`. The first does without one, and then fails an assert instead.
bool write_ptr(const Groups& groups, int64_t* ptr, void* mailbox, Stream stream);
bool write_index(const Groups& groups, int64_t* index, void* mailbox, Stream stream);

// These wait for nothing. `run` is false if the CPU met an index or a ptr that is out of range.
// A reduction must `begin` first, for which it needs no outputs yet.
size_t scratch_bytes(const Reduction& reduction);
size_t scratch_bytes(const Spread& spread);
void begin(const Reduction& reduction, void* scratch, Stream stream);
bool run(const Reduction& reduction, void* scratch, Stream stream);
bool run(const Spread& spread, void* scratch, Stream stream);
bool run(const RowProducts& products, Stream stream);

// Nor do these. A bad ptr makes the CPU return false, and fails an assert on CUDA.
size_t scratch_bytes(const Selection& selection);
size_t scratch_bytes(const Pull& pull);
bool run(const Selection& selection, void* scratch, Stream stream);
void run(const Distances& distances, Stream stream);
void run(const Pull& pull, void* scratch, Stream stream);

}  // namespace pyg_knn
