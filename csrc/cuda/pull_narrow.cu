// The derivative of all distances in few dimensions, where reading the gradient is most of the
// work. So it is read once for both sides, and the distances are computed again. A warp takes a
// strip of columns down a band of rows, and leaves a part of the sum for each of those.
#include "cuda/pull.cuh"
#include "cuda/start.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = 128, kLaneColumns = 4, kStrip = kLaneColumns * kWarp;
constexpr int kRowsAtOnce = kWarp / kNarrowDim;

struct Bands {
  uint32_t strips, rows, count;
  int64_t own_size, other_size;

  explicit Bands(const Pull& job)
      : strips(ceil_div(job.other_rows, kStrip)),
        own_size(job.batches * job.own_rows * job.dim),
        other_size(job.batches * job.other_rows * job.dim) {
    constexpr int kLeastRows = 32, kBusyWarps = 32;
    const int64_t wanted = kBusyWarps * current_device().multiprocessors / (job.batches * strips);
    rows = round_up(ceil_div(job.own_rows, greater<int64_t>(wanted, 1)), kLeastRows);
    count = ceil_div(job.own_rows, rows);
  }
};

// Lane n gets the sum of all lanes' values[n].
template <int Count>
__device__ __forceinline__ float sum_across(const float (&values)[Count]) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    constexpr int kHalf = Count / 2;
    const bool is_upper = lane() & kHalf;
    float halved[kHalf];
#pragma unroll
    for (int n = 0; n < kHalf; ++n) {
      const float kept = is_upper ? values[kHalf + n] : values[n],
                  given = is_upper ? values[n] : values[kHalf + n];
      halved[n] = kept + __shfl_xor_sync(kAllLanes, given, kHalf);
    }
    return sum_across(halved);
  }
}

// `parts` has those of `own` for each strip, and then those of `other` for each band.
template <class Metric>
__global__ void __launch_bounds__(kThreads, 4)
    pull_narrow_kernel(const __grid_constant__ Pull job, const __grid_constant__ Bands bands,
                       Metric metric, float* parts) {
  const int64_t warp = global_thread() / kWarp, batch = warp / bands.strips / bands.count;
  if (batch >= job.batches) return;
  const uint32_t strip = warp % bands.strips, band = warp / bands.strips % bands.count;
  const uint32_t left = strip * kStrip, column = left + lane();
  const uint32_t end = lesser((band + 1) * bands.rows, job.own_rows);
  const bool is_triangle = job.layout == Layout::kTriangle;
  const float* gradients = static_cast<const float*>(job.gradients);
  const int dim = job.dim;

  float others[kLaneColumns][kNarrowDim], for_others[kLaneColumns][kNarrowDim] = {};
#pragma unroll
  for (int n = 0; n < kLaneColumns * kNarrowDim; ++n) {
    const int64_t j = column + n / kNarrowDim * kWarp, c = n % kNarrowDim;
    others[n / kNarrowDim][c] =
        j < job.other_rows && c < dim ? job.other_of<float>(batch)[j * dim + c] : 0;
  }
  for (uint32_t top = band * bands.rows; top < end; top += kRowsAtOnce) {
    // Each lane has one coordinate of these rows.
    const int64_t row = top + lane() / kNarrowDim, at = row * dim + lane() % kNarrowDim;
    const bool has_coordinate = row < end && lane() % kNarrowDim < dim;
    float* result = parts + strip * bands.own_size + batch * job.own_rows * dim + at;
    if (is_triangle && left + kStrip <= top) {
      if (has_coordinate) *result = 0;
      continue;
    }
    const float coordinate = has_coordinate ? job.own_of<float>(batch)[at] : 0;

    float weights[kRowsAtOnce][kLaneColumns];
    const auto read = [&](auto weight_at) {
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) {
        const float* line = gradients + job.line(batch, top + i) + column;
#pragma unroll
        for (int n = 0; n < kLaneColumns; ++n)
          weights[i][n] = weight_at(top + i, column + n * kWarp, line + n * kWarp);
      }
    };
    if (top + kRowsAtOnce <= end && left + kStrip <= job.other_rows &&
        !(is_triangle && left < top + kRowsAtOnce)) {
      job.one_gradient
          ? read([&](uint32_t, uint32_t, const float*) { return __ldg(gradients); })
          : read([](uint32_t, uint32_t, const float* weight) { return __ldg(weight); });
    } else {
      read([&](uint32_t i, uint32_t j, const float* weight) {
        return i < end && j < job.other_rows && !(is_triangle && j <= i)
                   ? __ldg(job.one_gradient ? gradients : weight)
                   : 0;
      });
    }

    float for_own[kWarp] = {};
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) {
      float own[kNarrowDim];
#pragma unroll
      for (int c = 0; c < kNarrowDim; ++c) own[c] = from_lane(coordinate, i * kNarrowDim + c);
#pragma unroll
      for (int n = 0; n < kLaneColumns; ++n) {
        float differences[kNarrowDim], sum = 0, weight = weights[i][n], scale = 0;
#pragma unroll
        for (int c = 0; c < kNarrowDim; ++c)
          sum = metric.add(sum, differences[c] = own[c] - others[n][c]);
        if constexpr (std::is_same_v<Metric, Euclid>) {
          weight = sum == 0 ? 0 : weight * rsqrtf(sum);
        } else {
          scale = metric.scale(metric.root(sum));
        }
#pragma unroll
        for (int c = 0; c < kNarrowDim; ++c) {
          float& total = for_own[i * kNarrowDim + c];
          total = metric.pull(total, differences[c], weight, scale);
          for_others[n][c] = metric.pull(for_others[n][c], differences[c], weight, scale);
        }
      }
    }
    const float total = sum_across(for_own);
    if (has_coordinate) *result = total;
  }

  float* results = parts + bands.strips * bands.own_size + band * bands.other_size +
                   batch * job.other_rows * dim;
#pragma unroll
  for (int n = 0; n < kLaneColumns * kNarrowDim; ++n) {
    const int64_t j = column + n / kNarrowDim * kWarp, c = n % kNarrowDim;
    if (j < job.other_rows && c < dim) results[j * dim + c] = -for_others[n / kNarrowDim][c];
  }
}

}  // namespace

size_t narrow_scratch_bytes(const Pull& job) {
  const Bands bands(job);
  return sizeof(float) * (bands.strips * bands.own_size + bands.count * bands.other_size);
}

void pull_narrow(const Pull& job, void* scratch, Stream stream) {
  const Bands bands(job);
  float* parts = static_cast<float*>(scratch);
  const int64_t blocks = ceil_div(job.batches * bands.strips * bands.count * kWarp, kThreads);
  AnyOrder{job.p}.with<float>([&](auto metric) {
    launch(pull_narrow_kernel<decltype(metric)>, blocks, kThreads, stream, job, bands, metric,
           parts);
  });
  // In a triangle, both kinds of part are for the same rows.
  const uint32_t count = bands.strips + (job.layout == Layout::kTriangle ? bands.count : 0);
  if (job.output) add_parts(parts, count, bands.own_size, job.output, stream);
  if (job.other_output) {
    add_parts(parts + bands.strips * bands.own_size, bands.count, bands.other_size,
              job.other_output, stream);
  }
}

}  // namespace pyg_knn
