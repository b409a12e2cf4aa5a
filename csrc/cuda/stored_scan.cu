#include "cuda/stored_scan.cuh"

#include "cuda/block_select.cuh"
#include "cuda/stored_sums.cuh"
#include "cuda/strips.cuh"
#include "cuda/warp_list.cuh"

namespace pyg_knn {
namespace {

template <class T>
__device__ __forceinline__ T* sums_of(const StoredScan& scan, uint32_t query) {
  return static_cast<T*>(scan.sums) + size_t{query} * scan.pitch;
}

// A point that is not finite gets NaN.
template <class T, int Each, class Metric>
__global__ void __launch_bounds__(tiles::kThreads, 2)
    store_kernel(const __grid_constant__ Search search, StoredScan scan, Strips strips,
                 Metric metric) {
  const Strip<T, Each> strip(search, strips);
  const uint32_t first_query = strip.top + strip.first_row;
  const auto wants_more = [] { return true; };
  strip.each_tile(metric, wants_more, [&](int64_t left, auto& sums) {
#pragma unroll
    for (int j = 0; j < Each; ++j) {
      const int64_t position = left + j * kWarp + lane();
      // Where coordinates are counted, an infinite one leaves no trace in the sum.
      const bool is_suspect = !(sums[0][j] < kInfinity<T>) || std::is_same_v<Metric, Hamming>;
      if (is_suspect && position < strip.points.end &&
          any_non_finite(search.x.row<T>(position, search.dim), search.dim, {0, 1})) {
#pragma unroll
        for (auto& row : sums) row[j] = kNaN<T>;
      }
    }
#pragma unroll
    for (int i = 0; i < strip.kOwn; ++i) {
      const Span span{from_lane(strip.span.begin, i), from_lane(strip.span.end, i)};
      if (span.size() == 0) continue;
      const T first = search.cosine ? *search.y.row<T>(first_query + i, search.dim) : 0;
      T* target = sums_of<T>(scan, first_query + i - strips.round.begin);
#pragma unroll
      for (int j = 0; j < Each; ++j) {
        const uint32_t n = left + j * kWarp + lane() - span.begin;
        if (n < span.size()) target[n] = search.cosine ? cosine_sum(sums[i][j], first) : sums[i][j];
      }
    }
  });
}

template <class T, int PerLane>
__global__ void __launch_bounds__(kWarp)
    warp_row_kernel(const __grid_constant__ Search search, StoredScan scan, Span round,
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

// A rank is one more than the bits of a sum, which leaves zero for a query that comes first.
template <class T>
__global__ void __launch_bounds__(kSelectThreads)
    block_row_kernel(const __grid_constant__ Search search, StoredScan scan, Span round,
                     const __grid_constant__ Output output) {
  using U = Bits<T>;
  __shared__ BlockSelect<U> block;
  const uint32_t position = round.begin + blockIdx.x;
  const Row row = output.row(search, search.y.id(position));
  if (row.length == 0) return;
  const Span span = warp_span_of(search.x, search.y.example_at(position));
  const bool finite = !__syncthreads_or(any_non_finite(search.y.row<T>(position, search.dim),
                                                       search.dim, {threadIdx.x, kSelectThreads}));
  const T* sums = sums_of<T>(scan, blockIdx.x);
  const uint32_t excluded = search.excluded(row.query);
  const U own_rank = search.self == Self::kFirst ? 0 : kLargest<U>;
  const auto key_at = [&](uint32_t n) -> Key<U> {
    const uint32_t id = search.x.id(span.begin + n);
    const T sum = sums[n];
    return {id == excluded ? own_rank : sum == sum ? bit_cast<U>(sum) + 1 : kLargest<U>, id};
  };
  const uint32_t count = finite ? span.size() : 0;
  const Key<U> last = block.bound(count, row.length, block.as_quick_to_sort(row.length), key_at);
  const uint32_t chosen =
      block.gather(count, last, key_at, [&](uint32_t slot, Key<U> key) { block.keys[slot] = key; });
  block.sort(chosen);
  for (uint32_t rank = threadIdx.x; rank < row.length; rank += kSelectThreads) {
    const Key<U> key = rank < chosen ? block.keys[rank] : no_key<U>();
    const T sum = bit_cast<T>(greater<U>(key.distance(), 1) - 1);
    output.write(search, row, rank, sum == sum ? Key<T>{sum, key.index()} : no_key<T>());
  }
}

}  // namespace

bool StoredScan::fits_block(const Search& search) {
  return search.k <=
         (search.is_double ? BlockSelect<uint64_t>::kRoom : BlockSelect<uint32_t>::kRoom);
}

StoredScan::StoredScan(const Search& search, uint32_t largest, Arena& arena)
    : pitch(round_up(greater(largest, 1u), kWarp)) {
  const int64_t query_bytes = int64_t{pitch} * (search.is_double ? 8 : 4);
  most_queries = queries_of_round(search.y.size, query_bytes);
  if (most_queries > kWarp) most_queries = round_up(most_queries, kWarp);
  sums = arena.take<char>(most_queries * query_bytes);
}

void StoredScan::run(const Search& search, bool in_blocks, const Output& output,
                     Stream stream) const {
  // Other orders are rare, and each size of tile costs compile time.
  const int size = search.p == 2 ? tile_size(search, uint64_t{search.y.size} * pitch) : 1;
  in_blocks &= fits_block(search);
  with_tile_size(search, size, [&](auto scalar, auto each) {
    using T = decltype(scalar);
    using Order = std::conditional_t<each == 1, AnyOrder, OnlyEuclid>;
    const auto row_kernel = in_blocks        ? block_row_kernel<T>
                            : search.k <= 64 ? warp_row_kernel<T, 2>
                                             : warp_row_kernel<T, 8>;
    for (uint32_t first = 0; first < search.y.size; first += most_queries) {
      const Span round{first, lesser(first + most_queries, search.y.size)};
      const Strips strips(search, round, pitch, each);
      Order{search.p}.template with<T>([&](auto metric) {
        launch(store_kernel<T, decltype(each)::value, decltype(metric)>, strips.blocks,
               tiles::kThreads, stream, search, *this, strips, metric);
      });
      launch(row_kernel, round.size(), in_blocks ? kSelectThreads : kWarp, stream, search, *this,
             round, output);
    }
  });
}

}  // namespace pyg_knn
