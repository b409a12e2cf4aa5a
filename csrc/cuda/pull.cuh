// What the kernels for the derivative of all distances share.
#pragma once

#include "cuda/parts.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {

inline constexpr int kNarrowDim = 4, kQuad = 4, kTileDim = 64, kProductRows = 128;

// A block's work: a tile of own rows, a stripe of their coordinates, and a part of the other rows.
struct Piece {
  uint32_t batch, top, stripe, part, begin, end;

  // For all of its batch. `parts` is [parts, batches, own rows, dim].
  template <class T>
  __device__ __forceinline__ T* output(const Pull& job, T* parts) const {
    return parts + (part * job.batches + batch) * job.own_rows * job.dim;
  }
};

struct Split {
  uint32_t tiles, stripes, parts;  // of own rows, of coordinates and of other rows
  uint32_t part_rows;
  int quad_shift = 0;  // 2^this threads of a team have different coordinates

  Split(const Pull& job, int tile_rows)
      : tiles(ceil_div(job.own_rows, tile_rows)), stripes(ceil_div(job.dim, kTileDim)) {
    constexpr int kLeastPart = 64;
    while (kQuad << quad_shift < lesser(job.dim, kTileDim)) ++quad_shift;
    const int64_t resident = 2 * current_device().multiprocessors;
    const int64_t wanted = greater<int64_t>(resident / (job.batches * tiles * stripes), 1);
    part_rows = round_up(ceil_div(job.other_rows, wanted), kLeastPart);
    parts = ceil_div(job.other_rows, part_rows);
  }

  int64_t blocks(const Pull& job) const { return job.batches * tiles * parts * stripes; }

  __device__ __forceinline__ Piece piece(const Pull& job, int tile_rows) const {
    uint32_t rest = blockIdx.x;
    const auto next = [&](uint32_t count) {
      const uint32_t own = rest % count;
      rest /= count;
      return own;
    };
    const uint32_t stripe = next(stripes) * kTileDim, part = next(parts);
    const uint32_t top = next(tiles) * tile_rows, begin = part * part_rows;
    return {rest, top, stripe, part, begin, lesser(begin + part_rows, job.other_rows)};
  }
};

inline bool is_narrow(const Pull& job) { return !job.is_double && job.dim <= kNarrowDim; }
size_t narrow_scratch_bytes(const Pull& job);
void pull_narrow(const Pull& job, void* scratch, Stream stream);

bool suits_product(const Pull& side);
void pull_by_product(const Pull& side, const Split& split, float* parts, Stream stream);

}  // namespace pyg_knn
