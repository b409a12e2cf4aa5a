// The screen's plan, and its float16 rows. A warp packs a few rows, and works their example's frame
// out for itself, which saves a launch and a table of examples.
#include <cuda_fp16.h>

#include "cuda/screen.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {
namespace {

constexpr int kPackThreads = 128, kWarpRows = 16;

// Lane n has one row: where it is, and where it goes among the queries and the points, if at all.
template <class T>
struct Move {
  const T* source;
  uint32_t query, place;
};

// Packs the rows of the `chosen` lanes, which are in one example. Each gets its row's square, which
// is infinite for a row that is out of the frame, and NaN for one that is not finite.
template <class T>
__device__ __forceinline__ float pack_rows(const Search& search, const TileProduct& product,
                                           Span span, Move<T> move, uint32_t chosen, float& scale) {
  Frame<T> frame(search, span);
  for (int c = lane(); c < search.dim; c += kWarp) frame.centre(c);
  for (T& spread : frame.spreads) spread = warp_max_distance(spread);
  scale = frame.scale();

  float squares[kWarpRows] = {};
  for (int slab = 0; slab * kSlabDim < search.dim; ++slab) {
    const int c = slab * kSlabDim + 2 * lane();
    T centres[2], values[kWarpRows][2];
#pragma unroll
    for (int n = 0; n < kWarpRows; ++n) {
      const T* row = reinterpret_cast<const T*>(from_lane(uintptr_t(move.source), n));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        values[n][i] = chosen >> n & 1 && c + i < search.dim ? row[c + i] : 0;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) centres[i] = c + i < search.dim ? frame.centre(c + i) : 0;
#pragma unroll
    for (int n = 0; n < kWarpRows; ++n) {
      if (!(chosen >> n & 1)) continue;
      __half halves[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float framed = (values[n][i] - centres[i]) * scale;
        const bool fits = fabsf(framed) < kOutOfFrame;
        halves[i] = __float2half_rn(fits ? framed : 0);
        squares[n] = add_term(squares[n], fits ? __half2float(halves[i])
                                               : kInfinity<float> + float(values[n][i] * 0));
      }
      const auto put = [&](HalfRows target, uint32_t row) {
        if (row == kNoIndex) return;
        reinterpret_cast<__half2*>(&target.chunk(slab, row, lane() / 4))[lane() % 4] = {halves[0],
                                                                                        halves[1]};
      };
      put(product.queries, from_lane(move.query, n));
      put(product.points, from_lane(move.place, n));
    }
  }
  float own = 0;
#pragma unroll
  for (int n = 0; n < kWarpRows; ++n) {
    const float square = reduce_lanes(squares[n], [](float a, float b) { return a + b; });
    if (lane() == n) own = square;
  }
  return own;
}

// The first warps take the round's queries, and the rest the points. If `at_once`, those are the
// same rows, and are read once. Rows that stand for nothing become zeros.
template <class T>
__global__ void __launch_bounds__(kPackThreads, sizeof(T) == 4 ? 4 : 1)
    pack_kernel(const __grid_constant__ Search search, const __grid_constant__ Screen screen,
                uint32_t query_rows, bool at_once) {
  let_next_kernel_start();
  if (global_thread() == 0) *screen.unserved = 0;
  const TileProduct& product = screen.product;
  const int64_t first = global_thread() / kWarp * kWarpRows;
  const bool of_queries = first < query_rows;
  const uint32_t row = (of_queries ? first : first - query_rows) + lane();
  const Cloud& cloud = of_queries ? search.y : search.x;
  const Span positions = of_queries ? screen.round : Span{0, cloud.size};
  const bool exists = lane() < kWarpRows && row < positions.size();
  const uint32_t position = positions.begin + row;
  const int64_t example = exists ? cloud.example_at(position) : 0;

  Move<T> move{cloud.row<T>(position, search.dim), of_queries ? row : kNoIndex,
               (at_once || !of_queries) && row < product.points.rows ? row : kNoIndex};
  constexpr Probe kNoProbe{kInfinity<float>, 1, {0, 0}};
  Probe probe = kNoProbe;
  for (uint32_t pending = ballot(exists); pending;) {
    const int64_t current = from_lane(example, __ffs(pending) - 1);
    const bool active = exists && example == current;
    const uint32_t chosen = ballot(active);
    pending &= ~chosen;
    const Span span = warp_span_of(search.x, current);
    if (span.size() == 0) continue;
    if (active && move.place != kNoIndex) move.place = shuffled(span, position);
    float scale;
    const float square = pack_rows(search, product, span, move, chosen, scale);
    if (active) probe = {square, scale, span};
  }
  if (lane() >= kWarpRows) return;
  const auto clear = [&](HalfRows target, uint32_t place) {
    for (int n = 0; probe.span.size() == 0 && n < product.slabs * 8; ++n)
      target.chunk(n / 8, place, n % 8) = {};
  };
  if (move.place != kNoIndex) {
    clear(product.points, move.place);
    screen.biases[move.place] = -fminf(probe.square, kInfinity<float>) / 2;
    screen.positions[move.place] = position;
  }
  if (of_queries) {
    clear(product.queries, row);
    if (exists && is_zero_vector(search, move.source)) probe.square += kInfinity<float>;
    screen.probes[row] = probe.square == probe.square ? probe : kNoProbe;
  }
}

}  // namespace

Screen::Screen(const Search& search, uint32_t largest, bool may_leave, Arena& arena)
    : margin(search, 0x1p-11f), witnesses(pyg_knn::witnesses(search)) {
  const int slabs = ceil_div(search.dim, kSlabDim);
  // Without a survey, `largest` is all the points, and the mean is a better guess.
  if (search.x.ptr && largest == search.x.size)
    largest = ceil_div(largest, greater(search.x.ptr_size - 1, 1u));
  // A thinner sample lists more points. One of those costs what this many slabs of a pair do.
  constexpr double kCostOfListing = 100, kMostStride = 16;
  const double balance =
      std::sqrt(double(largest) * lesser(slabs, 16) / (kCostOfListing * witnesses));
  stride = greater(lesser(balance, kMostStride), 1.0);
  // In more dimensions distances crowd together, and more of them fall within the margin.
  const uint32_t of_sample = (5 * witnesses / 2 + 24) * (1 + search.dim / 1024.0);
  const uint32_t listed = greater<uint32_t>(stride * of_sample + 64, 256);

  // There must be enough groups and enough blocks. Where the queries pass through shared memory
  // again for each tile, parts also keep those in use few enough for the L2 cache.
  const int64_t blocks = ceil_div(search.y.size, kBlockQueries),
                tiles = ceil_div(largest, kTilePoints);
  const int64_t resident = current_device().multiprocessors;
  const int64_t to_balance =
      greater<int64_t>(8 * resident / blocks, slabs > TileProduct::kStages ? 8 : 1);
  parts = greater(greater(ceil_div(3 * witnesses, kPartGroups), lesser(resident / blocks, tiles)),
                  lesser(to_balance, tiles / 32));
  capacity = round_up(greater(listed, parts * kPartGroups / 2), kWarp);
  const int64_t least_slice = greater<int64_t>(16384 / search.dim, 16 * witnesses),
                most_slices = lesser(capacity / witnesses, 64u);
  slices = lesser(largest / least_slice + 1, most_slices);

  const int64_t sum_bytes = search.k > kMostOfPass ? capacity * (search.is_double ? 8 : 4) : 0;
  const int64_t query_bytes = slabs * sizeof(uint4[8]) + capacity * sizeof(Candidate) + sum_bytes;
  most_queries = round_up(queries_of_round(search.y.size, query_bytes), kBlockQueries);
  const auto rows = [&](uint32_t count) {
    return HalfRows{arena.take<uint4>(size_t{count} * slabs * 8), count};
  };
  const uint32_t points = round_up(search.x.size, kTilePoints);
  biases = arena.take<float>(points);
  positions = arena.take<uint32_t>(points);
  product = {rows(most_queries), rows(points), biases, slabs};
  probes = arena.take<Probe>(most_queries);
  least_scores = arena.take<float>(most_queries);
  counts = arena.take<uint32_t>(most_queries);
  lists = arena.take<Candidate>(size_t{most_queries} * capacity);
  sums = arena.take<char>(most_queries * sum_bytes);
  unserved = arena.take<uint32_t>(1 + most_queries);
  left = may_leave ? arena.take<bool>(ceil_div(search.y.size, kWarp)) : nullptr;
}

void pack(const Search& search, const Screen& screen, Stream stream) {
  const uint32_t queries = round_up(screen.round.size(), kBlockQueries);
  const bool at_once = search.same && screen.round.size() == search.y.size;
  const int64_t rows =
      int64_t{queries} + (at_once || screen.round.begin ? 0 : screen.product.points.rows);
  with_scalar(search.is_double, [&](auto scalar) {
    launch(pack_kernel<decltype(scalar)>, rows / kWarpRows * kWarp / kPackThreads, kPackThreads,
           stream, search, screen, queries, at_once);
  });
}

}  // namespace pyg_knn
