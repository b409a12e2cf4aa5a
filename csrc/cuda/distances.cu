// All distances, from cuda/tiles.cuh. A warp's stores are whole lines.
#include "cuda/start.cuh"
#include "cuda/tiles.cuh"

namespace pyg_knn {
namespace {

using tiles::kSide, tiles::kThreads;

template <class T, int Rows, int Each, class Metric>
__device__ __forceinline__ void take_roots(T (&sums)[Rows][Each], Metric metric) {
  const auto each = [&](auto body) {
#pragma unroll
    for (int n = 0; n < Rows * Each; ++n) body(sums[n / Each][n % Each]);
  };
  if constexpr (std::is_same_v<Metric, Euclid> && sizeof(T) == 4) {
    // The correctly rounded root branches on the range of each value, which keeps them from
    // overlapping. These are its steps for the usual range, under one test.
    constexpr uint32_t kLeast = 0x0d000000, kInfinite = 0x7f800000;
    uint32_t furthest = 0;
    each([&](float sum) { furthest = greater(furthest, bit_cast<uint32_t>(sum) - kLeast); });
    if (!any_lane(furthest >= kInfinite - kLeast)) {
      return each([](float& sum) {
        float inverse;
        asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(sum));
        const float root = sum * inverse;
        sum = fmaf(fmaf(-root, root, sum), inverse / 2, root);
      });
    }
  }
  each([&](T& sum) { sum = metric.root(sum); });
}

template <class T, int Each, class Metric>
__global__ void __launch_bounds__(kThreads, 2)
    distances_kernel(const __grid_constant__ Distances job, Metric metric) {
  constexpr int kOwn = tiles::kOwn<Each>;
  const uint32_t across = (job.other_rows - 1) / kSide<Each> + 1,
                 down = (job.own_rows - 1) / kSide<Each> + 1;
  const uint32_t strip = blockIdx.x / across, batch = strip / down;
  const uint32_t top = strip % down * kSide<Each>, left = blockIdx.x % across * kSide<Each>;
  const bool is_triangle = job.layout == Layout::kTriangle;
  if (is_triangle && left < top) return;

  const T* own = job.own_of<T>(batch) + int64_t{top} * job.dim;
  const T* other = job.other_of<T>(batch) + int64_t{left} * job.dim;
  const int first_row = tiles::first_row_of_warp<Each>();
  T sums[kOwn][Each] = {};
  tiles::add_sums<T, Each>(sums, own, job.own_rows - top, other, job.other_rows - left, job.dim,
                           top + first_row >= job.own_rows, metric);
  if (top + first_row >= job.own_rows) return;
  take_roots(sums, metric);
  const uint32_t row = top + first_row, column = left + lane();
  T* line = static_cast<T*>(job.output) + job.line(batch, row) + column;
  int64_t step = job.line(batch, row + 1) - job.line(batch, row);
  const auto store = [&](auto is_stored) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i, line += step, step -= is_triangle) {
#pragma unroll
      for (int j = 0; j < Each; ++j) {
        if (is_stored(row + i, column + j * kWarp)) line[j * kWarp] = sums[i][j];
      }
    }
  };
  if (row + kOwn <= job.own_rows && left + kSide<Each> <= job.other_rows &&
      !(is_triangle && left == top)) {
    store([](uint32_t, uint32_t) { return true; });
  } else {
    store([&](uint32_t i, uint32_t j) {
      return i < job.own_rows && j < job.other_rows && !(is_triangle && j <= i);
    });
  }
}

// A warp for each pair takes the powers of 32 coordinates at once, and adds them in the same order.
template <class T>
__global__ void __launch_bounds__(kThreads)
    few_powers_kernel(const __grid_constant__ Distances job, Power<T> metric) {
  const uint32_t pair = global_thread() / kWarp, line = pair / job.other_rows;
  const uint32_t batch = line / job.own_rows, i = line % job.own_rows, j = pair % job.other_rows;
  if (batch >= job.batches || (job.layout == Layout::kTriangle && j <= i)) return;
  const T* own = job.own_of<T>(batch) + int64_t{i} * job.dim;
  const T* other = job.other_of<T>(batch) + int64_t{j} * job.dim;
  T sum = 0;
#pragma unroll 2
  for (int64_t first = 0; first < job.dim; first += kWarp) {
    const int64_t c = first + lane();
    const T term = c < job.dim ? metric.add(T{0}, own[c] - other[c]) : 0;
#pragma unroll
    for (int n = 0; n < kWarp; ++n) sum += from_lane(term, n);
  }
  if (lane() == 0) static_cast<T*>(job.output)[job.offset(batch, i, j)] = metric.root(sum);
}

template <int Each>
int64_t blocks_of(const Distances& job) {
  return job.batches * ceil_div(job.own_rows, kSide<Each>) * ceil_div(job.other_rows, kSide<Each>);
}

template <class T, int Each, class Metric>
void launch_distances(const Distances& job, Metric metric, Stream stream) {
  launch(distances_kernel<T, Each, Metric>, blocks_of<Each>(job), kThreads, stream, job, metric);
}

}  // namespace

void run(const Distances& job, Stream stream) {
  with_scalar(job.is_double, [&](auto scalar) {
    using T = decltype(scalar);
    AnyOrder{job.p}.with<T>([&](auto metric) {
      using Metric = decltype(metric);
      constexpr bool kIsPower = std::is_same_v<Metric, Power<T>>;
      if constexpr (kIsPower) {
        constexpr int64_t kFewPairs = 1 << 16;
        const int64_t pairs = job.batches * job.own_rows * job.other_rows;
        if (pairs <= kFewPairs * lesser(job.dim, kWarp) / kWarp) {
          return launch(few_powers_kernel<T>, ceil_div(pairs, tiles::kWarps), kThreads, stream, job,
                        metric);
        }
      }
      // Small tiles waste less and spread further. But for the dearest terms, they take about twice
      // as long for a pair.
      constexpr int kLarge = (sizeof(T) == 8 ? 2 : 4) / (kIsPower ? 2 : 1);
      const int64_t large =
          greater<int64_t>(blocks_of<kLarge>(job), current_device().multiprocessors);
      if (2 * blocks_of<1>(job) < large * kLarge * kLarge)
        return launch_distances<T, 1>(job, metric, stream);
      launch_distances<T, kLarge>(job, metric, stream);
    });
  });
}

}  // namespace pyg_knn
