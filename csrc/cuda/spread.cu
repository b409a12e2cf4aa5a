// Kernels that give each row a result of its own. A block is a tile of columns by some rows.
#include "cuda/grouping.cuh"
#include "cuda/warp.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = 256;
constexpr int kMostTilePacks = 64;
constexpr int kUnroll = 4;

template <class S, int Size, class T = typename S::Value>
__global__ void __launch_bounds__(kThreads)
    spread_kernel(Spread spread, const uint32_t* owners, uint32_t tiles) {
  const uint32_t rows = spread.groups.rows, width = spread.width;
  const uint32_t column = (blockIdx.x % tiles * blockDim.x + threadIdx.x) * Size;
  if (column >= width) return;
  const int64_t first_line = int64_t{blockIdx.x / tiles} * kUnroll * blockDim.y + threadIdx.y;
  const int64_t lines = spread.outer * rows;
  RangeGuard guard;
  uint32_t outers[kUnroll], own_rows[kUnroll], groups[kUnroll], from[kUnroll];
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const int64_t line = lesser(first_line + u * blockDim.y, lines - 1);
    outers[u] = spread.outer == 1 ? 0 : line / rows;
    from[u] = own_rows[u] = line - int64_t{outers[u]} * rows;
  }
  if (owners) {
    for (int u = 0; u < kUnroll; ++u) groups[u] = owners[own_rows[u]];
  } else {
    for (int u = 0; u < kUnroll; ++u) {
      groups[u] = guard(spread.groups.index[own_rows[u]], spread.groups.count);
    }
  }
  if (S::kHasOwn && spread.input.source) {
    for (int u = 0; u < kUnroll; ++u) {
      from[u] = guard(spread.input.source[own_rows[u]], spread.input.height);
    }
  }
  Loaded<typename S::First, Size> firsts[kUnroll];
  Loaded<typename S::Second, Size> seconds[kUnroll]{};
  Loaded<T, Size> owns[kUnroll]{};
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const auto offset = [&](uint64_t height, uint32_t row) {
      return (outers[u] * height + row) * width + column;
    };
    if (S::kHasOwn) owns[u].load(spread.input.values, offset(spread.input.height, from[u]));
    if (groups[u] == kNoGroup) continue;
    firsts[u].load(spread.first, offset(spread.groups.count, groups[u]));
    if (S::kHasSecond) seconds[u].load(spread.second, offset(spread.groups.count, groups[u]));
  }
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const int64_t line = first_line + u * blockDim.y;
    if (line >= lines) break;
    Pack<T, Size> result{};
    for (int c = 0; c < Size && groups[u] != kNoGroup; ++c) {
      result.at[c] = narrow<T>(
          S::template apply<Wide<T>>(firsts[u][c], seconds[u][c], owns[u][c], own_rows[u]));
    }
    store_pack(static_cast<T*>(spread.output) + line * width + column, result);
  }
}

// A team of blockDim.x lanes, a power of two, for each row.
template <class T, int Size>
__global__ void __launch_bounds__(kThreads) row_products_kernel(RowProducts products) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  RangeGuard guard;
  const auto start = [&](const Rows& side) {
    const int64_t from = side.source[lesser<int64_t>(row, products.rows - 1)];
    return static_cast<const T*>(side.values) + guard(from, side.height) * products.width;
  };
  const T *left = start(products.left), *right = start(products.right);
  Wide<T> sum = 0;
#pragma unroll 4
  for (int64_t column = threadIdx.x * Size; column < products.width; column += blockDim.x * Size) {
    Loaded<T, Size> a, b;
    a.load(left, column);
    b.load(right, column);
    for (int c = 0; c < Size; ++c) sum += a[c] * b[c];
  }
  for (int mask = blockDim.x / 2; mask > 0; mask /= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
  if (threadIdx.x == 0 && row < products.rows) {
    static_cast<T*>(products.output)[row] = narrow<T>(sum);
  }
}

}  // namespace

size_t scratch_bytes(const Spread& spread) {
  return spread.groups.ptr ? spread.groups.rows * sizeof(uint32_t) : 0;
}

bool run(const Spread& spread, void* scratch, Stream stream) {
  auto* owners = static_cast<uint32_t*>(scratch);
  if (owners) find_owners(spread.groups, 0, owners, stream);
  with_spreader(spread, [&](auto spreader) {
    using S = decltype(spreader);
    const auto arrays = {spread.first, spread.second, spread.input.values};
    with_pack_size<typename S::Value>(spread.width, arrays, [&](auto size) {
      const Tiles tiles(spread.width / size, kMostTilePacks);
      const dim3 block(tiles.packs, kThreads / tiles.packs);
      launch(spread_kernel<S, size>,
             ceil_div(spread.outer * spread.groups.rows, kUnroll * block.y) * tiles.count, block,
             stream, spread, owners, tiles.count);
    });
  });
  return true;
}

bool run(const RowProducts& products, Stream stream) {
  with_float_type(products.type, [&](auto stored) {
    using T = decltype(stored);
    const auto arrays = {products.left.values, products.right.values};
    with_pack_size<T>(products.width, arrays, [&](auto size) {
      int team = 1;
      while (team < kWarp && 4 * team * size <= products.width) team *= 2;
      const dim3 block(team, kThreads / team);
      launch(row_products_kernel<T, size>, ceil_div(products.rows, block.y), block, stream,
             products);
    });
  });
  return true;
}

}  // namespace pyg_knn
