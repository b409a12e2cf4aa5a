// The screen's two passes over the product, and the limits between them.
#include "cuda/screen.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {
namespace {

constexpr int kLimitThreads = 128;

// A block's queries, and its part of the tiles that hold any of their examples.
template <bool Sample>
class Block {
 public:
  const uint32_t first_query, part;

  __device__ __forceinline__ explicit Block(const Screen& screen)
      : first_query(blockIdx.x / screen.parts * kBlockQueries),
        part(blockIdx.x % screen.parts),
        screen_(screen) {}

  __device__ __forceinline__ uint32_t query(int which) const {
    return first_query + Scores::query(which);
  }

  // The scores of other examples' points are minus infinity.
  template <class Take>
  __device__ __forceinline__ void each_tile(Take take) const {
    const Span spans[2] = {screen_.probes[query(0)].span, screen_.probes[query(1)].span};
    screen_.product.each_tile(first_query, tiles(), [&](uint32_t first_point, Scores& scores) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const Span span = spans[which];
        if (span.begin <= first_point && first_point + kTilePoints <= span.end) continue;
#pragma unroll
        for (int n = 0; n < 32; ++n) {
          if (!span.holds(first_point + Scores::point(n))) scores(which, n) = -kInfinity<float>;
        }
      }
      take(first_point, scores);
    });
  }

 private:
  __device__ __forceinline__ TileRange tiles() const {
    uint32_t begin = kNoIndex, end = 0, smallest = kNoIndex;
#pragma unroll
    for (int n = 0; n < kBlockQueries; n += kWarp) {
      const uint32_t query = first_query + n + lane();
      const Probe probe = screen_.probes[query];
      if (!is_finite(Sample ? probe.square : screen_.least_scores[query])) continue;
      begin = lesser(begin, probe.span.begin);
      end = greater(end, probe.span.end);
      smallest = lesser(smallest, probe.span.size());
    }
    // Each example must keep enough groups in the sample.
    const uint32_t thinnest = warp_min(smallest) / (2 * kTilePoints + 8 * screen_.witnesses);
    const uint32_t stride = Sample ? greater(lesser(screen_.stride, thinnest), 1u) : 1;
    const uint32_t first = warp_min(begin) / kTilePoints + part * stride,
                   step = stride * screen_.parts;
    const uint32_t last = (warp_max(end) + kTilePoints - 1) / kTilePoints;
    return {first, step, first < last ? (last - first + step - 1) / step : 0};
  }

  const Screen& screen_;
};

__global__ void __launch_bounds__(kProductThreads, 1)
    sample_kernel(const __grid_constant__ Screen screen) {
  take_turn();
  const Block<true> block(screen);
  float best[2][16];
#pragma unroll
  for (int n = 0; n < 32; ++n) best[n / 16][n % 16] = -kInfinity<float>;
  block.each_tile([&](uint32_t, Scores& scores) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        best[which][n] = fmaxf(best[which][n], fmaxf(scores(which, n), scores(which, n + 16)));
      }
    }
  });
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    float4* groups =
        reinterpret_cast<float4*>(screen.list(block.query(which))) + block.part * (kPartGroups / 4);
#pragma unroll
    for (int n = 0; n < 16; n += 4) {
      const float* four = best[which] + n;
      groups[n + lane() % 4] = {four[0], four[1], four[2], four[3]};
    }
  }
}

// A team of `Lanes` lanes takes a query. With no `Groups`, it is a warp, and forms none.
template <int Groups, int Lanes>
__global__ void __launch_bounds__(kLimitThreads)
    limit_kernel(const __grid_constant__ Screen screen) {
  take_turn();
  const uint32_t query = global_thread() / Lanes;
  const Probe probe = screen.probes[query];
  const float* groups = reinterpret_cast<const float*>(screen.list(query));
  const uint32_t count = screen.parts * kPartGroups;
  const auto score = [&](uint32_t n) { return groups[n]; };
  // The share of groups that reach the limit tells of a list that would overflow.
  uint32_t reaching = 0;
  float limit, least;
  if constexpr (Groups > 0) {
    float best[Groups];
    limit = screen.limit<Lanes>(probe, count, score, best);
    least = least_score(limit, probe.square);
#pragma unroll
    for (float own : best) reaching += own >= least;
  } else {
    limit = screen.long_limit(probe, count, score);
    least = least_score(limit, probe.square);
    for (uint32_t n = lane(); n < count; n += kWarp) reaching += score(n) >= least;
  }
  reaching = reduce_lanes<Lanes>(reaching, [](uint32_t a, uint32_t b) { return a + b; });
  if (lane() % Lanes > 0) return;
  const float all = Groups > 0 ? lesser<uint32_t>(count, Groups * Lanes) : count;
  const float expected = all * screen.stride * __logf(all / (all - reaching));
  const bool is_sifted = is_finite(limit) && expected < screen.capacity;
  const bool is_served = is_sifted || probe.span.size() == 0;
  screen.least_scores[query] = is_sifted ? least : kInfinity<float>;
  screen.counts[query] = is_served ? 0 : screen.capacity + 1;
  if (!is_served) screen.give_up(query);
}

// scores(which, n), with no register named at run time.
template <int First = 0, int Count = 32>
__device__ __forceinline__ float pick(Scores& scores, int which, int n) {
  if constexpr (Count == 1) {
    return scores(which, First);
  } else {
    constexpr int kHalf = Count / 2;
    const float low = pick<First, kHalf>(scores, which, n),
                high = pick<First + kHalf, kHalf>(scores, which, n);
    float chosen;
    asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; selp.f32 %0, %2, %1, p; }"
        : "=f"(chosen)
        : "f"(low), "f"(high), "r"(n & kHalf));
    return chosen;
  }
}

__global__ void __launch_bounds__(kProductThreads, 1)
    sift_kernel(const __grid_constant__ Screen screen) {
  take_turn();
  const Block<false> block(screen);
  float least[2] = {screen.least_scores[block.query(0)], screen.least_scores[block.query(1)]};
  block.each_tile([&](uint32_t first_point, Scores& scores) {
    uint32_t hits[2], slots[2] = {};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      uint32_t signs = 0;
#pragma unroll
      for (int n = 31; n >= 0; --n) {
        signs = __funnelshift_l(bit_cast<uint32_t>(scores(which, n) - least[which]), signs, 1);
      }
      hits[which] = ~signs;
      if (hits[which])
        slots[which] = atomicAdd(screen.counts + block.query(which), __popc(hits[which]));
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (slots[which] + __popc(hits[which]) > screen.capacity) {
        if (slots[which] <= screen.capacity) screen.give_up(block.query(which));
        least[which] = kInfinity<float>;
        hits[which] = 0;
      }
      Candidate* slot = screen.list(block.query(which)) + slots[which];
      for (uint32_t rest = hits[which]; rest; rest &= rest - 1) {
        const int n = __ffs(rest) - 1;
        *slot++ = {pick(scores, which, n), first_point + Scores::point(n)};
      }
    }
    __syncwarp();
  });
}

size_t product_shared_bytes() {
  thread_local int device = -1;
  thread_local size_t bytes;
  if (device == current_device().index) return bytes;
  for (auto kernel : {sample_kernel, sift_kernel}) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
    bytes = attributes.sharedSizeBytes ? TileProduct::kSharedBytes : 0;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  }
  device = current_device().index;
  return bytes;
}

}  // namespace

void shortlist(const Screen& screen, Stream stream) {
  const int64_t blocks = ceil_div(screen.round.size(), kBlockQueries);
  const size_t bytes = product_shared_bytes();
  launch_with_memory_as(Start::kEarly, sample_kernel, blocks * screen.parts, kProductThreads, bytes,
                        stream, screen);
  const auto find_limits = [&](auto kernel, int lanes) {
    launch_as(Start::kEarly, kernel, blocks * kBlockQueries * lanes / kLimitThreads, kLimitThreads,
              stream, screen);
  };
  if (screen.parts == 1) {
    find_limits(limit_kernel<16, 4>, 4);
  } else if (3 * screen.witnesses <= 128 && screen.parts <= 16) {
    find_limits(limit_kernel<16, 8>, 8);
  } else if (screen.witnesses > 512) {
    find_limits(limit_kernel<0, kWarp>, kWarp);
  } else {
    find_limits(screen.witnesses <= 80 ? limit_kernel<8, kWarp> : limit_kernel<32, kWarp>, kWarp);
  }
  launch_with_memory_as(Start::kEarly, sift_kernel, blocks * screen.parts, kProductThreads, bytes,
                        stream, screen);
}

}  // namespace pyg_knn
