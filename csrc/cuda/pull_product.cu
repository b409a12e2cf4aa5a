// The derivative of Euclidean distances in float32, for one side, on Hopper's tensor cores. With
// w = gradient / distance, a row's is sum(w) * own - sum(w * other), and the last is a product.
// That loses nothing while no coordinate is larger than a distance. Elsewhere it takes differences.
//
// A warp has 32 rows, and takes a square of pairs at a time while the next is being loaded.
#include "cuda/packs.cuh"
#include "cuda/pull.cuh"

namespace pyg_knn {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;
// One product on the tensor cores is [kCoordinates, kDepth] by [kDepth, 8 rows of own].
constexpr int kCoordinates = 16, kDepth = 8;
constexpr int kSteps = kWarp / kDepth, kStrips = kTileDim / kCoordinates;
static_assert(kSteps == kWarps && kThreads == kProductRows);

using Quad = Pack<float, 4>;
// For two strips. A thread has 8 rows in a run, and every eighth coordinate.
using Totals = float[8][4];

// The tensor cores read 11 bits of a factor. So each comes with the rest of it, and three products
// keep about 21.
__device__ __forceinline__ float truncated(float value) {
  return bit_cast<float>(bit_cast<uint32_t>(value) & 0xffffe000);
}
__device__ __forceinline__ float rounded(float value) {
  return truncated(bit_cast<float>(bit_cast<uint32_t>(value) + 0x1000));
}

__device__ __forceinline__ void multiply(Quad& sums, Quad a, float b0, float b1) {
#if __CUDA_ARCH__ == 900
  const auto bits = [](float value) { return bit_cast<uint32_t>(value); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
      : "r"(bits(a.at[0])), "r"(bits(a.at[1])), "r"(bits(a.at[2])), "r"(bits(a.at[3])),
        "r"(bits(b0)), "r"(bits(b1)));
#endif
}

// The weights of a square, by row of other and then of own. The spare quad spreads the banks.
struct Weights {
  Quad quads[kWarp][kWarp / 4 + 1];

  __device__ __forceinline__ float& operator()(int j, int i) { return quads[j][i / 4].at[i % 4]; }
};

// A square's rows of other, as the lanes hand them to the tensor cores: two coordinates of each of
// two rows.
struct Points {
  Quad values[kSteps][kStrips][kWarp], rests[kSteps][kStrips][kWarp];
};

// A square on its way from memory. A lane has one place of each line. What is missing is zero.
struct Loads {
  float gradients[kWarp], distances[kWarp];
  Quad points[kStrips];

  __device__ __forceinline__ void start(const Pull& job, const Piece& piece, uint32_t top,
                                        uint32_t first) {
    const bool is_triangle = job.layout == Layout::kTriangle;
    const bool by_own = job.own_comes_first(top, first + 1);
    const uint32_t line = by_own ? top : first, place = (by_own ? first : top) + lane();
    int lines = place < (by_own ? piece.end : job.own_rows)
                    ? int(by_own ? job.own_rows : piece.end) - int(line)
                    : 0;
    if (is_triangle && top == first) lines = lesser<int>(lines, lane());
    const int64_t start = job.line(piece.batch, line);
    const float* distance = static_cast<const float*>(job.distances) + start + place;
    const char* gradient = reinterpret_cast<const char*>(static_cast<const float*>(job.gradients) +
                                                         (job.one_gradient ? 0 : start + place));
    const uint32_t gradient_bytes = job.one_gradient ? 0 : sizeof(float);
    uint32_t offset = 0, step = job.line(piece.batch, line + 1) - start;
    unrolled<kWarp>([&](int n) {
      gradients[n] = distances[n] = 0;
      if (n < lines) {
        gradients[n] =
            __ldg(reinterpret_cast<const float*>(gradient + uint64_t{offset} * gradient_bytes));
        distances[n] = __ldg(distance + offset);
      }
      offset += step, step -= is_triangle;
    });

    const uint32_t row = first + threadIdx.x / kWarp * kDepth + lane() % 4 * 2;
    const int column = piece.stripe + lane() / 4;
    unrolled<2>([&](int j) {
      const float* point = job.other_of<float>(piece.batch) + int64_t{row + j} * job.dim + column;
      const int columns = row + j < piece.end ? job.dim - column : 0;
      unrolled<2 * kStrips>([&](int c) {
        points[c / 2].at[2 * j + c % 2] = 8 * c < columns ? __ldg(point + 8 * c) : 0;
      });
    });
  }

  __device__ __forceinline__ void put(Points& target) const {
    unrolled<kStrips>([&](int strip) {
      Quad rest;
      unrolled<4>([&](int n) {
        rest.at[n] = rounded(points[strip].at[n] - truncated(points[strip].at[n]));
      });
      target.values[threadIdx.x / kWarp][strip][lane()] = points[strip];
      target.rests[threadIdx.x / kWarp][strip][lane()] = rest;
    });
  }

  // Returns whether any of the pairs is closer than `least`, and not at zero.
  __device__ __forceinline__ bool put(Weights& target, const Pull& job, uint32_t top,
                                      uint32_t first, float least) const {
    float weights[kWarp];
    bool is_close = false;
    unrolled<kWarp>([&](int n) {
      is_close |= distances[n] != 0 && distances[n] < least;
      weights[n] = Euclid{}.weight(gradients[n], distances[n]);
    });
    if (!job.own_comes_first(top, first + 1)) {
      unrolled<kWarp>([&](int j) { target(j, lane()) = weights[j]; });
    } else {
      unrolled<kWarp / 4>([&](int n) {
        const float* own = weights + 4 * n;
        target.quads[lane()][n] = {{own[0], own[1], own[2], own[3]}};
      });
      if (job.layout == Layout::kTriangle && top == first) {
        __syncwarp();
        unrolled<kWarp>([&](int j) {
          if (j < lane()) target(j, lane()) = weights[j];
        });
      }
    }
    return any_lane(is_close);
  }
};

// Subtracts w * other for two strips. The tensor cores truncate as they add, so they are given no
// running total. Returns this lane's share of the weights of rows 4 * (lane / 4) and on.
__device__ __forceinline__ Quad subtract_product(Totals& totals, const Weights& weights,
                                                 const Points& points, int first_strip) {
  Quad sums[2][4] = {}, shares{};
  unrolled<kSteps>([&](int step) {
    float high[4][2], low[4][2];
    unrolled<2>([&](int j) {
      const Quad own = weights.quads[step * kDepth + lane() % 4 * 2 + j][lane() / 4];
      unrolled<4>([&](int i) {
        high[i][j] = rounded(own.at[i]), low[i][j] = own.at[i] - high[i][j];
        shares.at[i] += own.at[i];
      });
    });
    const auto add = [&](const Quad(&a)[kStrips][kWarp], const float (&b)[4][2]) {
      unrolled<8>([&](int n) {
        multiply(sums[n / 4][n % 4], Quad(a[first_strip + n / 4][lane()]), b[n % 4][0],
                 b[n % 4][1]);
      });
    };
    add(points.rests[step], high);
    add(points.values[step], low);
    add(points.values[step], high);
  });
  unrolled<32>([&](int n) {
    const int i = n / 4, c = n % 4;
    totals[i][c] -= sums[c / 2][i % 4].at[c % 2 * 2 + i / 4];
  });
  return shares;
}

// Adds w * (own - other) for two strips.
__device__ __forceinline__ void add_differences(Totals& totals, const Totals& own,
                                                const Weights& weights, const Points& points,
                                                int first_strip) {
#pragma unroll 2
  for (int pair = 0; pair < kWarp / 2; ++pair) {
    const auto& strips = points.values[pair / 4];
    const int holder = lane() / 4 * 4 + pair % 4;
    const Quad others[2] = {strips[first_strip][holder], strips[first_strip + 1][holder]};
    unrolled<2>([&](int j) {
      const Quad* line = weights.quads[2 * pair + j] + lane() % 4 * 2;
      const Quad factors[2] = {line[0], line[1]};
      unrolled<32>([&](int n) {
        const int i = n / 4, c = n % 4;
        totals[i][c] = Euclid{}.pull(totals[i][c], own[i][c] - others[c / 2].at[2 * j + c % 2],
                                     factors[i / 4].at[i % 4], 0.0f);
      });
    });
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    product_kernel(const __grid_constant__ Pull job, const __grid_constant__ Split split,
                   float* parts) {
  __shared__ Weights of_warps[kWarps];
  __shared__ Points points;
  Weights& weights = of_warps[threadIdx.x / kWarp];
  const Piece piece = split.piece(job, kProductRows);
  const uint32_t top = piece.top + threadIdx.x / kWarp * kWarp;
  const uint32_t first_row = top + lane() % 4 * 8;
  const int column = piece.stripe + lane() / 4;
  // Calls `body(i, c, offset, exists)` for the thread's values in a half of the stripe.
  const auto each_value = [&](int half, auto body) {
    unrolled<32>([&](int n) {
      const int i = n / 4, c = column + 32 * half + n % 4 * 8;
      body(i, n % 4, int64_t{first_row + i} * job.dim + c,
           first_row + i < job.own_rows && c < job.dim);
    });
  };
  const auto load_own = [&](int half, Totals& own) {
    each_value(half, [&](int i, int c, int64_t offset, bool exists) {
      own[i][c] = exists ? job.own_of<float>(piece.batch)[offset] : 0;
    });
  };

  Loads loads;
  loads.start(job, piece, top, piece.begin);
  float largest = 0;
  unrolled<2>([&](int half) {
    Totals own;
    load_own(half, own);
    unrolled<32>([&](int n) { largest = fmaxf(largest, fabsf(own[n / 4][n % 4])); });
  });
  largest = warp_max_distance(largest);

  Totals totals[2] = {};
  Quad shares{};
  for (uint32_t first = piece.begin; first < piece.end; first += kWarp) {
    __syncthreads();
    loads.put(points);
    const bool needs_care = loads.put(weights, job, top, first, largest);
    if (first + kWarp < piece.end) loads.start(job, piece, top, first + kWarp);
    __syncthreads();
    unrolled<2>([&](int half) {
      if (top >= job.own_rows || piece.stripe + 32 * half >= job.dim) return;
      if (needs_care) {
        Totals own;
        load_own(half, own);
        return add_differences(totals[half], own, weights, points, 2 * half);
      }
      const Quad more = subtract_product(totals[half], weights, points, 2 * half);
      if (half == 0) unrolled<4>([&](int i) { shares.at[i] += more.at[i]; });
    });
  }

  float sums[8];
  unrolled<4>([&](int i) {
    for (int mask : {1, 2}) shares.at[i] += from_lane(shares.at[i], lane() ^ mask);
    unrolled<2>([&](int n) { sums[4 * n + i] = from_lane(shares.at[i], lane() % 4 * 8 + 4 * n); });
  });
  float* output = piece.output(job, parts);
  unrolled<2>([&](int half) {
    Totals own;
    load_own(half, own);
    each_value(half, [&](int i, int c, int64_t offset, bool exists) {
      if (exists) output[offset] = fmaf(sums[i], own[i][c], totals[half][i][c]);
    });
  });
}

}  // namespace

bool suits_product(const Pull& side) {
  constexpr int kLeastDim = 33;            // in fewer, most squares have a pair that is too close
  constexpr uint32_t kMostRows = 1 << 27;  // so that 32 bits reach across a square
  return current_device().is_hopper && !side.is_double && side.p == 2 && side.dim >= kLeastDim &&
         greater(side.own_rows, side.other_rows) <= kMostRows;
}

void pull_by_product(const Pull& side, const Split& split, float* parts, Stream stream) {
  launch(product_kernel, split.blocks(side), kThreads, stream, side, split, parts);
}

}  // namespace pyg_knn
