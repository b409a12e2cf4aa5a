// The derivative of all distances for one side, from recomputed differences. A block takes a tile
// of `own` through a part of `other`, a slab of rows at a time, and the parts are added in a fixed
// order. A thread has a few rows and four coordinates of them; the 16 threads that have the same
// rows share out the coordinates, and if there are few of those, the rows of the slab as well.
#include "cuda/copies.cuh"
#include "cuda/pull.cuh"

namespace pyg_knn {
namespace {

constexpr int kThreads = 256, kTeam = kTileDim / kQuad;

template <class T>
constexpr int kThreadRows = 2 * kChunkSize<T>;
template <class T>
constexpr int kTileRows = kThreads / kTeam * kThreadRows<T>;

// A thread's pairs of a slab that has `Lines` lines in memory. A warp reads whole sectors, and most
// of a thread's addresses differ by constants.
template <int Lines, int Length, bool ByOwn>
struct Share {
  static constexpr bool kByOwn = ByOwn;
  static constexpr int kLanes = greater(kThreads / Lines, 8), kSteps = Length / kLanes;

  __device__ __forceinline__ int step(int n) const { return n % kSteps * kLanes; }
  __device__ __forceinline__ int place(int n) const { return threadIdx.x % kLanes + step(n); }
  __device__ __forceinline__ int line(int n) const {
    return threadIdx.x / kLanes + n / kSteps * (kThreads / kLanes);
  }
  __device__ __forceinline__ int i(int n) const { return ByOwn ? line(n) : place(n); }
  __device__ __forceinline__ int j(int n) const { return ByOwn ? place(n) : line(n); }
};

// 0, 1/2 or 1 by the sign, in one instruction, for a difference of values that are not extreme.
__device__ __forceinline__ float step_of(float difference) {
  asm("fma.rn.sat.f32 %0, %0, 0f7e800000, 0f3f000000;" : "+f"(difference));
  return difference;
}

__device__ __forceinline__ bool is_extreme(float value) {
  return value != 0 && !(0x1p-100f < fabsf(value) && is_finite(value));
}

template <class T, class Metric>
__global__ void __launch_bounds__(kThreads, 2)
    pull_kernel(const __grid_constant__ Pull job, const __grid_constant__ Split split,
                Metric metric, T* parts) {
  constexpr bool kReads = Metric::kUsesDistance, kIsEuclid = std::is_same_v<Metric, Euclid>;
  constexpr bool kSaturates = std::is_same_v<Metric, Taxicab> && sizeof(T) == 4;
  constexpr int kRows = kThreadRows<T>, kSlab = 64 / sizeof(T);
  constexpr int kOwn = kSlab * kTileRows<T> / kThreads;
  constexpr int kRowLanes = kThreads / kSlab;  // the threads that copy one row of `other`
  using Weights = Pack<T, kRows>;
  struct alignas(16) Line {
    T at[kTileRows<T> + kChunkSize<T>];  // the spare chunk spreads the banks
  };
  __shared__ Line weights[2][kSlab], scales[2][kReads ? kSlab : 1];
  __shared__ Pack<T, kQuad> others[2][kSlab][kTeam];
  __shared__ T of_warps[kThreads / kWarp];

  const Piece piece = split.piece(job, kTileRows<T>);
  const uint32_t batch = piece.batch, top = piece.top, stripe = piece.stripe;
  const uint32_t begin = piece.begin, end = piece.end;
  const int shift = split.quad_shift, quads = 1 << shift, teammate = threadIdx.x % kTeam;
  const int quad = teammate & (quads - 1), first_row = threadIdx.x / kTeam * kRows;
  const int column = stripe + quad * kQuad;

  // Calls `body(share)` with the way in which threads share the pairs of a slab.
  const auto with_share = [&](uint32_t first, auto body) {
    job.own_comes_first(top, first) ? body(Share<kTileRows<T>, kSlab, true>{})
                                    : body(Share<kSlab, kTileRows<T>, false>{});
  };
  const auto start = [&](int buffer, uint32_t first) {
    const T *gradients = static_cast<const T*>(job.gradients),
            *distances = static_cast<const T*>(job.distances);
    const bool is_whole = top + kTileRows<T> <= job.own_rows && first + kSlab <= end &&
                          !(job.layout == Layout::kTriangle && first - top < kTileRows<T>);
    with_share(first, [&](auto share) {
      const auto copy = [&](int i, int j, int64_t offset, bool is_one, bool present) {
        T* weight = weights[buffer][j].at + i;
        is_one ? void(*weight = present ? __ldg(gradients) : 0)
               : start_copy(weight, gradients + offset, present);
        if constexpr (kReads) start_copy(scales[buffer][j].at + i, distances + offset, present);
      };
      const auto copy_whole = [&](bool is_one) {
        const uint32_t line = share.kByOwn ? top : first, place = share.kByOwn ? first : top;
#pragma unroll
        for (int n = 0; n < kOwn; ++n) {
          const int64_t offset = job.line(batch, line + share.line(n)) + (place + share.place(0));
          copy(share.i(n), share.j(n), offset + share.step(n), is_one, true);
        }
      };
      if (is_whole) return job.one_gradient ? copy_whole(true) : copy_whole(false);
#pragma unroll 1
      for (int n = 0; n < kOwn; ++n) {
        const uint32_t i = top + share.i(n), j = first + share.j(n);
        copy(share.i(n), share.j(n), job.offset(batch, i, j), job.one_gradient, job.has(i, j));
      }
    });
    const int j = threadIdx.x / kRowLanes, c = threadIdx.x % kRowLanes;
    const T* source = job.other_of<T>(batch) + int64_t{first + j} * job.dim + stripe + c;
    const int columns = first + j < end ? job.dim - int(stripe) - c : 0;
#pragma unroll
    for (int n = 0; n < kTileDim; n += kRowLanes) {
      start_copy(others[buffer][j][0].at + c + n, source + n, n < columns);
    }
  };
  start(0, begin);

  T own[kRows][kQuad], totals[kRows][kQuad] = {};
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
      const int64_t row = top + first_row + i;
      own[i][c] = row < job.own_rows && column + c < job.dim
                      ? job.own_of<T>(batch)[row * job.dim + column + c]
                      : 0;
    }
  }

  bool has_extreme = false;
#pragma unroll
  for (int n = 0; kSaturates && n < kRows * kQuad; ++n)
    has_extreme |= is_extreme(own[n / kQuad][n % kQuad]);
  T largest = 0;  // of the tile's coordinates
  if constexpr (kIsEuclid) {
#pragma unroll
    for (int n = 0; n < kRows * kQuad; ++n)
      largest = fmax(largest, fabs(own[n / kQuad][n % kQuad]));
    largest = warp_max_distance(largest);
    if (lane() == 0) of_warps[threadIdx.x / kWarp] = largest;
    __syncthreads();
    largest = warp_max_distance(of_warps[lane() % (kThreads / kWarp)]);
  }

  for (uint32_t first = begin, buffer = 0; first < end; first += kSlab, buffer ^= 1) {
    finish_copies();
    bool needs_care = has_extreme;
#pragma unroll
    for (int n = 0; kSaturates && n < kTileDim; n += kRowLanes) {
      needs_care |=
          is_extreme(others[buffer][threadIdx.x / kRowLanes][0].at[threadIdx.x % kRowLanes + n]);
    }
    if constexpr (kReads) {
      with_share(first, [&](auto share) {
#pragma unroll
        for (int n = 0; n < kOwn; ++n) {
          T &weight = weights[buffer][share.j(n)].at[share.i(n)],
            &distance = scales[buffer][share.j(n)].at[share.i(n)];
          needs_care |= distance > 0 && distance < largest;
          weight = metric.weight(weight, distance);
          if constexpr (Metric::kUsesScale) distance = metric.scale(distance);
        }
      });
    }
    needs_care = __syncthreads_or(needs_care);
    if (first + kSlab < end) start(buffer ^ 1, first + kSlab);
    const auto add = [&](int j) {
      const Pack<T, kQuad> other = others[buffer][j][quad];
      Weights weight = reinterpret_cast<const Weights&>(weights[buffer][j].at[first_row]), scale{};
      if constexpr (kReads && Metric::kUsesScale)
        scale = reinterpret_cast<const Weights&>(scales[buffer][j].at[first_row]);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int c = 0; c < kQuad; ++c) {
          totals[i][c] =
              metric.pull(totals[i][c], own[i][c] - other.at[c], weight.at[i], scale.at[i]);
        }
      }
    };
    const int count = lesser<uint32_t>(kSlab, end - first);
    const bool is_full = quads == kTeam && count == kSlab;
    if ((kIsEuclid || kSaturates) && is_full && !needs_care) {
      // For p = 2, no coordinate is larger than a distance, so a term loses nothing by coming in
      // two parts. For p = 1, a sign is twice a step, less one. Either way a term costs less.
      T sums[kRows] = {};
      const auto each_total = [&](auto body) {
#pragma unroll
        for (int n = 0; n < kRows * kQuad; ++n)
          body(totals[n / kQuad][n % kQuad], n / kQuad, n % kQuad);
      };
      if constexpr (kSaturates) each_total([](T& total, int, int) { total /= 2; });
#pragma unroll(kSaturates ? 8 : kSlab)
      for (int j = 0; j < kSlab; ++j) {
        const Pack<T, kQuad> other = others[buffer][j][quad];
        const Weights weight = reinterpret_cast<const Weights&>(weights[buffer][j].at[first_row]);
        each_total([&](T& total, int i, int c) {
          if (c == 0) sums[i] += weight.at[i];
          total = fma(weight.at[i], kSaturates ? T(step_of(own[i][c] - other.at[c])) : -other.at[c],
                      total);
        });
      }
      each_total([&](T& total, int i, int c) {
        total = kSaturates ? fma(total, T(2), -sums[i]) : fma(sums[i], own[i][c], total);
      });
    } else if (is_full && !Metric::kUsesScale) {
#pragma unroll 8
      for (int j = 0; j < kSlab; ++j) add(j);
    } else {
#pragma unroll 1
      for (int j = teammate >> shift; j < count; j += kTeam >> shift) add(j);
    }
  }

  for (int mask = quads; mask < kTeam; mask *= 2) {
#pragma unroll
    for (int n = 0; n < kRows * kQuad; ++n) {
      T& total = totals[n / kQuad][n % kQuad];
      total += from_lane(total, lane() ^ mask);
    }
  }
  if (teammate >= quads) return;
  T* output = piece.output(job, parts) + column;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int c = 0; c < kQuad; ++c) {
      const int64_t row = top + first_row + i;
      if (row < job.own_rows && column + c < job.dim) output[row * job.dim + c] = totals[i][c];
    }
  }
}

template <class T>
size_t side_scratch_bytes(const Pull& side) {
  const uint32_t parts = Split(side, kTileRows<T>).parts;
  return parts == 1 ? 0 : sizeof(T) * parts * side.batches * side.own_rows * side.dim;
}

template <class T>
void pull_side(const Pull& side, void* scratch, Stream stream) {
  const Split split(side, kTileRows<T>);
  T* parts = static_cast<T*>(split.parts > 1 ? scratch : side.output);
  if (suits_product(side)) {
    static_assert(kProductRows == kTileRows<float>);
    pull_by_product(side, split, reinterpret_cast<float*>(parts), stream);
  } else {
    AnyOrder{side.p}.with<T>([&](auto metric) {
      launch(pull_kernel<T, decltype(metric)>, split.blocks(side), kThreads, stream, side, split,
             metric, parts);
    });
  }
  if (split.parts > 1)
    add_parts(parts, split.parts, side.batches * side.own_rows * side.dim, side.output, stream);
}

}  // namespace

size_t scratch_bytes(const Pull& job) {
  if (is_narrow(job)) return narrow_scratch_bytes(job);
  size_t bytes = 0;
  job.each_side([&](const Pull& side) {
    with_scalar(job.is_double, [&](auto scalar) {
      bytes = greater(bytes, side_scratch_bytes<decltype(scalar)>(side));
    });
  });
  return bytes;
}

void run(const Pull& job, void* scratch, Stream stream) {
  if (is_narrow(job)) return pull_narrow(job, scratch, stream);
  job.each_side([&](const Pull& side) {
    with_scalar(job.is_double,
                [&](auto scalar) { pull_side<decltype(scalar)>(side, scratch, stream); });
  });
}

}  // namespace pyg_knn
