// Scores of a block's queries against tiles of 128 points, on tensor cores: a point's bias plus the
// dot product of float16 rows, accumulated in float32. A warp takes 16 queries.
//
// Hopper multiplies straight from shared memory, which the copy engine fills. Elsewhere each warp
// loads its operands through the cache. Both leave the scores in the same registers.
#pragma once

#include "cuda/warp.cuh"

namespace pyg_knn {

inline constexpr int kTilePoints = 128, kBlockQueries = 256;
inline constexpr int kProductThreads = kBlockQueries / 16 * kWarp;
inline constexpr int kSlabDim = 64;

// Rows of float16 as [slab][row][8 chunks], so that a slab of a tile is one piece of memory. Each
// row orders its chunks in its own way, which spreads the banks as Hopper expects.
struct HalfRows {
  uint4* chunks;
  uint32_t rows;  // a multiple of the tile

  __device__ __forceinline__ uint4* row(int slab, uint32_t number) const {
    return chunks + (int64_t{slab} * rows + number) * 8;
  }
  __device__ __forceinline__ uint4& chunk(int slab, uint32_t number, int place) const {
    return row(slab, number)[place ^ number % 8];
  }
};

// Tiles first, first + step, ...
struct TileRange {
  uint32_t first, step, count;
};

// A thread has 32 scores for each of two queries.
struct Scores {
  float at[64];

  static __device__ __forceinline__ int query(int which) {
    return threadIdx.x / kWarp * 16 + lane() / 4 + 8 * which;
  }
  static __device__ __forceinline__ int point(int n) { return n / 2 * 8 + lane() % 4 * 2 + n % 2; }
  __device__ __forceinline__ float& operator()(int which, int n) {
    return at[n / 2 * 4 + 2 * which + n % 2];
  }

  __device__ __forceinline__ void start(const float* biases) {
#pragma unroll
    for (int n = 0; n < 32; n += 2) {
      const float2 two = __ldg(reinterpret_cast<const float2*>(biases + point(n)));
      (*this)(0, n) = (*this)(1, n) = two.x;
      (*this)(0, n + 1) = (*this)(1, n + 1) = two.y;
    }
  }
};

struct TileProduct {
  HalfRows queries, points;
  const float* biases;
  int slabs;

  static constexpr int kStages = 4;
  static constexpr int kQueryBytes = kBlockQueries * 128, kPointBytes = kTilePoints * 128;
  static constexpr int kAlignment = 1024;
  // Needed only by a kernel that has static shared memory, which tells the host that it is
  // Hopper's.
  static constexpr int kSharedBytes = kStages * (kQueryBytes + kPointBytes) + kAlignment;

  // Calls `take(first_point, scores)` for each tile. The whole block calls this, once.
  template <class Take>
  __device__ __forceinline__ void each_tile(uint32_t first_query, TileRange tiles, Take take) const;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ void start_bulk_copy(uint32_t target, const void* source, int bytes,
                                                uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void wait_for_phase(uint32_t barrier, uint32_t parity) {
  for (uint32_t done = 0; !done;) {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  }
}

// One slab of 64 queries and 128 points, at these addresses in shared memory.
__device__ __forceinline__ void multiply(float (&s)[64], uint32_t queries, uint32_t points) {
  // Swizzled by 128 bytes, with 1,024 bytes from each eight rows to the next.
  const auto describe = [](uint32_t address) {
    return uint64_t{1} << 62 | uint64_t{64} << 32 | 1 << 16 | (address & 0x3ffff) >> 4;
  };
#define PYG_KNN_4(i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3])
#define PYG_KNN_16(i) PYG_KNN_4(i), PYG_KNN_4(i + 4), PYG_KNN_4(i + 8), PYG_KNN_4(i + 12)
#define PYG_KNN_SCORES PYG_KNN_16(0), PYG_KNN_16(16), PYG_KNN_16(32), PYG_KNN_16(48)
  asm volatile("wgmma.fence.sync.aligned;" : PYG_KNN_SCORES::"memory");
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, %64, %65, 1, 1, 1, 0, 0;"
        : PYG_KNN_SCORES
        : "l"(describe(queries) + 2 * step), "l"(describe(points) + 2 * step));
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
               : PYG_KNN_SCORES::"memory");
#undef PYG_KNN_SCORES
#undef PYG_KNN_16
#undef PYG_KNN_4
}

// Slabs pass through a ring of stages, and the last warp to leave one refills it. The queries stay
// in place if all their slabs fit.
template <class Take>
__device__ __forceinline__ void TileProduct::each_tile(uint32_t first_query, TileRange tiles,
                                                       Take take) const {
  extern __shared__ uint4 ring[];
  __shared__ uint64_t filled[kStages];
  __shared__ uint32_t departures[kStages];
  constexpr int kWarps = kProductThreads / kWarp;
  const uint32_t query_stages =
      (__cvta_generic_to_shared(ring) + kAlignment - 1) / kAlignment * kAlignment;
  const uint32_t point_stages = query_stages + kStages * kQueryBytes;
  const bool queries_stay = slabs <= kStages;
  const auto barrier = [&](int stage) -> uint32_t {
    return __cvta_generic_to_shared(filled + stage);
  };
  const auto fill = [&](int stage, uint32_t tile, int slab) {
    for (; slab >= slabs; slab -= slabs) ++tile;
    if (tile >= tiles.count) return;
    const bool with_queries = !queries_stay || tile == 0;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier(stage)),
                 "r"(kPointBytes + with_queries * kQueryBytes)
                 : "memory");
    const uint32_t first_point = (tiles.first + tile * tiles.step) * kTilePoints;
    start_bulk_copy(point_stages + stage * kPointBytes, points.row(slab, first_point), kPointBytes,
                    barrier(stage));
    if (!with_queries) return;
    start_bulk_copy(query_stages + stage * kQueryBytes, queries.row(slab, first_query), kQueryBytes,
                    barrier(stage));
  };
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kStages; ++stage) {
      departures[stage] = 0;
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier(stage)) : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    for (int stage = 0; stage < kStages; ++stage) fill(stage, 0, stage);
  }
  __syncthreads();

  const uint32_t own_queries = query_stages + from_lane(threadIdx.x / 128, 0) * 64 * 128;
  uint32_t stage = 0, parity = 0;
  for (uint32_t tile = 0; tile < tiles.count; ++tile) {
    const uint32_t first_point = (tiles.first + tile * tiles.step) * kTilePoints;
    Scores scores;
    scores.start(biases + first_point);
    if (tile + 1 < tiles.count && threadIdx.x % 128 < 16) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(biases + first_point +
                                                    tiles.step * kTilePoints + lane() * 8));
    }
    for (int slab = 0; slab < slabs; ++slab) {
      wait_for_phase(barrier(stage), parity);
      multiply(scores.at, own_queries + (queries_stay ? slab : stage) * kQueryBytes,
               point_stages + stage * kPointBytes);
      if (lane() == 0 && atomicAdd(departures + stage, 1) % kWarps == kWarps - 1) {
        fill(stage, tile, slab + kStages);
      }
      __syncwarp();
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
    take(first_point, scores);
  }
}

#else

// 16 coordinates of 16 queries and 8 points. Any 16 do, if both sides have the same.
__device__ __forceinline__ void multiply(float* s, uint2 upper, uint2 lower, uint2 points) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(points.x), "r"(points.y));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(points.x), "r"(points.y));
#endif
}

template <class Take>
__device__ __forceinline__ void TileProduct::each_tile(uint32_t first_query, TileRange tiles,
                                                       Take take) const {
  for (uint32_t tile = 0; tile < tiles.count; ++tile) {
    const uint32_t first_point = (tiles.first + tile * tiles.step) * kTilePoints;
    Scores scores;
    scores.start(biases + first_point);
    for (int half = 0; half < 2 * slabs; ++half) {
      const int slab = half / 2, place = lane() % 4 * 2 + half % 2;
      const uint4* own = &queries.chunk(slab, first_query + Scores::query(0), place);
      const uint4* theirs = &points.chunk(slab, first_point + lane() / 4, place);
      constexpr int kEightRows = 64;
      const uint4 upper = __ldg(own), lower = __ldg(own + kEightRows);
#pragma unroll
      for (int n = 0; n < kTilePoints / 8; ++n) {
        const uint4 eight = __ldg(theirs + n * kEightRows);
        multiply(scores.at + 4 * n, {upper.x, upper.y}, {lower.x, lower.y}, {eight.x, eight.y});
        multiply(scores.at + 4 * n, {upper.z, upper.w}, {lower.z, lower.w}, {eight.z, eight.w});
      }
    }
    take(first_point, scores);
    __syncthreads();  // so that the warps find each other's points in the cache
  }
}

#endif

}  // namespace pyg_knn
