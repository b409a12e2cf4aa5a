#include "cuda/stored_scan.cuh"

#include "cuda/goal.cuh"
#include "cuda/lane_query.cuh"
#include "cuda/start.cuh"
#include "cuda/stored_sums.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {
namespace {

template <class T>
__device__ __forceinline__ T* sums_of(const StoredScan& scan, uint32_t query) {
  return static_cast<T*>(scan.sums) + size_t{query} * scan.pitch;
}

// A part is `length` points of each example. Neighbouring blocks share it, and so the cache.
template <class T, class Order>
__global__ void __launch_bounds__(kWarp)
    store_kernel(const __grid_constant__ Search search, StoredScan scan, Span round,
                 uint32_t length) {
  using S = Space<T, 0, Order>;
  __shared__ typename S::Shared space_memory;
  const uint32_t runs = (round.size() + kWarp - 1) / kWarp, skipped = blockIdx.x / runs * length;
  const uint32_t query = blockIdx.x % runs * kWarp + lane();
  const uint32_t position = lesser(round.begin + query, round.end - 1);
  const int64_t example = search.y.example_at(position);
  Span part = search.x.span_of(example);
  part.begin += lesser(skipped, part.size());
  part.end = part.begin + lesser(length, part.size());

  S space(search, Tree{}, position, space_memory);
  LaneQuery{query < round.size(), position, example, part}.each_example(
      space, true, [&](bool active) {
        auto* target = reinterpret_cast<Chunk<T>*>(sums_of<T>(scan, query) + skipped);
        const auto store = [&](auto pair) {
#pragma unroll
          for (int first = 0; first < kPairStep; first += kChunkSize<T>) {
            Chunk<T> chunk;
#pragma unroll
            for (int n = 0; n < kChunkSize<T>; ++n) chunk.at[n] = pair(first + n).distance;
            if (active) *target++ = chunk;
          }
        };
        space.each_step(nullptr, 0, true, [] { return true; }, store);
      });
}

template <class T, int PerLane>
__global__ void __launch_bounds__(kWarp)
    select_kernel(const __grid_constant__ Search search, StoredScan scan, Span round,
                  const __grid_constant__ Output output) {
  __shared__ Key<T> list_memory[WarpList<T, PerLane>::kSharedKeys];
  const uint32_t position = round.begin + blockIdx.x;
  const Row row = output.row(search, search.y.id(position));
  const Span span = warp_span_of(search.x, search.y.example_at(position));
  const bool finite =
      !any_lane(any_non_finite(search.y.row<T>(position, search.dim), search.dim, {lane(), kWarp}));
  StoredSums space(sums_of<T>(scan, blockIdx.x), span.size(),
                   [&](uint32_t n) { return search.x.id(span.begin + n); });
  collect_row<T, PerLane>(search, output, row, space, span, finite, list_memory);
}

}  // namespace

StoredScan::StoredScan(const Search& search, uint32_t largest, Arena& arena)
    : pitch(round_up(greater(largest, 1u), kWarp)) {
  const int64_t query_bytes = int64_t{pitch} * (search.is_double ? 8 : 4);
  most_queries = queries_of_round(search.y.size, query_bytes);
  if (most_queries > kWarp) most_queries = round_up(most_queries, kWarp);
  sums = arena.take<char>(most_queries * query_bytes);
}

void StoredScan::run(const Search& search, const Output& output, Stream stream) const {
  constexpr int64_t kWarpsOfMultiprocessor = 256;  // many times what it holds, so that none is late
  const int64_t parts = ceil_div(kWarpsOfMultiprocessor * current_device().multiprocessors,
                                 ceil_div(most_queries, kWarp));
  const uint32_t length = round_up(ceil_div(pitch, parts), kWarp);
  with_scalar(search.is_double, [&](auto scalar) {
    using T = decltype(scalar);
    for (uint32_t first = 0; first < search.y.size; first += most_queries) {
      const Span round{first, lesser(first + most_queries, search.y.size)};
      launch(search.p == 2 ? store_kernel<T, OnlyEuclid> : store_kernel<T, AnyOrder>,
             ceil_div(round.size(), kWarp) * ceil_div(pitch, length), kWarp, stream, search, *this,
             round, length);
      launch(search.k <= 64 ? select_kernel<T, 2> : select_kernel<T, 8>, round.size(), kWarp,
             stream, search, *this, round, output);
    }
  });
}

}  // namespace pyg_knn
